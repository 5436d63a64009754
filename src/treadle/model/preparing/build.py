"""Builds the model that trains from its source: its data types, its adapters, its new tokens and any scalar head."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.engine.randomness import seed_everything, seeded
from treadle.errors import require
from treadle.internals.bitsandbytes import import_without_hub_kernel
from treadle.model.backbone import tower_weights
from treadle.model.experts.routers import modules_beside_experts
from treadle.model.labels import Labels
from treadle.model.loading.copies import with_scalar_head
from treadle.model.loading.deferred import release, take_value
from treadle.model.loading.erasing import quantizing_would_erase
from treadle.model.loading.lora import add_lora, has_lora, keep_with_adapter, reset_magnitudes
from treadle.model.loading.merged_updates import remember_updates
from treadle.model.loading.quantize import keep_in_bfloat16, quantize, stored_method, warn_of_unquantized_weights
from treadle.model.loading.scalar_head import with_labels
from treadle.model.loading.source import ModelSource
from treadle.model.loading.trained import load_trained
from treadle.model.loading.vocabulary import resize, tables_of, train_rows, untrained_tokens, vocabulary_size
from treadle.model.options import LoraOptions, Quantization
from treadle.model.preparing.merged import dither, merge_adapter
from treadle.model.probing.linear_layers import unadaptable_layers
from treadle.model.quantized import dequantize, is_quantized
from treadle.model.token_rows import TokenRows
from treadle.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class Storage:
    """The types in which a run holds a model's weights."""

    frozen_dtype: torch.dtype = torch.float32  # of the matrices that do not train
    # If this is set, frozen linear layers are held in this 16-bit type, to which their matmuls would round them anyway.
    linear_dtype: torch.dtype | None = None
    half_trained: bool = False  # whether weights train in bfloat16, for an optimizer that rounds stochastically
    quantize: Quantization | None = None
    narrow: bool = False  # whether the layers' frozen matrices stay in bfloat16, though the matmuls run in float32
    dither: torch.dtype | None = None  # the 16-bit type to which weights with a merged adapter are rounded at random

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, *, frozen: bool, quantize: Quantization | None) -> "Storage":
        """Choose the types for matmuls in `dtype`. `frozen` says that the model's own weights do not train."""
        dither = dtype if source.holds_lora and dtype != torch.float32 else None
        if not frozen:
            return cls(dither=dither)
        if dtype == torch.float16 or dtype == source.config.dtype == torch.bfloat16:
            return cls(frozen_dtype=dtype, quantize=quantize, dither=dither)
        return cls(quantize=quantize, dither=dither)

    @property
    def rounds_frozen(self) -> bool:
        """Whether frozen weights may have lost bits, as those of a bfloat16 model do in float16."""
        return self.frozen_dtype == torch.float16 or self.linear_dtype is not None or self.dither is not None

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        """Return the type in which this weight is held."""
        if not weight.is_floating_point():
            return weight.dtype
        if self.half_trained:
            return torch.bfloat16
        if weight.ndim > 1 and not weight.requires_grad:
            return weight.dtype if weight.dtype == self.linear_dtype else self.frozen_dtype
        return torch.float32


def build_model(
    source: ModelSource,
    lora: LoraOptions,
    *,
    seed: int,
    scalar: bool = False,
    labels: Labels | None = None,
    storage: Storage = Storage(),
    lazy: bool = False,
    frozen: bool = False,
) -> PreTrainedModel:
    """Return the starting model on the CPU. Equal arguments give equal bits, so no checkpoint holds frozen weights.

    An adapter that the source has is trained further if `lora` has a rank, and is merged if not. `scalar` asks for the
    head of a reward model, or together with `labels` for that of a classifier. With `lazy`, the matrices stay in their
    files until `materialize` reads them.
    """
    cpu = torch.device("cpu")
    with seeded(derive_seed(seed, "weights"), cpu):
        model = _load(source, storage, lazy=lazy)
        seed_everything(derive_seed(seed, "adapters"), cpu)  # What follows must not depend on what the loading drew.
        if has_lora(model) and (scalar or not lora.rank):
            merge_adapter(model)
            model.requires_grad_(True)
        elif has_lora(model) and source.adapter_base_format:
            _hold_base_as_asked(model, source, storage.quantize)
        if not (lora.rank or frozen):
            if is_quantized(model):
                dequantize(model)
                model.requires_grad_(True)
            remember_updates(model, {})  # These weights will train, and then be more than the sum of those parts.

        added_tokens = _grow_vocabulary(model, source, lora)
        trained_tokens: set[int] = set()
        if lora.rank and lora.tokens:
            trained_tokens = {*added_tokens, *source.tokens.new, *untrained_tokens(model, source.tokens.used)}
        if labels:
            model = with_labels(model, labels, known=source.labels)
        elif scalar and not source.scalar:
            model = with_scalar_head(model)
        adds_adapter = lora.rank and not has_lora(model)
        if adds_adapter:
            _add_adapter(model, source, lora)
        if lora.rank:
            train_rows(model, sorted(trained_tokens), beside_whole_head=bool(lora.also_train))
            if added_tokens:
                _keep_tables_with_adapter(model)

    if frozen:
        model.requires_grad_(False)
    elif not source.towers:
        for weight in tower_weights(model):
            weight.requires_grad_(False)
    if storage.quantize:
        _require_training_to_survive(model, source, storage.quantize)
    _apply_storage(model, storage, lazy=lazy)
    if adds_adapter:
        reset_magnitudes(model)
    return model


def materialize(weights: Iterable[nn.Parameter], storage: Storage, device: torch.device | None = None) -> None:
    """Read those of these weights that are still in their files, and give all the type in which they are held."""
    for weight in weights:
        stored = take_value(weight)
        weight.data = stored.to(device, storage.dtype_of(weight))
        if weight.data_ptr() != stored.data_ptr():
            release(stored)


def _load(source: ModelSource, storage: Storage, *, lazy: bool) -> PreTrainedModel:
    """Load the model. Weights that will be converted one by one stay in their stored type, and in their files."""
    if lazy or storage.quantize or storage.narrow or storage.rounds_frozen:
        return load_trained(source, None, deferred=True)
    if storage.frozen_dtype == torch.bfloat16 or storage.half_trained:
        return load_trained(source, torch.bfloat16)
    return load_trained(source, torch.float32)


def _hold_base_as_asked(model: PreTrainedModel, source: ModelSource, kind: Quantization | None) -> None:
    """Keep the base of an adapter from QLoRA quantised if `--quantize` says so, and else widen its quantised values."""
    trained_over = source.adapter_base_format
    require(
        kind in (None, trained_over),
        f"The adapter {source.name} was trained over a base model in {trained_over}, and not in {kind}. Pass "
        f"--quantize {trained_over} to train it further, or start from the merged model to train a new adapter.",
    )
    if kind is None:
        dequantize(model)


def _require_training_to_survive(model: PreTrainedModel, source: ModelSource, kind: Quantization) -> None:
    """Refuse to quantise weights that were trained from quantised ones, if what they learned cannot be kept apart."""
    is_published = source.history is None and (source.revision or stored_method(source.config))
    if is_published or source.rounds_merged_adapters:
        return
    other_format = ", or pass --quantize int8, which is fine enough to keep it" if kind == "nf4" else ""
    require(
        not quantizing_would_erase(model, kind, source.history),
        f"--quantize {kind} would erase the training of {source.name}. Its weights were trained from {kind} weights, "
        "and would be rounded back to those. If QLoRA trained it, name that run's folder or its adapter/ instead, "
        f"or after DoRA, its adapter/ with the same --lora.rank. Otherwise leave out --quantize{other_format}.",
    )


def _add_adapter(model: PreTrainedModel, source: ModelSource, lora: LoraOptions) -> None:
    import_without_hub_kernel()
    add_lora(
        model,
        lora,
        towers=source.towers,
        experts=source.expert_adapters,
        literal=source.literal_targets,
        unadaptable=unadaptable_layers(model),
    )


def _grow_vocabulary(model: PreTrainedModel, source: ModelSource, lora: LoraOptions) -> range:
    """Give the model a row for each of the tokenizer's tokens, and return the ids of those that were added."""
    size = vocabulary_size(model)
    # New rows start from the old ones, and LoRA looks for rows that were never trained. Both need the values.
    if size < source.tokens.vocabulary or (lora.rank and source.tokens.used):
        for table in tables_of(model).values():
            for weight in table.parameters():
                weight.data = take_value(weight)
    resize(model, max(size, source.tokens.vocabulary))
    return range(size, vocabulary_size(model))


def _keep_tables_with_adapter(model: PreTrainedModel) -> None:
    """Make the adapter's folder hold the grown embedding and head, since its base model lacks their new rows."""
    names = []
    for path, table in tables_of(model).items():
        if not isinstance(table, TokenRows):
            names += [f"{path}.weight", f"{path}.bias"]
    keep_with_adapter(model, names)


def _apply_storage(model: PreTrainedModel, storage: Storage, *, lazy: bool) -> None:
    if storage.quantize:
        quantize(model, storage.quantize)
        warn_of_unquantized_weights(model)
    elif storage.narrow:
        keep_in_bfloat16(model)
    if storage.dither:
        weights = list(model.parameters())
        if has_lora(model):  # The adapter that trains now stays exact.
            weights = [weight for weight in weights if not weight.requires_grad]
        dither(weights, storage.dither)
    unread = [weight for weight in model.parameters() if not lazy or weight.ndim < 2]
    if storage.linear_dtype:
        in_16_bits = _frozen_linear_weights(model)
        materialize(in_16_bits, Storage(frozen_dtype=storage.linear_dtype))
        unread = [weight for weight in unread if weight not in in_16_bits]
    materialize(unread, replace(storage, linear_dtype=None))
    if storage.frozen_dtype == torch.float16:
        model.get_input_embeddings().register_forward_hook(_to_float32)
    model.storage = storage


def _frozen_linear_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the frozen weights of the model's plain linear layers, apart from a head that is also the embedding."""
    weights: set[nn.Parameter] = set()
    routers = modules_beside_experts(model)  # Some families compute a router in float32.
    for layer in model.modules():
        if type(layer) is nn.Linear and layer not in routers and not layer.weight.requires_grad:
            weights.add(layer.get_parameter("weight"))
    weights.discard(model.get_input_embeddings().weight)
    return weights


def _to_float32(embedding: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """Widen the embeddings. The residual stream has their type, and in many models it would overflow in float16."""
    return output.float()
