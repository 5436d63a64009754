"""Builds the model that trains from its source: data types, adapters, a scalar head, activation checkpointing."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.engine.randomness import seed_everything, seeded
from treadle.errors import require
from treadle.model.backbone import Model, our_operations, tower_weights
from treadle.model.loading.copies import with_scalar_head
from treadle.model.loading.deferred import release, take_value
from treadle.model.loading.lora import add_lora, has_lora, keep_with_adapter, merge_lora
from treadle.model.loading.quantize import keep_narrow, quantize
from treadle.model.loading.source import ModelSource
from treadle.model.loading.vocabulary import resize, tables_of, train_rows, untrained, vocabulary_size
from treadle.model.options import LoraOptions, Quantization
from treadle.model.quantized import dequantize, is_quantized
from treadle.model.running import current_pass
from treadle.model.token_rows import TokenRows
from treadle.seeds import derive_seed


@dataclass(frozen=True)
class Storage:
    """The types in which a run holds a model's weights."""

    frozen_dtype: torch.dtype = torch.float32  # of the matrices that do not train
    half_trained: bool = False  # weights train in bfloat16, for an optimizer that rounds stochastically
    quantize: Quantization | None = None
    narrow: bool = False  # the layers' frozen matrices stay in bfloat16, though the matmuls run in float32

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, *, frozen: bool, quantize: Quantization | None) -> "Storage":
        """`dtype` is the matmuls'. `frozen` says that the model's own weights do not train."""
        if not frozen:
            return cls()
        in_16_bits = dtype == torch.float16 or dtype == source.config.dtype == torch.bfloat16
        return cls(frozen_dtype=dtype if in_16_bits else torch.float32, quantize=quantize)

    @property
    def rounds_frozen(self) -> bool:
        """Whether frozen weights may have lost bits, as those of a bfloat16 model do in float16."""
        return self.frozen_dtype == torch.float16

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        if not weight.is_floating_point():
            return weight.dtype
        if self.half_trained:
            return torch.bfloat16
        return self.frozen_dtype if weight.ndim > 1 and not weight.requires_grad else torch.float32


def build_model(
    source: ModelSource,
    lora: LoraOptions,
    *,
    seed: int,
    scalar: bool = False,
    storage: Storage = Storage(),
    lazy: bool = False,
    frozen: bool = False,
) -> Model:
    """The starting model on the CPU: the same bits for the same arguments, so no checkpoint holds frozen weights.

    An adapter is trained further where `lora` has a rank, and merged where it has none. With `lazy`, the weights
    stay in their files and their stored type, for `settle` to read.
    """
    half = storage.frozen_dtype == torch.bfloat16 or storage.half_trained
    with seeded(derive_seed(seed, "weights"), torch.device("cpu")):
        if lazy or storage.quantize or storage.narrow or storage.rounds_frozen:
            model = source.deferred() if source.deferred else source.load(None)
        else:
            model = source.load(torch.bfloat16 if half else torch.float32)
        seed_everything(derive_seed(seed, "adapters"), torch.device("cpu"))  # whatever the loading drew
        if has_lora(model) and (scalar or not lora.rank):
            merge_lora(model)
            model.requires_grad_(True)
        if is_quantized(model) and not (lora.rank or frozen):
            dequantize(model)
            model.requires_grad_(True)
        known = vocabulary_size(model)
        if known < source.tokens.vocabulary or (lora.rank and source.tokens.used):  # their values are needed
            for weight in (weight for table in tables_of(model).values() for weight in table.parameters()):
                weight.data = take_value(weight)
        resize(model, max(known, source.tokens.vocabulary))
        added = range(known, vocabulary_size(model))
        rows = {*added, *source.tokens.new, *untrained(model, source.tokens.used)} if lora.rank and lora.tokens else ()
        if scalar and not source.scalar:
            model = with_scalar_head(model)
        if lora.rank and not has_lora(model):
            add_lora(model, lora, towers=source.towers, experts=source.expert_adapters)
        if lora.rank:
            train_rows(model, sorted(rows))
            if added:  # an adapter must bring the rows that its base model lacks
                plain = {path: table for path, table in tables_of(model).items() if not isinstance(table, TokenRows)}
                keep_with_adapter(model, (f"{path}.{key}" for path in plain for key in ("weight", "bias")))
    for weight in model.parameters() if frozen else () if source.towers else tower_weights(model):
        weight.requires_grad_(False)
    if storage.quantize:
        quantize(model, storage.quantize)
    elif storage.narrow:
        keep_narrow(model)
    settle((weight for weight in model.parameters() if not lazy or weight.ndim < 2), storage)
    if storage.frozen_dtype == torch.float16:
        model.get_input_embeddings().register_forward_hook(_to_float32)
    model.storage = storage
    return model


def _to_float32(embedding: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """The residual stream has the embeddings' type, and in many models it would overflow in float16."""
    return output.float()


def settle(weights: Iterable[nn.Parameter], storage: Storage, device: torch.device | None = None) -> None:
    """Read weights that are still in their files, and give them the type in which they are held."""
    for weight in weights:
        stored = take_value(weight)
        weight.data = stored.to(device, storage.dtype_of(weight))
        if weight.data_ptr() != stored.data_ptr():
            release(stored)


def checkpoint_activations(model: Model) -> None:
    """Keep only each layer's input for the backward pass, and compute the rest again."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    require(layers, f"{type(model).__name__} does not support --activation_checkpointing.")
    for layer in layers:
        layer.forward = partial(_checkpointed, model, layer.forward)


def _checkpointed(model: Model, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The second run comes during the backward pass, when the model has its stock operations back.
    ours = current_pass()
    contexts = (nullcontext(), our_operations(model, replace(ours)) if ours else nullcontext())
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: contexts)
