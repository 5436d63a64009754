"""Cuts a user's data set into the loop's batches, with a cursor that checkpoints can save."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from treadle.data.loader.order import permuted
from treadle.distributed.ranks import Ranks
from treadle.engine.randomness import RandomState, seeded
from treadle.errors import require
from treadle.loop.state import Batch
from treadle.run.modules.datasets import UserData
from treadle.seeds import derive_seed

_CPU = torch.device("cpu")


class BatchSource:
    """Gives the loop its batches in `fit`. A batch has the ids of all its examples, but only this rank's examples.

    To find its place in an iterable data set, a resume reads the epoch again from its start.
    """

    def __init__(self, data: UserData, *, batch_size: int, seed: int, ranks: Ranks, shuffle: bool) -> None:
        self._data = data
        self._batch_size = batch_size
        self._seed = seed
        self._ranks = ranks
        self._shuffle = shuffle
        self._epochs = 0
        self._position = 0  # This many examples of the current epoch have been given out.
        self._reader: _IterableReader | None = None  # An iterable data set gets one at its first batch of each epoch.

    def steps_in(self, epochs: int) -> int | None:
        """Return the number of steps in that many epochs, or None for an iterable data set."""
        if self._data.size is None:
            return None
        return epochs * math.ceil(self._data.size / self._batch_size)

    def next(self) -> Batch:
        size = self._data.size
        if size is None:
            if self._reader is None:
                self._reader = _IterableReader(self._data, self._epochs, seed=self._epoch_seed(), skip=self._position)
            examples = self._reader.take(self._batch_size)
            ids = list(range(self._position, self._position + len(examples)))
            own_examples = self._ranks.share_of(examples)
            epoch_has_ended = self._reader.exhausted
        else:
            ids = self._next_indices(size)
            own_examples = [self._data.items[index] for index in self._ranks.share_of(ids)]
            epoch_has_ended = self._position + len(ids) == size
        self._position += len(ids)
        if epoch_has_ended:
            self._move_to(epochs=self._epochs + 1, position=0)
        return Batch(data=own_examples, ids=ids, epochs=self._epochs)

    def _next_indices(self, size: int) -> list[int]:
        """Return the indices of the next batch's examples in a map-style data set of that size."""
        stop = min(self._position + self._batch_size, size)
        indices = np.arange(self._position, stop)
        if self._shuffle:
            indices = permuted(indices, size, self._epoch_seed())
        return indices.tolist()

    def _epoch_seed(self) -> int:
        return derive_seed(self._seed, "order", self._epochs)

    def _move_to(self, *, epochs: int, position: int) -> None:
        self._epochs = epochs
        self._position = position
        self._reader = None

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self._epochs, "place": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._move_to(epochs=state["epochs"], position=state["place"])


class _IterableReader:
    """Reads one epoch of an iterable data set, after its first `skip` examples.

    The data set gets a random state of its own, so that it gives the same examples when a resume reads it again.
    """

    def __init__(self, data: UserData, epoch: int, *, seed: int, skip: int) -> None:
        with seeded(seed, _CPU):
            if hasattr(data.items, "set_epoch"):
                data.items.set_epoch(epoch)
            self._examples: Iterator[Any] = islice(data, skip, None)
            self._random_state = RandomState(_CPU)
        self._buffer: list[Any] = []

    def take(self, count: int) -> list[Any]:
        """Return the next `count` examples, or as many as the epoch has left."""
        # One example more is read than is returned, to learn whether these are the epoch's last.
        missing = count + 1 - len(self._buffer)
        with self._random_state.replayed():
            self._buffer.extend(islice(self._examples, missing))
            self._random_state = RandomState(_CPU)
        examples = self._buffer[:count]
        self._buffer = self._buffer[count:]
        require(examples, "The data set gave no examples.")
        return examples

    @property
    def exhausted(self) -> bool:
        """Whether the last call of `take` returned the epoch's last example."""
        return not self._buffer
