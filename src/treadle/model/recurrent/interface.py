"""How a recurrent operation hands its work to the forward pass that it is in, which knows where each text starts.

A convolution counts as a recurrent operation too. Its state is its last few inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from treadle.model.recurrent.packed import Packing
from treadle.model.running import current_pass

# A scan takes inputs of [rows, length, ...] and the rows' states, or None at the start of a text. It returns the
# outputs, as [rows, length, ...], and the states after the last token. It does not change the states that it is given.
Scan = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]
# A packed scan does the same for segments that lie end to end in inputs of [tokens, ...]. Each segment has a state.
PackedScan = Callable[[Sequence[Tensor], Tensor | None, Packing], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RecurrentCall:
    """One recurrent operation's inputs for a whole row, and the functions that can scan a stretch of them."""

    layer: int  # the operation's number in the pass
    inputs: Sequence[Tensor]  # each [tokens, ...]
    scan: Scan
    packed_scan: PackedScan | None = None  # given only if one call for many segments is faster


@runtime_checkable
class Recurs(Protocol):
    """An `Attend` function that can also run recurrent operations."""

    def recur(self, call: RecurrentCall) -> Tensor:
        """Return the operation's output for the whole row, as [tokens, ...]."""


def scan_row(scan: Scan, *inputs: Tensor, packed_scan: PackedScan | None = None) -> Tensor:
    """Have the current forward pass scan its row. The inputs and the output are [1, tokens, ...]."""
    forward = current_pass()
    if forward is None or not isinstance(forward.attend, Recurs):
        raise NotImplementedError("it has recurrent layers")
    if any(tensor.shape[:2] != (1, len(forward.positions)) for tensor in inputs):
        raise NotImplementedError("it has a recurrence over something other than its tokens")
    rows = [tensor[0] for tensor in inputs]
    call = RecurrentCall(layer=forward.number(), inputs=rows, scan=scan, packed_scan=packed_scan)
    return forward.attend.recur(call)[None]
