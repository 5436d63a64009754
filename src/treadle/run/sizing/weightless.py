"""A task's models on the meta device: built by the code that builds the real ones, with shapes and no weights."""

from dataclasses import replace

import torch

from treadle.model.backbone import Model
from treadle.model.loading.prepare import settle
from treadle.model.loading.source import ModelSource
from treadle.model.loading.vocabulary import TokenNeeds
from treadle.run.fast_paths import keep_in_precision
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import ModelBuilder, ModelRole, Task


def weightless_models(
    task: Task[LanguageOptions], source: ModelSource, dtype: torch.dtype, *, cuda: bool
) -> dict[str, ModelRole]:
    with torch.device("meta"):
        roles = task.models(_Builder(task, source, dtype))
    if cuda:
        bare = {name: role.model for name, role in roles.items()}
        keep_in_precision(bare, dtype, torch.device("meta"), task.context.mesh.layout.splits)
    return roles


class _Builder(ModelBuilder):
    def build(self, source: ModelSource, *, scalar: bool) -> Model:
        return self._settled(super().build(_weightless(source), scalar=scalar))

    def frozen(self, source: ModelSource) -> Model:
        return self._settled(super().frozen(_weightless(source)))

    def _settled(self, model: Model) -> Model:
        settle(model.parameters(), model.storage)
        return model


def _weightless(source: ModelSource) -> ModelSource:
    def load(dtype: torch.dtype | None) -> Model:
        return source.skeleton().to(dtype or source.config.dtype or torch.float32)

    return replace(source, load=load, deferred=None, tokens=TokenNeeds(source.tokens.vocabulary))
