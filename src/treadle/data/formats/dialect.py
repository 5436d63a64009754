"""Converts a message to the form that one chat template expects, in the points where templates differ."""

import json
from typing import NamedTuple

from treadle.data.formats.messages import Message
from treadle.data.formats.parts import JsonObject
from treadle.data.images.keys import MARK, as_parts


class Dialect(NamedTuple):
    """The form in which a template wants its input."""

    content_parts: bool = False  # content is [{"type": "text", ...}], not a string
    empty_tools: bool = False  # `tools` is an empty list, not None, where there are no tools
    text_arguments: bool = False  # a call's arguments are JSON text, not an object
    null_content: bool = False  # the content of a reply that has only calls is None, not ""


def in_dialect(message: Message, dialect: Dialect, *, image_parts: bool) -> Message:
    """Return a copy of the message for the template. With `image_parts`, the marks of images become content parts."""
    message = dict(message)
    message.pop("weight", None)
    message.pop("prefilled", None)
    if "reasoning_content" in message:
        message.setdefault("thinking", message["reasoning_content"])  # templates know it by either name
    if dialect.null_content and "tool_calls" in message and not message["content"]:
        message["content"] = None
    elif image_parts and MARK.search(message["content"]):
        message["content"] = as_parts(message["content"])
    elif dialect.content_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if dialect.text_arguments and "tool_calls" in message:
        message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
    return message


def _with_text_arguments(call: JsonObject) -> JsonObject:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
