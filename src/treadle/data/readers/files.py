"""Reads the rows of one data file, after finding its format: JSON Lines, JSON, CSV, TSV, Parquet, Arrow or text."""

import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from treadle.data.formats.columns import known_names
from treadle.data.options import DataOptions
from treadle.data.readers.csv_rows import csv_rows
from treadle.data.readers.decoding import as_text, decompressed, detect_encoding
from treadle.data.readers.json_rows import json_lines, json_values, one_row_a_line
from treadle.data.readers.rows import BadRow, PlainText, Row, check_text, plain_name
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
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_ARCHIVES = (b"PK\x03\x04", b"\xfd7zXZ", b"BZh9", b"%PDF", b"\xd0\xcf\x11\xe0")
_HEAD = 1 << 20
_TEXT_BLOCK = 1 << 14


def format_of(path: Path) -> str | None:
    """The file format that the name's suffix stands for."""
    return FORMATS.get((Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower())


def _sniffed(head: str, file_format: str | None, columns: Collection[str]) -> str:
    """The format of a file with no known suffix, or a text suffix, which spreadsheets also give to tables."""
    first = head.lstrip().partition("\n")[0]
    if "".join(head[:200].split()).startswith(('{"', '[{"')):
        return "json" if file_format is None or columns or one_row_a_line(head, named_so=False) else "text"
    if any(plain_name(cell.strip('"')) in columns for cell in re.split("[\t,;|]", first[:1000])):
        return "tsv" if "\t" in first else "csv"
    return "text"


class DataFile:
    """One file of a data source."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        self.path, self.name, self._options = path.absolute(), str(path), options
        self.folder, self._encoding = self.path.parent, options.encoding  # its images' paths start from the folder
        self._raw: IO[bytes] | None = None
        with self._reading():
            status = path.stat()
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def changed(self) -> bool:
        """Whether the file has been written to since it was found."""
        with self._reading():
            status = self.path.stat()
        return (status.st_size, status.st_mtime_ns) != (self.size, self._modified)

    def progress(self) -> int:
        """How many bytes of `size` have been read."""
        return self._raw.tell() if self._raw and not self._raw.closed else self.size

    def rows(self, documents: bool = False) -> Iterator[Row]:
        """The file's rows. `documents` says whether the task takes plain text."""
        for row in self._rows(documents):
            known = self._options.encoding or self._encoding in (None, "utf-8")
            yield row if known else replace(row, detected=self._encoding)

    def _rows(self, documents: bool) -> Iterator[Row]:
        with self._reading(), self.path.open("rb") as raw:
            self._raw = raw
            start = decompressed(raw).read(64)
            raw.seek(0)
            file_format = next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)
            file_format = file_format or format_of(self.path)
            if start.startswith(b"version https://git-lfs"):
                raise InputError(f"{self.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if file_format in ("parquet", "arrow"):
                yield from self._arrow_rows(decompressed(raw), file_format, seekable=start.startswith(b"ARROW1"))
                return
            self._encoding = None if start.startswith(_ARCHIVES) else self._encoding or detect_encoding(self.path)
            if self._encoding is None:
                raise InputError(f"{self.name} is not text, Parquet or Arrow. Save it as JSON Lines or CSV.")
            with self.path.open("rb") as again:
                head = as_text(again, self._encoding).read(_HEAD)
            text = as_text(raw, self._encoding)
            known = known_names(self._options)
            if file_format in (None, "text"):
                # Where it can be a document, a first line that looks like a header is too little to go by.
                file_format = _sniffed(head, file_format, () if documents else known)
            if file_format == "text":
                yield Row(self.name, PlainText(self._blocks(text)))
            elif file_format in ("csv", "tsv"):
                yield from csv_rows(text, head, self.name, "," if file_format == "csv" else "\t", known)
            elif one_row_a_line(head, named_so=file_format == "jsonl"):
                yield from json_lines(text, self.name)
            else:
                yield from json_values(text, self.name, known)

    def _blocks(self, text: IO[str]) -> Iterator[str]:
        line = 1
        with self._reading():
            while block := text.read(_TEXT_BLOCK):
                for offset, part in enumerate(() if block.isascii() else block.split("\n")):
                    try:
                        check_text(part)
                    except BadRow as error:
                        remedy = "Fix it, or name the encoding with --data.encoding."
                        raise InputError(f"{self.name}, line {line + offset}: {error}. {remedy}") from None
                line += block.count("\n")
                yield block

    def _arrow_rows(self, stream: Any, file_format: str, seekable: bool) -> Iterator[Row]:
        import pyarrow as pa

        from treadle.data.readers.arrow_rows import arrow_rows, parquet_rows

        try:
            if stream is not self._raw and (file_format == "parquet" or seekable):
                stream = pa.BufferReader(stream.read())
            if file_format == "parquet":
                yield from parquet_rows(stream, self.name, self._options.skip_bad_rows)
            else:
                yield from arrow_rows(stream, self.name, seekable)
        except pa.ArrowException as error:
            raise InputError(f"{self.name} cannot be read as {file_format.title()}: {error}") from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except EOFError:
            raise InputError(
                f"{self.name} cannot be read: the compressed data ends early. Copy or download the file again."
            ) from None
        except (OSError, UnicodeError, zlib.error) as error:
            raise InputError(f"{self.name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
