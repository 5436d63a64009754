"""Reads the rows of one data file, after finding its format: JSON Lines, JSON, CSV, TSV, Parquet, Arrow or text."""

import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

from treadle.data.formats.columns import known_names
from treadle.data.options import DataOptions
from treadle.data.readers.csv_rows import csv_rows
from treadle.data.readers.decoding import as_text, decompressed, detect_encoding
from treadle.data.readers.json_rows import is_json_lines, json_lines_rows, json_rows
from treadle.data.readers.rows import BadRow, Expected, PlainText, Row, check_text, plain_name
from treadle.errors import InputError

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_SEPARATORS = {"csv": ",", "tsv": "\t"}

# A magic number is the bytes that every file of a format starts with.
_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_GIT_LFS_MAGIC = b"version https://git-lfs"
_UNSUPPORTED_MAGICS = (b"PK\x03\x04", b"\xfd7zXZ", b"BZh9", b"%PDF", b"\xd0\xcf\x11\xe0")  # zip, xz, bzip2, PDF, .xls
_MAGIC_BYTES = 64

_HEAD_CHARACTERS = 1 << 20  # this much of a file decides its format, separator and header
_TEXT_BLOCK = 1 << 14
_TITLE_LINES = 5  # so many lines may stand above the header of a table that is named as text
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]*")


def format_of(path: Path) -> str | None:
    """Return the format that a file's suffix stands for, looking past a suffix of compression such as `.gz`."""
    if path.suffix.lower() in _COMPRESSION_SUFFIXES:
        path = Path(path.stem)
    return FORMATS.get(path.suffix.lower())


class DataFile:
    """One file of a data source."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        self.path = path.absolute()
        self.name = str(path)
        self.folder = self.path.parent  # the paths of images in the rows are relative to this
        self._options = options
        self._raw: IO[bytes] | None = None
        with self._explain_read_errors():
            status = path.stat()
        self.size = status.st_size
        self._modified_ns = status.st_mtime_ns
        self._encoding = options.encoding

    def changed(self) -> bool:
        """Return whether the file has been written to since it was found."""
        with self._explain_read_errors():
            status = self.path.stat()
        return status.st_size != self.size or status.st_mtime_ns != self._modified_ns

    def progress(self) -> int:
        """Return how many of the file's `size` bytes have been read."""
        if self._raw is None or self._raw.closed:
            return self.size
        return self._raw.tell()

    def rows(self, expected: Expected = "rows", header_names: Collection[str] = ()) -> Iterator[Row]:
        """Yield the file's rows. What the task has `expected` decides how a file that is named as text is read.

        A table's header is recognised by the usual names of columns, and by the task's own `header_names`.
        """
        with self._explain_read_errors(), self.path.open("rb") as raw:
            self._raw = raw
            magic = decompressed(raw).read(_MAGIC_BYTES)
            raw.seek(0)
            if magic.startswith(_GIT_LFS_MAGIC):
                raise InputError(f"{self.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            file_format = _format_from_magic(magic) or format_of(self.path)
            if file_format in ("parquet", "arrow"):
                yield from self._columnar_rows(raw, file_format, magic)
                return

            encoding = self._find_encoding(magic)
            rows = self._text_rows(raw, file_format, encoding=encoding, expected=expected, header_names=header_names)
            if self._options.encoding or encoding == "utf-8":
                yield from rows
                return
            for row in rows:
                yield replace(row, detected_encoding=encoding)

    def _find_encoding(self, magic: bytes) -> str:
        """Return the encoding that the user named, or else detect it once. Refuse a file that is not text."""
        if not magic.startswith(_UNSUPPORTED_MAGICS):
            self._encoding = self._encoding or detect_encoding(self.path)
            if self._encoding:
                return self._encoding
        raise InputError(f"{self.name} is not text, Parquet or Arrow. Save it as JSON Lines or CSV.")

    def _text_rows(
        self,
        raw: IO[bytes],
        file_format: str | None,
        *,
        encoding: str,
        expected: Expected,
        header_names: Collection[str],
    ) -> Iterator[Row]:
        """Yield the rows of a JSON Lines, JSON, CSV or TSV file, or a plain text file as one row."""
        with self.path.open("rb") as second_handle:
            head = as_text(second_handle, encoding).read(_HEAD_CHARACTERS)
        text = as_text(raw, encoding)
        known_columns = known_names(self._options).union(header_names)
        if file_format in (None, "text"):
            file_format = _format_from_content(
                head, named_as_text=file_format == "text", expected=expected, known_columns=known_columns
            )

        if file_format == "text":
            yield Row(self.name, PlainText(self._text_blocks(text)))
        elif file_format in _SEPARATORS:
            separator = _SEPARATORS[file_format]
            yield from csv_rows(text, self.name, head=head, separator=separator, known_columns=known_columns)
        elif is_json_lines(head, named_as_json_lines=file_format == "jsonl"):
            yield from json_lines_rows(text, self.name)
        else:
            yield from json_rows(text, self.name, known_columns)

    def _text_blocks(self, text: IO[str]) -> Iterator[str]:
        """Yield a plain text file in blocks, and refuse it at the first byte that is not valid in its encoding."""
        first_line = 1
        with self._explain_read_errors():
            while block := text.read(_TEXT_BLOCK):
                if not block.isascii():
                    self._check_lines(block, first_line)
                first_line += block.count("\n")
                yield block

    def _check_lines(self, block: str, first_line: int) -> None:
        for number, line in enumerate(block.split("\n"), start=first_line):
            try:
                check_text(line)
            except BadRow as error:
                remedy = "Fix it, or name the encoding with --data.encoding."
                raise InputError(f"{self.name}, line {number}: {error}. {remedy}") from None

    def _columnar_rows(self, raw: IO[bytes], file_format: str, magic: bytes) -> Iterator[Row]:
        """Yield the rows of a Parquet or Arrow file."""
        import pyarrow as pa

        from treadle.data.readers.arrow_rows import arrow_rows, parquet_rows

        stream = decompressed(raw)
        random_access = file_format == "parquet" or magic.startswith(_ARROW_FILE_MAGIC)
        try:
            if random_access and not stream.seekable():
                stream = pa.BufferReader(stream.read())
            if file_format == "parquet":
                yield from parquet_rows(stream, self.name, skip_bad_rows=self._options.skip_bad_rows)
            else:
                yield from arrow_rows(stream, self.name, random_access=random_access)
        except pa.ArrowException as error:
            raise InputError(f"{self.name} cannot be read as {file_format.title()}: {error}") from None

    @contextmanager
    def _explain_read_errors(self) -> Iterator[None]:
        """Turn an error from opening, decompressing or decoding the file into an `InputError` that names the file."""
        try:
            yield
        except EOFError:
            raise InputError(
                f"{self.name} cannot be read: the compressed data ends early. Copy or download the file again."
            ) from None
        except (OSError, UnicodeError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.name} cannot be read: {cause}.") from None


def _format_from_magic(magic: bytes) -> str | None:
    """Return "parquet" or "arrow" if a file's first bytes show that format."""
    if magic.startswith(_PARQUET_MAGIC):
        return "parquet"
    if magic.startswith((_ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC)):
        return "arrow"
    return None


def _format_from_content(head: str, *, named_as_text: bool, expected: Expected, known_columns: Collection[str]) -> str:
    """Return the format of a file with an unknown suffix, or with a suffix like `.txt`, which tables have too."""
    start = "".join(head[:200].split())
    if start.startswith(('{"', '[{"')):
        # A document may open with a JSON example, so it takes JSON Lines to overrule the file's name.
        if named_as_text and expected == "documents" and not is_json_lines(head, named_as_json_lines=False):
            return "text"
        return "json"
    if expected == "documents":  # a document's first line can look like a header by chance
        return "text"

    lines = head.lstrip().split("\n", _TITLE_LINES + 1)[: _TITLE_LINES + 1]
    header = _find_header_line(lines, known_columns, may_be_document=expected == "either" and named_as_text)
    if header is None:
        return "text"
    if "\t" in header:
        return "tsv"
    return "csv"


def _find_header_line(lines: list[str], known_columns: Collection[str], *, may_be_document: bool) -> str | None:
    """Return the one among a file's first lines that shows it to be a table, or None if it is plain text.

    If the file `may_be_document`, a mistake either way would go unnoticed, so the lines are judged more closely.
    """
    if not may_be_document:
        has_header = any(plain_name(cell) in known_columns for cell in _cells_of(lines[0]))
        return lines[0] if has_header else None
    for index, line in enumerate(lines):
        cells = _cells_of(line)
        known_count = len([cell for cell in cells if plain_name(cell) in known_columns])
        has_several = known_count > 1
        if index == 0 and (has_several or (known_count and not _is_prose(cells))):
            return line
        is_in_markdown = line.lstrip().startswith("|")
        if has_several and not is_in_markdown and not _is_prose(cells):  # a title stands above this header
            return line
    return None


def _cells_of(line: str) -> list[str]:
    return [cell.strip('" ') for cell in re.split("[\t,;|]", line[:1000])]


def _is_prose(cells: list[str]) -> bool:
    """Return whether a line's cells are a heading such as "Question", or a sentence, and not the names of columns."""
    if len(cells) == 1:
        return not cells[0].islower()
    return not all(_COLUMN_NAME.fullmatch(cell) for cell in cells if cell)
