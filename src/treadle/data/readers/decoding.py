"""Decompresses a file and decodes its bytes to text."""

import codecs
import gzip
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, TextIO

from treadle.data.readers.rows import MAX_ROW_CHARACTERS

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, and the skippable frame that pzstd writes first
_BLANK_BYTES = b" \t\n\r\f\v\0,;|"  # white space, the zero bytes of UTF-16, and the separators of a table's empty rows

# A file that starts with this many blocks of ASCII is taken for UTF-8, so that a huge file is not read twice.
_MAX_ASCII_BLOCKS = 4096
_UNICODE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS_ENCODINGS = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258")
_EAST_ASIAN_ENCODINGS = ("cp932", "cp949", "cp950", "gb18030")
_ENCODINGS = _UNICODE_ENCODINGS + _WINDOWS_ENCODINGS + _EAST_ASIAN_ENCODINGS
# This matches the middle of a long run of ASCII, in fours so that UTF-16 and UTF-32 stay aligned without it.
_LONG_ASCII_RUN = re.compile(rb"(?<=[\x01-\x7f]{48})(?:[\x01-\x7f]{4})+(?=[\x01-\x7f]{48})")


def as_text(raw: IO[bytes], encoding: str) -> TextIO:
    """Open the file as text, with no byte-order mark and with a line feed at the end of each line.

    A byte that is not valid in the encoding becomes a lone surrogate, which `check_text` refuses with its row.
    """
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    return io.TextIOWrapper(decompressed(raw), encoding=encoding, errors="surrogateescape")


def decompressed(raw: IO[bytes]) -> IO[bytes]:
    """Return the content of a seekable file. Its first bytes, not its name, decide whether it is compressed."""
    magic = raw.read(4)
    raw.seek(0)
    if magic.startswith(_GZIP_MAGIC):
        blocks = _gzip_blocks(raw)
    elif magic in _ZSTD_MAGICS:
        blocks = _zstd_blocks(raw)
    else:
        return raw
    stream = _BlockStream(_refuse_blank_expansion(blocks))
    return io.BufferedReader(stream, buffer_size=_BLOCK)


def _gzip_blocks(raw: IO[bytes]) -> Iterator[bytes]:
    file = gzip.GzipFile(fileobj=raw)
    while block := file.read(_BLOCK):
        yield block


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


def _refuse_blank_expansion(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the same blocks, but raise `OSError` if a small file expands to gigabytes that hold no rows.

    Blank blocks are held back until something follows them, so the error comes before any time goes into parsing them.
    """
    pending = []
    blank_bytes = 0
    content_bytes = 0
    for block in blocks:
        pending.append(block)
        if block.lstrip(_BLANK_BYTES):
            content_bytes += len(block)
            yield from pending
            pending.clear()
            continue
        blank_bytes += len(block)
        if blank_bytes > max(MAX_ROW_CHARACTERS, content_bytes):
            raise OSError(
                f"it expands to more than {MAX_ROW_CHARACTERS:,} bytes of white space or empty rows. "
                "Remove them, or decompress the file"
            )
    yield from pending


class _BlockStream(io.RawIOBase):
    """A readable file whose bytes come from an iterator of blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if not self._unread:
            self._unread = memoryview(next(self._blocks, b""))
        target = memoryview(buffer)
        size = min(len(target), len(self._unread))
        target[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


def detect_encoding(path: Path) -> str | None:
    """Return the encoding of a text file, or None if the file is not text."""
    sample = _non_ascii_sample(path)
    if _is_mostly_utf8(sample):
        return "utf-8"

    import chardet

    # chardet weighs ASCII as evidence too, and would read a few Russian rows among English ones as cp1252.
    sample = _LONG_ASCII_RUN.sub(b"", sample)
    result = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    return result["encoding"]


def _non_ascii_sample(path: Path) -> bytes:
    """Return two blocks of the file, starting at the first block that is not plain ASCII."""
    with path.open("rb") as raw:
        stream = decompressed(raw)
        for _ in range(_MAX_ASCII_BLOCKS):
            block = stream.read(_BLOCK)
            if not block:
                break
            if not block.isascii() or b"\0" in block:
                return block + stream.read(_BLOCK)
        return stream.read(_BLOCK)


def _is_mostly_utf8(sample: bytes) -> bool:
    """Return whether the sample is UTF-8, even with a few damaged bytes.

    One damaged byte makes chardet rule UTF-8 out, which would garble every good row instead of refusing the bad one.
    """
    # UTF-16 and UTF-32 can be valid UTF-8 as well, but they are full of zero bytes.
    if sample.count(0) > len(sample) // 100 + 2:
        return False
    text = sample.decode("utf-8", errors="ignore")
    invalid_bytes = len(sample) - len(text.encode())
    non_ascii_characters = len(text) - len(text.encode("ascii", errors="ignore"))
    return invalid_bytes <= non_ascii_characters
