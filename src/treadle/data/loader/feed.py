"""Defines `Feed`, the data loader, which mixes the training sources into batches and can save its position."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from treadle.data.loader.order import permuted
from treadle.data.sample import Example
from treadle.seeds import derive_seed

_PERMUTED_AT_ONCE = 1024  # positions; one call of `permuted` for each example would be slow


class Cursor(Protocol):
    """A position in one source. At the end of the source it starts the next pass."""

    size: int | None  # the examples in one pass, or None for a stream
    taken: int  # the examples that `next` has returned, in all passes
    passes: int  # the passes that are finished

    def next(self) -> Example: ...
    def state_dict(self) -> dict[str, int]: ...
    def load_state_dict(self, state: dict[str, int]) -> None: ...


class ShuffledCursor:
    """A cursor over cached examples. Each pass has its own order, and a seed of None keeps the order of the file."""

    def __init__(self, examples: Sequence[Example], seed: int | None) -> None:
        self._examples = examples
        self._seed = seed
        self._upcoming: list[int] = []  # the indices of the next examples, in reverse
        self.size: int | None = len(examples)
        self.taken = 0
        self.passes = 0

    def next(self) -> Example:
        if not self._upcoming:
            self._upcoming = self._next_indices()[::-1]
        self.taken += 1
        self.passes = self.taken // len(self._examples)
        return self._examples[self._upcoming.pop()]

    def _next_indices(self) -> list[int]:
        """Return the indices of some examples that come next, none of which is beyond the end of this pass."""
        size = len(self._examples)
        start = self.taken % size
        indices = np.arange(start, min(start + _PERMUTED_AT_ONCE, size))
        if self._seed is not None:
            indices = permuted(indices, size, seed=derive_seed(self._seed, self.passes))
        return indices.tolist()

    def state_dict(self) -> dict[str, int]:
        return {"drawn": self.taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.taken = state["drawn"]
        self.passes = self.taken // len(self._examples)
        self._upcoming = []


class Feed:
    """The data loader. It gives an endless series of global batches, which only its cursors decide."""

    def __init__(
        self, cursors: list[Cursor], *, weights: list[float], id_counts: list[int], batch_size: int, ramp_steps: int
    ) -> None:
        """Mix the sources by their weights. The examples of a source have ids below its entry in `id_counts`."""
        self._cursors = cursors
        self._batch_size = batch_size
        self._ramp_steps = ramp_steps
        self._weights = [Fraction(str(weight)) for weight in weights]  # exact, so that no rounding decides a tie
        self._first_ids = [sum(id_counts[:index]) for index in range(len(id_counts))]
        sizes = [cursor.size for cursor in cursors if cursor.size is not None]
        has_stream = len(sizes) < len(cursors)
        self._epoch_size = None if has_stream else sum(sizes)
        self._batches = 0

    @property
    def epochs(self) -> int:
        """Return the number of finished epochs.

        An epoch of a mix has as many examples as its sources together. With a stream, it ends when all sources have.
        """
        if self._epoch_size is None:
            return min(cursor.passes for cursor in self._cursors)
        taken = sum(cursor.taken for cursor in self._cursors)
        return taken // self._epoch_size

    def next(self) -> list[Example]:
        """Return the next global batch. The last batch of an epoch may be short."""
        batch = self.take(self._batch_size_at(self._batches))
        self._batches += 1
        return batch

    def take(self, count: int) -> list[Example]:
        """Return the next `count` examples, or fewer if the epoch ends first."""
        epoch = self.epochs
        examples: list[Example] = []
        while len(examples) < count and self.epochs == epoch:
            examples.append(self._next_example())
        return examples

    def steps_in(self, epochs: int) -> int | None:
        """Return the number of batches in the first `epochs` epochs, or None if a stream makes that unknown."""
        if self._epoch_size is None:
            return None
        steps = 0
        epochs_left = int(epochs)
        examples_left = self._epoch_size  # in the current epoch
        # The batches of the warm-up differ in size, so they are counted one by one.
        while epochs_left and steps < self._ramp_steps:
            examples_left -= self._batch_size_at(steps)
            steps += 1
            if examples_left <= 0:
                examples_left = self._epoch_size
                epochs_left -= 1
        if not epochs_left:
            return steps
        rest_of_epoch = _divide_rounding_up(examples_left, self._batch_size)
        per_epoch = _divide_rounding_up(self._epoch_size, self._batch_size)
        return steps + rest_of_epoch + (epochs_left - 1) * per_epoch

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._batches, "sources": [cursor.state_dict() for cursor in self._cursors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches = state["batches"]
        for cursor, saved in zip(self._cursors, state["sources"], strict=True):
            cursor.load_state_dict(saved)

    def _batch_size_at(self, index: int) -> int:
        """Return the size of the batch with this index, which grows linearly during the warm-up."""
        if index >= self._ramp_steps:
            return self._batch_size
        return _divide_rounding_up(self._batch_size * (index + 1), self._ramp_steps)

    def _next_example(self) -> Example:
        """Return the next example of the source whose turn it is, with an id that no other source uses."""
        source_count = len(self._cursors)
        if source_count == 1:
            return self._cursors[0].next()
        source = min(range(source_count), key=self._next_turn)
        example = self._cursors[source].next()
        if self._epoch_size is None:  # a stream's ids have no known bound, so the sources' ids are interleaved
            return replace(example, id=example.id * source_count + source)
        return replace(example, id=example.id + self._first_ids[source])

    def _next_turn(self, source: int) -> Fraction:
        """Return when a source is due next, by the apportionment of Sainte-Laguë. The lowest value goes first.

        So every stretch of examples has each source's share, and not only the long run.
        """
        return (2 * self._cursors[source].taken + 1) / self._weights[source]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
