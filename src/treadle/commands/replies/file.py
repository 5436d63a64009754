"""Writes the file of `treadle generate --to`, so that a job that was killed can go on, and no other file is lost."""

import glob
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from filelock import FileLock, Timeout

from treadle.commands.json_lines_name import refuse_table_name
from treadle.commands.replies.rows import REPLY_COLUMNS
from treadle.data.formats.generated_rows import is_generated
from treadle.errors import InputError, TreadleError, require
from treadle.files import sync, write_atomically
from treadle.report import jsonl
from treadle.report.jsonl import JsonObject

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    """Describes the work that fills a file. Only the same job may continue from the rows that an earlier start left."""

    checksum: str  # 16 hexadecimal digits, which are part of the unfinished file's name
    settings: dict[str, str]  # all that decides the replies and their rewards, by the flag that sets it
    row_count: int
    rows_per_batch: int


class RepliesFile:
    """Collects a row for every reply in a hidden file beside `path`. `path` itself appears only when it is whole."""

    def __init__(self, path: Path, job: Job) -> None:
        self._path = path
        self._partial = _hidden(path, f"{job.checksum}.partial")
        self._settings_file = _hidden(path, "settings")
        self._require_same_job(job)
        write_atomically(self._settings_file, json.dumps(job.settings, indent=2))
        self.count = _keep_whole_batches(self._partial, job)
        if self.count:
            logger.info("Continuing after the %d replies of an earlier start.", self.count)

    def _require_same_job(self, job: Job) -> None:
        """Refuse to go on if a job with other settings has left replies, which this one could only mix or waste."""
        stored = {}
        if self._settings_file.is_file():
            stored = jsonl.decode(self._settings_file.read_bytes()) or {}
        changed = [flag for flag, value in stored.items() if job.settings.get(flag) != value]
        pattern = _hidden(Path(glob.escape(self._path.name)), "[0-9a-f]" * len(job.checksum) + ".partial")
        for partial in self._path.parent.glob(pattern.name):
            if partial.stat().st_size == 0:
                partial.unlink()
            elif changed or partial != self._partial:
                difference = "other settings"
                if changed:
                    difference = f"another {' and '.join(changed)} (see {self._settings_file})"
                raise InputError(
                    f"--to {self._path} was begun with {difference}, and is not finished. Run that command again to "
                    f"finish it, name another --to, or delete {partial} to start again."
                )

    def add(self, rows: list[JsonObject]) -> None:
        """Append the rows of one batch, and flush them to the disk."""
        self._write(self._partial, rows, mode="a")
        self.count += len(rows)

    def groups(self) -> Iterator[list[JsonObject]]:
        """Yield the rows so far, as a list for each prompt."""
        for _, rows in groupby(jsonl.read(self._partial), key=lambda row: row["prompt_id"]):
            yield list(rows)

    def finish(self, kept_rows: Iterable[JsonObject] | None = None) -> int:
        """Give the file its real name, with all its rows or only with `kept_rows`. Return how many rows it has."""
        whole = self._partial
        count = self.count
        if kept_rows is not None:
            whole = _hidden(self._path, "writing")
            count = self._write(whole, kept_rows, mode="w")
        _require_replaceable(self._path)  # Another file may have taken the name while the replies were sampled.
        whole.replace(self._path)
        self._partial.unlink(missing_ok=True)
        self._settings_file.unlink(missing_ok=True)
        return count

    def _write(self, path: Path, rows: Iterable[JsonObject], *, mode: str) -> int:
        count = 0
        try:
            with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
                for row in rows:
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
                    count += 1
            sync(path)
        except OSError as error:
            message = f"Cannot write {self._path}: {error.strerror}. Fix that, then run the same command."
            raise TreadleError(message) from None
        return count


@contextmanager
def claimed(path: Path, data: object) -> Iterator[None]:
    """Refuse a path that holds anything but earlier replies, and keep other processes from it inside the block.

    `data` is where the prompts come from. If that is a file, it must not be overwritten.
    """
    holds_prompts = isinstance(data, str | Path) and Path(data).expanduser().resolve() == path.resolve()
    require(not holds_prompts, f"--to {path} is the file of prompts. Name another.")
    lock_file = _hidden(path, "lock")
    try:
        _require_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_file).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing --to {path}. Wait for it, or name another file.") from None
    except OSError as error:
        raise InputError(f"--to {path} cannot be written: {error.strerror}.") from None
    with lock:
        try:
            yield
        finally:
            lock_file.unlink(missing_ok=True)


def _hidden(path: Path, suffix: str) -> Path:
    return path.parent / f".{path.name}.{suffix}"


def _require_replaceable(path: Path) -> None:
    require(not path.is_dir(), f"--to {path} is a folder. Name a file, such as replies.jsonl.")
    require(
        not path.exists() or _is_empty_or_replies(path),
        f"--to {path} holds something other than earlier replies, and will not be overwritten.",
    )
    refuse_table_name(path)


def _is_empty_or_replies(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    first_row = next(jsonl.read(path), {})
    return first_row.keys() >= REPLY_COLUMNS or is_generated(first_row)


def _keep_whole_batches(path: Path, job: Job) -> int:
    """Create the file if it is missing, cut off a batch that a kill has torn, and return how many rows are left.

    A reply may depend on the rest of its batch by rounding, and a reward in any way. So no batch is done in two parts.
    """
    kept_rows = 0
    kept_bytes = 0
    with path.open("ab+") as file:
        file.seek(0)
        for count, line in enumerate(file, start=1):
            ends_a_batch = count % job.rows_per_batch == 0 or count == job.row_count
            if ends_a_batch and line.endswith(b"\n"):
                kept_rows = count
                kept_bytes = file.tell()
        file.truncate(kept_bytes)
    return kept_rows
