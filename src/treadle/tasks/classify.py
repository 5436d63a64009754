"""Trains a text classifier, with cross-entropy for one label in each row, or binary cross-entropy for several."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from treadle.data.sample import Example
from treadle.errors import require
from treadle.model.backbone import POLICY
from treadle.model.labels import Labels
from treadle.model.loading.source import ModelSource
from treadle.model.objective import Objective, Scores, TokenBatch, Unit
from treadle.tasks.classifier_rate import classifier_rate
from treadle.tasks.context import Context
from treadle.tasks.label_set import LabelIds, labels_in_training_data, warn_of_rare_labels
from treadle.tasks.models import LoadedModels
from treadle.tasks.options import LanguageOptions
from treadle.tasks.predictions import Predictions
from treadle.tasks.registry import Classify
from treadle.tasks.task import Measured, Task

_EXAMPLES_AT_ONCE = 1024  # An evaluation can be stopped after each so many. They do not depend on the batch size.
_ASSUMED_LABELS = Labels(names=("0", "1"), multiple=False)  # for a plan without data


@dataclass(frozen=True)
class LabelLoss:
    """Averages the rows' cross-entropies, each times its row's weight. The batch's column `label` has the targets."""

    labels: Labels
    unit: Unit = "sample"
    weighted: ClassVar[bool] = True

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        targets = batch.columns["label"][scores.index]
        predictions = Predictions(self.labels, scores.values)
        losses = batch.weighted(predictions.losses(targets), scores)
        accuracy = predictions.are_right(targets).sum() / batch.example_count
        return losses.sum() / batch.example_count, {"accuracy": accuracy}


class ClassifyTask(Task[Classify]):
    """Trains a model with a head that has a logit for each label."""

    data_kind = "labelled"
    scalar_head = True
    eval_metrics = ("loss", "accuracy", "f1")
    labels: Labels

    def __init__(self, options: Classify, context: Context) -> None:
        only_evaluates = context.folder is None and not context.planning
        if only_evaluates:
            require(
                context.model_labels,
                "--model is not a classifier, so there is nothing to evaluate. Train it with `treadle classify`.",
            )
        if context.corpus.train and not only_evaluates:
            self.labels = labels_in_training_data(context.corpus)
            owner = "the training data"
            if not context.planning:
                warn_of_rare_labels(context.corpus)
        else:
            self.labels = context.model_labels or _ASSUMED_LABELS
            owner = "the model"
        self._label_ids = LabelIds(self.labels)
        self._label_ids.check(context.corpus, owner=owner)
        super().__init__(options, context)

    @classmethod
    def columns_of(cls, options: LanguageOptions) -> list[str]:
        require(
            not getattr(options.objective, "columns", None),
            "The objective asks for columns, and a classifier's batch has only `label`, which it need not ask for.",
        )
        return []

    def default_objective(self) -> Objective:
        return LabelLoss(self.labels)

    def default_rate(self, source: ModelSource) -> float:
        return classifier_rate(source)

    def identity(self) -> dict[str, str]:
        return super().identity() | {"the labels": json.dumps(self.labels.names, ensure_ascii=False)}

    def batch(self, models: LoadedModels, examples: Sequence[Example]) -> TokenBatch:
        return replace(TokenBatch.of(examples), columns={"label": self._label_ids.targets(examples)})

    def _evaluate(self, models: LoadedModels, examples: Sequence[Example]) -> Measured:
        """Measure the whole set at once, since F1 cannot be averaged over batches."""
        logits = []
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            self.context.mesh.ranks.run_on_all(self.context.check_stop)
            logits.append(models.read(POLICY, examples[start : start + _EXAMPLES_AT_ONCE]))
        predictions = Predictions(self.labels, torch.cat(logits))

        batch = self.batch(models, examples)
        targets = batch.columns["label"]
        loss, objective_metrics = self.objective.loss(_scores_of(predictions.logits, batch), batch)
        metrics = {"examples": len(examples), "loss": loss.item()}
        metrics |= {name: float(value) for name, value in objective_metrics.items()}
        metrics["accuracy"] = predictions.are_right(targets).double().mean().item()
        metrics["f1"] = predictions.macro_f1(targets)
        return Measured(metrics, replies=_rows_of(examples, predictions, targets))


def _scores_of(logits: Tensor, batch: TokenBatch) -> Scores:
    """Return the logits of a whole batch as its objective takes them."""
    rows = torch.arange(len(logits))
    last_tokens = torch.tensor([sample.tokens[-1] for sample in batch.samples])
    return Scores(values=logits, targets=last_tokens, index=rows, sample=rows)


def _rows_of(examples: Sequence[Example], predictions: Predictions, targets: Tensor) -> list[dict[str, Any]]:
    """Return a row for each example, for the evaluation's file. The report finds the mistakes there."""
    right = predictions.names(predictions.mask_of(targets))
    predicted = predictions.names(predictions.mask())
    losses = predictions.losses(targets).tolist()
    rows = []
    for index, example in enumerate(examples):
        row = {"row": example.id + 1, "text": example.prompt, "label": right[index], "predicted": predicted[index]}
        rows.append(row | {"loss": losses[index]})
    return rows
