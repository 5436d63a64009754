"""Attention over one micro-batch of a forest, in which each token sees itself and its ancestors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from treadle import fallbacks
from treadle.batching.forest import Ints, build_forest
from treadle.batching.planner import Chunk, paths_of
from treadle.data.sample import Sample
from treadle.model.attention import flex as flex_kernel
from treadle.model.attention.dispatch import RangeAttention
from treadle.model.attention.flex import Flex, InCompiledLayer
from treadle.model.attention.interface import Attend, AttentionCall
from treadle.model.attention.ranges import KeyRanges, Window, first_queries
from treadle.model.compiler import EXAMPLE_TOKENS, resized
from treadle.model.recurrent.forest import ForestScan
from treadle.model.recurrent.interface import RecurrentCall

# This is what one chunk leaves for later ones, by the number of the operation in the pass. Attention leaves its keys
# and its values, each of [1, kv_heads, tokens, width]. A recurrent operation leaves its states.
KeysValues = dict[int, tuple[Tensor, ...]]


def ranges_of(chunk: Chunk, lookahead: Ints | None = None) -> KeyRanges:
    """Return the mask between a chunk's queries and the keys of all the forest's chunks up to this one.

    `lookahead` says for each token of the forest how many later tokens it sees, as within some models' images.
    """
    forest = chunk.forest
    keys = np.arange(chunk.stop)
    first = keys if lookahead is None else first_queries(lookahead)[keys]
    return KeyRanges(
        query_positions=forest.positions[chunk.start : chunk.stop],
        key_positions=forest.positions[keys],
        first=first - chunk.start,
        until=forest.subtree_end[keys] - chunk.start,
    )


class ForestAttention:
    """The `Attend` function of one micro-batch. It also runs the recurrent operations of a hybrid model."""

    def __init__(
        self,
        chunk: Chunk,
        carried: Sequence[KeysValues] = (),
        *,
        flex: Flex | None = None,
        lookahead: Ints | None = None,
    ) -> None:
        """`carried` holds what the forest's earlier chunks left. `ranges_of` explains `lookahead`."""
        self.made: KeysValues = {}  # This stays empty in a forest's last chunk, since no later one needs it.
        self._chunk = chunk
        self._carried = carried[: chunk.number]
        self._lookahead = lookahead
        self._flex = flex if self.length >= flex_kernel.FEWEST_QUERIES else None
        self._attention = RangeAttention(ranges_of(chunk, lookahead), self._flex)

    def __call__(self, call: AttentionCall) -> Tensor:
        self._keep(call.layer, call.key, call.value)
        keys, values = self._carried_keys_values(call.layer)
        return self._attention.attend(call, [*keys, call.key], [*values, call.value])

    def recur(self, call: RecurrentCall) -> Tensor:
        """Run a recurrent operation over the chunk. Each segment starts from the state in which its parent ended."""
        output, states = self._scan(call, [earlier[call.layer] for earlier in self._carried])
        if not self._chunk.last:
            self.made[call.layer] = states
        return output

    @cached_property
    def _scan(self) -> ForestScan:
        return ForestScan(self._chunk)

    @property
    def length(self) -> int:
        """The number of tokens in the micro-batch."""
        return self._chunk.size

    @property
    def can_be_traced(self) -> bool:
        """Only FlexAttention can run inside a compiled layer, and it takes no very short micro-batch."""
        return self._flex is not None

    @contextmanager
    def traced(self, layer: int, tiles: str) -> Iterator[Attend]:
        """Give one layer's attention in a form that the compiler can follow. `tiles` is a key of `flex.TILES`."""
        assert self._flex is not None
        keys, values = self._carried_keys_values(layer)
        attend = InCompiledLayer(
            full=self._attention.block_mask(window=None),
            windowed=self._attention.block_mask(self._model_window()),
            window=self._flex.window,
            carried=(torch.cat(keys, dim=2), torch.cat(values, dim=2)) if self._carried else (),
            tiles=tiles,
        )
        yield attend
        if attend.made:
            self._keep(layer, *attend.made)
            fallbacks.ran(flex_kernel.PATH)

    def example(self, layer: int) -> "ForestAttention":
        """Return the attention of a fixed forest, whose chunk follows an earlier one if this micro-batch does."""
        chunk = _example_chunk(continues=bool(self._carried))
        carried: list[KeysValues] = []
        if self._carried:
            key, value = self._carried[0][layer]
            carried.append({layer: (resized(key, 2, chunk.start), resized(value, 2, chunk.start))})
        return ForestAttention(chunk, carried, flex=self._flex)

    def reference(self) -> Attend:
        """Return the same attention without FlexAttention, to check a compiled layer against."""
        return ForestAttention(self._chunk, self._carried, lookahead=self._lookahead)

    def _model_window(self) -> Window | None:
        """Return the model's sliding window even where it hides nothing, so that all passes share one graph."""
        assert self._flex is not None
        return Window(self._flex.window) if self._flex.window else None

    def _carried_keys_values(self, layer: int) -> tuple[list[Tensor], list[Tensor]]:
        keys = [earlier[layer][0] for earlier in self._carried]
        values = [earlier[layer][1] for earlier in self._carried]
        return keys, values

    def _keep(self, layer: int, key: Tensor, value: Tensor) -> None:
        if not self._chunk.last:
            self.made[layer] = (key, value)


@cache
def _example_chunk(*, continues: bool) -> Chunk:
    """Return the last `EXAMPLE_TOKENS` tokens of a forest that has one tree with two branches, and one with none."""
    earlier = 301 if continues else 0
    trunk = np.zeros(earlier + 150, np.int64)
    rows = [np.append(trunk, np.full(350, 1)), np.append(trunk, np.full(250, 2)), np.full(EXAMPLE_TOKENS - 750, 3)]
    forest = build_forest(paths_of([Sample(row, np.ones(len(row), bool)) for row in rows], shift=0))
    if continues:
        return Chunk(forest, cuts=(0, earlier, len(forest)), number=1)
    return Chunk(forest, cuts=(0, len(forest)))
