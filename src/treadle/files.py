"""Locates treadle's cache folder, and writes files so that a crash leaves either the old content or the new."""

import os
from pathlib import Path

from treadle.errors import TreadleError


def cache_folder() -> Path:
    """Return treadle's folder in the user's cache folder."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache) / "treadle"


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of names, are on the disk."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Write the text to a scratch file, and then rename that to `path`, so that no reader sees half of it."""
    scratch = path.with_name(f".{path.name}.writing")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(text, encoding="utf-8")
        sync(scratch)
        scratch.replace(path)
    except OSError as error:
        raise TreadleError(f"Cannot write {path}: {error.strerror}. Fix that, then run the same command.") from None
