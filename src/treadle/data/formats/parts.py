"""Reads the content of a message, which is a string or a list of typed parts such as {"type": "text", "text": ...}.

A parameter named `what` describes the value in an error message, as in "the content of message 2".
"""

from functools import lru_cache
from typing import Any

from treadle.data.formats.cells import as_string
from treadle.data.formats.metadata import TEXT_METADATA
from treadle.data.formats.reading import JsonObject, Reading
from treadle.data.images.keys import MARK_EDGE, PLACEHOLDER
from treadle.data.readers.rows import BadRow, plain_name

__all__ = [
    "MEDIA",
    "JsonObject",
    "Unrenderable",
    "UnusableMedia",
    "first_value",
    "is_list_of_parts",
    "join_blocks",
    "part_type",
    "read_object",
    "read_parts",
    "text_of",
    "unreadable",
]

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_TEXT_KEYS = ("text", "value", "content", "refusal")
_TEXT_PART_KEYS = TEXT_METADATA.union(_TEXT_KEYS, ["type"])
_IMAGE_EDGES = (MARK_EDGE, PLACEHOLDER)

_plain_key = lru_cache(maxsize=1024, typed=True)(plain_name)  # every message has the same few keys


class Unrenderable(Exception):
    """A valid row holds something that would not reach the model. The message says what, in words after "3 rows"."""


class UnusableMedia(Unrenderable):
    """A row holds an image, a video, a sound or a file that the model cannot take."""


def unreadable(kind: str) -> str:
    """Return the reason why rows with this type of content part, or with this column, cannot be used."""
    if "image" in kind:
        return "hold images, which need a vision-language model and the forms in docs/guides/images.md"
    for medium in ("video", "audio"):
        if medium in kind:
            return f"hold {medium}, which treadle does not train on"
    return f"hold content parts of the type {kind[:40]!r}, which treadle does not train on"


def text_of(content: object, what: str, reading: Reading | None = None) -> str:
    """Return the text of content that may hold nothing else: a string, or a list of text parts."""
    if not isinstance(content, list):
        return as_string(content, what)
    if reading is None:
        reading = Reading(notes=[])
    parts = read_parts(content, what)
    texts = []
    for part in parts:
        if part["type"] not in _TEXT_TYPES:
            raise UnusableMedia(unreadable(part["type"]))
        reading.check_keys(part, _TEXT_PART_KEYS, holder="a text part")
        text = reading.one_of(part, *_TEXT_KEYS, holder="a text part")
        texts.append(as_string(text, f"the text of a part of {what}"))
    if reading.rules.earlier_rules or any(_is_fragment(part) for part in parts):
        return "".join(texts)
    return join_blocks(texts)


def _is_fragment(part: JsonObject) -> bool:
    """Return whether a text part is a piece of one running text, so that nothing may come between it and the next.

    Anthropic cuts a reply at each citation, even within a word. OpenAI's SDK joins the `output_text` of a response with
    nothing, and so does LLaMA-Factory its parts, which have a `value`.
    """
    return bool(part.get("citations")) or part["type"] == "output_text" or "value" in part


def join_blocks(texts: list[str]) -> str:
    """Join blocks of text with a newline, as vLLM does, except where white space or an image already parts them."""
    pieces: list[str] = []
    for text in texts:
        if not text:
            continue
        if pieces and not _are_parted(pieces[-1], text):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def _are_parted(before: str, after: str) -> bool:
    if before[-1].isspace() or after[0].isspace():
        return True
    return before.endswith(_IMAGE_EDGES) or after.startswith(_IMAGE_EDGES)


def read_parts(content: list[object], what: str) -> list[JsonObject]:
    """Return each part as an object that has a `type`. A bare string is a text part."""
    parts = []
    for given in content:
        if isinstance(given, str):
            parts.append({"text": given, "type": "text"})
            continue
        part = read_object(given, f"a part of {what}")
        part["type"] = part_type(part)
        parts.append(part)
    return parts


def part_type(part: JsonObject) -> str:
    """Return the type of a part. Qwen's parts have none, and are known by their key, as in {"video": ...}."""
    if "type" in part:
        return _plain_key(str(part["type"]))
    if part.keys().isdisjoint(_TEXT_KEYS):
        for key in MEDIA:
            if key in part:
                return key
    return "text"


def is_list_of_parts(content: object) -> bool:
    """Return whether a tool's result is a list of content parts, and not data that the tool returned."""
    if not (isinstance(content, list) and content and isinstance(content[0], dict)):
        return False
    first_type = str(content[0].get("type"))
    if first_type == "input_file" or (first_type == "document" and isinstance(content[0].get("source"), dict)):
        return True
    return any(word in first_type for word in ("text", "tool_result", *MEDIA))


def read_object(value: object, what: str) -> JsonObject:
    """Return a copy of an object with plain names as keys and without its nulls. Refuse a value that is no object."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {repr(value)[:60]}, not an object")
    return {_plain_key(key): item for key, item in value.items() if item is not None}


def first_value(given: JsonObject, *keys: str) -> Any:
    """Return the value of the first of these keys that the object has, or None."""
    for key in keys:
        if key in given:
            return given[key]
    return None
