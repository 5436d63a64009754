"""Presents a table as a lazy sequence of examples: either its rows, or its text cut into windows."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import overload

import numpy as np
from numpy.typing import NDArray

from treadle.data.images.keys import with_image_ids
from treadle.data.sample import Example, Sample
from treadle.data.tokenized.rendered_example import Extras
from treadle.data.tokenized.table import Table
from treadle.data.tokenized.weight_spans import weights_between

GAP = -1  # in place of an example's index, this keeps the place of a row that was left out


class LazyExamples(Sequence[Example]):
    """A sequence that makes each example when it is asked for."""

    @abstractmethod
    def _example(self, index: int) -> Example:
        """Make the example at an index that is within range and not negative."""

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        selected = range(len(self))[index]  # a range checks the bounds and resolves negative indices
        if isinstance(selected, int):
            return self._example(selected)
        return [self._example(position) for position in selected]


class TableExamples(LazyExamples):
    """The examples of a table at these indices, or all of them. A `GAP` gives an example with no samples."""

    def __init__(self, table: Table, indices: NDArray[np.int64] | None = None) -> None:
        self._table = table
        self._indices = indices

    def __len__(self) -> int:
        if self._indices is None:
            return len(self._table.row_ids)
        return len(self._indices)

    def _example(self, index: int) -> Example:
        if self._indices is not None:
            index = int(self._indices[index])
        if index == GAP:
            return Example(id=GAP, samples=())
        first_sample, end_sample = self._table.example_bounds[index : index + 2]
        samples = tuple(self._sample(number) for number in range(first_sample, end_sample))
        row_id = int(self._table.row_ids[index])
        is_document = bool(self._table.is_document[index])
        extras = self._extras(index, row_id)
        if extras is None:
            return Example(id=row_id, samples=samples, is_document=is_document)
        if extras.token_types:
            samples = (replace(samples[0], token_types=np.array(extras.token_types, np.int64)),)
        if extras.images:
            for sample in samples:
                with_image_ids(sample.tokens, extras.images.placeholder, extras.images.counts)
        return Example(
            id=row_id,
            samples=samples,
            prompt=extras.prompt,
            columns=extras.columns,
            messages=extras.messages,
            tools=extras.tools,
            is_document=is_document,
        )

    def _sample(self, number: int) -> Sample:
        table = self._table
        start, end = table.sample_bounds[number : number + 2]
        return Sample(
            tokens=table.tokens[start:end].astype(np.int64),
            scored=table.scored[start:end].copy(),
            weights=weights_between(table.weight_spans, start, end),
        )

    def _extras(self, index: int, row_id: int) -> Extras | None:
        """Return a new copy of the example's extras, since a reward function may change what it is given."""
        table = self._table
        start, end = table.extras_bounds[index : index + 2]
        if end > start:
            return Extras.from_stored(json.loads(table.extras_json[start:end].tobytes()))
        return deepcopy(table.python_extras.get(row_id))


class Windows(LazyExamples):
    """Pretraining documents that are laid end to end, and cut into windows which share one token with the next.

    So each token but a document's first is scored once, and a window computes `length` positions.
    """

    def __init__(self, table: Table, *, starts: NDArray[np.int64], bounds: NDArray[np.int64], length: int) -> None:
        self._tokens = table.tokens
        self._weight_spans = table.weight_spans
        self._starts = starts  # where each document begins in the table, which may hold other documents between them
        self._bounds = bounds  # of the documents once they are laid end to end
        self._length = length

    @classmethod
    def between(cls, table: Table, *, starts: NDArray[np.int64], ends: NDArray[np.int64], length: int) -> "Windows":
        """Return windows over these ranges of the table's tokens, without those that have no token to score."""
        sizes = ends - starts
        kept = sizes > 1
        bounds = np.concatenate([[0], np.cumsum(sizes[kept])])
        return cls(table, starts=starts[kept], bounds=bounds, length=length)

    @property
    def document_count(self) -> int:
        return len(self._starts)

    def document(self, index: int) -> NDArray[np.unsignedinteger]:
        """Return the token ids of a whole document."""
        start = self._starts[index]
        size = self._bounds[index + 1] - self._bounds[index]
        return self._tokens[start : start + size]

    def __len__(self) -> int:
        positions = max(int(self._bounds[-1]) - 1, 0)  # the very last token predicts nothing
        return (positions + self._length - 1) // self._length

    def _example(self, index: int) -> Example:
        position = index * self._length
        window_end = min(position + self._length + 1, int(self._bounds[-1]))
        document = int(np.searchsorted(self._bounds, position, side="right")) - 1
        samples = []
        while position < window_end:
            sample_end = min(window_end, int(self._bounds[document + 1]))
            size = sample_end - position
            if size > 1:
                start = self._starts[document] + position - self._bounds[document]
                tokens = self._tokens[start : start + size].astype(np.int64)
                weights = weights_between(self._weight_spans, start, start + size)
                samples.append(Sample(tokens=tokens, scored=np.arange(size) > 0, weights=weights))
            position = sample_end
            document += 1
        return Example(id=index, samples=tuple(samples), is_document=True)


def all_examples(table: Table, window: int | None) -> LazyExamples:
    """Return the whole table as pretraining windows of that length, or as rows if `window` is None."""
    if window:
        return Windows(table, starts=table.sample_bounds[:-1], bounds=table.sample_bounds, length=window)
    return TableExamples(table)
