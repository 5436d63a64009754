"""Labels rows with a classifier. It reads and tokenizes them as `treadle classify` does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle.commands.predict.output import Prediction
from treadle.commands.predict.progress import in_blocks
from treadle.data.corpus import open_corpus
from treadle.data.formats.labelled.columns import has_chats
from treadle.data.options import DataOptions
from treadle.data.readers.sources import ObjectRows
from treadle.data.readers.text_lines import lines_as_rows
from treadle.data.sample import Example
from treadle.errors import TreadleError, require
from treadle.model.labels import Labels
from treadle.model.loading.source import ModelSource
from treadle.model.preparing.scorer import Scorer
from treadle.run.classifier_input import reading_as_trained, text_column
from treadle.tasks.predictions import Predictions

_DIGITS = 6  # A probability is written with so many significant digits, since float32 has no more.


def classify_rows(
    source: ModelSource, options: DataOptions, *, device: torch.device, dtype: torch.dtype
) -> Iterator[Prediction]:
    """Yield a prediction for each row of `options.train`. That of a skipped row has None for each value."""
    lines = lines_as_rows(options, column=text_column(source))
    if lines:
        options = replace(options, train=ObjectRows(str(options.train), lines))
    with reading_as_trained(options, source) as as_trained:
        corpus = open_corpus("unlabelled", as_trained, source.tokenizer(), context=source.context, seed=0)
    [data] = corpus.train
    require(
        not options.system or has_chats(data.findings),
        "--data.system needs conversations, since a classifier reads a text without a chat template.",
    )
    skipped = dict.fromkeys(["label", "probabilities"] if source.labels else ["score"])
    scorer = Scorer.load(source, device, dtype)
    next_row = 0
    for examples in in_blocks(data.examples):
        logits = scorer.score([example.samples[0] for example in examples])
        _require_finite(logits, examples)
        for example, prediction in zip(examples, _predictions_of(logits, source.labels), strict=True):
            yield from (dict(skipped) for _ in range(next_row, example.id))
            yield prediction
            next_row = example.id + 1
    yield from (dict(skipped) for _ in range(next_row, data.findings.rows))


def _require_finite(logits: Tensor, examples: Sequence[Example]) -> None:
    is_finite = logits.isfinite().reshape(len(examples), -1).all(dim=1)
    if not is_finite.all():
        row = examples[int(is_finite.int().argmin())].id + 1
        raise TreadleError(f"The model's output for row {row} is not finite. Try --precision float32.")


def _predictions_of(logits: Tensor, labels: Labels | None) -> list[Prediction]:
    if labels is None:  # An encoder with one output, such as a reranker, gives a score.
        return [{"score": score} for score in logits.tolist()]
    predictions = Predictions(labels, logits)
    names = predictions.names(predictions.mask())
    rows = []
    for label, probabilities in zip(names, predictions.probabilities().tolist(), strict=True):
        rounded = [float(f"{probability:.{_DIGITS}g}") for probability in probabilities]
        rows.append({"label": label, "probabilities": dict(zip(labels.names, rounded, strict=True))})
    return rows
