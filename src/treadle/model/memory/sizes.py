"""Reads from a model the sizes that the memory formula takes. The model needs no weights, only their shapes."""

from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from treadle.distributed.layout import Layout
from treadle.model.backbone import has_trained_weights, layers_of
from treadle.model.head.vocabulary_split import tables_to_split
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.lora import is_dora_layer, lora_layers
from treadle.model.loading.scalar_head import output_layer
from treadle.model.memory.formula import FLOAT32, HeldWeight, ModelSizes
from treadle.model.parallel.experts import stacks_of
from treadle.model.parallel.stages import stage_bounds
from treadle.model.parallel.tensor_parallel import split_weights
from treadle.model.quantized import QuantizedLinear
from treadle.model.shape import ModelShape, shape_of


def model_sizes(model: PreTrainedModel) -> ModelSizes:
    """Return the sizes of a model that has not been split over ranks yet. Where layers differ, they are means."""
    shape = shape_of(model.config)
    layers = layers_of(model)
    depth = max(len(layers), 1)
    embedding = model.get_input_embeddings().weight
    width = shape.width or embedding.shape[1]

    # A matrix has the residual stream's width on one side, so its parameters divided by that give the other side.
    inner_width = _active_matrix_parameters(layers, shape) / depth / width
    query_width = shape.heads * shape.head_size
    key_width = shape.kv_heads * shape.head_size
    attention_width = 2 * query_width + 2 * key_width
    mlp_vectors_width = max(inner_width - attention_width, 0)
    if any(isinstance(module, NewGELUActivation) for module in layers.modules()):
        # GPT-2's GELU is written as several operations, which save three more vectors beside the MLP's two.
        activation_width = 3 * mlp_vectors_width / 2
    else:
        activation_width = mlp_vectors_width / 3  # a gated MLP has three vectors, and its activation gives one more

    head = output_layer(model) if has_scalar_head(model) else model.get_output_embeddings()
    head_weight = embedding if head is None else head.weight
    matrices = [weight for weight in layers.parameters() if weight.ndim > 1]
    in_float32 = [weight for weight in matrices if _held_dtype(model, weight) == torch.float32]
    trained = [weight for weight in matrices if weight.requires_grad]
    config = model.config.get_text_config()
    activation = getattr(config, "hidden_act", None)
    attention_dropout = getattr(config, "attention_dropout", None) or getattr(config, "attn_pdrop", None)
    return ModelSizes(
        layers=depth,
        width=width,
        inner_width=inner_width,
        activation_width=activation_width,
        heads=shape.heads,
        query_width=query_width,
        has_attention_dropout=bool(attention_dropout),
        extra_norm_width=_extra_norm_width(layers, width=width, query_width=query_width, key_width=key_width),
        experts_per_token=shape.experts_per_token,
        has_swiglu=activation == "silu" and not shape.experts_per_token,
        cached_width=shape.attention_layers * 2 * key_width,
        vocabulary=len(head_weight),
        residual_itemsize=2 if _held_dtype(model, embedding) == torch.bfloat16 else FLOAT32,
        head_itemsize=_held_dtype(model, head_weight).itemsize,
        float32_parameters=_count(in_float32) / depth,
        trained_embedding_parameters=embedding.numel() if embedding.requires_grad else 0,
        trained_layer_share=_count(trained) / max(_count(matrices), 1),
        dora_width=sum(layer.out_features for layer in lora_layers(layers).values() if is_dora_layer(layer)) / depth,
    )


def _active_matrix_parameters(layers: nn.ModuleList, shape: ModelShape) -> float:
    """Return how many parameters of the layers' matrices one token is multiplied by, without any LoRA adapters."""
    total = 0.0
    for name, module in layers.named_modules():
        if "lora_" in name:
            continue
        if isinstance(module, QuantizedLinear):
            parameters = module.in_features * module.out_features
        else:
            parameters = _count([weight for weight in module.parameters(recurse=False) if weight.ndim > 1])
        if parameters:
            total += parameters * _share_of_tokens(layers, name, shape.experts_per_token)
    return total


def _share_of_tokens(layers: nn.ModuleList, name: str, experts_per_token: int) -> float:
    """Return the share of the tokens that each matrix of the named module gets. Only an expert's is below 1."""
    if not experts_per_token:
        return 1
    for weight in layers.get_submodule(name).parameters(recurse=False):
        if weight.ndim == 3:  # the experts are stacked
            return experts_per_token / len(weight)
    block, separator, _ = name.partition(".experts.")
    if separator:  # each expert is a module of its own
        experts = list(layers.get_submodule(f"{block}.experts").children())
        return min(experts_per_token / len(experts), 1)
    return 1


def _extra_norm_width(layers: nn.ModuleList, *, width: int, query_width: int, key_width: int) -> float:
    """Return the mean width of what a layer normalises, apart from the inputs of its attention and its MLP."""
    total = 0
    for name, module in layers.named_modules():
        if name.endswith("q_norm"):
            total += query_width
        elif name.endswith("k_norm"):
            total += key_width
        elif type(module).__name__.endswith("Norm"):
            scale = getattr(module, "weight", None)
            total += width if scale is None else scale.numel()
    return max(total / max(len(layers), 1) - 2 * width, 0)


def held_weights(model: PreTrainedModel, layout: Layout, dtype: torch.dtype) -> dict[nn.Parameter, HeldWeight]:
    """Return the model's weights that the fullest rank holds. `dtype` is the type that the matmuls run in."""
    layers = layers_of(model)
    layer_of: dict[nn.Parameter, int] = {}
    for index, layer in enumerate(layers):
        layer_of |= dict.fromkeys(layer.parameters(), index)
    experts: set[nn.Parameter] = set()
    for stack in stacks_of(model):
        experts.update(stack.parameters())
    split = _split_by_tensor_parallelism(model) if layout.tp > 1 else set()
    embedding = model.get_input_embeddings().weight
    own_layers = _layers_of_fullest_rank(model, layout)
    only_read = not has_trained_weights(model)

    held = {}
    for weight in model.parameters():
        layer_index = layer_of.get(weight)
        if layout.pp > 1 and weight is not embedding and layer_index not in own_layers:
            continue
        itemsize = _held_dtype(model, weight).itemsize
        if only_read and not layout.splits and weight.ndim > 1 and weight is not embedding:
            itemsize = min(itemsize, dtype.itemsize)  # a reference model's matrices are held in the matmuls' type
        held[weight] = HeldWeight(
            parameters=weight.numel() / layout.tp if weight in split else weight.numel(),
            itemsize=itemsize,
            trains=weight.requires_grad,
            is_matrix=weight.ndim > 1,
            is_expert=weight in experts,
            layer=layer_index,
        )
    return held


def _split_by_tensor_parallelism(model: PreTrainedModel) -> set[nn.Parameter]:
    split: set[nn.Parameter] = set()
    for layer in layers_of(model):
        split.update(split_weights(model, layer))
    for table in tables_to_split(model):
        split.update(table.parameters())
    return split


def _layers_of_fullest_rank(model: PreTrainedModel, layout: Layout) -> list[int]:
    if layout.pp == 1:
        return list(range(len(layers_of(model))))
    bounds = stage_bounds(model, layout.stages)
    by_rank: list[list[int]] = [[] for _ in range(layout.pp)]
    for stage in range(layout.stages):
        by_rank[stage % layout.pp] += range(bounds[stage], bounds[stage + 1])
    return max(by_rank, key=len)


def _held_dtype(model: PreTrainedModel, weight: torch.Tensor) -> torch.dtype:
    """Return the type that the run holds a weight in. Until it is read from its file, it may have another."""
    return model.storage.dtype_of(weight)


def _count(weights: Collection[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights)
