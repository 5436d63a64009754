"""Decompresses a file and decodes its bytes to text."""

import codecs
import gzip
import io
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

from treadle.data.readers.rows import MAX_ROW_CHARACTERS

_BLOCK = 1 << 16
_BLANK = b" \t\n\r\f\v\0,;|"  # with the separators of a table's empty rows, and the zero bytes of UTF-16
_ASCII_BLOCKS = 4096  # past this much plain ASCII a file is taken for UTF-8, so that a huge one is not read twice
_UNICODE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ENCODINGS = (*_UNICODE, *(f"cp{page}" for page in range(1250, 1259)), "cp932", "cp949", "cp950", "gb18030")
# The middle of a long run of ASCII, which would drown a few foreign words. Fours keep UTF-16 and UTF-32 aligned.
_ASCII_FILLER = re.compile(rb"(?<=[\x01-\x7f]{48})(?:[\x01-\x7f]{4})+(?=[\x01-\x7f]{48})")


class _BlockStream(io.RawIOBase):
    """A readable file made of an iterator's blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _zstd_blocks(raw: IO[bytes]) -> Iterator[bytes]:
    """Yield the content of a zstd file. Damage raises `OSError` or `EOFError`, as it does with gzip."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # The default window is too small for files that were written with `zstd --long=31`.
    file = zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    try:
        while block := file.read(_BLOCK):
            yield block
    except zstd.ZstdError as error:
        raise OSError(str(error)) from None


def _unless_mostly_blank(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The same blocks, or an error if a small file expands to gigabytes that hold no rows.

    Blank blocks are held back until something follows them, so the error comes before any time goes into parsing them.
    """
    held, blank, other = [], 0, 0
    for block in blocks:
        held.append(block)
        if block.lstrip(_BLANK):
            other += len(block)
            yield from held
            held.clear()
        elif (blank := blank + len(block)) > max(MAX_ROW_CHARACTERS, other):
            raise OSError(
                f"it expands to more than {MAX_ROW_CHARACTERS:,} bytes of white space or empty rows. "
                "Remove them, or decompress the file"
            )
    yield from held


def decompressed(raw: IO[bytes]) -> Any:
    """The content of a seekable file, whatever its name says about compression."""
    magic = raw.read(4)
    raw.seek(0)
    if magic[:2] == b"\x1f\x8b":
        blocks: Iterator[bytes] = iter(partial(gzip.GzipFile(fileobj=raw).read, _BLOCK), b"")
    elif magic in (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"):
        blocks = _zstd_blocks(raw)
    else:
        return raw
    return io.BufferedReader(_BlockStream(_unless_mostly_blank(blocks)), _BLOCK)


def detect_encoding(path: Path) -> str | None:
    """The encoding of a text file, or None if it is not text."""
    with path.open("rb") as raw:
        stream = decompressed(raw)
        blocks = islice(iter(lambda: stream.read(_BLOCK), b""), _ASCII_BLOCKS)
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"") + stream.read(_BLOCK)
    if _is_utf8(sample):
        return "utf-8"
    import chardet

    return chardet.detect(_ASCII_FILLER.sub(b"", sample), include_encodings=_ENCODINGS, compat_names=False)["encoding"]


def _is_utf8(sample: bytes) -> bool:
    """Damaged UTF-8 counts, so that its bad rows are refused one by one and the others are not garbled."""
    text = codecs.getincrementaldecoder("utf-8")("ignore").decode(sample)
    invalid, non_ascii = len(sample) - len(text.encode()), len(text) - len(text.encode("ascii", "ignore"))
    return invalid <= non_ascii and sample.count(0) <= len(sample) // 100 + 2


def as_text(raw: IO[bytes], encoding: str) -> TextIO:
    """The file's text, with no byte-order mark and every line ending in a line feed."""
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    return io.TextIOWrapper(decompressed(raw), encoding=encoding, errors="surrogateescape")
