"""The states of a model's recurrent layers, which are to those layers what keys and values are to attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

StateBatch = dict[int, Tensor]  # for each recurrent operation of the model, the states of some rows: [rows, ...]


@dataclass(slots=True)
class RecurrentStates:
    """One sequence's recurrent states, held as the index of a row in a batch's tensors.

    So nothing is copied from step to step while the batch holds the same sequences.
    """

    batch: StateBatch = field(default_factory=dict)
    row: int = 0

    def of_layer(self, layer: int) -> Tensor:
        """Return that layer's state, as [1, ...]."""
        return self.batch[layer][self.row : self.row + 1]

    def copy(self) -> "RecurrentStates":
        """Return the same states in memory of their own, so that they do not keep a whole batch alive."""
        return RecurrentStates({layer: self.of_layer(layer).clone() for layer in self.batch})


class StackedStates:
    """Several sequences' states, as one tensor for each layer."""

    def __init__(self, states: Sequence[RecurrentStates]) -> None:
        self._runs: list[_Run] = []
        for state in states:
            last = self._runs[-1] if self._runs else None
            if last and last.batch is state.batch and last.stop == state.row:
                last.stop += 1
            else:
                self._runs.append(_Run(state.batch, start=state.row, stop=state.row + 1))

    def of_layer(self, layer: int) -> Tensor:
        """Return that layer's states, as [sequences, ...]. The caller must not change them."""
        parts = [run.batch[layer][run.start : run.stop] for run in self._runs]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts)


@dataclass
class _Run:
    """Sequences whose states are neighbouring rows of one batch."""

    batch: StateBatch
    start: int
    stop: int
