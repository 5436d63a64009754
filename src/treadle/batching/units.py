"""Units, which the planner never splits: the paths that one term of the loss couples, such as a preference pair."""

import math
from collections.abc import Sequence

from treadle.batching.forest import Path, common_prefix, shared_tokens, sort_key

Unit = list[Path]


def sorted_units(units: Sequence[Sequence[Path]]) -> list[Unit]:
    """The units sorted by their tokens, without the paths that have no token in the loss."""
    live = [sorted((path for path in unit if len(path.reads)), key=sort_key) for unit in units]
    return sorted((unit for unit in live if unit), key=lambda unit: sort_key(unit[0]))


def unit_size(unit: Unit, grain: int = 1) -> int:
    """The tokens in a forest of this sorted unit alone."""
    return sum(len(path.tokens) for path in unit) - sum(shared_tokens(unit, grain))


class UnitPool:
    """Sorted units from which spare space is filled, first fit from the end, without a pass over all of them."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units
        self._leaves = 1 << len(units).bit_length()
        # A segment tree: node n has the least size under it, and children 2n and 2n + 1. A taken unit's is infinite.
        self._least = [math.inf] * 2 * self._leaves
        for index, unit in enumerate(units):
            self._set(index, unit_size(unit))

    def take(self, space: int) -> list[Unit]:
        """Remove units that add up to at most `space` tokens, not counting each one's prefix shared with the last."""
        taken: list[Unit] = []
        # In sorted order the shared prefix only shrinks with distance, so the latest one seen bounds the next.
        index, shared = len(self._units), 0
        while space and (index := self._last_before(index, space + shared)) >= 0:
            unit = self._units[index]
            shared = common_prefix(taken[-1][0], unit[0]) if taken else 0
            if (size := unit_size(unit) - shared) <= space:
                taken.append(unit)
                self._set(index, math.inf)
                space, shared = space - size, len(unit[0].tokens)
        return taken

    def remaining(self) -> list[Unit]:
        return [unit for index, unit in enumerate(self._units) if self._least[self._leaves + index] < math.inf]

    def _set(self, index: int, size: float) -> None:
        node = self._leaves + index
        self._least[node] = size
        while node := node // 2:
            self._least[node] = min(self._least[2 * node], self._least[2 * node + 1])

    def _last_before(self, index: int, limit: int) -> int:
        """The last remaining unit before `index` with at most `limit` tokens, or -1."""
        node = self._leaves + index
        while node > 1 and not (node % 2 and self._least[node - 1] <= limit):  # up, to a left sibling that has one
            node //= 2
        if node == 1:
            return -1
        node -= 1
        while node < self._leaves:  # down, to the right wherever possible
            node = 2 * node + (self._least[2 * node + 1] <= limit)
        return node - self._leaves
