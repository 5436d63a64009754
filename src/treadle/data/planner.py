"""Cuts a global batch into micro-batches of at most a token budget, computing as few tokens as it can."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from treadle.data.forest import Forest, Ints, Path, common_prefix, grow, sort_key
from treadle.data.sample import Sample

_OVERHEAD = 48  # what one more micro-batch costs, in tokens
_REPEAT = 1 / 3  # a forward pass without gradients, as a share of forward and backward
_MOST_CHUNKS = 4  # beyond its first unit; bounds the keys and values that a forest carries


@dataclass(frozen=True, eq=False)
class Piece:
    """One micro-batch: chunk `number` of a forest. Most forests are a single chunk."""

    forest: Forest
    cuts: tuple[int, ...]  # the chunks' bounds in the row, from 0 to its length
    number: int = 0
    ahead: bool = False  # run without gradients, to leave keys and values for the later chunks

    @property
    def start(self) -> int:
        return self.cuts[self.number]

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
    """A scored token is predicted `shift` positions earlier, so what follows that position is never computed."""
    paths, offset = [], 0
    for number, sample in enumerate(samples):
        scored = np.flatnonzero(sample.scored)
        length = scored[-1] - shift + 1 if len(scored) else 0
        paths.append(Path(sample.tokens[:length], scored - shift, sample.tokens[scored], number, offset))
        offset += len(scored)
    return paths


def live_units(units: Sequence[Sequence[Path]]) -> list[list[Path]]:
    """Sorted, and without the paths that nothing is read from."""
    live = [sorted((path for path in unit if len(path.reads)), key=sort_key) for unit in units]
    return sorted((unit for unit in live if unit), key=lambda unit: sort_key(unit[0]))


def plan(
    units: Sequence[Sequence[Path]],
    budget: int,
    *,
    gradients: bool = True,
    share: bool = True,
    cut: bool = True,
    spread: int = 1,
) -> list[Piece]:
    """The micro-batches in the order to run them. The paths of one unit always land in one forest.

    A forest over the budget is cut into chunks. They run forward in order, and then, for gradients,
    again in reverse (ChunkFlow, arXiv 2503.02356). Without `cut`, a unit over the budget is a
    micro-batch of its own. Where fewer than `spread` micro-batches would do, up to that many even ones are made.
    """
    live = live_units(units)
    alone, shared = _sizes(live, share)
    bounds = _group(alone, shared, budget, cut)
    if len(bounds) <= spread and live and alone.max() <= budget:
        lower = range(int(alone.max()), budget + 1)
        least = bisect_left(lower, True, key=lambda size: len(_group(alone, shared, size, False)) <= spread + 1)
        bounds = _group(alone, shared, lower[least], False) if least < len(lower) else bounds
    pieces = []
    for first, stop in pairwise(bounds):
        forest = grow([path for unit in live[first:stop] for path in unit], share=share)
        # The short chunk comes first: the last one is the only one that is not computed twice.
        cuts = (0, *range(len(forest), 0, -budget)[::-1]) if cut else (0, len(forest))
        last = len(cuts) - 2
        pieces += [Piece(forest, cuts, number, ahead=gradients) for number in range(last)]
        pieces += [Piece(forest, cuts, number) for number in (range(last, -1, -1) if gradients else [last])]
    return pieces


def _sizes(units: list[list[Path]], share: bool) -> tuple[Ints, Ints]:
    """Each unit's tokens, and how many of them the unit before it has too."""

    def overlap(left: Path, right: Path) -> int:
        return common_prefix(left.tokens, right.tokens) if share else 0

    alone = np.array(
        [sum(len(p.tokens) for p in unit) - sum(overlap(*two) for two in pairwise(unit)) for unit in units]
    )
    shared = np.array([0, *(overlap(left[0], right[0]) for left, right in pairwise(units))])[: len(units)]
    return alone, shared


def _group(alone: Ints, shared: Ints, budget: int, cut: bool) -> list[int]:
    """Bounds of the cheapest split of the sorted units into runs, one forest to a run."""
    ends = np.cumsum(alone - shared)
    best, starts = np.zeros(len(alone) + 1), [0] * (len(alone) + 1)
    for last in range(len(alone)):
        # Each entry is for the run from that unit to `last`.
        sizes = (alone + ends[last] - ends)[: last + 1]
        over = np.maximum(sizes - budget, 0)
        chunks = -(-sizes // budget)
        costs = sizes + _REPEAT * over + _OVERHEAD * (2 * chunks - 1)
        costs += (np.minimum(sizes, budget) / budget) ** 2  # among equals, the most even split
        costs[:-1][(sizes > alone[: last + 1] + _MOST_CHUNKS * budget if cut else over > 0)[:-1]] = np.inf
        costs += best[: last + 1]
        starts[last + 1] = int(costs.argmin())
        best[last + 1] = costs.min()
    bounds = [len(alone)]
    while bounds[-1]:
        bounds.append(starts[bounds[-1]])
    return bounds[::-1]
