"""Shows how far `treadle generate` has come in a file of prompts."""

import logging
import time

from treadle.report.console import LINE_EVERY_SECONDS
from treadle.report.progress import open_bar
from treadle.report.units import duration

logger = logging.getLogger(__name__)


class Progress:
    """Counts replies, in a bar on a terminal or in a notebook, and in a plain line every few seconds anywhere else."""

    def __init__(self, *, done: int, total: int) -> None:
        self._done = done
        self._done_at_start = done
        self._total = total
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._seconds_per_reply: float | None = None
        self._bar = open_bar(total)
        self._show()

    def count_reply(self) -> None:
        self._done += 1
        self._show()

    def end_batch(self) -> None:
        """Measure the speed. Within a batch it would mislead, since all its replies grow together and end late."""
        self._seconds_per_reply = (time.monotonic() - self._start_time) / max(self._done - self._done_at_start, 1)

    def _show(self) -> None:
        position = f"reply {self._done:,}/{self._total:,}"
        status = ""
        if self._seconds_per_reply is not None:
            status = f"{duration(self._seconds_per_reply * (self._total - self._done))} left"
        now = time.monotonic()
        if self._bar:
            self._bar.show(self._done, position=position, status=status)
        elif now - self._last_line_time >= LINE_EVERY_SECONDS:
            self._last_line_time = now
            logger.info("%s", f"{position}  {status}".rstrip())

    def close(self) -> None:
        if self._bar:
            self._bar.close()
