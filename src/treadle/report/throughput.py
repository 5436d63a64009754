"""Adds throughput, model FLOP utilisation (MFU), phase times and memory use to each step's row of metrics."""

import logging
from collections import deque
from dataclasses import asdict, dataclass
from functools import cached_property

from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.report import hardware
from treadle.report.jsonl import JsonObject
from treadle.report.options import LogOptions

logger = logging.getLogger(__name__)

WINDOWS = (10, 50)  # the lengths of the moving averages, in steps
PHASES_BETWEEN_STEPS = ("setup", "evaluate", "save")


@dataclass
class Workload:
    """How much one step or many steps trained on, and how long that took."""

    tokens: float = 0.0
    samples: float = 0.0
    # These are device-seconds, so that the averages stay right when a run continues on more or fewer devices.
    seconds: float = 0.0


class Throughput(Callback):
    """Measures each step. Rates are per device, in tokens, or in samples for a run that counts no tokens."""

    trainer: Trainer  # given to `on_start`

    def __init__(self, options: LogOptions) -> None:
        self.options = options
        self.total = Workload()
        self.recent: deque[Workload] = deque(maxlen=max(WINDOWS))
        self.samples_before = 0
        self.timers_before: dict[str, float] = {}

    def on_start(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.samples_before = trainer.state.samples
        self.timers_before = dict(trainer.timers.totals)

    def after_step(self, state: State, result: StepResult) -> None:
        metrics = result.metrics
        step = Workload(
            tokens=float(metrics.get("tokens", 0)),
            samples=float(state.samples - self.samples_before),
            seconds=float(metrics["step_seconds"]) * self.trainer.devices,
        )
        self.samples_before = state.samples
        self.recent.append(step)
        self.total.tokens += step.tokens
        self.total.samples += step.samples
        self.total.seconds += step.seconds

        self._add_rate(metrics, [step], suffix="")
        recent = list(self.recent)
        for window in WINDOWS:
            self._add_rate(metrics, recent[-window:], suffix=f"_last_{window}")
        self._add_rate(metrics, [self.total], suffix="_run")
        if metrics.get("flops") and step.seconds and self.peak_flops:
            metrics["speed/mfu"] = float(metrics["flops"]) / step.seconds / self.peak_flops
        self._add_phase_times(metrics)
        metrics.update(hardware.memory(self.trainer.engine.device))

    def on_row(self, row: JsonObject) -> None:
        # An evaluation runs the same timers as a step, and must not be charged to the next one.
        self.timers_before = dict(self.trainer.timers.totals)

    def state_dict(self) -> JsonObject:
        return {"total": asdict(self.total), "recent": [asdict(step) for step in self.recent]}

    def load_state_dict(self, state: JsonObject) -> None:
        self.total = Workload(**state["total"])
        self.recent.clear()
        for step in state["recent"]:
            self.recent.append(Workload(**step))

    @cached_property
    def peak_flops(self) -> float | None:
        """One device's peak FLOP/s, which is given by `--log.peak_tflops` or else found when it is first needed."""
        if self.options.peak_tflops:
            return self.options.peak_tflops * 1e12
        engine = self.trainer.engine
        peak = hardware.peak_flops(engine.device, engine.dtype)
        if peak is None:
            logger.info("This device's peak rate is not known. Pass --log.peak_tflops to see its utilisation.")
        return peak

    def _add_rate(self, metrics: JsonObject, steps: list[Workload], *, suffix: str) -> None:
        """Add the throughput over `steps` to `metrics`, unless those steps took no time."""
        seconds = sum(step.seconds for step in steps)
        if not seconds:
            return
        if self.total.tokens:
            unit = "tokens"
            amount = sum(step.tokens for step in steps)
        else:
            unit = "samples"
            amount = sum(step.samples for step in steps)
        metrics[f"speed/{unit}_per_second{suffix}"] = round(amount / seconds, 3)

    def _add_phase_times(self, metrics: JsonObject) -> None:
        """Add the seconds that each timer ran during this step to `metrics`."""
        timers = dict(self.trainer.timers.totals)
        for name, total in timers.items():
            phase = name.partition("/")[0]
            if phase not in PHASES_BETWEEN_STEPS:
                seconds = total - self.timers_before.get(name, 0.0)
                metrics[f"time/{name}"] = round(seconds, 6)
        self.timers_before = timers
