"""Lets a run on several ranks survive when one of them runs out of memory.

That rank cannot simply try again, since the others wait for it in the middle of a pass. So it writes a marker file,
whose name gives the step and the micro-batch size, and all ranks start again from the last checkpoint. When they reach
the marked step, they halve the micro-batch. The result therefore does not depend on when that checkpoint was saved.
"""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from treadle.distributed.layout import given_ranks
from treadle.errors import RankOutOfMemory
from treadle.files import write_atomically
from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.report.run_log import console_log
from treadle.tasks.options import RunOptions

logger = logging.getLogger(__name__)

FOLDER = "out-of-memory"  # The marker files are in this folder, inside the run's.

Options = TypeVar("Options", bound=RunOptions)
T = TypeVar("T")


def restarting(start: Callable[[Options], T], options: Options) -> T:
    """Start a run, and start it again whenever one of the ranks that treadle launched has run out of memory."""
    while True:
        try:
            return start(options)
        except RankOutOfMemory as error:
            if given_ranks():  # only their launcher can start them again
                raise
            with console_log(options.log.level):
                logger.warning("A rank ran out of memory. The ranks start again from the last checkpoint.")
            options = replace(options, out=error.folder)


class OutOfMemoryMarks(Callback):
    """Records the step and the micro-batch size at which memory ran out, and lowers the size at that step next time.

    `size` returns the current size of a micro-batch. `shrink` halves that size and returns a description of the new
    one, or returns None if the size cannot be any smaller.
    """

    def __init__(self, size: Callable[[], int], shrink: Callable[[], str | None]) -> None:
        self._size = size
        self._shrink = shrink
        self._too_large: dict[int, int] = {}  # for each marked step, the smallest size that ran out of memory

    def on_start(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._too_large = trainer.ranks.run_on_first(lambda: _marks_in(trainer.folder))
        self._shrink_if_marked()

    def after_step(self, state: State, result: StepResult) -> None:
        self._shrink_if_marked()

    def mark_and_raise(self) -> bool:
        """Write the marker file and raise `RankOutOfMemory`. The engine calls this when a pass runs out of memory.

        If the micro-batch cannot be any smaller, a restart would not help, and this returns False instead.
        """
        trainer = self._trainer
        mark = f"step-{trainer.state.step}-size-{self._size()}"
        smaller = self._shrink()
        if smaller is None:
            return False
        write_atomically(trainer.folder / FOLDER / f"{mark}.rank-{trainer.rank}", "")
        message = f"Rank {trainer.rank} ran out of memory. The same command continues the run with {smaller}."
        raise RankOutOfMemory(message, trainer.folder) from None

    def _shrink_if_marked(self) -> None:
        """Halve the micro-batch until it is below the size that ran out of memory at this step, if any did.

        One halving may not do: the marked size can be lower than the size at the start of its step.
        """
        too_large = self._too_large.get(self._trainer.state.step, math.inf)
        while self._size() >= too_large:
            smaller = self._shrink()
            if smaller is None:
                return
            self._trainer.event("retry", f"Out of memory. Trying again with {smaller}.")


def _marks_in(run: Path) -> dict[int, int]:
    """Return, for each step that has marker files in the run's folder, the smallest size that ran out of memory."""
    smallest: dict[int, int] = {}
    for file in (run / FOLDER).glob("step-*"):
        mark = re.fullmatch(r"step-(?P<step>\d+)-size-(?P<size>\d+)\.rank-\d+", file.name)
        if mark:
            step = int(mark["step"])
            size = int(mark["size"])
            smallest[step] = min(size, smallest.get(step, size))
    return smallest
