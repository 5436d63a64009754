"""Streams a source that is too large to cache, by tokenizing and shuffling one block of rows at a time."""

import io
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from treadle.data.findings import Findings
from treadle.data.loader.order import permuted
from treadle.data.readers.sources import Shard, describe
from treadle.data.sample import Example
from treadle.data.tokenized.examples import batched, tokenize
from treadle.data.tokenized.preprocessing import PreprocessConfig, Preprocessor
from treadle.data.tokenized.rendered_example import RenderedExample
from treadle.data.tokenized.table import COLUMNS, Table, write_table
from treadle.data.tokenized.views import all_examples
from treadle.errors import require
from treadle.seeds import derive_seed

logger = logging.getLogger(__name__)

# These decide the order of examples, so a change breaks the resume of streamed runs.
BLOCK_CHARACTERS = 1 << 23
BLOCK_EXAMPLES = 4096


@dataclass(frozen=True)
class _BlockStart:
    """Where in a source a block begins. The defaults are the start of the source."""

    shard: int = 0
    row: int = 0  # the row's index in its shard
    chunk: int = 0  # a block may begin in the middle of a long document
    row_id: int = 0  # the row's index in the whole source


def first_block(shards: list[Shard], config: PreprocessConfig) -> Table:
    """Return the first block of a stream that has any tokens, to check and to show before training."""
    preprocessor = Preprocessor(config, Findings())
    for _, table in _read_blocks(shards, preprocessor, _BlockStart()):
        if len(table.tokens):
            return table
    return tokenize_block([], preprocessor)


class StreamCursor:
    """A cursor over a stream. Its state is where the current block starts, and how much of that block is used.

    To resume, the rows of the current file before that place are read again, but not tokenized.
    """

    size: int | None = None

    def __init__(self, shards: list[Shard], config: PreprocessConfig, *, seed: int | None, reported: Findings) -> None:
        """Stand at the start of the stream. `reported` holds the counts that the user has been warned of already."""
        self._shards = shards
        self._config = config
        self._seed = seed
        self._reported_counts = dict(reported.counts)
        self.taken = 0
        self.passes = 0
        self._block_start = _BlockStart()
        self._taken_from_block = 0
        self._taken_before_block = 0  # in this pass
        self._blocks: Iterator[tuple[_BlockStart, Table]] | None = None  # None until the current block is read
        self._examples: Sequence[Example] = ()  # of the current block
        self._order = np.arange(0)  # in which those examples are taken

    def next(self) -> Example:
        if self._blocks is None:
            has_block = self._load_next_block()
            require(
                has_block,
                f"{describe(self._shards)} has changed: it now ends before the place that the run has reached. "
                "Put the data back as it was, or start a new run with another --out.",
            )
        example = self._examples[int(self._order[self._taken_from_block])]
        if self._config.kind == "text":  # each block numbers its windows from 0
            example = replace(example, id=self._taken_before_block + example.id)
        self.taken += 1
        self._taken_from_block += 1
        if self._taken_from_block == len(self._examples):
            self._finish_block()
        return example

    def state_dict(self) -> dict[str, int]:
        return {
            "part": self._block_start.shard,
            "row": self._block_start.row,
            "piece": self._block_start.chunk,
            "id": self._block_start.row_id,
            "drawn": self.taken,
            "passes": self.passes,
            "used": self._taken_from_block,
            "before": self._taken_before_block,
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._block_start = _BlockStart(shard=state["part"], row=state["row"], chunk=state["piece"], row_id=state["id"])
        self.taken = state["drawn"]
        self.passes = state["passes"]
        self._taken_from_block = state["used"]
        self._taken_before_block = state["before"]
        self._blocks = None

    def _finish_block(self) -> None:
        """Move on to the next block at once, because nothing else tells whether the pass has ended."""
        self._taken_before_block += self._taken_from_block
        self._taken_from_block = 0
        has_block = self._load_next_block()
        if not has_block:
            self.passes += 1
            self._block_start = _BlockStart()
            self._taken_before_block = 0
            self._blocks = None

    def _load_next_block(self) -> bool:
        """Read on to the next block that has examples, and shuffle it. Return False at the end of the stream."""
        if self._blocks is None:
            preprocessor = Preprocessor(self._config, Findings())
            self._blocks = _read_blocks(self._shards, preprocessor, self._block_start)
        for start, table in self._blocks:
            self._block_start = start
            self._warn_of(table.findings)
            self._examples = all_examples(table, self._config.window)
            count = len(self._examples)
            if not count:
                continue
            self._order = np.arange(count)
            if self._seed is not None:
                seed = derive_seed(self._seed, self.passes, self._taken_before_block)
                self._order = permuted(self._order, count, seed=seed)
            return True
        return False

    def _warn_of(self, findings: Findings) -> None:
        """Warn of each kind of problem in the rows when it is first seen, and whenever its count has doubled."""
        for what, warning in findings.warnings().items():
            if findings.counts[what] >= 2 * self._reported_counts.get(what, 0):
                self._reported_counts[what] = findings.counts[what]
                logger.warning("%s, so far: %s", describe(self._shards), warning)


def _read_blocks(
    shards: list[Shard], preprocessor: Preprocessor, start: _BlockStart
) -> Iterator[tuple[_BlockStart, Table]]:
    """Yield each block from `start` on, tokenized, with the place where it begins."""
    block_start: _BlockStart | None = None

    def examples() -> Iterator[RenderedExample]:
        nonlocal block_start
        for place, example in _render_from(shards, preprocessor, start):
            if block_start is None:
                block_start = place
            yield example

    # `batched` takes no example beyond the end of a block, so the next that it takes is the first of the next block.
    for block in batched(examples(), max_size=BLOCK_CHARACTERS, max_examples=BLOCK_EXAMPLES):
        assert block_start is not None
        table = tokenize_block(block, preprocessor)
        preprocessor.screening.require_sound(earlier_rows=start.row_id)
        yield block_start, table
        block_start = None
    preprocessor.screening.require_sound(earlier_rows=start.row_id)  # for the rows after the last example


def _render_from(
    shards: list[Shard], preprocessor: Preprocessor, start: _BlockStart
) -> Iterator[tuple[_BlockStart, RenderedExample]]:
    """Yield each rendered example from `start` on, with the place at which a block would begin with it."""
    rows_to_skip = start.row
    chunks_to_skip = start.chunk
    row_id = start.row_id
    for shard_index in range(start.shard, len(shards)):
        shard = shards[shard_index]
        rows = enumerate(shard.rows(preprocessor.config.expected))
        for row_index, row in islice(rows, rows_to_skip, None):
            chunks = enumerate(preprocessor.render(row, row_id, shard.folder))
            for chunk_index, example in islice(chunks, chunks_to_skip, None):
                yield _BlockStart(shard=shard_index, row=row_index, chunk=chunk_index, row_id=row_id), example
            chunks_to_skip = 0
            row_id += 1
        rows_to_skip = 0


def tokenize_block(block: list[RenderedExample], preprocessor: Preprocessor) -> Table:
    """Return the block as a table in memory, which is laid out like an entry of the token cache."""
    files = {column: io.BytesIO() for column in COLUMNS}
    vocabulary_size = preprocessor.config.encoder.vocabulary_size
    summary = write_table(tokenize(block, preprocessor), files, kind=preprocessor.kind, vocabulary_size=vocabulary_size)
    buffers = {column: file.getvalue() for column, file in files.items()}
    table = Table.from_buffers(buffers, summary, findings=preprocessor.findings, vocabulary_size=vocabulary_size)
    return replace(table, python_extras={example.id: example.extras for example in block if example.extras})
