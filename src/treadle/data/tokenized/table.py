"""Stores a source's tokens as a few flat arrays, which are laid out alike in memory and in the token cache's files."""

import hashlib
import json
import mmap
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from treadle.data.findings import Findings
from treadle.data.tokenized.examples import TokenizedExample
from treadle.data.tokenized.preprocessing import Kind
from treadle.data.tokenized.rendered_example import Extras
from treadle.data.tokenized.tokenizer import MaskedIds
from treadle.data.tokenized.weight_spans import WEIGHT_SPAN, spans_of

# These name the files of a cache entry. `Table.from_buffers` shows which array each one holds.
COLUMNS = ("tokens", "scored", "weights", "samples", "examples", "ids", "documents", "extra", "extras")
ColumnBytes = bytes | mmap.mmap

_INT64 = struct.Struct("<q")
_BOOL = struct.Struct("?")
_MEMORY_ADDRESS = re.compile(r" at 0x\w+")  # an object's `str` may hold one, which differs from process to process


@dataclass(frozen=True)
class TableSummary:
    """What is known of a table once it is written."""

    digest: str  # of the content, which checkpoints store to notice that the data has changed
    longest: int  # the length of the longest sample


@dataclass(frozen=True)
class Table:
    """The examples of one source, laid end to end. In pretraining it has only samples, each of which is a document.

    An array of bounds starts with 0, so that item `i` reaches from `bounds[i]` to `bounds[i + 1]`.
    """

    tokens: NDArray[np.unsignedinteger]
    scored: NDArray[np.bool_]  # the loss mask of `tokens`, which is empty in pretraining
    weight_spans: NDArray[np.void]  # the spans of `tokens` whose loss weight is not 1
    sample_bounds: NDArray[np.int64]  # in `tokens`
    example_bounds: NDArray[np.int64]  # in the samples
    row_ids: NDArray[np.int64]  # the index of each example's row in the source
    is_document: NDArray[np.bool_]  # whether each example is a window of a document
    extras_json: NDArray[np.uint8]  # each example's `Extras`, unless it has none or JSON would change them
    extras_bounds: NDArray[np.int64]  # in `extras_json`
    digest: str
    longest: int
    findings: Findings
    python_extras: dict[int, Extras] = field(default_factory=dict)  # by row id, where JSON cannot hold them (dates)

    @classmethod
    def from_buffers(
        cls, buffers: Mapping[str, ColumnBytes], summary: TableSummary, *, findings: Findings, vocabulary_size: int
    ) -> "Table":
        """Return a table over the bytes that `write_table` wrote for each column, without copying them."""
        return cls(
            tokens=np.frombuffer(buffers["tokens"], _token_dtype(vocabulary_size)),
            scored=np.frombuffer(buffers["scored"], np.bool_),
            weight_spans=np.frombuffer(buffers["weights"], WEIGHT_SPAN),
            sample_bounds=np.frombuffer(buffers["samples"], "<i8"),
            example_bounds=np.frombuffer(buffers["examples"], "<i8"),
            row_ids=np.frombuffer(buffers["ids"], "<i8"),
            is_document=np.frombuffer(buffers["documents"], np.bool_),
            extras_json=np.frombuffer(buffers["extra"], np.uint8),
            extras_bounds=np.frombuffer(buffers["extras"], "<i8"),
            digest=summary.digest,
            longest=summary.longest,
            findings=findings,
        )


def write_table(
    examples: Iterable[TokenizedExample], files: Mapping[str, IO[bytes]], *, kind: Kind, vocabulary_size: int
) -> TableSummary:
    """Write the examples into the files, of which there is one for each of `COLUMNS`."""
    writer = _TableWriter(files, vocabulary_size)
    for example in examples:
        if kind == "text":
            writer.add_chunk(example)
        else:
            writer.add_row(example)
    return writer.finish()


class _TableWriter:
    """Appends to the columns of a table, and computes its digest.

    Checkpoints keep the digest, so it covers the ids, masks, weights and bounds in a form that never changes.
    """

    def __init__(self, files: Mapping[str, IO[bytes]], vocabulary_size: int) -> None:
        self._files = files
        self._token_dtype = _token_dtype(vocabulary_size)
        self._digest = hashlib.sha256()
        self._token_count = 0
        self._sample_count = 0
        self._sample_start = 0  # where the unfinished sample begins in the tokens
        self._extras_size = 0
        self._longest = 0
        for column in ("samples", "examples", "extras"):
            files[column].write(_INT64.pack(0))

    def add_chunk(self, example: TokenizedExample) -> None:
        """Append a chunk of a pretraining document. The document's last chunk ends its sample."""
        for sample in example.samples:
            repeated = example.rendered.overlap
            if repeated and not self._token_count:
                repeated -= 1  # a stream's block begins within this document, and needs the token before its first
            if sample.weights is not None:
                self._write_weights(sample.weights[repeated:])
            self._write_tokens(sample.ids[repeated:])
            if example.rendered.is_last_chunk:
                self._end_sample()

    def add_row(self, example: TokenizedExample) -> None:
        """Append an example of any kind but pretraining text."""
        for sample in example.samples:
            self._write_masked_sample(sample)
        example_end = _INT64.pack(self._sample_count)
        self._files["examples"].write(example_end)
        self._digest.update(example_end)
        self._files["ids"].write(_INT64.pack(example.rendered.id))
        self._files["documents"].write(_BOOL.pack(example.rendered.is_document))
        if example.rendered.extras:
            self._write_extras(example.rendered.extras)
        self._files["extras"].write(_INT64.pack(self._extras_size))

    def finish(self) -> TableSummary:
        """End the last sample, which is unfinished if a stream's block ends within a document."""
        if self._token_count > self._sample_start:
            self._end_sample()
        return TableSummary(digest=self._digest.hexdigest()[:16], longest=self._longest)

    def _write_masked_sample(self, sample: MaskedIds) -> None:
        if sample.weights is not None:
            self._write_weights(sample.weights)
        self._write_tokens(sample.ids)
        mask = sample.mask.tobytes()
        self._files["scored"].write(mask)
        self._digest.update(mask)
        self._end_sample()

    def _write_weights(self, weights: NDArray[np.float32]) -> None:
        """Append the loss weights of the tokens that are written next."""
        spans = spans_of(weights, offset=self._token_count).tobytes()
        self._files["weights"].write(spans)
        self._digest.update(spans)

    def _write_tokens(self, ids: NDArray[np.uint32]) -> None:
        self._files["tokens"].write(ids.astype(self._token_dtype).tobytes())
        self._digest.update(ids.astype("<u4", copy=False).tobytes())
        self._token_count += len(ids)

    def _end_sample(self) -> None:
        sample_end = _INT64.pack(self._token_count)
        self._files["samples"].write(sample_end)
        self._digest.update(sample_end)
        self._longest = max(self._longest, self._token_count - self._sample_start)
        self._sample_start = self._token_count
        self._sample_count += 1

    def _write_extras(self, extras: Extras) -> None:
        """Store the extras if JSON can hold them. The digest covers them in any case."""
        stored = extras.to_stored()
        as_json = json.dumps(stored, skipkeys=True, default=_repeatable_text).encode()
        if is_json(stored):
            self._extras_size += self._files["extra"].write(as_json)
        self._digest.update(hashlib.sha256(as_json).digest())


def is_json(value: Any) -> bool:
    """Return whether the value comes back from JSON with the same types."""
    if type(value) is dict:
        return all(type(key) is str and is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(is_json, value))
    return type(value) in (str, int, float, bool, type(None))


def _repeatable_text(value: object) -> str:
    return _MEMORY_ADDRESS.sub("", str(value))


def _token_dtype(vocabulary_size: int) -> str:
    return "<u2" if vocabulary_size <= 1 << 16 else "<u4"
