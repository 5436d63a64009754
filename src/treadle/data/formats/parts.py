"""Reads the content of a message, which is a string or a list of typed parts such as {"type": "text", "text": ...}.

A parameter named `what` describes the value in an error message, as in "the content of message 2".
"""

from typing import Any

from treadle.data.formats.cells import as_string
from treadle.data.readers.rows import BadRow, plain_name

JsonObject = dict[str, Any]

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")


class Unrenderable(Exception):
    """A valid row holds something that would not reach the model. The message says what, in words after "3 rows"."""


def unreadable(kind: str) -> str:
    """Return the reason why rows with this type of content part, or with this column, cannot be used."""
    if "image" in kind:
        return "hold images, which need a vision-language model and the forms in docs/images.md"
    for medium in ("video", "audio"):
        if medium in kind:
            return f"hold {medium}, which treadle does not train on"
    return "hold content parts that are not text, which treadle does not train on"


def text_of(content: object, what: str) -> str:
    """Return the text of content that may hold nothing else: a string, or a list of text parts."""
    if not isinstance(content, list):
        return as_string(content, what)
    texts = []
    for part in read_parts(content, what):
        if part["type"] not in _TEXT_TYPES:
            raise Unrenderable(unreadable(part["type"]))
        text = first_value(part, "text", "value", "content", "refusal")
        texts.append(as_string(text, f"the text of a part of {what}"))
    return "".join(texts)


def read_parts(content: list[object], what: str) -> list[JsonObject]:
    """Return each part as an object that has a `type`. A bare string is a text part."""
    parts = []
    for given in content:
        if isinstance(given, str):
            parts.append({"text": given, "type": "text"})
            continue
        part = read_object(given, f"a part of {what}")
        part["type"] = plain_name(part.get("type", "text"))
        parts.append(part)
    return parts


def is_list_of_parts(content: object) -> bool:
    """Return whether a tool's result is a list of content parts, and not data that the tool returned."""
    if not (isinstance(content, list) and content and isinstance(content[0], dict)):
        return False
    first_type = str(content[0].get("type"))
    return any(word in first_type for word in ("text", "tool_result", *MEDIA))


def read_object(value: object, what: str) -> JsonObject:
    """Return a copy of an object with plain names as keys and without its nulls. Refuse a value that is no object."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {repr(value)[:60]}, not an object")
    return {plain_name(key): item for key, item in value.items() if item is not None}


def first_value(given: JsonObject, *keys: str) -> Any:
    """Return the value of the first of these keys that the object has, or None."""
    for key in keys:
        if key in given:
            return given[key]
    return None
