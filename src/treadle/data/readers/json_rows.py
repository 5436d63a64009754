"""Reads the rows of JSON Lines and JSON files, each with the number of its line."""

import json
import re
from collections.abc import Collection, Iterator
from typing import TextIO

from treadle.data.readers.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Row, plain_name
from treadle.errors import InputError

MAX_JSON_CHARACTERS = 2_000_000_000  # for a file that is not JSON Lines

_BLOCK = 1 << 20
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one meaning
_PADDING = " \t\n\r\ufeff\x1a"  # white space, and the marks that joining Windows files leaves behind
_VISIBLE = re.compile(f"[^{_PADDING}]")


def parse_json(text: str) -> object:
    """Parse JSON text, or raise `BadRow` with the cause in plain words."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadRow(_cause(error)) from None


def _cause(error: ValueError | RecursionError) -> str:
    """Put an error of the `json` module in plain words."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"the JSON is not valid ({error})"
    if error.msg.startswith("Unterminated string"):
        return "the JSON ends inside a string"
    if _skip_padding(error.doc, error.pos) == len(error.doc):
        return "the JSON ends before its brackets close"
    excerpt = error.doc[error.pos : error.pos + 20]
    return f"the JSON is not valid at {excerpt!r} ({error.msg})"


def is_json_lines(head: str, *, named_as_json_lines: bool) -> bool:
    """Return whether a file that starts with `head` is JSON Lines. A file of one line counts as plain JSON.

    A file's name is often wrong, so it matters only if the first line is not valid JSON.
    """
    first, second = _first_two_lines(head)
    if _is_json(first):
        return bool(second)  # a file of one line may be an array or a wrapper of rows
    if first.startswith("[") or first == "{":
        return False
    # The first line is a broken row, or the start of an object that spans several lines.
    if named_as_json_lines:
        return True
    return second.startswith("{") and _is_json(second)


def _first_two_lines(head: str) -> tuple[str, str]:
    """Return the first two lines that are not blank, with the empty string for a line that is missing."""
    lines = (line for line in head.split("\n") if line.strip(_PADDING))
    first = next(lines, "")
    second = next(lines, "")
    return first.strip(_PADDING), second


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except BadRow:
        return False
    return True


def json_lines_rows(text: TextIO, name: str) -> Iterator[Row]:
    """Yield a row for each line of a JSON Lines file that is not blank."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        where = f"{name}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(where, BadRow(TOO_LARGE))
            while line and not line.endswith("\n"):  # skip the rest of the line without holding it in memory
                line = text.readline(_BLOCK)
            continue
        line = line.strip(_PADDING)
        if not line:
            continue
        try:
            value = parse_json(line)
        except BadRow as error:
            value = error
        yield Row(where, value)


def json_rows(text: TextIO, name: str, known_columns: Collection[str]) -> Iterator[Row]:
    """Yield the items of an array, objects that follow one another, or the items of a wrapper like {"data": [...]}."""
    document = _read_whole(text, name)
    line = 1
    counted_to = 0
    try:
        for start, value, in_array in _decode_values(document):
            line += document.count("\n", counted_to, start)
            counted_to = start
            if in_array or not isinstance(value, dict):
                yield Row(f"{name}, line {line}", value)
                continue
            key = _key_of_wrapped_rows(value, known_columns)
            if key is None:
                yield Row(f"{name}, line {line}", value)
                continue
            for number, item in enumerate(value[key], start=1):
                yield Row(f"{name}, item {number} of {key!r}", item)
    except _BrokenDocument as error:
        line += document.count("\n", counted_to, error.position)
        raise InputError(f"{name}, line {line}: {error}. Fix the file: the rows after this cannot be found.") from None


def _read_whole(text: TextIO, name: str) -> str:
    """Return all of a JSON file's text, or refuse the file as soon as it passes the limit."""
    blocks = []
    size = 0
    while block := text.read(_BLOCK):
        size += len(block)
        if size > MAX_JSON_CHARACTERS:
            raise InputError(
                f"{name} is larger than the limit of {MAX_JSON_CHARACTERS:,} characters for a JSON file, which is "
                "read into memory whole. Save it as JSON Lines, with one row on each line."
            )
        blocks.append(block)
    return "".join(blocks)


class _BrokenDocument(Exception):
    """A JSON file cannot be read past `position`. The message is the cause."""

    def __init__(self, cause: str, position: int) -> None:
        super().__init__(cause)
        self.position = position


def _decode_values(document: str) -> Iterator[tuple[int, object, bool]]:
    """Yield `(position, value, in_array)` for each top-level value, or for each item if that value is an array.

    `json.loads` would not tell where an item starts, and an error about a row must name its line.
    """
    position = _skip_padding(document, 0)
    while position < len(document):
        if not document.startswith("[", position):
            value, end = _decode_value(document, position)
            yield position, value, False
            position = _skip_padding(document, end)
            continue
        position = _skip_padding(document, position + 1)
        while not document.startswith("]", position):
            value, end = _decode_value(document, position)
            yield position, value, True
            position = _skip_padding(document, end)
            if document.startswith(",", position):
                position = _skip_padding(document, position + 1)
            elif position < len(document) and document[position] != "]":
                raise _BrokenDocument("a comma is missing before this item", position)
        position = _skip_padding(document, position + 1)


def _decode_value(document: str, start: int) -> tuple[object, int]:
    """Return the JSON value that begins at `start`, and the position after it."""
    try:
        value, end = _DECODER.raw_decode(document, start)
    except json.JSONDecodeError as error:
        raise _BrokenDocument(_cause(error), error.pos) from None
    except (ValueError, RecursionError) as error:
        raise _BrokenDocument(_cause(error), start) from None
    if end - start > MAX_ROW_CHARACTERS:
        raise _BrokenDocument(TOO_LARGE, start)
    return value, end


def _skip_padding(document: str, start: int) -> int:
    """Return the position of the next character that is not padding, or else the document's length."""
    match = _VISIBLE.search(document, start)
    if match is None:
        return len(document)
    return match.start()


def _key_of_wrapped_rows(value: dict[str, object], known_columns: Collection[str]) -> str | None:
    """Return the key of the rows in a wrapper like {"data": [...]}, or None if the object is a row itself."""
    if any(plain_name(key) in known_columns for key in value):
        return None
    first_objects = {}
    for key, item in value.items():
        if isinstance(item, list) and item and isinstance(item[0], dict):
            first_objects[key] = item[0]
    if len(first_objects) != 1:
        return None
    key, first_object = first_objects.popitem()
    is_message = any(plain_name(field) in ("role", "from") for field in first_object)
    if is_message:  # a list of messages is one conversation
        return None
    return key
