"""The planner: packs a global batch into micro-batches within a token budget, computing as few tokens as it can."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from treadle.batching.forest import Forest, Ints, Path, build_forest, shared_tokens
from treadle.batching.units import sorted_units, unit_size
from treadle.data.sample import Sample

_MICRO_BATCH_COST = 48  # what one more micro-batch costs, in tokens
_PREFILL_COST = 1 / 3  # the cost of a forward pass without gradients, as a share of forward and backward
_MAX_CHUNKS = 4  # in a forest, beyond its first unit; this bounds the keys and values carried between chunks


@dataclass(frozen=True, eq=False)
class Chunk:
    """One micro-batch, which is chunk `number` of a forest. Most forests are a single chunk."""

    forest: Forest
    cuts: tuple[int, ...]  # the bounds of all the forest's chunks in the row, from 0 to its length
    number: int = 0
    prefill: bool = False  # whether this pass only computes keys and values for the later chunks, without gradients

    @property
    def start(self) -> int:
        return self.cuts[self.number]

    @property
    def stop(self) -> int:
        return self.cuts[self.number + 1]

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def outputs(self) -> slice:
        """The slice of the forest's outputs that this chunk's tokens give."""
        return self.forest.outputs_between(self.start, self.stop)

    @property
    def last(self) -> bool:
        """Whether this is the last chunk of its forest."""
        return self.stop == len(self.forest)

    @property
    def filler(self) -> bool:
        """Whether this micro-batch holds no sample, and runs only to keep its rank in step with the others."""
        return not self.forest.sample_counts[0]


def paths_of(samples: Sequence[Sample], *, shift: int = 1) -> list[Path]:
    """Return each sample as a path, which ends at the last position whose output the loss uses.

    A scored token is predicted `shift` positions before its own.
    """
    paths = []
    offset = 0
    for number, sample in enumerate(samples):
        scored_positions = np.flatnonzero(sample.scored)
        logits_indices = scored_positions - shift
        length = logits_indices[-1] + 1 if len(logits_indices) else 0
        path = Path(
            tokens=sample.tokens[:length],
            logits_indices=logits_indices,
            targets=sample.tokens[scored_positions],
            sample=number,
            offset=offset,
        )
        paths.append(path)
        offset += len(scored_positions)
    return paths


def plan(
    units: Sequence[Sequence[Path]],
    budget: int,
    *,
    gradients: bool = True,
    prefix_block_size: int = 1,
    cut: bool = True,
    min_micro_batches: int = 1,
) -> list[Chunk]:
    """Pack units into micro-batches of at most `budget` tokens, and return those in the order in which to run them.

    A unit always stays in one forest. A forest over the budget is cut into chunks. They run forward in order, and then,
    for `gradients`, again in reverse (ChunkFlow, arXiv 2503.02356). If `cut` is false, a unit over the budget becomes
    one oversized micro-batch instead.

    Where fewer than `min_micro_batches` would hold the units, up to that many are made, of even sizes. Prefixes are
    shared in blocks of `prefix_block_size` tokens, and not at all if that is 0.
    """
    ordered = sorted_units(units)
    sizes = np.array([unit_size(unit, prefix_block_size) for unit in ordered])
    shared = np.array(shared_tokens([unit[0] for unit in ordered], prefix_block_size))
    bounds = _partition(sizes, shared, budget, cut=cut)
    forest_count = len(bounds) - 1
    if 0 < forest_count < min_micro_batches:
        even_budget = _smallest_budget(sizes, shared, largest=budget, forest_count=min_micro_batches)
        if even_budget is not None:
            bounds = _partition(sizes, shared, even_budget, cut=False)

    chunks = []
    for first, stop in pairwise(bounds):
        paths = list(chain.from_iterable(ordered[first:stop]))
        forest = build_forest(paths, prefix_block_size=prefix_block_size)
        if cut:
            chunks += _cut_into_chunks(forest, budget, gradients=gradients)
        else:
            chunks.append(Chunk(forest, cuts=(0, len(forest))))
    return chunks


def _cut_into_chunks(forest: Forest, budget: int, *, gradients: bool) -> list[Chunk]:
    """Return the micro-batches of one forest, in the order in which to run them."""
    # Count from the end, so that the short chunk comes first: only the last chunk is not computed twice.
    ends = range(len(forest), 0, -budget)
    cuts = (0, *reversed(ends))
    numbers = range(len(ends))
    if not gradients:
        return [Chunk(forest, cuts, number) for number in numbers]
    prefills = [Chunk(forest, cuts, number, prefill=True) for number in numbers[:-1]]
    with_gradients = [Chunk(forest, cuts, number) for number in reversed(numbers)]
    return prefills + with_gradients


def _smallest_budget(sizes: Ints, shared: Ints, *, largest: int, forest_count: int) -> int | None:
    """Return the smallest budget at which `forest_count` uncut forests hold the units, or None if over `largest`."""

    def is_enough(budget: int) -> bool:
        bounds = _partition(sizes, shared, budget, cut=False)
        return len(bounds) - 1 <= forest_count

    budgets = range(int(sizes.max()), largest + 1)
    found = bisect_left(budgets, True, key=is_enough)
    return budgets[found] if found < len(budgets) else None


def _costs(budget: int, forest_sizes: Ints) -> NDArray[np.float64]:
    """Return the work that a forest of each size takes, in tokens: its own, those prefilled, and its micro-batches."""
    prefilled_tokens = np.maximum(forest_sizes - budget, 0)
    chunks = (forest_sizes + budget - 1) // budget
    micro_batches = 2 * chunks - 1  # every chunk but the last runs twice
    return forest_sizes + _PREFILL_COST * prefilled_tokens + _MICRO_BATCH_COST * micro_batches


def _partition(sizes: Ints, shared: Ints, budget: int, *, cut: bool) -> list[int]:
    """Split the sorted units into consecutive groups, one for each forest, at the least cost. Return their bounds.

    `sizes` has each unit's number of tokens, and `shared` how many of them it shares with the unit before it.
    """
    count = len(sizes)
    ends = np.cumsum(sizes - shared)  # where each unit would end if all were in one forest

    # A group never gains by beginning at a repeat of the unit before, and may begin only within reach of its end.
    is_repeat = (sizes == shared) & (sizes == np.roll(sizes, 1))
    is_repeat[:1] = False
    possible_starts = np.flatnonzero(~is_repeat)
    reach = _MAX_CHUNKS * budget if cut else budget
    earliest_in_reach = np.searchsorted(ends[possible_starts], ends - reach)

    # This is dynamic programming. Entry n describes the cheapest way to group the first n units.
    least_cost = np.zeros(count + 1)
    last_group_start = [0] * (count + 1)
    for last in range(count):
        earlier_starts = possible_starts[earliest_in_reach[last] : np.searchsorted(possible_starts, last)]
        starts = np.append(earlier_starts, last)
        forest_sizes = sizes[starts] + ends[last] - ends[starts]
        tie_breaker = (np.minimum(forest_sizes, budget) / budget) ** 2  # among equal costs, it prefers even sizes
        costs = _costs(budget, forest_sizes) + tie_breaker
        if not cut:
            too_large = forest_sizes > budget
            too_large[-1] = False  # a group of one unit is always allowed
            costs[too_large] = np.inf
        costs += least_cost[starts]
        cheapest = costs.argmin()
        last_group_start[last + 1] = int(starts[cheapest])
        least_cost[last + 1] = costs[cheapest]

    bounds = [count]
    while bounds[-1] > 0:
        bounds.append(last_group_start[bounds[-1]])
    return bounds[::-1]
