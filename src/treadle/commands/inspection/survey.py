"""Counts a data set's tokens, lengths and duplicates, and how much of it is also in the training data."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from rich.table import Table

from treadle.data.sample import Example
from treadle.data.tokenized.preprocessing import Kind
from treadle.data.tokenized.views import Windows

_MAX_SURVEYED = 200_000  # examples or documents of each source
_HISTOGRAM_BINS = 8
_LONGEST_BAR = 40  # characters


@dataclass
class DataCounts:
    """Counts and digests of one data set's examples, or in pretraining of its documents."""

    is_partial: bool  # whether only the start of the data was surveyed
    lengths: list[int] = field(default_factory=list)  # of each example's longest sample
    digests: list[bytes] = field(default_factory=list)  # of each example's tokens
    prompt_digests: list[bytes] = field(default_factory=list)  # of the tokens before each example's first reply
    tokens: int = 0
    scored_tokens: int = 0

    def add_document(self, tokens: NDArray[np.unsignedinteger]) -> None:
        self._add_samples([tokens])
        self.scored_tokens += len(tokens) - 1

    def add_example(self, example: Example) -> None:
        self._add_samples([sample.tokens for sample in example.samples])
        self.scored_tokens += sum(int(sample.scored.sum()) for sample in example.samples)
        first_sample = example.samples[0]
        prompt_length = int(np.argmax(first_sample.scored))
        if prompt_length > 1:  # a row that is scored whole has no prompt, but only a first token
            self.prompt_digests.append(_digest([first_sample.tokens[:prompt_length]]))

    def _add_samples(self, samples: list[NDArray[np.integer]]) -> None:
        lengths = [len(tokens) for tokens in samples]
        self.lengths.append(max(lengths))
        self.tokens += sum(lengths)
        self.digests.append(_digest(samples))


def take_survey(sources: list[Sequence[Example]], *, is_streamed: bool) -> DataCounts:
    """Survey the start of each of a data set's sources. Of a stream, only the first block is at hand."""
    survey = DataCounts(is_partial=is_streamed)
    for examples in sources:
        count = examples.document_count if isinstance(examples, Windows) else len(examples)
        if count > _MAX_SURVEYED:
            survey.is_partial = True
        for index in range(min(count, _MAX_SURVEYED)):
            if isinstance(examples, Windows):
                survey.add_document(examples.document(index))
            else:
                survey.add_example(examples[index])
    return survey


def surveyed_unit(kind: Kind) -> str:
    """Return the word for the things that a survey of this kind of data counts."""
    return "documents" if kind == "text" else "examples"


def describe_totals(survey: DataCounts, kind: Kind, *, train: DataCounts | None) -> str:
    """Return a line with the survey's totals, and with its overlap with `train` if that is given."""
    count = len(survey.digests)
    size = f"{count:,} {surveyed_unit(kind)}"
    if survey.is_partial:
        size = f"the first {size}"
    parts = [size, f"{survey.tokens:,} tokens"]
    if kind not in ("prompt", "labelled"):
        parts.append(f"{survey.scored_tokens:,} scored ({survey.scored_tokens / survey.tokens:.0%})")
    duplicates = count - len(set(survey.digests))
    parts.append(f"{duplicates:,} duplicates")
    if train:
        training_data = "the surveyed part of the training data" if train.is_partial else "the training data"
        parts.append(f"{_count_found(survey.digests, among=train.digests):,} also in {training_data}")
        if kind in ("chat", "pair"):
            shared_prompts = _count_found(survey.prompt_digests, among=train.prompt_digests)
            parts.append(f"{shared_prompts:,} whose first prompt is in it")
    return ", ".join(parts) + "."


def length_histogram(lengths: list[int]) -> Table:
    """Return a histogram whose bins grow by a constant factor, since lengths have a long tail."""
    edges = np.geomspace(min(lengths), max(lengths) + 1, _HISTOGRAM_BINS + 1)
    edges = np.unique(edges.round().astype(int))
    counts, _ = np.histogram(lengths, edges)
    table = Table.grid(padding=(0, 2))
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify)
    for (low, high), count in zip(pairwise(edges), counts, strict=True):
        bar = "█" * math.ceil(_LONGEST_BAR * count / counts.max())
        table.add_row(f"{low:,} to {high - 1:,}", f"{count:,}", bar)
    return table


def _count_found(digests: list[bytes], *, among: list[bytes]) -> int:
    known = set(among)
    return len([digest for digest in digests if digest in known])


def _digest(samples: list[NDArray[np.integer]]) -> bytes:
    digest = hashlib.sha256()
    for tokens in samples:
        digest.update(len(tokens).to_bytes(8))
        digest.update(tokens.tobytes())
    return digest.digest()[:12]
