"""Runs `treadle inspect`, which prints what was read, some examples, and the figures that reveal a mistake."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console

from treadle.batching.forest import Path, build_forest
from treadle.commands.inspection.examples import print_example
from treadle.commands.inspection.labels import print_labels
from treadle.commands.inspection.printing import print_heading, print_line
from treadle.commands.inspection.survey import describe_totals, length_histogram, surveyed_unit, take_survey
from treadle.data.corpus import Corpus, TokenizedSource
from treadle.data.sample import Example
from treadle.errors import require
from treadle.report.run_log import console_log
from treadle.rollout.user_code import UserFiles
from treadle.run.flag_effects import require_effects
from treadle.run.inputs import open_inputs, with_loaded_objective
from treadle.tasks.options import LanguageOptions, has_training_data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCHES_FOR_SHARING = 50  # the saving of prefix sharing is measured on so many batches

_DataSets = dict[str, list[Sequence[Example]]]  # the examples of each source, by the name of its data set


def inspect(options: LanguageOptions, *, samples: int = 3) -> None:
    """Print the data as the model will see it, with `samples` examples in full. No weights are loaded."""
    require_effects(options)
    with console_log(options.log.level):
        has_held_out_data = options.data.valid is not None or options.data.test is not None
        require(has_training_data(options) or has_held_out_data, "--data.train is missing. Pass the data to inspect.")
        inputs = open_inputs(with_loaded_objective(options, UserFiles()))
        show(inputs.corpus, inputs.tokenizer, batch_size=options.batch_size, samples=samples)


def show(
    corpus: Corpus,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    batch_size: int,
    samples: int = 3,
    console: Console | None = None,
) -> None:
    """Print each source of the corpus, its first `samples` examples, a histogram of lengths, and the totals."""
    console = console or Console()
    for source in corpus.sources:
        _print_source(console, source, corpus)

    data_sets = _data_sets(corpus)
    batches = []
    first_examples: Sequence[Example]
    if corpus.train:
        batches = _first_batches(corpus, batch_size=batch_size, min_examples=samples)
        first_examples = list(chain.from_iterable(batches))
    else:
        first_set = next(iter(data_sets.values()))
        first_examples = first_set[0]
    for example in first_examples[:samples]:
        print_example(console, example, corpus.kind, tokenizer)

    _print_surveys(console, data_sets, corpus)
    if corpus.kind == "labelled":
        print_labels(console, corpus)
    elif batches:
        saved = _share_saved_by_prefixes(batches)
        line = f"Prefix sharing saves {saved:.1%} of the tokens in the first {len(batches)} batches of {batch_size}."
        print_line(console, line)
        _print_share_of_documents(console, batches)


def distinct_prefixes(batch: Sequence[Example]) -> int:
    """Return how many tokens a batch has if each shared prefix is counted once."""
    no_outputs = np.empty(0, np.int64)
    paths = []
    for example in batch:
        for sample in example.samples:
            paths.append(Path(sample.tokens, logits_indices=no_outputs, targets=no_outputs, sample=0, offset=0))
    return len(build_forest(paths))


def _share_saved_by_prefixes(batches: list[list[Example]]) -> float:
    all_tokens = 0
    for example in chain.from_iterable(batches):
        all_tokens += sum(len(sample.tokens) for sample in example.samples)
    computed_tokens = sum(distinct_prefixes(batch) for batch in batches)
    return 1 - computed_tokens / all_tokens


def _print_share_of_documents(console: Console, batches: list[list[Example]]) -> None:
    """Print how much of the loss is the documents', if the batches have both documents and chats."""
    in_documents = 0
    in_all = 0
    for example in chain.from_iterable(batches):
        scored = sum(int(sample.scored.sum()) for sample in example.samples)
        in_all += scored
        if example.is_document:
            in_documents += scored
    if 0 < in_documents < in_all:
        share = in_documents / in_all
        print_line(console, f"Documents have {share:.0%} of the scored tokens in those batches, and chats the rest.")


def _data_sets(corpus: Corpus) -> _DataSets:
    """Return the training data, if there is any, and then each validation and test set."""
    data_sets: _DataSets = {}
    if corpus.train:
        data_sets["train"] = [source.examples for source in corpus.train]
    for role, sets in (("valid", corpus.valid), ("test", corpus.test)):
        for name, examples in sets.items():
            data_sets[f"{role} {name}".strip()] = [examples]
    return data_sets


def _first_batches(corpus: Corpus, *, batch_size: int, min_examples: int) -> list[list[Example]]:
    """Return the batches with which training would begin, but none beyond the first epoch."""
    feed = corpus.feed(batch_size)
    batches: list[list[Example]] = []
    example_count = 0
    while feed.epochs == 0 and (len(batches) < _BATCHES_FOR_SHARING or example_count < min_examples):
        batch = feed.next()
        batches.append(batch)
        example_count += len(batch)
    return batches


def _print_source(console: Console, source: TokenizedSource, corpus: Corpus) -> None:
    """Print how the source's rows were read, and which were dropped or cut."""
    heading = f"{source.role}: {source.name}"
    if source.role == "train" and len(corpus.train) > 1:
        heading += f", weight {source.weight:g}"
    if source.streamed:
        heading += " (a stream; its first block)"
    print_heading(console, heading)
    for shape, count in source.findings.shapes.items():
        print_line(console, f"  {count:,} rows read as {shape}")
    if corpus.kind == "text":
        print_line(console, f"  {len(source.examples):,} windows of {corpus.max_length:,} tokens")
    if source.has_document_windows:
        count = int(source.table.is_document.sum())
        print_line(console, f"  {count:,} windows of documents, each of up to {corpus.config.document_window:,} tokens")
    for warning in source.findings.warnings().values():
        print_line(console, f"  {warning}", style="yellow")
    if not source.findings.counts:
        print_line(console, "  No row was dropped or cut.")


def _print_surveys(console: Console, data_sets: _DataSets, corpus: Corpus) -> None:
    """Print a histogram of the first data set's lengths, and the totals of every set."""
    has_stream = any(source.streamed for source in corpus.train)
    surveys = {}
    for name, sources in data_sets.items():
        surveys[name] = take_survey(sources, is_streamed=has_stream and name == "train")
    first_name = next(iter(surveys))
    print_heading(console, f"Lengths in tokens: {first_name} {surveyed_unit(corpus.kind)}")
    console.print(length_histogram(surveys[first_name].lengths))
    print_heading(console, "Totals")
    for name, survey in surveys.items():
        train = None if name == "train" else surveys.get("train")
        print_line(console, f"{name}: {describe_totals(survey, corpus.kind, train=train)}")
