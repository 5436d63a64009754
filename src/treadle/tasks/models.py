"""Defines how a task gets its models (`ModelBuilder`), describes them (`ModelRole`) and uses them (`LoadedModels`)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.data.sample import Example
from treadle.engine.engine import Engine
from treadle.engine.offload import Offload
from treadle.engine.patterns import freeze
from treadle.errors import require
from treadle.model.backbone import POLICY, has_trained_weights
from treadle.model.forward.micro_batcher import read_scores
from treadle.model.head.teacher import TeacherHead
from treadle.model.labels import Labels
from treadle.model.loading.copies import copy_trained
from treadle.model.loading.lora import adapters_off
from treadle.model.loading.source import ModelSource
from treadle.model.options import LoraOptions
from treadle.model.preparing.build import Storage, build_model
from treadle.tasks.options import LanguageOptions

if TYPE_CHECKING:
    from treadle.tasks.task import Task

# This is the reference model's name in the engine, and also the name of the batch's column with its log-probs.
REFERENCE = "reference"


class ModelBuilder:
    """Builds a task's models. Its attribute `start` is the model that `--model` names, with any LoRA adapters."""

    def __init__(self, task: Task[LanguageOptions], source: ModelSource, dtype: torch.dtype) -> None:
        self._task = task
        self._options = task.options
        self._source = source
        self._dtype = dtype
        self._sharded = task.context.mesh.layout.splits
        self.start = self._build_start()

    def _build_start(self) -> PreTrainedModel:
        model = self.build(self._source, scalar=self._task.scalar_head, labels=self._task.labels)
        # Freezing comes before any copy is made, so that the copies can share the frozen weights.
        freeze([model], self._options.optim.freeze)
        require(has_trained_weights(model), "--optim.freeze leaves nothing to train.")
        if not self._task.trains:
            model.requires_grad_(False)
        return model

    def build(self, source: ModelSource, *, scalar: bool, labels: Labels | None = None) -> PreTrainedModel:
        """Build a model to train, such as a critic. With `scalar`, its head gives one number, or one for each label."""
        options = self._options
        uses_lora = bool(options.lora.rank)
        source = self._treated_like_the_policy(source)
        if uses_lora:
            storage = self._frozen_storage(source)
        else:
            storage = Storage.of(source, self._dtype, frozen=False, quantize=options.quantize)
        if options.optim.name == "adamw8bit" and self._dtype == torch.bfloat16 and not uses_lora:
            storage = replace(storage, half_trained=True)
        return build_model(
            source, options.lora, seed=options.seed, scalar=scalar, labels=labels, storage=storage, lazy=self._sharded
        )

    def frozen(self, source: ModelSource) -> PreTrainedModel:
        """Build a language model that never trains, such as a teacher or a reference model."""
        options = self._options
        source = self._treated_like_the_policy(source)
        storage = self._frozen_storage(source)
        # Weights that are stored in bfloat16 can stay so in a float32 run, since widening them for each use is exact.
        stored_narrower = self._dtype == torch.float32 and source.config.dtype == torch.bfloat16
        storage = replace(storage, narrow=stored_narrower and not self._sharded)
        return build_model(source, LoraOptions(), seed=options.seed, storage=storage, lazy=self._sharded, frozen=True)

    def _frozen_storage(self, source: ModelSource) -> Storage:
        """Return the types for a model whose own weights do not train."""
        storage = Storage.of(source, self._dtype, frozen=True, quantize=self._options.quantize)
        # In a bfloat16 run, each float32 matrix would need a second copy for its matmuls, unless FSDP gathers it.
        is_mixed = self._dtype == torch.bfloat16 and storage.frozen_dtype == torch.float32
        if is_mixed and not (storage.quantize or self._sharded):
            return replace(storage, linear_dtype=self._dtype)
        return storage

    def _treated_like_the_policy(self, source: ModelSource) -> ModelSource:
        """Return the source of any of the run's models, with the rounding that the run has had since it began."""
        if self._source.rounds_merged_adapters:
            return replace(source, rounds_merged_adapters=True)
        return source

    def reference(self) -> PreTrainedModel | None:
        """Return a frozen copy of the starting model, or None if the policy with its adapters off serves as one."""
        uses_lora = bool(self._options.lora.rank)
        only_new_adapter_trains = uses_lora and not (self._source.adapter_rank or self._options.lora.also_train)
        if self._sharded and only_new_adapter_trains:
            return None
        if self._options.quantize and not uses_lora:
            # The reference model is quantised and the policy is not, so the one cannot be a copy of the other.
            return self.frozen(self._source)
        return self.copy().requires_grad_(False)

    def copy(self) -> PreTrainedModel:
        """Return a copy of the starting model. Unless the run shards its models, the two share their frozen weights."""
        if self._sharded:
            # Sharded models cannot share weights. A new build leaves its weights on the disk until they are placed.
            return self._build_start()
        return copy_trained(self.start)


@dataclass(frozen=True)
class ModelRole:
    """One of a task's models, with the settings of its forward pass. It trains if its weights require gradients."""

    model: PreTrainedModel
    # Dropout is off by default, because it would make a policy differ from a reference model with the same weights.
    dropout: bool = False
    # In RL this is the sampling temperature, which the model's log-probs must use too.
    temperature: float | None = None
    lr_factor: float = 1.0
    # In distillation, the objective gets the logits of this teacher's head beside those of the model.
    teacher: TeacherHead | None = None


@dataclass(frozen=True)
class LoadedModels:
    """A task's models, once they are on their devices and in the engine that trains them."""

    engine: Engine
    offload: Offload
    # If the task has set `needs_weightless_copy`, this is a copy of the policy without weights, for a sampler to fill.
    weightless: PreTrainedModel | None
    compiles: bool = True  # A sampler on CUDA compiles its layers if this is true.

    def read(self, name: str, examples: Sequence[Example], *, hidden: bool = False) -> Tensor:
        """Run the named model without gradients, and return its log-probs (a critic's values) at each scored token.

        A classifier gives a row of logits for each. With `hidden`, return the last hidden states there instead.
        """
        timer_name = "proximal" if name == POLICY else name
        with self.engine.timers(timer_name, includes_inner=True):
            if name == REFERENCE and REFERENCE not in self.engine.models:
                return self._read_policy_without_adapters(examples)
            self.offload.for_scoring(name)
            return read_scores(self.engine, name, examples, hidden=hidden)

    def _read_policy_without_adapters(self, examples: Sequence[Example]) -> Tensor:
        self.offload.for_scoring(POLICY)
        with adapters_off(self.engine.models[POLICY]):
            return read_scores(self.engine, POLICY, examples)
