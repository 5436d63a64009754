"""Load balancing: dividing a batch among data-parallel ranks, and keeping FSDP ranks in step."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from treadle.batching.forest import Path, build_forest, common_prefix, shared_tokens, sort_key
from treadle.batching.planner import Chunk
from treadle.batching.units import Unit, sorted_units

_BISECTION_STEPS = 20


@dataclass(frozen=True)
class Cost:
    """The FLOPs of a model's forward and backward pass."""

    body: float  # for each token
    head: float  # for each token in the loss
    attention: float  # for each pair of a query and a key

    def of_prefix(self, length: int) -> float:
        """Return the FLOPs of a sample's first `length` tokens, without the output head."""
        return self.body * length + self.attention * length * (length + 1) / 2

    def of(self, paths: Iterable[Path]) -> float:
        """Return the FLOPs of these paths together, with their common prefixes computed once."""
        paths = sorted(paths, key=sort_key)
        unshared = sum(self.of_prefix(len(path.tokens)) + self.head * len(path.logits_indices) for path in paths)
        saved = sum(self.of_prefix(length) for length in shared_tokens(paths))
        return unshared - saved


def split_among_ranks(units: Sequence[Sequence[Path]], ranks: int, cost: Cost) -> list[list[Unit]]:
    """Return each rank's units, divided by whichever of two methods leaves the busiest rank less work."""
    ordered = sorted_units(units)
    if ranks == 1:
        return [ordered]
    if not ordered:
        return [[] for _ in range(ranks)]

    def busiest_load(parts: list[list[Unit]]) -> float:
        return max(cost.of(chain.from_iterable(part)) for part in parts)

    unit_costs = [cost.of(unit) for unit in ordered]
    contiguous = _split_contiguously(ordered, unit_costs, ranks, cost)
    greedy = _split_greedily(ordered, unit_costs, ranks, cost)
    return min(contiguous, greedy, key=busiest_load)


def _split_contiguously(units: list[Unit], unit_costs: list[float], ranks: int, cost: Cost) -> list[list[Unit]]:
    """Give neighbours in sorted order to the same rank, which keeps the most prefix sharing."""
    savings = [cost.of_prefix(length) for length in shared_tokens([unit[0] for unit in units])]

    def fill_up_to(limit: float) -> list[list[Unit]]:
        parts = [[units[0]]]
        load = unit_costs[0]
        for index in range(1, len(units)):
            load += unit_costs[index] - savings[index]
            if load > limit:
                parts.append([])
                load = unit_costs[index]
            parts[-1].append(units[index])
        return parts

    # Search for the lowest limit on a rank's load at which the ranks hold all the units.
    too_low = 0.0
    enough = 1.01 * sum(unit_costs)
    for _ in range(_BISECTION_STEPS):
        middle = (too_low + enough) / 2
        if len(fill_up_to(middle)) <= ranks:
            enough = middle
        else:
            too_low = middle
    parts = fill_up_to(enough)
    return parts + [[] for _ in range(ranks - len(parts))]


def _split_greedily(units: list[Unit], unit_costs: list[float], ranks: int, cost: Cost) -> list[list[Unit]]:
    """Give each unit, the costliest first, to the rank with the least work, which evens out very different sizes."""
    indices_by_rank: list[list[int]] = [[] for _ in range(ranks)]  # each list is kept in ascending order
    loads = np.zeros(ranks)
    costliest_first = sorted(range(len(units)), key=lambda index: -unit_costs[index])
    for index in costliest_first:
        rank = int(loads.argmin())
        indices = indices_by_rank[rank]
        position = bisect_left(indices, index)
        neighbours = indices[max(position - 1, 0) : position + 1]
        shared = max((common_prefix(units[index][0], units[neighbour][0]) for neighbour in neighbours), default=0)
        loads[rank] += unit_costs[index] - cost.of_prefix(shared)
        indices.insert(position, index)

    parts = []
    for indices in indices_by_rank:
        parts.append([units[index] for index in indices])
    return parts


def largest_first(plan: Sequence[Chunk]) -> list[Chunk]:
    """Order a plan's forests by size, so that the ranks run micro-batches of similar size at the same time."""
    return sorted(plan, key=lambda chunk: -len(chunk.forest))


def add_fillers(plan: Sequence[Chunk], all_ranks: Sequence[Sequence[bool]]) -> list[Chunk]:
    """Add one-token filler micro-batches to this rank's plan, so that all ranks run the same kind of pass together.

    `all_ranks` has every rank's plan, this one's included, as the `prefill` flag of each micro-batch.
    """
    own_queue = deque(plan)
    queues = [deque(flags) for flags in all_ranks]
    padded = []
    while any(queues):
        # If any rank's next micro-batch is a prefill, all ranks run a prefill.
        prefill = any(queue[0] for queue in queues if queue)
        for queue in queues:
            if queue and queue[0] == prefill:
                queue.popleft()
        if own_queue and own_queue[0].prefill == prefill:
            padded.append(own_queue.popleft())
        else:
            padded.append(_filler(prefill=prefill))
    return padded


def _filler(*, prefill: bool) -> Chunk:
    """Return a micro-batch of one token that belongs to no sample."""
    zero = np.zeros(1, np.int64)
    path = Path(tokens=zero, logits_indices=zero, targets=zero, sample=0, offset=0)
    forest = replace(build_forest([path]), sample_counts=zero)
    return Chunk(forest, cuts=(0, 1), prefill=prefill)
