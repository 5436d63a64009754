"""A trial: the user's run, cut down to a few steps on a few examples, in a folder of its own."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from treadle.commands.verify.observer import Kill, Observation, Observer
from treadle.distributed.launch import launch
from treadle.distributed.layout import Layout, choose_layout
from treadle.engine.hardware import choose_device, choose_dtype, full_precision
from treadle.errors import TreadleError
from treadle.loop.callback import Callback
from treadle.loop.options import SaveOptions
from treadle.model.objective import Objective
from treadle.run.language import train
from treadle.tasks.options import LanguageOptions


@dataclass(frozen=True)
class ObservedRun:
    """What a trial run left."""

    folder: Path
    step: Observation


@dataclass(frozen=True)
class Trial:
    """Options from `shortened`, and the ways to run them. The step before the last is the one that is observed."""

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
        return choose_layout(self.options.parallel, self.device, lambda layout: None)

    @property
    def observed_step(self) -> int:
        assert self.options.steps is not None
        return self.options.steps - 1

    def changed(self, **options: Any) -> "Trial":
        return replace(self, options=replace(self.options, **options))

    def observe(self, folder: Path) -> ObservedRun:
        """Run it in a new folder, and record the observed step."""
        folder.mkdir(parents=True)
        self._train(replace(self.options, out=folder / "run"), [Observer(self.observed_step, folder)])
        return ObservedRun(folder / "run", Observation.read(folder))

    def kill_and_resume(self, folder: Path) -> None:
        """Save after the observed step, lose the next one to SIGKILL, and run the same options again."""
        step = self.observed_step
        options = replace(self.options, out=folder, save=SaveOptions(every_steps=step, background=False))
        try:
            self._train(options, [Observer(step, None), Kill(step + 1)], apart=True)
        except TreadleError as error:
            if "SIGKILL" not in str(error):
                raise
        self._train(options, [Observer(step, None)])

    def _train(self, options: LanguageOptions, callbacks: Sequence[Callback], *, apart: bool = False) -> None:
        """In this process, unless it has several ranks or must be `apart`."""
        alone = self.layout == Layout()
        threads = torch.get_num_threads() if alone else None
        work = partial(_train_exactly, partial(train, options, objective=self.objective, callbacks=callbacks), threads)
        gc.collect()  # an earlier run's models lie in reference cycles
        torch.cuda.empty_cache()
        if alone and not apart:
            return work()
        # The launcher forks from a server that has never touched CUDA. One process alone needs no NCCL.
        with _main_script_hidden():
            launch(self.layout.size, "cpu" if alone else self.device.type, options.parallel.timeout, work)


def _train_exactly(run: Callable[[], object], threads: int | None) -> None:
    """Train with TF32 off."""
    if threads:
        torch.set_num_threads(threads)
    with full_precision():
        run()


@contextmanager
def _main_script_hidden() -> Iterator[None]:
    """Or each new process would run the caller's script again. What it needs of that script is pickled whole."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
