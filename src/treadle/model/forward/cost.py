"""Counts the floating-point operations of a forward and backward pass, to balance ranks and to report their speed."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.batching.balance import Cost
from treadle.batching.planner import Chunk
from treadle.model.backbone import body_of
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.scalar_head import output_layer
from treadle.model.quantized import QuantizedLinear
from treadle.model.shape import shape_of

# A weight takes part in one matmul forward, and one backward for its input's gradient. If it trains, there is a third.
_FLOPS_OF_FROZEN_WEIGHT = 4
_FLOPS_OF_TRAINED_WEIGHT = 6
_FLOPS_OF_ATTENTION = 12  # for each query, key and feature of a head


def cost_of(model: PreTrainedModel) -> Cost:
    """Return the operations for each token in the layers, each output in the head, and each key that a token sees."""
    shape = shape_of(model.config)

    def flops_of(weight: Tensor) -> float:
        active_share = 1.0
        if weight.ndim == 3 and shape.experts_per_token:
            active_share = shape.experts_per_token / len(weight)
        per_number = _FLOPS_OF_TRAINED_WEIGHT if weight.requires_grad else _FLOPS_OF_FROZEN_WEIGHT
        return per_number * weight.numel() * active_share

    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    body = 0.0
    for weight in body_of(model).parameters():
        if weight.ndim > 1 and weight not in tables:
            body += flops_of(weight)
    for module in model.modules():
        if isinstance(module, QuantizedLinear):  # One code may hold two weights.
            uncounted = module.in_features * module.out_features - module.codes.numel()
            body += _FLOPS_OF_FROZEN_WEIGHT * uncounted

    head = output_layer(model) if has_scalar_head(model) else model.get_output_embeddings()
    return Cost(
        body=body,
        head=sum(flops_of(weight) for weight in head.parameters()),
        attention=_FLOPS_OF_ATTENTION * shape.heads * shape.head_size * shape.layers,
    )


def flops_of_chunk(cost: Cost, chunk: Chunk) -> float:
    """Return a chunk's useful operations. Prefills, fillers and activation checkpointing do not count."""
    if chunk.prefill or chunk.filler:
        return 0.0
    outputs = chunk.outputs.stop - chunk.outputs.start
    keys_seen = (chunk.forest.positions[chunk.start : chunk.stop] + 1).sum()
    return float(cost.body * chunk.size + cost.head * outputs + cost.attention * keys_seen)
