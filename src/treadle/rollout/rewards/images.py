"""Gives reward functions a row's images as Pillow images."""

from dataclasses import replace

from treadle.data.formats.messages import Message
from treadle.data.images.keys import MARK, as_parts, images_in, keys_in
from treadle.data.images.reader import ImageReader
from treadle.data.sample import Example


def with_pictures(example: Example, images: ImageReader | None) -> Example:
    """Return the example as reward functions get it.

    The column `images` holds all the prompt's images, and any column that named an image holds that image. In the
    prompt's messages, each image is a content part.
    """
    if images is None:
        return example

    columns = dict(example.columns)
    for name, cell in example.columns.items():
        if not isinstance(cell, str):
            continue
        keys = keys_in(cell)
        if keys:
            columns[name] = images.store.picture(keys[0])
    prompt_keys = images_in(example.samples[0].tokens)
    columns["images"] = [images.store.picture(key) for key in prompt_keys]

    prompt = example.prompt
    if isinstance(prompt, list):
        prompt = [_with_content_parts(message) for message in prompt]
    return replace(example, prompt=prompt, columns=columns)


def _with_content_parts(message: Message) -> Message:
    """Return the message with its content split into text and image parts, if it has an image."""
    if not MARK.search(message["content"]):
        return message
    return {**message, "content": as_parts(message["content"])}
