"""`treadle inspect`: the data as the model will see it."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from treadle.batching.forest import Path, grow
from treadle.data.corpus import Corpus, TokenizedSource
from treadle.data.images.keys import images_in, keys_in
from treadle.data.images.reader import images_of
from treadle.data.sample import Example, Sample
from treadle.errors import require
from treadle.report.run_log import console_log
from treadle.rollout.user_code import UserFiles
from treadle.run.inputs import open_inputs, with_loaded_objective
from treadle.tasks.options import LanguageOptions

_SURVEYED = 200_000  # examples or documents of each set
_BATCHES = 50
_BINS = 8
_SHOWN = 1200  # characters of one scored or unscored stretch
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class _Survey:
    """Counts and digests of one data set's examples; in pretraining, of its documents."""

    lengths: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    prompts: list[bytes] = field(default_factory=list)
    tokens: int = 0
    scored: int = 0
    partial: bool = False


def inspect(options: LanguageOptions, *, samples: int = 3) -> None:
    """Print the data as the model will see it. No weights are loaded."""
    with console_log(options.log.level):
        data = options.data
        require(any(each is not None for each in (data.train, data.valid, data.test)), "--data.train is missing.")
        _, tokenizer, corpus = open_inputs(with_loaded_objective(options, UserFiles()))
        show(corpus, tokenizer, batch_size=options.batch_size, samples=samples)


def show(corpus: Corpus, tokenizer: Any, *, batch_size: int, samples: int = 3, console: Console | None = None) -> None:
    """Print what was read, some examples, and the figures that reveal a mistake."""
    out = console or Console()
    for source in corpus.sources:
        _show_source(out, source, corpus)

    sets = {"train": [source.examples for source in corpus.train]} if corpus.train else {}
    for role, named in (("valid", corpus.valid), ("test", corpus.test)):
        sets |= {f"{role} {name}".strip(): [examples] for name, examples in named.items()}
    batches = _first_batches(corpus, batch_size, samples) if corpus.train else []
    first = [example for batch in batches for example in batch] or next(iter(sets.values()))[0]
    for example in first[:samples]:
        _show_example(out, example, corpus.kind, tokenizer)

    unit = "documents" if corpus.kind == "text" else "examples"
    surveys = {name: _survey(parts, corpus.kind) for name, parts in sets.items()}
    if any(source.streamed for source in corpus.train):
        surveys["train"].partial = True
    name, survey = next(iter(surveys.items()))
    _heading(out, f"Lengths in tokens: {name} {unit}")
    out.print(_histogram(survey.lengths))
    _heading(out, "Totals")
    for name, survey in surveys.items():
        _say(out, f"{name}: {_totals(survey, unit, surveys.get('train') if name != 'train' else None, corpus.kind)}")
    if batches:
        total = sum(len(sample.tokens) for batch in batches for example in batch for sample in example.samples)
        saved = 1 - sum(map(distinct_prefixes, batches)) / total
        _say(
            out, f"Prefix sharing saves {saved:.1%} of the tokens in the first {len(batches)} batches of {batch_size}."
        )


def distinct_prefixes(batch: Sequence[Example]) -> int:
    """The tokens left of a batch when each shared prefix is counted once."""
    unread = np.empty(0, np.int64)
    return len(grow([Path(sample.tokens, unread, unread, 0, 0) for example in batch for sample in example.samples]))


def _safe(text: str) -> str:
    """Escape control characters, so that data cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _say(out: Console, text: str, style: str = "") -> None:
    out.print(Text(_safe(text), style), soft_wrap=True)


def _heading(out: Console, text: str) -> None:
    out.print()
    _say(out, text, "bold")


def _show_source(out: Console, source: TokenizedSource, corpus: Corpus) -> None:
    findings = source.findings
    weight = f", weight {source.weight:g}" if source.role == "train" and len(corpus.train) > 1 else ""
    _heading(out, f"{source.role}: {source.name}{weight}" + (" (a stream; its first block)" if source.streamed else ""))
    for shape, count in findings.shapes.items():
        _say(out, f"  {count:,} rows read as {shape}")
    if corpus.kind == "text":
        _say(out, f"  {len(source.examples):,} windows of {corpus.max_length:,} tokens")
    for line in findings.warnings().values():
        _say(out, f"  {line}", "yellow")
    if not findings.counts:
        _say(out, "  No row was dropped or cut.")


def _first_batches(corpus: Corpus, batch_size: int, samples: int) -> list[list[Example]]:
    feed, batches = corpus.feed(batch_size), list[list[Example]]()
    while feed.epochs == 0 and (len(batches) < _BATCHES or sum(map(len, batches)) < samples):
        batches.append(feed.next())
    return batches


def _show_example(out: Console, example: Example, kind: str, tokenizer: Any) -> None:
    for index, sample in enumerate(example.samples):
        part = f", part {index + 1} of {len(example.samples)}" if len(example.samples) > 1 else ""
        part = (", chosen", ", rejected")[index] if kind == "pair" else part
        scored = f", {sample.scored.sum():,} scored, shown in ⟦ ⟧" if sample.scored.any() else ""
        _heading(out, f"Example {example.id}{part}: {len(sample.tokens):,} tokens{scored}")
        out.print(_marked(sample, tokenizer), soft_wrap=True)
    images = images_of(tokenizer)
    for image in [images.store.known[key] for key in images_in(example.samples[0].tokens) if images]:
        _say(out, f"  image: {image.path or 'in the row'}, {image.size[0]} by {image.size[1]} pixels", "cyan")
    for name, value in example.columns.items():
        if not (isinstance(value, str) and keys_in(value)):
            _say(out, f"  {name} = {_shortened(repr(value))}", "cyan")


def _marked(sample: Sample, tokenizer: Any) -> Text:
    text, end, done = Text(), 0, ""
    for scored, run in groupby(sample.scored):
        end += len(list(run))
        # Decoding a stretch alone would lose its leading space in many tokenizers.
        upto = _text_of(sample.tokens[:end].tolist(), tokenizer)
        stretch, done = _safe(_shortened(upto[len(done) :])), upto
        text.append(f"⟦{stretch}⟧" if scored else stretch, "green" if scored else "dim")
    return text


def _text_of(tokens: list[int], tokenizer: Any) -> str:
    runs = ((is_image, list(run)) for is_image, run in groupby(tokens, key=lambda token: token < 0))
    return "".join(
        f"[{len(run)} image tokens]" if is_image else tokenizer.decode(run, clean_up_tokenization_spaces=False)
        for is_image, run in runs
    )


def _shortened(text: str) -> str:
    half = _SHOWN // 2
    return text if len(text) <= _SHOWN + 100 else f"{text[:half]} … {len(text) - _SHOWN:,} characters … {text[-half:]}"


def _survey(parts: list[Any], kind: str) -> _Survey:
    survey = _Survey()
    for examples in parts:
        count = examples.document_count if kind == "text" else len(examples)
        survey.partial |= count > _SURVEYED
        for index in range(min(count, _SURVEYED)):
            if kind == "text":
                rows = [examples.document(index)]
                survey.scored += len(rows[0]) - 1
            else:
                samples = examples[index].samples
                rows = [sample.tokens for sample in samples]
                survey.scored += sum(int(sample.scored.sum()) for sample in samples)
                # A row that is scored whole has no prompt, only a first token.
                if (start := int(np.argmax(samples[0].scored))) > 1:
                    survey.prompts.append(_digest([rows[0][:start]]))
            survey.lengths.append(max(map(len, rows)))
            survey.tokens += sum(map(len, rows))
            survey.digests.append(_digest(rows))
    return survey


def _digest(rows: list[Any]) -> bytes:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(len(row).to_bytes(8))
        digest.update(row)
    return digest.digest()[:12]


def _totals(survey: _Survey, unit: str, train: _Survey | None, kind: str) -> str:
    count = len(survey.digests)
    parts = [f"{'the first ' if survey.partial else ''}{count:,} {unit}", f"{survey.tokens:,} tokens"]
    if kind != "prompt":
        parts.append(f"{survey.scored:,} scored ({survey.scored / survey.tokens:.0%})")
    parts.append(f"{count - len(set(survey.digests)):,} duplicates")
    if train:
        seen, asked = set(train.digests), set(train.prompts)
        data = "the surveyed part of the training data" if train.partial else "the training data"
        parts.append(f"{sum(digest in seen for digest in survey.digests):,} also in {data}")
        if kind in ("chat", "pair"):
            parts.append(f"{sum(digest in asked for digest in survey.prompts):,} whose first prompt is in it")
    return ", ".join(parts) + "."


def _histogram(lengths: list[int]) -> Table:
    # Lengths have a long tail, so the bins grow by a constant factor.
    edges = np.unique(np.geomspace(min(lengths), max(lengths) + 1, _BINS + 1).round().astype(int))
    counts, _ = np.histogram(lengths, edges)
    table = Table.grid(padding=(0, 2))
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify)
    for (low, high), count in zip(pairwise(edges), counts, strict=True):
        table.add_row(f"{low:,} to {high - 1:,}", f"{count:,}", "█" * -(-40 * count // counts.max()))
    return table
