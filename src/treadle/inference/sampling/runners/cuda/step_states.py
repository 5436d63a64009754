"""The recurrent states of a decoding step, at fixed addresses, where a CUDA graph can read and write them."""

from collections.abc import Sequence

from torch import Tensor

from treadle.inference.sampling.rows import BatchRow
from treadle.inference.sampling.runners.recurrence import scan_step, states_before_step
from treadle.inference.sampling.states import RecurrentStates, StateBatch
from treadle.model.recurrent.interface import RecurrentCall


class StepStates:
    """Has a buffer of [rows, ...] for each recurrent operation. Steps of every size use its first rows.

    `examples` has each operation's state for one row. It is empty for a model without recurrent layers.
    """

    def __init__(self, examples: StateBatch) -> None:
        self._buffers = {layer: state.new_empty(0, *state.shape[1:]) for layer, state in examples.items()}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def has_room_for(self, rows: int) -> bool:
        return all(len(buffer) >= rows for buffer in self._buffers.values())

    def allocate(self, rows: int) -> None:
        """Replace the buffers, which invalidates every graph that uses them."""
        for layer, buffer in self._buffers.items():
            self._buffers[layer] = buffer.new_zeros(rows, *buffer.shape[1:])

    def load(self, rows: Sequence[BatchRow], padded_rows: int) -> None:
        """Take the states from which these rows go on. The fillers that follow them start from zero."""
        if not self._buffers:
            return
        states = states_before_step(rows)
        for layer, buffer in self._buffers.items():
            buffer[: len(rows)] = states.of_layer(layer)
            buffer[len(rows) : padded_rows].zero_()

    def recur(self, call: RecurrentCall) -> Tensor:
        states = self._buffers[call.layer][: len(call.inputs[0])]
        output, new_states = scan_step(call, states)
        states.copy_(new_states)
        return output

    def copy_out(self, rows: int) -> list[RecurrentStates]:
        """Return the first rows' states as they are now."""
        batch = {layer: buffer[:rows].clone() for layer, buffer in self._buffers.items()}
        return [RecurrentStates(batch, row) for row in range(rows)]
