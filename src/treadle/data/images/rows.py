"""Finds the images in messages and in a row's image column, and puts their marks into the messages' text."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.data.formats.cells import is_empty, plain_value, structured
from treadle.data.formats.messages import Message, Unrenderable
from treadle.data.images.keys import MARK, mark_of
from treadle.data.readers.rows import BadRow

IMAGE_COLUMNS = ("images", "image")
_PLACEHOLDER = "<image>"  # in a message, this says where the next image of the row's image column goes
_IMAGE_PART_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = (*_IMAGE_PART_TYPES, "url", "path", "source")  # an image part holds its image under one of these

AddImage = Callable[[object], int]  # this takes an image in any form that a row may give, and returns its key


def with_marks(messages: Any, add_image: AddImage) -> Any:
    """Return a message or a list of messages with a text part in place of each image part.

    The messages are not yet checked, so anything that is not understood is returned as it is.
    """
    if isinstance(messages, list):
        return [with_marks(item, add_image) for item in messages]
    if not isinstance(messages, dict):
        return messages
    if _is_image_part(messages):
        return {"type": "text", "text": _text_for(messages, add_image)}
    marked = dict(messages)
    for key, value in messages.items():
        if key in ("content", "value") and isinstance(value, list):
            marked[key] = with_marks(value, add_image)
    return marked


def _is_image_part(part: dict[str, Any]) -> bool:
    return part.get("type") in _IMAGE_PART_TYPES or part.keys() == {"image"}


def _text_for(image_part: dict[str, Any], add_image: AddImage) -> str:
    """Return the mark of the part's image. A part that holds no image is a placeholder for one of the image column."""
    for key in _IMAGE_KEYS:
        image = image_part.get(key)
        if is_empty(image):
            continue
        if isinstance(image, dict) and "data" in image:  # this is Anthropic's form, in base64
            image = f"data:,{image['data']}"
        return mark_of(add_image(image))
    return _PLACEHOLDER


def column_marks(cell: object, add_image: AddImage) -> list[str]:
    """Return the marks of the images in a cell of an image column. A CSV file may hold a list of them as text."""
    cell = plain_value(cell)
    if isinstance(cell, str) and cell.lstrip().startswith(('["', "['", "[]")):
        cell = structured(cell, "the images")
    images = cell if isinstance(cell, list) else [cell]
    return [mark_of(add_image(image)) for image in images if not is_empty(image)]


def place_marks(messages: list[Message], marks: Sequence[str]) -> list[Message]:
    """Return a copy of the messages with the image column's marks in place of the `<image>` placeholders.

    If there are no placeholders, the marks go at the start of the first user message.
    """
    messages = [dict(message) for message in messages]
    inputs = [message for message in messages if message["role"] != "assistant"]
    questions = [message for message in inputs if message["role"] == "user"]
    placeholder_count = sum(message["content"].count(_PLACEHOLDER) for message in inputs)
    if marks and questions and not placeholder_count:
        questions[0]["content"] = "".join(marks) + questions[0]["content"]
    elif placeholder_count != len(marks):
        raise BadRow(f"the messages have places for {placeholder_count} images, and the row has {len(marks)}")

    unplaced = list(marks)
    for message in inputs:
        while unplaced and _PLACEHOLDER in message["content"]:
            message["content"] = message["content"].replace(_PLACEHOLDER, unplaced.pop(0), 1)
    for message in messages:
        if message["role"] == "assistant" and MARK.search(message["content"]):
            raise Unrenderable("have an image in a reply, which a model cannot write")
    return messages
