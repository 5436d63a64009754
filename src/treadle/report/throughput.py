"""Adds throughput, model FLOP utilisation (MFU), phase times and memory use to each step's row of metrics."""

import logging
from collections import deque
from functools import cached_property
from typing import Any

from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.report import hardware
from treadle.report.options import LogOptions

logger = logging.getLogger(__name__)

WINDOWS = (10, 50)
BETWEEN_STEPS = ("setup", "evaluate", "save")


class Throughput(Callback):
    """Rates are per device, in tokens, or in samples for a run that counts no tokens."""

    def __init__(self, options: LogOptions) -> None:
        self.options = options
        # In device-seconds, so that the averages stay right when a run continues on more or fewer devices.
        self.total = {"tokens": 0.0, "samples": 0.0, "seconds": 0.0}
        self.recent: deque[dict[str, float]] = deque(maxlen=max(WINDOWS))

    def on_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.samples_before = trainer.state.samples
        self.timers_before = dict(trainer.timers.totals)

    def after_step(self, state: State, result: StepResult) -> None:
        metrics = result.metrics
        step = {
            "tokens": float(metrics.get("tokens", 0)),
            "samples": float(state.samples - self.samples_before),
            "seconds": float(metrics["step_seconds"]) * self.trainer.devices,
        }
        self.samples_before = state.samples
        self.recent.append(step)
        self.total = {name: total + step[name] for name, total in self.total.items()}

        unit = "tokens" if self.total["tokens"] else "samples"
        spans = {"": [step], **{f"_last_{n}": list(self.recent)[-n:] for n in WINDOWS}, "_run": [self.total]}
        for suffix, steps in spans.items():
            if seconds := sum(each["seconds"] for each in steps):
                metrics[f"speed/{unit}_per_second{suffix}"] = round(sum(each[unit] for each in steps) / seconds, 3)
        if metrics.get("flops") and step["seconds"] and self.peak_flops:
            metrics["speed/mfu"] = float(metrics["flops"]) / step["seconds"] / self.peak_flops

        timers = dict(self.trainer.timers.totals)
        for name, total in timers.items():
            if name.partition("/")[0] not in BETWEEN_STEPS:
                metrics[f"time/{name}"] = round(total - self.timers_before.get(name, 0.0), 6)
        self.timers_before = timers
        metrics.update(hardware.memory(self.trainer.engine.device))

    def on_row(self, row: dict[str, Any]) -> None:
        # An evaluation runs the same timers as a step, and must not be charged to the next one.
        self.timers_before = dict(self.trainer.timers.totals)

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "recent": list(self.recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["total"]
        self.recent = deque(state["recent"], maxlen=max(WINDOWS))

    @cached_property
    def peak_flops(self) -> float | None:
        given, engine = self.options.peak_tflops, self.trainer.engine
        peak = given * 1e12 if given else hardware.peak_flops(engine.device, engine.dtype)
        if peak is None:
            logger.info("This device's peak rate is not known. Pass --log.peak_tflops to see its utilisation.")
        return peak
