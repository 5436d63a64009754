"""Recurrent layers in the sampler. A shared prefix keeps its last state, and each of its samples forks from that."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from treadle.inference.native.scheduler import Slot, Span
from treadle.model.recurrent.interface import RecurrentCall
from treadle.model.recurrent.packed import Packing


def prefill(spans: Sequence[Span], call: RecurrentCall) -> Tensor:
    outputs, offset = [], 0
    for row, start, stop in spans:
        for first, end in pairwise([start, *(each.stop for each in row.path if start < each.stop < stop), stop]):
            inputs = [each[None, offset : offset + end - first] for each in call.inputs]
            output, last = _scan(call, inputs, row.states_at(first)[call.layer] if first else None)
            row.states_at(end)[call.layer] = last
            outputs.append(output[0])
            offset += end - first
    return torch.cat(outputs)


class Steps:
    """Decoding steps. While the rows stay the same, their states stay in one tensor."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}  # by layer: the states, and each row's view

    def __call__(self, rows: Sequence[Slot], call: RecurrentCall) -> Tensor:
        states = [row.states_at(row.length - 1)[call.layer] for row in rows]
        joined, views = self._last.pop(call.layer, (None, ()))
        if list(map(id, states)) != list(map(id, views)):
            joined = torch.cat(states)
        output, last = call.scan([each[:, None] for each in call.inputs], joined)
        self._last[call.layer] = last, (views := last.split(1))
        for row, view in zip(rows, views, strict=True):
            row.states[call.layer] = view
        return output[:, 0]


def _scan(call: RecurrentCall, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scan one stretch of a prompt, by the kernel for long rows if the operation has one."""
    if call.packed_scan is None:
        return call.scan(inputs, state)
    packing = Packing([inputs[0].shape[1]], inputs[0].device)
    output, last = call.packed_scan([tensor[0] for tensor in inputs], state, packing)
    return output[None], last
