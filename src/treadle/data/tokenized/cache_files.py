"""Handles the token cache's files: checksums find a damaged entry, and eviction bounds the cache's size.

An entry is the folder `tokens/KEY` under the cache's root. It has a file for each column of its table, and about.json.
"""

import hashlib
import json
import logging
import mmap
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from treadle.data.findings import Findings
from treadle.data.tokenized.table import COLUMNS, ColumnBytes, TableSummary

logger = logging.getLogger(__name__)

# This file is written last, so an entry that has it was once complete. Its time is that of the entry's last use.
_ABOUT = "about.json"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.partial)?")
_SHA256_HEX_LENGTH = 64
_REMEMBER_FROM_BYTES = 1 << 22  # smaller files are hashed at every start
_REMEMBER_SECONDS = 90 * 24 * 3600
_CLOCK_TICK_SECONDS = 2  # the coarsest clock of a common file system


class DamagedEntry(Exception):
    """A file of a cache entry is not as it was written. The message is the file's name."""


@dataclass(frozen=True)
class CacheEntry:
    """The content of a complete entry whose checksums hold."""

    buffers: dict[str, ColumnBytes]  # each column's file, mapped into memory
    summary: TableSummary
    findings: Findings
    shard_names: list[str]  # as they were when the entry was built


@dataclass(frozen=True, order=True)
class _EntryUsage:
    """When an entry was last used, and its size in bytes. The entry that was used longest ago sorts first."""

    last_used_ns: int
    folder: Path
    size: int


def file_digest(path: Path, root: Path, *, just_written: bool = False) -> str:
    """Return the digest of a file's content. That of a large file is remembered under `root` until it is touched."""
    status = path.stat()
    stamp = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = root / "digests" / hashlib.sha256(repr(stamp).encode()).hexdigest()[:32]
    with suppress(OSError, UnicodeError):
        remembered = memo.read_text()
        if len(remembered) == _SHA256_HEX_LENGTH:
            return remembered
    # If another process has only just changed the file, it may do so again in the same tick and leave the same stamp.
    can_trust_stamp = just_written or time.time() - status.st_ctime > _CLOCK_TICK_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if can_trust_stamp and status.st_size >= _REMEMBER_FROM_BYTES:
        with suppress(OSError):  # a cache that is read-only still serves what it has
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest


def complete_entry(folder: Path, summary: TableSummary, *, findings: Findings, shard_names: list[str]) -> None:
    """Complete an entry whose columns are written, by adding about.json with checksums of itself and the columns."""
    about = {
        "digest": summary.digest,
        "longest": summary.longest,
        "findings": asdict(findings),
        "names": shard_names,
        "files": {name: file_digest(folder / name, _root_of(folder), just_written=True) for name in COLUMNS},
    }
    scratch = folder / f"{_ABOUT}.partial"
    scratch.write_text(json.dumps([_checksum(about), about]))
    scratch.replace(folder / _ABOUT)


def open_entry(folder: Path) -> CacheEntry | None:
    """Check and map the entry in this folder. Return None if it is not complete, or raise `DamagedEntry`."""
    name = _ABOUT  # of the file that is being read
    try:
        checksum, about = json.loads((folder / name).read_text())
        if checksum != _checksum(about):
            raise DamagedEntry(name)
        for name in COLUMNS:
            if file_digest(folder / name, _root_of(folder)) != about["files"][name]:
                raise DamagedEntry(name)
        buffers = {column: _map_file(folder / column) for column in COLUMNS}
    except (FileNotFoundError, ValueError, TypeError):
        if not (folder / _ABOUT).exists():
            return None
        raise DamagedEntry(name) from None
    with suppress(OSError):
        os.utime(folder / _ABOUT)
    summary = TableSummary(digest=about["digest"], longest=about["longest"])
    return CacheEntry(buffers, summary, findings=Findings(**about["findings"]), shard_names=about["names"])


def evict(root: Path, *, max_bytes: float) -> None:
    """Delete the entries that were used longest ago until at most `max_bytes` are left, but none that is in use."""
    entries = _list_entries(root)
    total = sum(entry.size for entry in entries)
    freed = 0
    for entry in sorted(entries):
        if total - freed <= max_bytes:
            break
        was_deleted = _delete_if_unused(entry.folder)
        if was_deleted:
            freed += entry.size
    if freed:
        logger.info("Deleted %.3g GB of older entries from the token cache, to keep to --data.cache_gb.", freed / 1e9)
    _forget_old_digests(root)


def _list_entries(root: Path) -> list[_EntryUsage]:
    """Return the cache's entries. One that is not complete counts as the oldest."""
    entries = []
    for folder in (root / "tokens").iterdir():
        if not _ENTRY_NAME.fullmatch(folder.name):
            continue
        with suppress(OSError):  # another run may be deleting it
            about = folder / _ABOUT
            last_used_ns = about.stat().st_mtime_ns if about.exists() else 0
            size = sum(file.stat().st_size for file in folder.iterdir())
            entries.append(_EntryUsage(last_used_ns=last_used_ns, folder=folder, size=size))
    return entries


def _forget_old_digests(root: Path) -> None:
    for memo in root.glob("digests/" + "[0-9a-f]" * 32):
        with suppress(OSError):
            if time.time() - memo.stat().st_mtime > _REMEMBER_SECONDS:
                memo.unlink()


def _root_of(entry_folder: Path) -> Path:
    return entry_folder.parent.parent


def _checksum(about: object) -> str:
    return hashlib.sha256(json.dumps(about).encode()).hexdigest()


def _map_file(path: Path) -> ColumnBytes:
    """Map a file into memory, and hold a shared lock on it that keeps other runs from evicting its entry."""
    with path.open("rb") as file:
        with suppress(OSError):  # where the file system has no locks, `_delete_if_unused` gets none either
            _lock(file, shared=True)  # the map keeps the descriptor, and so the lock
        if path.stat().st_size == 0:  # an empty file cannot be mapped
            return b""
        return mmap.mmap(file.fileno(), length=0, access=mmap.ACCESS_READ)


def _delete_if_unused(folder: Path) -> bool:
    """Delete an entry unless a run is building it or has it mapped, and return whether it was deleted."""
    try:
        with FileLock(folder.with_suffix(".lock"), timeout=0), (folder / "samples").open("ab") as file:
            _lock(file, shared=False)
            (folder / _ABOUT).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
    except OSError:
        return False
    return True


def _lock(file: IO[bytes], *, shared: bool) -> None:
    """Lock a file without waiting, or raise `OSError`. Windows needs no lock, as it never deletes a mapped file."""
    if sys.platform != "win32":
        import fcntl

        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(file, mode | fcntl.LOCK_NB)
