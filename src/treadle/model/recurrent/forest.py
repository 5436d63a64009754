"""A recurrent operation over one micro-batch of a forest. The gradient flows back through the states."""

import math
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

_BLOCK = 64  # A GPU's scans pad a row to a multiple of this length anyway.


@dataclass(frozen=True)
class _Segment:
    """An unbranched stretch of a tree. A segment is known by its `start`, which is its place in the forest's row."""

    start: int
    length: int
    parent: int | None  # the parent's start
    is_leaf: bool


_Inputs = Sequence[Mapping[_Segment, Tensor]]  # each of the operation's inputs, cut into segments
_States = dict[int, Tensor]  # the state after each segment's last token, by the segment's start


class ForestScan:
    """Runs recurrent operations over a chunk, so that each segment starts from the state in which its parent ended."""

    def __init__(self, chunk: Chunk) -> None:
        self._segments: list[_Segment] = []
        # For each chunk up to this one, these are the starts of its segments that have a child in a later chunk.
        self._continued: list[list[int]] = [[] for _ in range(chunk.number + 1)]
        self._packings: dict[int, Packing] = {}  # by level

        # In depth-first order, a segment's parent is the latest segment that stops at the position where it begins.
        latest_stopping_at: dict[int, int] = {}
        chunk_number = 0
        for segment in chunk.forest.segments(chunk.cuts):
            if segment.start >= chunk.stop:
                break
            if segment.start == chunk.cuts[chunk_number + 1]:
                chunk_number += 1
            position = int(chunk.forest.positions[segment.start])
            length = segment.stop - segment.start
            if segment.start >= chunk.start:
                parent = latest_stopping_at[position] if position else None
                is_leaf = segment.subtree_end == segment.stop
                self._segments.append(_Segment(start=segment.start, length=length, parent=parent, is_leaf=is_leaf))
            if segment.subtree_end > chunk.cuts[chunk_number + 1]:
                self._continued[chunk_number].append(segment.start)
            latest_stopping_at[position + length] = segment.start

    def __call__(self, call: RecurrentCall, carried: Sequence[Sequence[Tensor]]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the output, and the states that later chunks start from. `carried` has those of each earlier chunk."""
        states: _States = {}
        for starts, carried_states in zip(self._continued, carried, strict=False):
            states.update(zip(starts, carried_states, strict=True))

        lengths = [segment.length for segment in self._segments]
        inputs = [dict(zip(self._segments, tensor.split(lengths), strict=True)) for tensor in call.inputs]
        if call.packed_scan:
            outputs = self._level_by_level(call.packed_scan, inputs, states)
        else:
            outputs = self._group_by_group(call.scan, inputs, states, batched=not call.inputs[0].is_cpu)

        output = torch.cat([outputs[segment] for segment in self._segments])
        return output, tuple(states[start] for start in self._continued[-1])

    def _level_by_level(self, scan: PackedScan, inputs: _Inputs, states: _States) -> dict[_Segment, Tensor]:
        """Scan all segments of one depth in one call. This adds to `states`, and returns each segment's output."""
        outputs: dict[_Segment, Tensor] = {}
        for depth, level in enumerate(self._levels):
            joined = [torch.cat(_parts_of(level, parts)) for parts in inputs]
            lengths = [segment.length for segment in level]
            if depth not in self._packings:
                self._packings[depth] = Packing(lengths, joined[0].device)
            output, last_states = scan(joined, _first_states(level, states), self._packings[depth])
            outputs.update(zip(level, output.split(lengths), strict=True))
            for segment, state in zip(level, last_states.split(1), strict=True):
                if not segment.is_leaf:
                    states[segment.start] = state
        return outputs

    @cached_property
    def _levels(self) -> list[list[_Segment]]:
        """The segments, grouped by the number of their ancestors within this micro-batch."""
        depths: dict[int | None, int] = {}
        levels = defaultdict(list)
        for segment in self._segments:
            depth = depths.get(segment.parent, -1) + 1
            depths[segment.start] = depth
            levels[depth].append(segment)
        return list(levels.values())

    def _group_by_group(self, scan: Scan, inputs: _Inputs, states: _States, *, batched: bool) -> dict[_Segment, Tensor]:
        """Scan each group of segments as a padded batch. This adds to `states`, and returns each segment's output."""
        outputs: dict[_Segment, Tensor] = {}
        for group in self._groups(batched=batched):
            rows = [_padded(_parts_of(group, parts)) for parts in inputs]
            output, last_state = scan(rows, _first_states(group, states))
            for segment, row in zip(group, output, strict=True):
                outputs[segment] = row[: segment.length]
            if not group[0].is_leaf:
                states[group[0].start] = last_state
        return outputs

    def _groups(self, *, batched: bool) -> list[list[_Segment]]:
        """Return the segments that are scanned together, with parents before their children.

        Padding would spoil a segment's last state. So only leaves, whose last state is not needed, share a batch.
        """
        groups = []
        leaves = defaultdict(list)
        for segment in self._segments:
            if batched and segment.is_leaf:
                is_root = segment.parent is None
                blocks = math.ceil(segment.length / _BLOCK)
                leaves[is_root, blocks].append(segment)
            else:
                groups.append([segment])
        return groups + list(leaves.values())


def _parts_of(segments: Sequence[_Segment], parts: Mapping[_Segment, Tensor]) -> list[Tensor]:
    return [parts[segment] for segment in segments]


def _first_states(segments: Sequence[_Segment], states: _States) -> Tensor | None:
    """Return the states that these segments start from: their parents', or zeros. Return None if all are roots."""
    parents = [None if segment.parent is None else states[segment.parent] for segment in segments]
    known = [state for state in parents if state is not None]
    if not known:
        return None
    if len(parents) == 1:
        return known[0]
    zeros = torch.zeros_like(known[0])
    return torch.cat([zeros if state is None else state for state in parents])


def _padded(rows: list[Tensor]) -> Tensor:
    if len(rows) == 1:
        return rows[0][None]
    return pad_sequence(rows, batch_first=True)
