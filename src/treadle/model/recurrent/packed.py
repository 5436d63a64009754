"""Several segments of a forest laid end to end, so that one call of a GPU kernel scans them all."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from treadle.engine.hardware import upload


class Packing:
    """The lengths of segments that lie end to end. It keeps what kernels need of them, since every layer asks."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.lengths = np.array(lengths)
        self.bounds = np.concatenate([[0], self.lengths.cumsum()])
        self._spacings: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @cached_property
    def device_bounds(self) -> Tensor:
        return upload(self.bounds, self.device)

    @cached_property
    def host_bounds(self) -> Tensor:
        return torch.from_numpy(self.bounds)

    def blocks(self, size: int) -> np.ndarray:
        """Cut each segment into blocks of this size. Return a row for each: its segment, and its number in that."""
        counts = -(-self.lengths // size)
        segments = np.repeat(np.arange(len(counts)), counts)
        numbers = np.concatenate([np.arange(count) for count in counts])
        return np.stack([segments, numbers], axis=1)

    def spaced(self, reach: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices for a row in which the `reach` tokens before each segment stand in front of it.

        The first builds that row from all those earlier tokens followed by the segments' own. The second finds the
        segments' own tokens in the row, and the third the last `reach` tokens of each segment.
        """
        if reach not in self._spacings:
            count = len(self.lengths)
            earlier = np.arange(count * reach)
            own = np.arange(self.bounds[-1])
            own_places = own + reach * (np.repeat(np.arange(count), self.lengths) + 1)
            earlier_places = earlier + np.repeat(self.bounds[:-1], reach)
            order = np.concatenate([earlier_places, own_places]).argsort()
            last_places = earlier + np.repeat(self.bounds[1:], reach)
            self._spacings[reach] = (
                upload(order, self.device),
                upload(own_places, self.device),
                upload(last_places, self.device),
            )
        return self._spacings[reach]
