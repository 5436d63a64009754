"""Remembers where each of a run's images is, by its key, and reads it from there when it is needed."""

import base64
import os
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from PIL import Image

from treadle.data.images.decoding import decode, download, embedded_bytes, resized
from treadle.data.images.keys import key_of
from treadle.data.images.request import ImageRequest
from treadle.data.options import DEFAULT_MAX_PIXELS
from treadle.data.readers.rows import BadRow
from treadle.errors import InputError, require

FileStamps = dict[str, list[int] | None]  # each file's `stamp_of`, by its path


@dataclass(frozen=True)
class KnownImage:
    """An image that has been checked. The token cache stores these fields in this order."""

    key: int
    size: tuple[int, int]  # its width and height once it is turned upright
    where: str  # the first row that has it
    path: str | None  # None if it has no file of its own


@dataclass(frozen=True)
class _ImageFile:
    """The bytes of an image, and where they came from."""

    data: bytes
    name: str  # what an error calls the image
    path: str | None = None


def stamp_of(path: str) -> list[int] | None:
    """Return a file's size and times, which change whenever its content does, or None if there is no such file."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class ImageStore:
    """The images of a run, none of which stays in memory.

    An image without a file of its own, such as bytes in a row or a download, is kept in the *spool*. That is one
    temporary file, which ends with the process.
    """

    def __init__(self, max_pixels: int = DEFAULT_MAX_PIXELS, fetch: bool = False) -> None:
        """Make an empty store. With `fetch`, an image that is given as a web address is downloaded."""
        self.known: dict[int, KnownImage] = {}
        self._max_pixels = max_pixels
        self._fetch = fetch
        self._spool: IO[bytes] | None = None
        self._spooled: dict[int, range] = {}  # the bytes of the spool that each image takes, by its key

    def add(self, given: object, where: str, folder: Path = Path(), stamps: FileStamps | None = None) -> KnownImage:
        """Check an image in any form that a row may give, and remember it. A relative path starts at `folder`.

        The image's file is entered in `stamps` even if it is missing, so that the token cache notices when it appears.
        """
        request = given if isinstance(given, ImageRequest) else ImageRequest(given)
        file = self._load(request, folder, stamps)
        data = resized(file.data, request, name=file.name, max_pixels=self._max_pixels)
        if data is not file.data:
            file = _ImageFile(data, name=file.name)
        key = key_of(file.data)
        if key not in self.known:
            size = decode(file.data, file.name, self._max_pixels, must_be_still=request.must_be_still).size
            self.known[key] = KnownImage(key=key, size=size, where=where, path=file.path)
        image = self.known[key]
        if image.path is None and key not in self._spooled:
            self._write_to_spool(key, file.data)
        return image

    def add_checked(self, images: Iterable[KnownImage]) -> None:
        """Remember images that were checked when the token cache was built, without reading them again."""
        for image in images:
            self.known.setdefault(image.key, image)

    def size_of(self, key: int) -> tuple[int, int]:
        """Return an image's width and height."""
        return self._find(key).size

    def picture(self, key: int) -> Image.Image:
        """Read and decode an image, and refuse it if its file has changed since it was added."""
        image = self._find(key)
        try:
            if image.path is None:
                return decode(self._read_from_spool(key), "an image", self._max_pixels)
            data = _read_file(image.path)
            if key_of(data) != key:
                raise BadRow(f"the image {image.path} has changed since the run started")
            return decode(data, f"the image {image.path}", self._max_pixels)
        except BadRow as error:
            raise InputError(f"{image.where}: {error}. Put it back as it was, then run the same command.") from None

    def address(self, key: int) -> str:
        """Return how a row in any folder can give this image: by its absolute path, or else as a data URL."""
        path = self._find(key).path
        if path is not None:
            return path
        return "data:application/octet-stream;base64," + base64.b64encode(self._read_from_spool(key)).decode()

    def _find(self, key: int) -> KnownImage:
        require(key in self.known, "A sample has an image that is not in the data. Pass the data that it came from.")
        return self.known[key]

    def _load(self, request: ImageRequest, folder: Path, stamps: FileStamps | None) -> _ImageFile:
        """Return the file of an image that stands in the row, on the web or on the disk."""
        given = request.source
        data = embedded_bytes(given)
        if data is not None:
            return _ImageFile(data, name="an image")
        if not isinstance(given, str | os.PathLike) or not str(given).strip():
            raise BadRow(f"an image is {repr(given)[:60]}, and not a path, a data URL or bytes")

        location = str(given)
        if location.lower().startswith(("http://", "https://")):
            name = f"the image {location[:200]}"
            if not self._fetch:
                raise BadRow(f"{name} is on the web", "Save it, or pass --data.fetch_images true.")
            return _ImageFile(download(location), name=name)

        relative_path = Path(location.strip().removeprefix("file://")).expanduser()
        candidates = [str(folder.absolute() / relative_path)]
        if request.tries_working_folder:
            # This path stays relative, so that the token cache notices when a run starts in another folder.
            candidates.append(str(relative_path))
        path = _first_existing(candidates, stamps)
        return _ImageFile(_read_file(path), name=f"the image {path}", path=path)

    def _write_to_spool(self, key: int, data: bytes) -> None:
        if self._spool is None:
            self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        start = self._spool.tell()
        self._spooled[key] = range(start, start + len(data))
        self._spool.write(data)

    def _read_from_spool(self, key: int) -> bytes:
        assert self._spool is not None
        extent = self._spooled[key]
        return os.pread(self._spool.fileno(), len(extent), extent.start)  # this moves no position, so threads may share


def _first_existing(candidates: list[str], stamps: FileStamps | None) -> str:
    """Return the absolute path of the first candidate that exists, or else of the first. Stamp each that is tried."""
    for candidate in candidates:
        stamp = stamp_of(candidate)
        if stamps is not None:
            stamps[candidate] = stamp
        if stamp is not None:
            return str(Path(candidate).absolute())
    return candidates[0]


def _read_file(path: str) -> bytes:
    file = Path(path)
    try:
        if file.exists() and not file.is_file():
            raise BadRow(f"the image {path} is not a file")
        return file.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        remedy = "Fix the path, name its starting folder with --data.image_root, or pass --data.skip_bad_rows true."
        raise BadRow(f"the image {path[:300]} cannot be read: {cause}", remedy) from None
