"""Attention over a packed row of an encoder, in which each token sees its own sample in both directions."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from treadle.batching.forest import Forest
from treadle.model.attention.dispatch import RangeAttention
from treadle.model.attention.flex import FEWEST_QUERIES, Flex
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import KeyRanges


class EncoderAttention:
    """The `Attend` function of one micro-batch, whose forest shares no prefix."""

    def __init__(self, forest: Forest, flex: Flex | None = None) -> None:
        self._forest = forest
        self._flex = flex if len(forest) >= FEWEST_QUERIES else None
        self._by_window: dict[int | None, RangeAttention] = {}

    def __call__(self, call: AttentionCall) -> Tensor:
        if call.window not in self._by_window:
            self._by_window[call.window] = RangeAttention(self._ranges(call.window), self._flex)
        # A `Window` only looks back, so the ranges themselves hold this one.
        return self._by_window[call.window].attend(replace(call, window=None), [call.key], [call.value])

    def _ranges(self, window: int | None) -> KeyRanges:
        """Return the mask under which a token sees those of its sample that are fewer than `window` places away."""
        positions = self._forest.positions
        places = np.arange(len(positions))
        first = places - positions
        until = self._forest.subtree_end
        if window:
            first = np.maximum(first, places - window + 1)
            until = np.minimum(until, places + window)
        return KeyRanges(query_positions=positions, key_positions=positions, first=first, until=until)
