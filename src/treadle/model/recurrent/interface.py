"""What a recurrent operation asks of the pass that it is in. A convolution is one too: its state is its last inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from treadle.model.recurrent.packed import Packing

# Takes inputs of [rows, length, ...] and the rows' states, or None at the start of a text. Gives the outputs, as
# [rows, length, ...], and the states after the last token. It leaves the states that it is given as they are.
Scan = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]
# The same for segments that lie end to end, as inputs of [tokens, ...], with a state for each segment.
PackedScan = Callable[[Sequence[Tensor], Tensor | None, Packing], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RecurrentCall:
    layer: int  # the operation's number in the pass
    inputs: Sequence[Tensor]  # each [tokens, ...]
    scan: Scan
    packed_scan: PackedScan | None = None  # where one call for many segments is faster


@runtime_checkable
class Recurs(Protocol):
    def recur(self, call: RecurrentCall) -> Tensor:
        """The operation's output for the whole row: [tokens, ...]."""
