"""Reads the rows of JSON Lines and JSON files, each with the number of its line."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from treadle.data.readers.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, Row, plain_name
from treadle.errors import InputError

MAX_JSON_CHARACTERS = 2_000_000_000  # for a file that is not JSON Lines

_BLOCK = 1 << 20
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one meaning
_PADDING = " \t\n\r\ufeff\x1a"  # with the marks that joining Windows files leaves behind
_VISIBLE = re.compile(f"[^{_PADDING}]")


def parse_json(text: str) -> Any:
    """Parse JSON text, or raise `BadRow` with the cause in plain words."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadRow(_cause(error)) from None


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"the JSON is not valid ({error})"
    if error.msg.startswith("Unterminated string"):
        return "the JSON ends inside a string"
    if error.pos >= len(error.doc.rstrip()):
        return "the JSON ends before its brackets close"
    return f"the JSON is not valid at {error.doc[error.pos : error.pos + 20]!r} ({error.msg})"


def one_row_a_line(head: str, named_so: bool) -> bool:
    """Whether a file that starts with `head` is JSON Lines. Names are often wrong, so they only break ties."""
    first, second, *_ = [*[line for line in head.split("\n", 200) if line.strip(_PADDING)][:2], "", ""]
    first = first.strip(_PADDING)
    if _parses(first):
        return bool(second)
    if first.startswith("[") or first == "{":
        return False
    return named_so or (second.startswith("{") and _parses(second))


def _parses(text: str) -> bool:
    try:
        parse_json(text)
    except BadRow:
        return False
    return True


def json_lines(text: TextIO, name: str) -> Iterator[Row]:
    """One row for each line that is not blank."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        where = f"{name}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(where, BadRow(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = text.readline(_BLOCK)
        elif line := line.strip(_PADDING):
            try:
                value = parse_json(line)
            except BadRow as error:
                value = error
            yield Row(where, value)


def json_values(text: TextIO, name: str, known: Collection[str]) -> Iterator[Row]:
    """Yield the items of an array, objects that follow one another, or the items of a wrapper like {"data": [...]}."""
    document = _read_whole(text, name)
    line = 1
    counted_to = 0
    try:
        for start, value, in_array in _decode_values(document):
            line += document.count("\n", counted_to, start)
            counted_to = start
            if in_array or (key := _wrapped(value, known)) is None:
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


def _decode_values(document: str) -> Iterator[tuple[int, Any, bool]]:
    """Yield each top-level value, or item of a top-level array, as its position, itself and whether it is an item.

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


def _decode_value(document: str, start: int) -> tuple[Any, int]:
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


def _wrapped(value: Any, known: Collection[str]) -> str | None:
    if not isinstance(value, dict) or any(plain_name(key) in known for key in value):
        return None
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) > 1:
        return None
    return next((key for key in lists if not {"role", "from"}.intersection(map(plain_name, value[key][0]))), None)
