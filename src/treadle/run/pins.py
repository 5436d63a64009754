"""Keeps the choices that a language run makes for itself, and not by a flag, so that a resume makes the same ones.

Each checkpoint stores these *pinned* values, and a resume finds them in `Run.pinned`.
"""

import logging
from dataclasses import dataclass
from typing import Any

from treadle.model.cpu.kernels.probe import kernels_work
from treadle.model.forward.micro_batcher import MicroBatcher
from treadle.model.loading.source import ModelSource
from treadle.run import base_model, corrected_data
from treadle.run.given_up import GivenUpCode
from treadle.run.lifecycle import Run
from treadle.tasks.context import Context
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingBudget:
    """The number of tokens in a micro-batch that a start of a run begins with."""

    tokens: int | None  # None leaves the choice to `load_models`, which suits it to the device.
    flag: int | None  # This is the value of `--micro_batch_tokens` that `tokens` came from.


def starting_budget(run: Run, task: Task[LanguageOptions]) -> StartingBudget:
    """Return the budget that the run last had, unless the hardware or `--micro_batch_tokens` has changed since.

    That budget may be below the flag's value, because it is halved whenever memory runs out.
    """
    flag = task.options.micro_batch_tokens
    pinned_flag, pinned_tokens = run.pinned.get("micro_batch_tokens", (None, None))
    flag_has_changed = flag is not None and flag != pinned_flag
    hardware_has_changed = run.pinned.get("hardware") != _describe_hardware(task.context)
    if flag_has_changed or hardware_has_changed:
        return StartingBudget(tokens=flag, flag=flag)
    return StartingBudget(tokens=pinned_tokens, flag=pinned_flag)


class Pins:
    """Collects the values that each checkpoint of a language run pins. Every rank must build one."""

    def __init__(
        self,
        run: Run,
        task: Task[LanguageOptions],
        source: ModelSource,
        batcher: MicroBatcher,
        *,
        budget_flag: int | None,
    ) -> None:
        self._run = run
        self._batcher = batcher
        self._budget_flag = budget_flag
        self._commits = task.context.commits
        self._document_end = task.context.corpus.trained_document_end
        self._origin = base_model.pin(task.options, source, run)
        self._hardware = _describe_hardware(task.context)
        self._uses_kernels = _uses_cpu_kernels(task.context)
        self._warn_if_kernel_use_has_changed()
        self.given_up = GivenUpCode(batcher, run.pinned, self._hardware, task.options.compile)

    def values(self) -> dict[str, Any]:
        """Return the values to pin, as they are now."""
        return {
            "origin": self._origin,
            "hardware": self._hardware,
            "kernels": self._uses_kernels,
            "commits": self._commits,
            "document_end": self._document_end,  # An export must stop at this token.
            **corrected_data.pin(self._run),
            **self.given_up.pin(),
            "micro_batch_tokens": [self._budget_flag, self._batcher.budget],
        }

    def _warn_if_kernel_use_has_changed(self) -> None:
        """Warn if a resume on the same hardware gains or loses the CPU kernels, as when the compiler is missing."""
        pinned = self._run.pinned
        if pinned.get("hardware") != self._hardware or pinned["kernels"] in (None, self._uses_kernels):
            return
        before = "with" if pinned["kernels"] else "without"
        now = "with" if self._uses_kernels else "without"
        logger.warning(
            "This run was saved %s treadle's CPU kernels, and goes on %s them. It will differ by rounding from a run "
            "left alone.",
            before,
            now,
        )


def _describe_hardware(context: Context) -> str:
    return f"{context.device.type} {context.mesh.layout}"


def _uses_cpu_kernels(context: Context) -> bool:
    """Return whether every rank computes with treadle's C++ kernels. Every rank must call this."""
    if context.device.type != "cpu":
        return False
    return all(context.mesh.ranks.gather(kernels_work()))
