"""Builds a task's models on the meta device, with shapes and no weights, by the code that builds the real ones."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel

from treadle.model.labels import Labels
from treadle.model.loading.source import ModelSource
from treadle.model.loading.vocabulary import TokenNeeds
from treadle.tasks.models import ModelBuilder, ModelRole
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import Task


def weightless_models(task: Task[LanguageOptions], source: ModelSource, dtype: torch.dtype) -> dict[str, ModelRole]:
    return task.models(_WeightlessBuilder(task, source, dtype))


class _WeightlessBuilder(ModelBuilder):
    """Only the building runs on the meta device, since a task may also check a tiny model that needs real values."""

    def build(self, source: ModelSource, *, scalar: bool, labels: Labels | None = None) -> PreTrainedModel:
        with torch.device("meta"):
            return super().build(_without_weights(source), scalar=scalar, labels=labels)

    def frozen(self, source: ModelSource) -> PreTrainedModel:
        with torch.device("meta"):
            return super().frozen(_without_weights(source))


def _without_weights(source: ModelSource) -> ModelSource:
    def load(dtype: torch.dtype | None) -> PreTrainedModel:
        return source.skeleton().to(dtype or source.config.dtype or torch.float32)

    return replace(source, load=load, deferred=None, tokens=TokenNeeds(source.tokens.vocabulary))
