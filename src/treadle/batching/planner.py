"""The planner: packs a global batch into micro-batches within a token budget, computing as few tokens as it can."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from treadle.batching.forest import Forest, Ints, Path, concatenate, grow, shared_tokens
from treadle.batching.units import Unit, UnitPool, sorted_units, unit_size
from treadle.data.sample import Sample

_OVERHEAD = 48  # what one more micro-batch costs, in tokens
_RECOMPUTE = 1 / 3  # the cost of a forward pass without gradients, as a share of forward and backward
_MAX_CHUNKS = 4  # in a forest, beyond its first unit; bounds the keys and values carried between chunks


@dataclass(frozen=True, eq=False)
class Chunk:
    """One micro-batch: chunk `number` of a forest. Most forests are a single chunk."""

    forest: Forest
    cuts: tuple[int, ...]  # the chunks' bounds in the row, from 0 to its length
    number: int = 0
    ahead: bool = False  # a forward pass without gradients, which leaves keys and values for the later chunks
    guests: int = 0  # tokens of whole short trees that fill up the first chunk. They never run ahead, nor are carried

    def start_of(self, chunk: int) -> int:
        """Where chunk number `chunk` begins in the row, leaving out the guests unless this micro-batch runs them."""
        return self.cuts[chunk] or (self.guests if self.ahead or self.number else 0)

    @property
    def start(self) -> int:
        return self.start_of(self.number)

    @property
    def stop(self) -> int:
        return self.cuts[self.number + 1]

    @property
    def last(self) -> bool:
        return self.stop == len(self.forest)

    @property
    def filler(self) -> bool:
        return not self.forest.users[0]


def paths_of(samples: Sequence[Sample], *, shift: int = 1) -> list[Path]:
    """Each sample, up to its last output that the loss reads. A target is predicted `shift` positions before it."""
    paths, offset = [], 0
    for number, sample in enumerate(samples):
        targets = np.flatnonzero(sample.scored)
        length = targets[-1] - shift + 1 if len(targets) else 0
        paths.append(Path(sample.tokens[:length], targets - shift, sample.tokens[targets], number, offset))
        offset += len(targets)
    return paths


def plan(
    units: Sequence[Sequence[Path]],
    budget: int,
    *,
    gradients: bool = True,
    grain: int = 1,
    cut: bool = True,
    spread: int = 1,
    mix: bool = True,
) -> list[Chunk]:
    """Pack units into micro-batches of `budget` tokens, in the order to run them. A unit always stays in one forest.

    A forest over the budget is cut into chunks. They run forward in order, and then, for gradients,
    again in reverse (ChunkFlow, arXiv 2503.02356). Without `cut`, a unit over the budget is a
    micro-batch of its own. Where fewer than `spread` micro-batches would do, up to that many even ones are made.
    With `mix`, short units fill up a long one's first chunk, which then has another shape than when it ran ahead.
    Prefixes are shared `grain` tokens at a time, or with 0, not at all.
    """
    live = sorted_units(units)
    alone, shared = _sizes(live, grain)
    bounds = _partition(alone, shared, budget, cut)
    if len(bounds) <= spread and live and alone.max() <= budget:
        lower = range(int(alone.max()), budget + 1)
        least = bisect_left(lower, True, key=lambda size: len(_partition(alone, shared, size, False)) <= spread + 1)
        bounds = _partition(alone, shared, lower[least], False) if least < len(lower) else bounds
    forests = [(_forest(live[first:stop], grain), 0) for first, stop in pairwise(bounds)]
    if mix and cut and gradients and any(len(forest) > budget for forest, _ in forests):
        uncut = _partition(alone, shared, budget, False)
        forests = min(_mixed(live, uncut, budget), _mixed(live, bounds, budget), forests, key=partial(_total, budget))
    chunks = []
    for forest, guests in forests:
        # The short chunk comes first: the last one is the only one that is not computed twice.
        cuts = (0, *range(len(forest), 0, -budget)[::-1]) if cut else (0, len(forest))
        last = len(cuts) - 2
        chunks += [Chunk(forest, cuts, number, gradients, guests) for number in range(last)]
        backward = range(last, -1, -1) if gradients else [last]
        chunks += [Chunk(forest, cuts, number, False, guests) for number in backward]
    return chunks


def _forest(units: list[Unit], grain: int = 1) -> Forest:
    return grow([path for unit in units for path in unit], grain=grain)


def _mixed(units: list[Unit], bounds: list[int], budget: int) -> list[tuple[Forest, int]]:
    """Each group's forest, with short units moved into the long ones' first chunks, and how many tokens those are."""
    groups = [(units[first:stop], _forest(units[first:stop])) for first, stop in pairwise(bounds)]
    short = UnitPool([unit for group, forest in groups if len(forest) <= budget for unit in group])
    result = []
    for forest in (forest for _, forest in groups if len(forest) > budget):
        guests = short.take(-len(forest) % budget)
        result.append((concatenate(front := _forest(guests), forest), len(front)) if guests else (forest, 0))
    left = short.remaining()
    rest = pairwise(_partition(*_sizes(left, 1), budget, False))
    return result + [(_forest(left[first:stop]), 0) for first, stop in rest]


def _costs(budget: int, sizes: Ints, guests: Ints | int = 0) -> NDArray[np.float64]:
    """The work, in tokens, of forests of these sizes: each token once, those that run ahead again, and the passes."""
    return sizes + _RECOMPUTE * np.maximum(sizes - guests - budget, 0) + _OVERHEAD * (2 * -(-sizes // budget) - 1)


def _total(budget: int, forests: list[tuple[Forest, int]]) -> float:
    return float(_costs(budget, *np.array([(len(forest), guests) for forest, guests in forests]).T).sum())


def _sizes(units: list[Unit], grain: int) -> tuple[Ints, Ints]:
    """Each unit's number of tokens, and how many of them it shares with the unit before it."""
    alone = np.array([unit_size(unit, grain) for unit in units])
    return alone, np.array(shared_tokens([unit[0] for unit in units], grain))


def _partition(alone: Ints, shared: Ints, budget: int, cut: bool) -> list[int]:
    """Split the sorted units into consecutive groups, one for each forest, at the least cost. Returns their bounds."""
    ends = np.cumsum(alone - shared)
    # A group may begin only within reach of its end, and never gains by beginning at a repeat of the unit before.
    firsts = np.flatnonzero((alone != shared) | (alone != np.roll(alone, 1)) | (np.arange(len(alone)) == 0))
    nearest = np.searchsorted(ends[firsts], ends - (_MAX_CHUNKS * budget if cut else budget))
    best, starts = np.zeros(len(alone) + 1), [0] * (len(alone) + 1)
    for last in range(len(alone)):
        first = np.append(firsts[nearest[last] : np.searchsorted(firsts, last)], last)
        sizes = alone[first] + ends[last] - ends[first]
        costs = _costs(budget, sizes) + (np.minimum(sizes, budget) / budget) ** 2  # among equals, the most even split
        if not cut:
            costs[:-1][sizes[:-1] > budget] = np.inf
        costs += best[first]
        starts[last + 1] = int(first[costs.argmin()])
        best[last + 1] = costs.min()
    bounds = [len(alone)]
    while bounds[-1]:
        bounds.append(starts[bounds[-1]])
    return bounds[::-1]
