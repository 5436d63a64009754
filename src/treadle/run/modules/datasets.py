"""Wraps a user's data set, which may be map-style or iterable, so that the rest of `fit` can treat both alike."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from treadle.data.readers.frames import frame_rows, is_frame
from treadle.engine.randomness import seeded
from treadle.errors import require
from treadle.run.modules.digests import digest, digest_examples
from treadle.seeds import derive_seed

_CPU = torch.device("cpu")
_EXAMPLES_PER_DIGEST = 64


class UserData:
    """A user's data set. `given` may also be a function that makes one; a generator function is called for each pass.

    `size` is the number of examples in a map-style data set, and None for an iterable one.
    """

    def __init__(self, given: Any, seed: int) -> None:
        self._factory: Callable[[], Any] | None = None
        items = given
        if callable(given) and not isinstance(given, Sized):
            self._factory = given
            with seeded(derive_seed(seed, "data"), _CPU):
                items = given()
        if is_frame(items):
            items = frame_rows(items)
        require(not isinstance(items, DataLoader), "Pass the data set and its collate function, not a DataLoader.")
        require(
            _is_map_style(items) or _is_iterable_style(items),
            f"A {type(items).__name__} is not a data set. Pass a sequence or an iterable of examples.",
        )
        if isinstance(items, Iterator):
            require(
                self._factory, "An iterator can be read only once. Pass the function that makes it, or an iterable."
            )
        self.items: Any = items
        self.size = len(self.items) if _is_map_style(items) else None
        require(self.size != 0, "The data set is empty.")

    def __iter__(self) -> Iterator[Any]:
        if self.size is not None:
            return (self.items[index] for index in range(self.size))
        if self._factory and isinstance(self.items, Iterator):
            return self._factory()
        return iter(self.items)

    def identity(self) -> str:
        """Describe the data by its size and a checksum, so that a resume with other data is refused.

        The checksum covers all of a data set that is in memory. Of any other it covers 64 examples, and it is left out
        if two readings of those differ.
        """
        contents = self.items.tensors if isinstance(self.items, TensorDataset) else self.items
        if isinstance(contents, list | tuple | Tensor | np.ndarray):
            starts = range(0, len(contents), _EXAMPLES_PER_DIGEST)
            digests = [digest_examples(contents[start : start + _EXAMPLES_PER_DIGEST]) for start in starts]
            checksum = digest(text="".join(digests))
            return f"{self.size} examples ({checksum})"
        checksum = digest_examples(self._some_examples())
        if checksum != digest_examples(self._some_examples()):
            checksum = "varying"
        size = self.size or "streamed"
        return f"{size} examples ({checksum})"

    def _some_examples(self) -> list[Any]:
        """Return up to 64 examples: evenly spaced ones of a map-style data set, or the first ones of an iterable."""
        with seeded(0, _CPU):
            if self.size is None:
                return list(islice(self, _EXAMPLES_PER_DIGEST))
            stride = math.ceil(self.size / _EXAMPLES_PER_DIGEST)
            return [self.items[index] for index in range(0, self.size, stride)]


def _is_map_style(items: object) -> bool:
    if isinstance(items, IterableDataset | str | Mapping):
        return False
    return hasattr(items, "__getitem__") and isinstance(items, Sized)


def _is_iterable_style(items: object) -> bool:
    return isinstance(items, Iterable) and not isinstance(items, str | Mapping)


def named_sets(given: Any, seed: int) -> dict[str, UserData]:
    """Return the `valid` or `test` argument of `fit` as data sets by name. A single set gets the empty name."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {name: UserData(data, seed) for name, data in given.items()}
    return {"": UserData(given, seed)}
