"""Runs a trial, which is the user's run cut down to a few steps on a few examples, in a folder of its own."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from treadle.commands.verify.observer import Kill, Observation, Observer
from treadle.distributed.launch import launch
from treadle.distributed.layout import Layout, choose_layout
from treadle.distributed.pickling import main_script_hidden
from treadle.engine.hardware import choose_device, choose_dtype, full_precision
from treadle.errors import TreadleError
from treadle.loop.callback import Callback
from treadle.loop.options import SaveOptions
from treadle.model.objective import Objective
from treadle.run.flag_effects import without_unused_flags
from treadle.run.language import train
from treadle.tasks.options import LanguageOptions


@dataclass(frozen=True)
class ObservedRun:
    """The folder of a trial that has been run, and the record of its observed step."""

    folder: Path
    step: Observation


@dataclass(frozen=True)
class Trial:
    """The options that `shortened` returns, with any custom objective, and the ways to run them."""

    options: LanguageOptions
    objective: Objective | None = None

    @property
    def device(self) -> torch.device:
        return choose_device(self.options.device)

    @property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.options.precision, self.device)

    @property
    def layout(self) -> Layout:
        return choose_layout(self.options.parallel, self.device, why_model_refuses=lambda layout: None)

    @property
    def is_one_process(self) -> bool:
        """Return whether the run uses no kind of parallelism, and does not offload its weights either."""
        return self.layout == Layout()

    @property
    def observed_step(self) -> int:
        """Return the step whose batch and gradients are recorded, which is the one before the last."""
        assert self.options.steps is not None
        return self.options.steps - 1

    def changed(self, **options: Any) -> "Trial":
        """Return a trial with these options in place of its own."""
        return replace(self, options=replace(self.options, **options))

    def observe(self, folder: Path) -> ObservedRun:
        """Run the trial in a new folder, and record the observed step."""
        folder.mkdir(parents=True)
        run_folder = folder / "run"
        self._train(replace(self.options, out=run_folder), [Observer(self.observed_step, folder=folder)])
        return ObservedRun(folder=run_folder, step=Observation.read(folder))

    def kill_and_resume(self, folder: Path) -> None:
        """Save after the observed step, lose the next step to SIGKILL, and run the same options again."""
        step = self.observed_step
        options = replace(self.options, out=folder, save=SaveOptions(every_steps=step, background=False))
        # The observer records nothing here. It only turns dropout off in the same step as in the run left alone.
        try:
            self._train(options, [Observer(step, folder=None), Kill(step + 1)], needs_own_process=True)
        except TreadleError as error:
            if "SIGKILL" not in str(error):
                raise
        self._train(options, [Observer(step, folder=None)])

    def _train(
        self, options: LanguageOptions, callbacks: Sequence[Callback], *, needs_own_process: bool = False
    ) -> None:
        """Train in this process, unless the run has several ranks or `needs_own_process` is set."""
        options = without_unused_flags(options)  # A trial has no evaluation, and may have no server or other rank.
        # A new process must have as many threads as this one, or its sums would be rounded differently.
        threads = torch.get_num_threads() if self.is_one_process else None
        work = partial(_train_without_tf32, options, objective=self.objective, callbacks=callbacks, threads=threads)
        gc.collect()  # an earlier run's models lie in reference cycles
        torch.cuda.empty_cache()
        if self.is_one_process and not needs_own_process:
            work()
            return
        # The launcher forks from a server that has never touched CUDA. A single process needs no NCCL.
        backend_device = "cpu" if self.is_one_process else self.device.type
        with main_script_hidden():
            launch(size=self.layout.size, device=backend_device, timeout=options.parallel.timeout, work=work)


def _train_without_tf32(
    options: LanguageOptions, *, objective: Objective | None, callbacks: Sequence[Callback], threads: int | None
) -> None:
    if threads:
        torch.set_num_threads(threads)
    with full_precision():
        train(options, objective=objective, callbacks=callbacks)
