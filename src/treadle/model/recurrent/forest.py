"""A recurrent operation over one micro-batch of a forest. The gradient flows back through the states."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from treadle.batching.planner import Chunk
from treadle.model.recurrent.interface import PackedScan, RecurrentCall, Scan
from treadle.model.recurrent.packed import Packing

_BLOCK = 64  # a GPU's scans pad a row to a multiple of this anyway


@dataclass(frozen=True)
class _Segment:
    start: int  # in the forest's row
    length: int
    parent: int | None  # that segment's start
    leaf: bool


_Inputs = Mapping[_Segment, Sequence[Tensor]]


class ForestScan:
    def __init__(self, chunk: Chunk) -> None:
        self._segments: list[_Segment] = []
        # For each chunk up to this one, the starts of its segments that have a child in a later chunk.
        self._open: list[list[int]] = [[] for _ in range(chunk.number + 1)]
        self._packings: dict[int, Packing] = {}  # by level
        ending_at: dict[int, int] = {}  # by position: the latest segment to end before it
        number = 0
        for segment in chunk.forest.segments(chunk.cuts):
            if segment.start >= chunk.stop:
                break
            number += segment.start == chunk.cuts[number + 1]
            position, length = int(chunk.forest.positions[segment.start]), segment.stop - segment.start
            if segment.start >= chunk.start:
                parent = ending_at[position] if position else None
                self._segments.append(_Segment(segment.start, length, parent, segment.until == segment.stop))
            if segment.until > chunk.cuts[number + 1]:
                self._open[number].append(segment.start)
            ending_at[position + length] = segment.start

    def __call__(self, call: RecurrentCall, carried: Sequence[Sequence[Tensor]]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The output, and the states that later chunks start from. `carried` has those of each earlier chunk."""
        states = {
            start: state for pair in zip(self._open, carried, strict=False) for start, state in zip(*pair, strict=True)
        }
        sizes = [segment.length for segment in self._segments]
        inputs = dict(zip(self._segments, zip(*(each.split(sizes) for each in call.inputs), strict=True), strict=True))
        if call.packed_scan:
            outputs = self._level_by_level(call.packed_scan, inputs, states)
        else:
            outputs = self._group_by_group(call.scan, inputs, states, batched=not call.inputs[0].is_cpu)
        return torch.cat([outputs[each] for each in self._segments]), tuple(states[each] for each in self._open[-1])

    def _level_by_level(self, scan: PackedScan, inputs: _Inputs, states: dict[int, Tensor]) -> dict[_Segment, Tensor]:
        """Scan all segments of one depth in one call. This adds to `states`, and returns each segment's output."""
        outputs: dict[_Segment, Tensor] = {}
        for depth, level in enumerate(self._levels):
            joined = [torch.cat(side) for side in zip(*(inputs[segment] for segment in level), strict=True)]
            lengths = [segment.length for segment in level]
            if depth not in self._packings:
                self._packings[depth] = Packing(lengths, joined[0].device)
            output, last = scan(joined, _first_states(level, states), self._packings[depth])
            outputs.update(zip(level, output.split(lengths), strict=True))
            for segment, state in zip(level, last.split(1), strict=True):
                if not segment.leaf:
                    states[segment.start] = state
        return outputs

    @cached_property
    def _levels(self) -> list[list[_Segment]]:
        """The segments, by the number of their ancestors within this micro-batch."""
        depths: dict[int | None, int] = {}
        levels = defaultdict(list)
        for segment in self._segments:
            depth = depths.get(segment.parent, -1) + 1
            depths[segment.start] = depth
            levels[depth].append(segment)
        return list(levels.values())

    def _group_by_group(
        self, scan: Scan, inputs: _Inputs, states: dict[int, Tensor], *, batched: bool
    ) -> dict[_Segment, Tensor]:
        """The same for a scan that takes only rows of one length."""
        outputs: dict[_Segment, Tensor] = {}
        for group in self._groups(batched=batched):
            rows = [_padded(side) for side in zip(*(inputs[each] for each in group), strict=True)]
            output, last = scan(rows, _first_states(group, states))
            outputs |= {each: row[: each.length] for each, row in zip(group, output, strict=True)}
            if not group[0].leaf:
                states[group[0].start] = last
        return outputs

    def _groups(self, *, batched: bool) -> list[list[_Segment]]:
        """Segments that run together, parents first. Padding would spoil a last state, but a leaf's is not needed."""
        if not batched:
            return [[segment] for segment in self._segments]
        leaves = defaultdict(list)
        for segment in self._segments:
            if segment.leaf:
                leaves[segment.parent is None, -(-segment.length // _BLOCK)].append(segment)
        return [*([segment] for segment in self._segments if not segment.leaf), *leaves.values()]


def _first_states(segments: Sequence[_Segment], states: Mapping[int, Tensor]) -> Tensor | None:
    """Return the states that these segments start from: their parents', or zeros. It is None if all are roots."""
    parents = [None if segment.parent is None else states[segment.parent] for segment in segments]
    known = [state for state in parents if state is not None]
    if not known:
        return None
    if len(parents) == 1:
        return known[0]
    zeros = torch.zeros_like(known[0])
    return torch.cat([zeros if state is None else state for state in parents])


def _padded(rows: Sequence[Tensor]) -> Tensor:
    return rows[0][None] if len(rows) == 1 else pad_sequence(list(rows), batch_first=True)
