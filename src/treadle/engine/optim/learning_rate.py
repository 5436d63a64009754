"""The learning rate, as a pure function of the number of updates done."""

import math
from fractions import Fraction

from treadle.engine.options import OptimOptions
from treadle.errors import InputError


def steps_of_warmup(warmup: float, *, length: int | None) -> int:
    """Return `--optim.warmup_steps` as a number of steps, in a run of this `length`. A share is rounded up."""
    if not 0 < warmup < 1:
        return int(warmup)
    if length is None:
        raise InputError(
            f"--optim.warmup_steps {warmup} is a share of the run, whose length is not known beforehand. "
            "Give the warm-up as a number of steps, or give the run a length, with --steps or --optim.decay_steps."
        )
    return math.ceil(Fraction(str(warmup)) * length)  # In floating point, 0.07 * 100 is more than 7.


def learning_rate(options: OptimOptions, updates: int) -> float:
    """Return the learning rate of the next update, after `updates` have been made. The warm-up is in whole steps."""
    assert options.lr is not None
    if updates < options.warmup_steps:
        return options.lr * (updates + 1) / options.warmup_steps
    if options.schedule == "constant":
        return options.lr
    progress = _decay_progress(options, updates)
    floor = _floor(options)
    if options.schedule == "exponential":
        return options.lr * floor**progress
    height = 1 - progress
    if options.schedule == "cosine":
        height = (1 + math.cos(math.pi * progress)) / 2
    return options.lr * (floor + (1 - floor) * height)


def _decay_progress(options: OptimOptions, updates: int) -> float:
    """Return how far the decay has come, from 0 before it begins to 1 when it has ended."""
    assert options.decay_steps is not None
    if updates >= options.decay_steps:
        return 1.0
    start: float = options.warmup_steps
    if options.schedule == "wsd":
        start = max(start, options.decay_steps * (1 - options.wsd_share))
    return max(updates - start, 0) / (options.decay_steps - start)


def _floor(options: OptimOptions) -> float:
    """Return the final learning rate, as a share of the peak."""
    if options.floor is not None:
        return options.floor
    return 0.1 if options.schedule in ("cosine", "exponential") else 0.0
