"""Recurrent layers in the sampler. Each node of the prefix cache keeps the state from which its children start."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.inference.sampling.rows import BatchRow, Span
from treadle.inference.sampling.states import RecurrentStates, StackedStates, StateBatch
from treadle.model.recurrent.interface import RecurrentCall
from treadle.model.recurrent.packed import Packing


def scan_prefill(spans: Sequence[Span], call: RecurrentCall) -> Tensor:
    """Run one recurrent operation over a prefill, node by node, and leave each node its last state."""
    outputs = []
    offset = 0
    for span in spans:
        for node, start, stop in span.pieces():
            inputs = [tensor[offset : offset + stop - start] for tensor in call.inputs]
            first_state = span.row.states_before(start).of_layer(call.layer) if start > 0 else None
            output, last_state = _scan_piece(call, inputs, first_state)
            node.states.batch[call.layer] = last_state
            outputs.append(output)
            offset += stop - start
    return torch.cat(outputs)


def scan_step(call: RecurrentCall, states: Tensor) -> tuple[Tensor, Tensor]:
    """Run one recurrent operation on one token of each row. Return its outputs, and the rows' new states."""
    output, new_states = call.scan([tensor[:, None] for tensor in call.inputs], states)
    return output[:, 0], new_states


def states_before_step(rows: Sequence[BatchRow]) -> StackedStates:
    return StackedStates([row.states_before(row.request.length - 1) for row in rows])


class DecodingStates:
    """Runs the recurrent operations of one decoding step, and collects the states that they leave."""

    def __init__(self, rows: Sequence[BatchRow]) -> None:
        self._before = states_before_step(rows)
        self._after: StateBatch = {}

    def recur(self, call: RecurrentCall) -> Tensor:
        output, self._after[call.layer] = scan_step(call, self._before.of_layer(call.layer))
        return output

    def of_row(self, number: int) -> RecurrentStates:
        return RecurrentStates(self._after, number)


def _scan_piece(call: RecurrentCall, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scan inputs of [tokens, ...], by the kernel for long rows if the operation has one."""
    if call.packed_scan is not None:
        packing = Packing([len(inputs[0])], inputs[0].device)
        return call.packed_scan(inputs, state, packing)
    output, last_state = call.scan([tensor[None] for tensor in inputs], state)
    return output[0], last_state
