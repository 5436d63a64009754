"""Opens a run's training, validation and test data, which is checked and tokenized before any weights load."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle.data.findings import Findings
from treadle.data.formats.chat import Renderer
from treadle.data.formats.document_end import find_document_end
from treadle.data.loader.feed import Cursor, Feed, ShuffledCursor
from treadle.data.loader.splits import alternating, indices_with_gaps, split_documents, split_rows
from treadle.data.loader.stream import StreamCursor, first_block
from treadle.data.options import NO_TEMPLATE, DataOptions
from treadle.data.readers.sources import Shard, describe, find_shards, named_sources, weighted_sources
from treadle.data.sample import Example
from treadle.data.tokenized.cache import cached_table
from treadle.data.tokenized.preprocessing import CLASSIFIER_KINDS, Kind, PreprocessConfig
from treadle.data.tokenized.table import Table
from treadle.data.tokenized.tokenizer import BatchTokenizer
from treadle.data.tokenized.views import TableExamples, all_examples
from treadle.errors import InputError, require
from treadle.flags import identity_of
from treadle.plurals import counted
from treadle.seeds import derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_LENGTH_WITHOUT_CONTEXT = 4096  # the default --data.max_length for a model whose config gives no context length
_WANTED = {
    "prompt": "prompt",
    "labelled": "labelled text",
    "unlabelled": "text",
}  # what a source of each kind must have


@dataclass(frozen=True)
class TokenizedSource:
    """One tokenized data source. Of a stream, this holds the first block."""

    role: str  # "train", "valid" or "test"
    shards: list[Shard]
    table: Table
    examples: Sequence[Example]
    weight: float  # its weight in the mix of training sources
    streamed: bool

    @property
    def name(self) -> str:
        return describe(self.shards)

    @property
    def findings(self) -> Findings:
        return self.table.findings

    @property
    def has_document_windows(self) -> bool:
        """Return whether the source has documents that were cut into windows one by one, as they are among chats."""
        return bool(self.table.is_document.any())


@dataclass(frozen=True)
class Corpus:
    """The training, validation and test examples of one run."""

    config: PreprocessConfig
    seed: int
    max_length: int
    sources: list[TokenizedSource]  # the training sources come first
    valid: dict[str, Sequence[Example]]  # by the name of the set, which is empty for a single set
    test: dict[str, Sequence[Example]]

    @property
    def kind(self) -> Kind:
        return self.config.kind

    @property
    def train(self) -> list[TokenizedSource]:
        return [source for source in self.sources if source.role == "train"]

    @property
    def has_images(self) -> bool:
        return any(source.findings.images for source in self.sources)

    @property
    def has_mixed_validation(self) -> bool:
        """Return whether a validation set has both documents and chats. They alternate, so its first two tell."""
        starts = [examples[:2] for examples in self.valid.values()]
        return any(start[0].is_document != start[-1].is_document for start in starts)

    @property
    def trained_document_end(self) -> int | None:
        """Return the token that ends the training data's documents, or None if there are none."""
        if self.kind == "text" or any(source.has_document_windows for source in self.train):
            return self.config.document_end
        return None

    @property
    def longest(self) -> int:
        """Return the length of the longest training sample, or `max_length` if that is less or the length unknown."""
        if not self.train or any(source.streamed for source in self.train):
            return self.max_length
        longest = max(source.table.longest for source in self.train)
        return min(longest, self.max_length)

    @property
    def identity(self) -> dict[str, str]:
        """Return all that decides the training batches but the seed and the batch size. A resume may change none."""
        train = self.train
        total_weight = sum(source.weight for source in train)
        is_streamed = any(source.streamed for source in train)
        is_chat = self.kind != "text"
        identity = {
            "training data": _digest([_content_of(source) for source in train]),
            "tokenizer": self.config.encoder.identity,
            "--data.train weights": ", ".join(f"{source.weight / total_weight:.9g}" for source in train),
            "--data.max_length": str(self.max_length),
            "--data.stream": str(is_streamed).lower(),
            **identity_of(self.config.options, prefix="data.", chat=is_chat),
        }
        if is_chat:
            identity["chat template"] = _digest(self.config.renderer.template.original)
        if self.config.takes_documents:
            identity["the token that ends a document (see --data.document_end)"] = str(self.config.document_end)
        if self.config.document_window:
            identity["--data.window"] = str(self.config.options.window or "--data.max_length")
        if self.config.images:
            identity["the image processor (see --data.image_kwargs)"] = _digest(self.config.images.settings)
        return identity

    @property
    def valid_identity(self) -> str:
        """Return a digest of the validation sets, which tells whether two evaluations can be compared."""
        digests = [source.table.digest for source in self.sources if source.role == "valid"]
        return _digest([list(self.valid), digests])

    def feed(self, batch_size: int) -> Feed:
        """Return a new data loader, which stands at the first training batch."""
        train = self.train
        require(train, "There is nothing to train on. Pass --data.train.")
        require(batch_size > 0, f"--batch_size must be at least 1, not {batch_size}.")
        if self.kind == "text":
            id_counts = [len(source.examples) for source in train]
        else:
            id_counts = [source.findings.rows for source in train]
        return Feed(
            [self._cursor(index, source) for index, source in enumerate(train)],
            weights=[source.weight for source in train],
            id_counts=id_counts,
            batch_size=batch_size,
            ramp_steps=self.config.options.ramp_steps,
        )

    def _cursor(self, index: int, source: TokenizedSource) -> Cursor:
        seed = None
        if self.config.options.shuffle:
            seed = derive_seed(self.seed, "order", index)
        if source.streamed:
            return StreamCursor(source.shards, self.config, seed=seed, reported=source.findings)
        return ShuffledCursor(source.examples, seed=seed)


def open_corpus(
    kind: Kind,
    options: DataOptions,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    context: int | None,
    seed: int,
    stop_tokens: Sequence[int] = (),
    keep_places: bool = False,
    columns: Sequence[str] = (),
    needs_verdict: bool = False,
    earlier_rules: bool = False,
    has_rewards: bool = True,
) -> Corpus:
    """Read the data as windows of "text", or as rows of another `Kind`, for a model of that context length.

    Chats may have documents among them, unless each row needs a verdict.
    `stop_tokens` are the ids that the model's generation config stops at. With `keep_places`, a training row that
    the data marks as unwanted becomes an example with no samples, so that the others keep their places in the order.
    `columns` name the numbers that each row must have, and that its example keeps for the loss.
    `needs_verdict`, `earlier_rules` and `has_rewards` are described in `PreprocessConfig`.
    """
    max_length = options.max_length or context or _LENGTH_WITHOUT_CONTEXT
    require(
        context is None or max_length <= context,
        f"--data.max_length {max_length} is longer than the model's context of {context} tokens. Lower it.",
    )
    require(
        (options.window or 0) <= max_length,
        f"--data.window {options.window} is longer than a sample may be, which is {max_length} tokens. Lower it.",
    )

    # Find every file before the first is tokenized, which can take hours.
    train_shards = []
    if options.train is not None:
        for given, weight in weighted_sources(options.train):
            train_shards.append((find_shards(given, "train", options, earlier_rules=earlier_rules), weight))
    evaluation_shards = []
    for role, sets in (("valid", options.valid), ("test", options.test)):
        for name, given in named_sources(sets).items():
            evaluation_shards.append((role, name, find_shards(given, role, options, earlier_rules=earlier_rules)))
    require(
        train_shards or not _has_shares(options),
        "--data.valid_share and --data.test_share hold out a part of the training data. Pass --data.train.",
    )

    renderer = _checked_renderer(kind, options, tokenizer, stop_tokens, earlier_rules=earlier_rules)
    limit = max_length
    if kind == "prompt" and context:
        limit = min(max_length, context - 1)  # a prompt that fills the context would leave no space for a reply
    # Under the earlier rules, a text among chats was one sample, and every text ended with the EOS.
    document_window = None
    if kind == "chat" and not needs_verdict and not earlier_rules:
        document_window = options.window or max_length
    document_end = tokenizer.eos_token_id
    if (kind == "text" and not earlier_rules) or document_window:
        document_end = find_document_end(renderer, options.document_end)
    config = PreprocessConfig(
        kind=kind,
        options=options,
        encoder=BatchTokenizer(tokenizer),
        renderer=renderer,
        limit=limit,
        columns=tuple(columns),
        needs_verdict=needs_verdict,
        has_rewards=has_rewards and kind == "prompt",
        document_end=document_end,
        document_window=document_window,
        earlier_rules=earlier_rules,
    )

    evaluation_sets: dict[str, dict[str, Sequence[Example]]] = {"valid": {}, "test": {}}
    evaluation_sources = []
    refusals: list[str] = []
    for role, name, shards in evaluation_shards:
        with _collecting(refusals):
            source = _read_source(role, shards, config, streamed=False, weight=1)
            evaluation_sources.append(source)
            evaluation_sets[role][name] = source.examples
    train_sources = []
    for number, (shards, weight) in enumerate(train_shards, start=1):
        with _collecting(refusals):
            source, held_out = _read_training_source(shards, config, weight=weight, keep_places=keep_places)
            train_sources.append(source)
            name = f"source{number}" if len(train_shards) > 1 else ""
            for role, examples in held_out.items():
                evaluation_sets[role][name] = examples
    require(not refusals, "\n".join(dict.fromkeys(refusals)))
    return Corpus(
        config=config,
        seed=seed,
        max_length=max_length,
        sources=train_sources + evaluation_sources,
        valid=evaluation_sets["valid"],
        test=evaluation_sets["test"],
    )


@contextmanager
def _collecting(refusals: list[str]) -> Iterator[None]:
    """Add the lines of an `InputError` to `refusals` and go on, so that one message covers every source."""
    try:
        yield
    except InputError as error:
        refusals.extend(str(error).split("\n"))


def _has_shares(options: DataOptions) -> bool:
    return bool(options.valid_share or options.test_share)


def _read_training_source(
    shards: list[Shard], config: PreprocessConfig, *, weight: float, keep_places: bool
) -> tuple[TokenizedSource, dict[str, Sequence[Example]]]:
    """Return a source to train on, and the examples that are held out of it for the roles "valid" and "test"."""
    options = config.options
    streamed = options.stream or any(shard.size is None for shard in shards)
    require(
        not (streamed and _has_shares(options)),
        "A share cannot be held out of a stream. Pass --data.valid or --data.test instead.",
    )
    require(
        not (streamed and config.kind in CLASSIFIER_KINDS),
        "A classifier needs all its rows before it starts, so its data cannot be a stream. Pass a file or a data set.",
    )
    source = _read_source("train", shards, config, streamed=streamed, weight=weight)
    indices = None
    if keep_places and source.findings.left_out and not streamed:
        indices = indices_with_gaps(source.table)
        source = replace(source, examples=TableExamples(source.table, indices))
    if not _has_shares(options):
        return source, {}
    return _hold_out_shares(source, config, indices)


def _hold_out_shares(
    source: TokenizedSource, config: PreprocessConfig, indices: NDArray[np.int64] | None
) -> tuple[TokenizedSource, dict[str, Sequence[Example]]]:
    """Return the source without its validation and test shares, and the examples of those shares by their roles."""
    valid_share = config.options.valid_share
    test_share = config.options.test_share
    if config.window:
        split = split_documents(source.table, config.window, valid_share=valid_share, test_share=test_share)
    else:
        split = split_rows(source.table, indices, valid_share=valid_share, test_share=test_share)
    remedy = ""
    if source.has_document_windows:
        remedy = ", or cut its documents into more windows with --data.window"
    held_out: dict[str, Sequence[Example]] = {}
    for role, share, examples in (("valid", valid_share, split.valid), ("test", test_share, split.test)):
        if share:
            require(
                split.train and examples,
                f"{source.name} is too small for --data.{role}_share {share}. Pass --data.{role} instead{remedy}.",
            )
            held_out[role] = examples
    return replace(source, examples=split.train), held_out


def _read_source(
    role: str, shards: list[Shard], config: PreprocessConfig, *, streamed: bool, weight: float
) -> TokenizedSource:
    """Tokenize a source or find it in the cache, refuse it if nothing of it can be used, and log what was read."""
    table = first_block(shards, config) if streamed else cached_table(shards, config)
    examples = all_examples(table, config.window)
    if role != "train" and table.is_document.any():
        examples = alternating(table, np.arange(len(examples)))
    source = TokenizedSource(role=role, shards=shards, table=table, examples=examples, weight=weight, streamed=streamed)
    warnings = list(table.findings.warnings().values())
    if not examples:
        wanted = _WANTED.get(config.kind, "scored token")
        cause = " ".join(warnings) or "It has no rows."
        raise InputError(f"--data.{role}: {source.name} has no {wanted}. {cause}")

    shapes = table.findings.shapes
    commonest_shapes = sorted(shapes, key=lambda shape: shapes[shape], reverse=True)[:3]
    size = "a stream" if streamed else f"{counted(len(examples), 'example')}, {counted(len(table.tokens), 'token')}"
    logger.info("%s: %s, read as %s.", source.name, size, ", and as ".join(commonest_shapes))
    for warning in warnings:
        logger.warning("%s", warning)
    return source


def _checked_renderer(
    kind: Kind,
    options: DataOptions,
    tokenizer: "PreTrainedTokenizerBase",
    stop_tokens: Sequence[int],
    *,
    earlier_rules: bool,
) -> Renderer:
    """Return the renderer of the chat template, which is checked if the data needs it or the user gave one."""
    template = _read_template(options.template)
    renderer = Renderer(tokenizer, options.template_kwargs, template, stop_tokens)
    if kind in ("chat", "pair") or template:
        renderer.check()
    if not earlier_rules:
        renderer.check_variables("--data.template_kwargs")
        if kind in ("chat", "pair"):
            renderer.check_end_token()
    return renderer


def _read_template(given: str | None) -> str | None:
    """Return the Jinja text of --data.template, which is either that text or the path of a file with it."""
    if given is None or given == NO_TEMPLATE or "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(
            f"--data.template: {given} is not Jinja text, and cannot be read as a file: {cause}. Check the path."
        ) from None


def _content_of(source: TokenizedSource) -> list[object]:
    """Return what identifies a source's tokens. A stream is never read whole, so its first block and size must do."""
    content: list[object] = [source.table.digest]
    if source.streamed:
        content.extend(shard.size for shard in source.shards)
    return content


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
