"""Defines `Row`, which is one record of a data source as a reader found it, and the limits on a row's size."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from treadle.data.readers.class_names import ClassNames

Expected = Literal["rows", "documents", "either"]  # what a task can train on

MAX_ROW_CHARACTERS = 64_000_000
MAX_NESTING = 64
MAX_MESSAGES = 2_000
FEW_ROWS = 0.1  # the share of a source's rows that may be dropped, or be doubtful, without the user's consent

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"

_ESCAPED_BYTE_BASE = 0xDC00  # Python's "surrogateescape" decodes an invalid byte to this code point plus the byte


class BadRow(Exception):
    """A row cannot be used. The message gives the cause, and the code that catches it adds the file and line."""

    def __init__(self, cause: str, remedy: str = "Fix the row, or pass --data.skip_bad_rows true.") -> None:
        super().__init__(cause)
        self.remedy = remedy


class LeftOut(Exception):
    """The data says not to train on a row. The message gives the reason, after "rows were left out because they"."""


class Refusal(str):
    """A note on a row that stops the run, because the row would be trained as something that it is not.

    Code that reads a row adds one to the row's notes and reads on, so that one message can name every fault. Its text
    follows the words "3 rows", as that of any note does. `remedy` is a whole sentence. If `key` is given, it is the
    column or the key at fault, and the refusal does not apply when --data.ignore_columns names it.

    A refusal `of_column` asks what a whole column means. --data.skip_bad_rows does not settle that, and it does not
    apply in RL, where the other columns are for the user's code, unless `applies_in_rl` is set.
    A refusal is only a warning if no more than its `tolerated_share` of the rows have it.
    """

    remedy: str
    key: str | None
    of_column: bool
    applies_in_rl: bool
    tolerated_share: float

    def __new__(
        cls,
        what: str,
        *,
        remedy: str = "",
        key: str | None = None,
        of_column: bool = False,
        applies_in_rl: bool = False,
        tolerated_share: float = 0,
    ) -> "Refusal":
        refusal = super().__new__(cls, what)
        refusal.remedy = remedy
        refusal.key = key
        refusal.of_column = of_column
        refusal.applies_in_rl = applies_in_rl
        refusal.tolerated_share = tolerated_share
        return refusal


@dataclass(frozen=True)
class PlainText:
    """A whole text file as one document. It comes in blocks, so it need not fit in memory."""

    blocks: Iterator[str]


@dataclass(frozen=True)
class Row:
    """One record of a source. A record that could not be parsed has the `BadRow` as its value."""

    where: str  # such as "train.jsonl, line 37"
    value: object
    columnar: bool = False  # whether it comes from Arrow, which gives each object the keys of all others, as nulls
    detected_encoding: str | None = None  # the file's encoding, if it was detected and is not UTF-8
    class_names: ClassNames = field(default_factory=dict)  # of the columns that hold the numbers of classes


def check_nesting(value: Iterable[object], depth: int = 1) -> None:
    """Refuse a dict or list that is nested so deeply that later recursion over it could exhaust the stack."""
    if depth > MAX_NESTING:
        raise BadRow(TOO_DEEP)
    if isinstance(value, dict):
        value = value.values()
    for item in value:
        if isinstance(item, dict | list):
            check_nesting(item, depth + 1)


def check_text(text: str) -> None:
    """Refuse text with a lone surrogate, which no tokenizer takes. Invalid bytes and broken JSON escapes leave them."""
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code_point = ord(text[error.start])
        byte = code_point - _ESCAPED_BYTE_BASE
        if 0x80 <= byte <= 0xFF:
            remedy = "Fix it, name the encoding with --data.encoding, or pass --data.skip_bad_rows true."
            raise BadRow(f"the byte 0x{byte:02X} is not valid in the file's encoding", remedy) from None
        raise BadRow(f"the text holds half of a surrogate pair (\\u{code_point:04x})") from None


def plain_name(name: object) -> str:
    """Normalise a column name or a role: lower case, with an underscore for each run of spaces or hyphens."""
    text = str(name).replace("\ufeff", "")
    return re.sub(r"[\s-]+", "_", text.strip().lower())
