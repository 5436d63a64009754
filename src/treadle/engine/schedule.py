"""The order in which micro-batches run forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from treadle.engine.output import Output


class Schedule(Protocol):
    """A function that decides in which order the passes over a batch's micro-batches run."""

    def __call__(
        self, micro_batches: Sequence[Any], forward: Callable[[Any], Output], backward: Callable[[Output], None] | None
    ) -> list[Output]:
        """Run each micro-batch forward, and backward unless `backward` is None. Return the outputs in order."""


def accumulate(
    micro_batches: Sequence[Any], forward: Callable[[Any], Output], backward: Callable[[Output], None] | None
) -> list[Output]:
    """Run each micro-batch forward and backward before the next, so that only one has activations at a time."""
    outputs = []
    for micro_batch in micro_batches:
        output = forward(micro_batch)
        if backward is not None:
            backward(output)
        outputs.append(output)
    return outputs
