"""Sends the "treadle" logger's messages to stderr and to the run's run.log, with secrets masked."""

import json
import logging
import platform
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from logging.handlers import RotatingFileHandler
from pathlib import Path

import yaml

from treadle.report.jsonl import JsonObject
from treadle.report.secrets import redact, secrets_in
from treadle.terminal import printable

logger = logging.getLogger("treadle")

MAX_BYTES = 10 * 2**20
BACKUPS = 3
PACKAGES = ("treadle", "torch", "transformers", "tokenizers", "peft", "datasets", "safetensors", "numpy")


@contextmanager
def console_log(level: str = "info") -> Iterator[None]:
    """Print messages of `level` and above. When nested, the innermost level holds and each message prints once."""
    console = _find_console() or _ConsoleHandler()
    outer_level = console.printed_level
    outer_propagate = logger.propagate
    console.printed_level = _level_number(level)
    # An application's own console handler would print everything a second time, unmasked.
    if _root_logger_prints():
        logger.propagate = False
    try:
        with _attached(console, level):
            yield
    finally:
        console.printed_level = outer_level
        logger.propagate = outer_propagate


@contextmanager
def run_log(folder: str | Path, settings: JsonObject, level: str = "info") -> Iterator[None]:
    """Append to `folder`/run.log: versions and settings, the messages printed so far, then each new message."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    file = _RunLogHandler(Path(folder) / "run.log", settings)
    file.setLevel(min(_level_number(level), logging.INFO))
    console = _find_console()
    if console:
        console.setFormatter(_MaskingFormatter("%(message)s", secrets_in(settings)))
        for record in console.early_records:
            if record.levelno >= file.level:
                file.handle(record)
        console.early_records.clear()
    try:
        with _attached(file, level):
            yield
    finally:
        with suppress(OSError):  # a full disk has been reported already
            file.close()


def _level_number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]


def _find_console() -> "_ConsoleHandler | None":
    """Return the handler of the `console_log` block that is open, if one is."""
    for handler in logger.handlers:
        if isinstance(handler, _ConsoleHandler):
            return handler
    return None


def _root_logger_prints() -> bool:
    """Return whether the application has given the root logger a handler that writes to the console."""
    for handler in logging.root.handlers:
        stream = getattr(handler, "stream", None)
        if stream in (sys.stderr, sys.stdout):
            return True
    return False


@contextmanager
def _attached(handler: logging.Handler, level: str) -> Iterator[None]:
    """Send the logger's messages to `handler` inside this block, down to `level` or info, whichever is lower."""
    already_attached = handler in logger.handlers
    outer_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(_level_number(level), logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        logger.setLevel(outer_level)
        if not already_attached:
            logger.removeHandler(handler)


class _MaskingFormatter(logging.Formatter):
    """Masks secrets and escape codes in the finished text, so that arguments and tracebacks are covered too."""

    def __init__(self, layout: str, secrets: Iterable[str] = ()) -> None:
        super().__init__(layout, datefmt="%Y-%m-%d %H:%M:%S")
        self.secrets = list(secrets)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        return printable(redact(text, known=self.secrets))


class _ConsoleHandler(logging.Handler):
    """Prints messages to stderr, and keeps those that come before run.log is open, so that it can have them too."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_MaskingFormatter("%(message)s"))
        self.printed_level = logging.INFO
        self.early_records: deque[logging.LogRecord] = deque(maxlen=1000)

    def emit(self, record: logging.LogRecord) -> None:
        run_log_is_open = any(isinstance(handler, _RunLogHandler) for handler in logger.handlers)
        if not run_log_is_open:
            self.early_records.append(record)
        if record.levelno < self.printed_level or getattr(record, "file_only", False):
            return
        prefix = ""
        if record.levelno >= logging.WARNING:
            label = getattr(record, "label", record.levelname.lower())
            prefix = f"{label}: "
        try:
            # sys.stderr is looked up each time, because the progress bar swaps it for a stream that prints above it.
            sys.stderr.write(f"{prefix}{self.format(record)}\n")
            sys.stderr.flush()
        except OSError:  # a closed terminal or pipe is no reason to lose the run
            pass
        except Exception:
            self.handleError(record)


class _RunLogHandler(RotatingFileHandler):
    """Writes run.log. Each start, and each file after a rotation, begins with the versions and the settings."""

    def __init__(self, path: Path, settings: Mapping[str, object]) -> None:
        super().__init__(path, maxBytes=MAX_BYTES, backupCount=BACKUPS, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(_MaskingFormatter("%(asctime)s %(levelname)-7s %(message)s", secrets_in(settings)))
        self.header = _header(settings)
        self.reported_write_error = False
        self._write_header()

    def doRollover(self) -> None:
        super().doRollover()
        self._write_header()

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self.reported_write_error:
            self.reported_write_error = True
            print(f"warning: cannot write {printable(self.baseFilename)}: {error.strerror}.", file=sys.stderr)

    def _write_header(self) -> None:
        assert self.stream
        with suppress(OSError):  # the next message reports it
            self.stream.write(self.header)
            self.stream.flush()


def _header(settings: Mapping[str, object]) -> str:
    """Return a comment line of versions, followed by the settings as YAML with their secrets masked."""
    json_settings = json.loads(json.dumps(settings, default=str))
    settings_yaml = yaml.safe_dump({"settings": redact(json_settings)}, sort_keys=False, allow_unicode=True)
    return f"# {_versions()}\n{settings_yaml}"


def _versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{', '.join(versions)} on {platform.system()} {platform.machine()}"
