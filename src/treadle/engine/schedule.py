"""The order in which micro-batches run forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from treadle.engine.output import Output


class Schedule(Protocol):
    def __call__(
        self, micro_batches: Sequence[Any], forward: Callable[[Any], Output], backward: Callable[[Output], None] | None
    ) -> list[Output]:
        """Run each micro-batch forward, and backward unless `backward` is None. Return the outputs in order."""


def accumulate(
    micro_batches: Sequence[Any], forward: Callable[[Any], Output], backward: Callable[[Output], None] | None
) -> list[Output]:
    """Forward then backward for each in turn, so that one micro-batch's activations exist at a time."""
    outputs = []
    for micro_batch in micro_batches:
        outputs.append(forward(micro_batch))
        if backward is not None:
            backward(outputs[-1])
    return outputs
