"""Cuts a global batch into micro-batches of at most a token budget, computing as few tokens as it can."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from treadle.data.forest import Forest, Path, common_prefix, grow, sort_key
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


def paths_of(samples: Sequence[Sample], *, shift: int = 1) -> list[Path]:
    """A scored token is predicted `shift` positions earlier, so what follows that position is never computed."""
    paths, offset = [], 0
    for number, sample in enumerate(samples):
        scored = np.flatnonzero(sample.scored)
        length = scored[-1] - shift + 1 if len(scored) else 0
        paths.append(Path(sample.tokens[:length], scored - shift, sample.tokens[scored], number, offset))
        offset += len(scored)
    return paths


def plan(units: Sequence[Sequence[Path]], budget: int, *, gradients: bool = True, plain: bool = False) -> list[Piece]:
    """The micro-batches in the order to run them. The paths of one unit always land in one forest.

    A forest over the budget is cut into chunks. They run forward in order, and then, for gradients,
    again in reverse (ChunkFlow, arXiv 2503.02356). With `plain`, nothing is shared or cut, and a unit
    over the budget is a micro-batch of its own.
    """
    live = [sorted((path for path in unit if len(path.reads)), key=sort_key) for unit in units]
    live = sorted((unit for unit in live if unit), key=lambda unit: sort_key(unit[0]))
    pieces = []
    for first, stop in pairwise(_group(live, budget, plain)):
        forest = grow([path for unit in live[first:stop] for path in unit], share=not plain)
        # The short chunk comes first: the last one is the only one that is not computed twice.
        cuts = (0, len(forest)) if plain else (0, *range(len(forest), 0, -budget)[::-1])
        last = len(cuts) - 2
        pieces += [Piece(forest, cuts, number, ahead=gradients) for number in range(last)]
        pieces += [Piece(forest, cuts, number) for number in (range(last, -1, -1) if gradients else [last])]
    return pieces


def _group(units: list[list[Path]], budget: int, plain: bool) -> list[int]:
    """Bounds of the cheapest split of the sorted units into runs, one forest to a run."""

    def overlap(left: Path, right: Path) -> int:
        return 0 if plain else common_prefix(left.tokens, right.tokens)

    alone = np.array(
        [sum(len(p.tokens) for p in unit) - sum(overlap(*two) for two in pairwise(unit)) for unit in units]
    )
    shared = np.array([0, *(overlap(left[0], right[0]) for left, right in pairwise(units))])[: len(units)]
    ends = np.cumsum(alone - shared)
    best, starts = np.zeros(len(units) + 1), [0] * (len(units) + 1)
    for last in range(len(units)):
        # Each entry is for the run from that unit to `last`.
        sizes = (alone + ends[last] - ends)[: last + 1]
        over = np.maximum(sizes - budget, 0)
        chunks = -(-sizes // budget)
        costs = sizes + _REPEAT * over + _OVERHEAD * (2 * chunks - 1)
        costs += (np.minimum(sizes, budget) / budget) ** 2  # among equals, the most even split
        costs[:-1][(over > 0 if plain else sizes > alone[: last + 1] + _MOST_CHUNKS * budget)[:-1]] = np.inf
        costs += best[: last + 1]
        starts[last + 1] = int(costs.argmin())
        best[last + 1] = costs.min()
    bounds = [len(units)]
    while bounds[-1]:
        bounds.append(starts[bounds[-1]])
    return bounds[::-1]
