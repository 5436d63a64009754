"""Defines what TensorBoard and W&B have in common: they copy metrics.jsonl, and a failure loses only the copy."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from treadle.loop.callback import Callback, Outcome
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.report import jsonl
from treadle.report.jsonl import JsonObject

logger = logging.getLogger(__name__)


class Tracker(Callback, ABC):
    """A callback that copies the metrics to an experiment tracker, and turns itself off if the tracker fails.

    It must come after `MetricsFile` among the callbacks, because that one truncates metrics.jsonl to the checkpoint.
    """

    name: str  # as messages spell it
    working = False  # true from `on_start` until the first failure

    @abstractmethod
    def open(self, folder: Path) -> None:
        """Start the tracker, and send it the rows of `folder`'s metrics.jsonl that it lacks."""

    @abstractmethod
    def write(self, row: JsonObject) -> None:
        """Send one row of metrics to the tracker."""

    @abstractmethod
    def close(self, outcome: Outcome) -> None:
        """Finish the tracker's run. This is called after a failure too, even one in `open`."""

    def on_start(self, trainer: Trainer) -> None:
        self.working = True
        with self.guarded():
            self.open(trainer.folder)

    def on_row(self, row: JsonObject) -> None:
        if self.working:
            with self.guarded():
                self.write(jsonl.plain(row))

    def on_end(self, state: State, outcome: Outcome) -> None:
        if self.working:
            with self.guarded():
                self.close(outcome)
        else:
            with suppress(Exception):  # the user has been warned of the first failure
                self.close(outcome)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn any error inside this block into a warning, and stop using the tracker."""
        try:
            yield
        except Exception as error:
            self.working = False
            cause = f"{self.name} failed ({type(error).__name__}: {error})"
            logger.warning("%s. Training goes on without it, and metrics.jsonl has every row.", cause)
            logger.debug("Where %s failed:", self.name, exc_info=True)
