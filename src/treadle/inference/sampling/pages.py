"""The numbers of the key-value cache's pages. A page holds one token, so no memory is lost at the end of a prefix."""

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]


def no_pages() -> Pages:
    return np.empty(0, dtype=np.int64)


class PagePool:
    """Hands out page numbers and takes them back. The keys and values themselves belong to a runner."""

    def __init__(self) -> None:
        self.capacity = 0
        self.free = 0
        # The first `free` entries are the free pages. Those that were given back are used first, so a CPU never
        # touches memory that it does not need.
        self._stack = no_pages()

    @property
    def used(self) -> int:
        return self.capacity - self.free

    def grow_to(self, capacity: int) -> None:
        new_pages = np.arange(self.capacity, capacity)
        self._stack = np.concatenate([new_pages[::-1], self._stack])
        self.capacity += len(new_pages)
        self.free += len(new_pages)

    def take(self, count: int) -> Pages:
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, pages: Pages) -> None:
        self._stack[self.free : self.free + len(pages)] = pages[::-1]
        self.free += len(pages)
