"""Notices a request to save and stop: SIGTERM, SIGINT, SIGHUP, or a file named STOP in the run's folder."""

import logging
import signal
from contextlib import AbstractContextManager
from pathlib import Path

from treadle.errors import Stopped
from treadle.signals import stop_signals_to

STOP_FILE = "STOP"

logger = logging.getLogger(__name__)


class StopRequest:
    """Knows whether this process has been asked to stop the run in `folder`, and by what."""

    def __init__(self, folder: Path) -> None:
        self.signal: signal.Signals | None = None
        self._file = folder / STOP_FILE
        # The file is the user's, so it is never deleted. One that was there before this start has had its effect.
        self._stamp_at_start = self._file_stamp()

    @property
    def reason(self) -> str | None:
        """What asked for the stop, in words for a message, or None if nothing has."""
        if self.signal is not None:
            return self.signal.name
        stamp = self._file_stamp()
        if stamp is None or stamp == self._stamp_at_start:
            return None
        return f"the {STOP_FILE} file"

    def check(self) -> None:
        """Raise `Stopped` if a stop was requested. Long work within a step calls this now and then."""
        if self.reason:
            raise Stopped

    def listening(self) -> AbstractContextManager[None]:
        """Return a context within which a stop signal only sets a flag, so that it never interrupts an update."""
        return stop_signals_to(self._handle_signal)

    def _handle_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self.signal == signal.SIGINT:  # this is the second Ctrl-C
            raise KeyboardInterrupt
        self.signal = signal.Signals(number)
        if number == signal.SIGINT:
            logger.warning("Saving and stopping. Press Ctrl-C again to stop at once, without saving.")

    def _file_stamp(self) -> tuple[int, int] | None:
        """Return the stop file's inode and time of modification, or None if there is no such file."""
        try:
            status = self._file.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns
