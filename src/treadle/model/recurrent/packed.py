"""Several segments of a forest laid end to end, so that one call of a GPU kernel scans them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from treadle.engine.hardware import upload


@dataclass(frozen=True)
class SpacedRow:
    """The indices for a row in which each segment follows the few tokens that came before it in its own text.

    One causal convolution over such a row is right for every segment.
    """

    order: Tensor  # builds the row from all the earlier tokens, followed by all the segments' own
    own_places: Tensor  # finds the segments' own tokens in the row
    last_places: Tensor  # finds the tokens that come before each segment's children


class Packing:
    """The lengths of segments that lie end to end. What kernels need of them is cached, since every layer asks."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.lengths = np.array(lengths)
        self.bounds = np.concatenate([[0], self.lengths.cumsum()])
        self._spaced_rows: dict[int, SpacedRow] = {}

    @cached_property
    def device_bounds(self) -> Tensor:
        return upload(self.bounds, self.device)

    @cached_property
    def host_bounds(self) -> Tensor:
        return torch.from_numpy(self.bounds)

    def blocks(self, size: int) -> np.ndarray:
        """Cut each segment into blocks of this size. Return each block's segment and its number within that segment."""
        counts = (self.lengths + size - 1) // size
        segments = np.repeat(np.arange(len(counts)), counts)
        numbers = np.concatenate([np.arange(count) for count in counts])
        return np.stack([segments, numbers], axis=1)

    def spaced(self, context: int) -> SpacedRow:
        """Return the indices for a row in which `context` earlier tokens stand in front of each segment."""
        if context not in self._spaced_rows:
            self._spaced_rows[context] = self._build_spaced_row(context)
        return self._spaced_rows[context]

    def _build_spaced_row(self, context: int) -> SpacedRow:
        count = len(self.lengths)
        segment_of_token = np.repeat(np.arange(count), self.lengths)
        own_places = np.arange(self.bounds[-1]) + context * (segment_of_token + 1)
        earlier = np.arange(count * context)
        earlier_places = earlier + np.repeat(self.bounds[:-1], context)
        last_places = earlier + np.repeat(self.bounds[1:], context)
        order = np.concatenate([earlier_places, own_places]).argsort()
        return SpacedRow(
            order=upload(order, self.device),
            own_places=upload(own_places, self.device),
            last_places=upload(last_places, self.device),
        )
