"""Tokenizes rendered examples into samples, which get their BOS and end token and are held to the length limit."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.data.formats.items import Tokens
from treadle.data.formats.passages import MaskedText
from treadle.data.tokenized.preprocessing import PreprocessConfig, Preprocessor
from treadle.data.tokenized.rendered_example import RenderedExample
from treadle.data.tokenized.tokenizer import MaskedIds

_BATCH_CHARACTERS = 1 << 20
_BATCH_EXAMPLES = 2048
_NO_IDS = np.empty(0, np.uint32)


@dataclass(slots=True)
class TokenizedExample:
    """A rendered example with its samples, of which it has at least one."""

    rendered: RenderedExample
    samples: list[MaskedIds]


@dataclass(frozen=True)
class _PendingBatch:
    """Examples whose texts a thread is tokenizing."""

    examples: list[RenderedExample]
    encoded: Future[list[list[MaskedIds]]]  # the samples of each of their texts


def batched(
    examples: Iterable[RenderedExample], *, max_size: int, max_examples: int
) -> Iterator[list[RenderedExample]]:
    """Group the examples into lists. A list ends as soon as it reaches `max_size` characters or `max_examples`."""
    batch = []
    size = 0
    for example in examples:
        batch.append(example)
        size += example.size()
        if size >= max_size or len(batch) >= max_examples:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def tokenize(examples: Iterable[RenderedExample], preprocessor: Preprocessor) -> Iterator[TokenizedExample]:
    """Yield the examples with their samples, and leave out those that are dropped.

    A document comes as its chunks in pretraining, and as its windows among chats.
    """
    tokenized = _tokenize_in_batches(examples, preprocessor)
    config = preprocessor.config
    if config.document_window is None:
        return tokenized
    return _with_windows(tokenized, config, length=config.document_window)


def _with_windows(
    examples: Iterable[TokenizedExample], config: PreprocessConfig, *, length: int
) -> Iterator[TokenizedExample]:
    """Replace each document's chunks by windows of at most `length` tokens.

    A window begins with the last token of the one before, which it does not score. So every token but the document's
    first is scored once.
    """
    rest = _NO_IDS  # the end of the current document so far, which does not fill a window yet
    for example in examples:
        chunk = example.rendered
        if not chunk.is_document:
            yield example
            continue
        repeated = chunk.overlap
        if repeated and not len(rest):
            repeated -= 1  # a stream's block begins within this document, and needs the token before its first
        rest = np.concatenate([rest, example.samples[0].ids[repeated:]])
        while len(rest) > length:
            yield _window(rest[:length], chunk, config)
            rest = rest[length - 1 :]
        if chunk.is_last_chunk:
            if len(rest) > 1:
                yield _window(rest, chunk, config)
            rest = _NO_IDS
    if len(rest) > 1:  # a stream's block ends within a document
        yield _window(rest, chunk, config)


def _window(ids: NDArray[np.uint32], chunk: RenderedExample, config: PreprocessConfig) -> TokenizedExample:
    """Return the example of one window of the document to which this chunk belongs."""
    sample = MaskedIds(ids, mask=np.arange(len(ids)) > 0)
    sample.weights = _loss_weights(sample, chunk, config)
    return TokenizedExample(chunk, [sample])


def _tokenize_in_batches(examples: Iterable[RenderedExample], preprocessor: Preprocessor) -> Iterator[TokenizedExample]:
    """Yield the examples that are not dropped, with their samples.

    The tokenizer releases the interpreter's lock, so it works on one batch while this thread stores the batch before
    and renders the batch after.
    """
    encoder = preprocessor.config.encoder
    # With two threads, the cores start on a batch while the ids of the batch before are still being copied out.
    with ThreadPoolExecutor(max_workers=2) as pool:
        previous = None
        for batch in batched(examples, max_size=_BATCH_CHARACTERS, max_examples=_BATCH_EXAMPLES):
            current = _PendingBatch(batch, encoded=pool.submit(encoder.encode, _texts_of(batch)))
            if previous is not None:
                yield from _finish_batch(previous, preprocessor)
            previous = current
        if previous is not None:
            yield from _finish_batch(previous, preprocessor)


def _texts_of(batch: list[RenderedExample]) -> list[MaskedText]:
    texts = []
    for example in batch:
        for part in example.parts:
            if isinstance(part, MaskedText):
                texts.append(part)
    return texts


def _finish_batch(batch: _PendingBatch, preprocessor: Preprocessor) -> Iterator[TokenizedExample]:
    """Wait for the tokenizer, and yield the batch's examples that are not dropped."""
    encoded = iter(batch.encoded.result())
    for example in batch.examples:
        samples = _take_samples(example, encoded, preprocessor)
        for sample in samples:
            if preprocessor.kind == "prompt":
                sample.mask[:] = False
            else:
                sample.mask[:1] = False  # nothing predicts the first token
        if preprocessor.kind != "text" and not example.is_document:
            samples = _within_limit(samples, example, preprocessor)
        elif _is_single_token_document(example, samples[0]):
            preprocessor.findings.note("were dropped because they have no token to score", example.where)
            continue
        for sample in samples:
            sample.weights = _loss_weights(sample, example, preprocessor.config)
        if samples:
            yield TokenizedExample(example, samples)


def _loss_weights(sample: MaskedIds, example: RenderedExample, config: PreprocessConfig) -> NDArray[np.float32] | None:
    """Return each token's loss weight, which is its row's times its reply's, or None if all of them are 1."""
    if config.earlier_rules:  # under those rules, every weight but 0 counted as 1
        return None
    if example.weight == 1:
        return sample.weights
    weights = np.full(len(sample.ids), example.weight, np.float32)
    if sample.weights is not None:
        weights *= sample.weights
    return weights


def _take_samples(
    example: RenderedExample, encoded: Iterator[list[MaskedIds]], preprocessor: Preprocessor
) -> list[MaskedIds]:
    """Return the example's samples. Each of its texts takes the next item of `encoded`."""
    findings = preprocessor.findings
    samples = []
    is_split = example.is_split
    for part in example.parts:
        if isinstance(part, Tokens):
            samples.append(MaskedIds(np.array(part.ids, np.uint32), np.array(part.scored, np.bool_)))
            continue
        text_samples = next(encoded)
        if len(text_samples) > 1:
            is_split = True
        if is_split or not part.verbatim:
            findings.corrected = True
        if preprocessor.kind == "pair":
            text_samples = text_samples[-1:]  # each side of a pair is one sample
        for sample in text_samples:
            samples.append(_with_bos_and_end(sample, part, example, preprocessor.config))
    if is_split:
        outcome = (
            "have earlier replies that are not scored" if preprocessor.kind == "pair" else "became several samples"
        )
        findings.note(f"{outcome}, because a turn's tokens change once another follows", example.where)
    return samples


def _with_bos_and_end(
    sample: MaskedIds, text: MaskedText, example: RenderedExample, config: PreprocessConfig
) -> MaskedIds:
    """Return the sample with the BOS that a text without a template gets, and the token that ends a document."""
    bos = config.encoder.bos
    needs_bos = len(bos) > 0 and not text.templated and not example.overlap
    if needs_bos and not np.array_equal(sample.ids[: len(bos)], bos):
        ids = np.concatenate([bos, sample.ids])
        mask = np.concatenate([np.zeros(len(bos), np.bool_), sample.mask])
        weights = sample.weights
        if weights is not None:
            weights = np.concatenate([np.ones(len(bos), np.float32), weights])
        sample = MaskedIds(ids, mask, weights)
    end = config.document_end
    if example.is_document and example.is_last_chunk and end is not None:
        has_end = len(sample.ids) > 0 and int(sample.ids[-1]) in (end, config.encoder.eos)
        if not has_end:
            ids = np.append(sample.ids, np.uint32(end))
            sample = MaskedIds(ids, sample.mask)  # a chunk's mask is never read, so it need not grow
    return sample


def _is_single_token_document(example: RenderedExample, sample: MaskedIds) -> bool:
    is_whole_document = example.is_last_chunk and not example.overlap
    return is_whole_document and len(sample.ids) < 2


def _within_limit(samples: list[MaskedIds], example: RenderedExample, preprocessor: Preprocessor) -> list[MaskedIds]:
    """Apply --data.overlong, and drop the samples that have no token to score. A dropped example has none left."""
    limit = preprocessor.config.limit
    findings = preprocessor.findings
    where = example.where
    longest = max(len(sample.ids) for sample in samples)
    is_overlong = longest > limit
    if is_overlong:
        if preprocessor.options.overlong != "cut":
            preprocessor.drop_overlong(where, length=f"{longest:,}")
            return []
        if example.has_images:
            findings.note(f"were dropped as longer than {limit:,} tokens, since a row with images is never cut", where)
            return []
        samples = [_cut(sample, preprocessor.config) for sample in samples]

    if preprocessor.kind == "prompt":
        kept = [sample for sample in samples if len(sample.ids)]
    else:
        kept = [sample for sample in samples if sample.mask.any()]
    is_pair = preprocessor.kind == "pair"
    samples_needed = 2 if is_pair else 1
    if len(kept) < samples_needed:
        outcome = "were dropped because they have no token to score"
        if is_overlong:
            outcome += f" in their first {limit:,} (see --data.max_length)"
        findings.note(outcome, where)
        return []

    if is_overlong:
        findings.note(f"were cut to {limit:,} tokens", where)
    if is_pair and np.array_equal(kept[0].ids, kept[1].ids):
        findings.note("have the same tokens on both sides of the pair, and teach nothing", where)
    return kept


def _cut(sample: MaskedIds, config: PreprocessConfig) -> MaskedIds:
    """Cut a sample to the limit. A prompt keeps its end, which the model continues, and any other sample its start."""
    kept = slice(-config.limit, None) if config.kind == "prompt" else slice(config.limit)
    weights = None if sample.weights is None else sample.weights[kept]
    return MaskedIds(sample.ids[kept], sample.mask[kept], weights)
