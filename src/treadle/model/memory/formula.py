"""The formula for one rank's memory, term by term. Every result is in bytes.

`treadle plan`, the default micro-batch and the sampler's default cache all take their figures from here. The terms are
checked against real peaks by benchmarks/plan_memory.py and tests/null_gpu/test_planned_memory.py.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from treadle.distributed.layout import Layout
from treadle.distributed.mesh import local
from treadle.engine.options import OptimOptions

FLOAT32 = 4
_ADAMW_STATE = 2 * FLOAT32  # for each trained parameter

SAMPLER_KEPT_SHARE = 0.2  # the largest share of a GPU's memory that the sampler keeps while training runs

# A layer runs as transformers wrote it, under torch.compile, or with treadle's fused norm and SwiGLU for CPUs.
LayerCode = Literal["stock", "compiled", "cpu kernels"]


# Weights, gradients and optimizer state


@dataclass(frozen=True)
class HeldWeight:
    """One weight tensor, as tensor and pipeline parallelism leave it to a rank, and before FSDP shards it."""

    parameters: float
    itemsize: int
    trains: bool
    is_matrix: bool
    is_expert: bool
    layer: int | None  # None for a weight outside the layers, such as the embedding


@dataclass(frozen=True)
class StateBytes:
    """The memory of a rank that does not depend on the size of a micro-batch."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer


def state_bytes(weights: Iterable[HeldWeight], optim: OptimOptions, layout: Layout) -> StateBytes:
    """Return the size of one rank's shards of these weights, of their gradients and of their optimizer state."""
    weight_bytes = 0.0
    gradient_bytes = 0.0
    optimizer_bytes = 0.0
    for weight in weights:
        parameters = weight.parameters / layout.shards
        weight_bytes += parameters * weight.itemsize
        if weight.trains:
            # Gradients add up in float32, except that FSDP gives a shard's gradient the type of the shard.
            gradient_bytes += parameters * (weight.itemsize if layout.sharded else FLOAT32)
            optimizer_bytes += parameters * _optimizer_bytes_per_parameter(weight, optim)
    return StateBytes(weights=weight_bytes, gradients=gradient_bytes, optimizer=optimizer_bytes)


def _optimizer_bytes_per_parameter(weight: HeldWeight, optim: OptimOptions) -> int:
    if optim.name == "sgd":
        return FLOAT32 if optim.momentum else 0
    if optim.name == "adamw8bit":
        return 2
    if optim.name == "muon" and weight.is_matrix and weight.layer is not None:
        return FLOAT32
    return _ADAMW_STATE


def training_bytes(weights: Iterable[Tensor]) -> int:
    """Return the size of this rank's part of loaded weights, with gradients and AdamW's state for those that train."""
    total = 0
    for weight in weights:
        shard = local(weight)
        total += shard.nbytes
        if weight.requires_grad:
            total += shard.numel() * (FLOAT32 + _ADAMW_STATE)
    return total


# One micro-batch


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model that its activations and its arithmetic depend on. A width counts one token's numbers."""

    layers: int
    width: int  # of the residual stream
    # Each matrix of a layer maps the residual stream to a vector, or a vector back to it: the queries, keys, values and
    # attention's output, and the MLP's gate, its `up` and their product. This is the sum of those vectors' widths.
    # In a mixture of experts, it counts the experts that one token goes to.
    inner_width: float
    activation_width: float  # what the MLP's activation function saves beyond those vectors, unless it is fused
    heads: int
    query_width: int
    has_attention_dropout: bool
    extra_norm_width: float  # the inputs of a layer's norms beyond the usual two, such as those of queries and keys
    experts_per_token: int
    has_swiglu: bool
    cached_width: int  # the keys and values of all layers
    vocabulary: int  # the width of the logits, which is 1 for a reward model or a critic
    residual_itemsize: int
    head_itemsize: int
    float32_parameters: float  # in one layer's matrices. A 16-bit run casts these for its matmuls
    trained_embedding_parameters: int
    trained_layer_share: float  # the share of the layers' parameters that train
    dora_width: float  # the outputs of a layer's matrices that have DoRA


@dataclass(frozen=True)
class PassSettings:
    """How a model's forward and backward passes run."""

    itemsize: int  # of the type that the matmuls run in
    layer_code: LayerCode
    checkpointing: bool
    layout: Layout
    head_rows: int | None = None  # how many rows of logits exist at once, or None if all of them do
    loss_reads_logits: bool = False  # whether the objective has `from_logits`, as distillation has
    widens: bool = False  # whether activations are float32 between 16-bit matmuls, as in a CPU's fused layers

    @property
    def activation_itemsize(self) -> int:
        return FLOAT32 if self.widens else self.itemsize


def layer_bytes_per_token(model: ModelSizes, settings: PassSettings) -> float:
    """Return what one layer saves of one token for the backward pass."""
    tp = settings.layout.tp
    norm_outputs = 2 * model.width
    expert_copies = 2 * model.experts_per_token * model.width  # each expert's input and output
    inner = model.inner_width
    if settings.layer_code == "stock":
        inner += model.activation_width
        expert_copies += model.experts_per_token * model.width  # each expert's output, times its routing weight
        # A stock norm saves its input and its normalised input, both in float32.
        norm_bytes = 2 * FLOAT32 * (2 * model.width + model.extra_norm_width)
    else:
        norm_bytes = 2 * _residual_bytes(model, settings) + settings.activation_itemsize * model.extra_norm_width
    if settings.layer_code == "cpu kernels":
        inner -= model.activation_width  # SwiGLU's product has that width, and the backward pass computes it again
    matmul_bytes = settings.itemsize * (norm_outputs + expert_copies + inner / tp)
    if settings.widens:
        matmul_bytes += _widening_bytes(model, settings, inner)
    dora_bytes = 2 * FLOAT32 * model.dora_width  # The magnitudes' gradient needs the frozen and the adapter's output.
    return matmul_bytes + dora_bytes + norm_bytes / tp


def _widening_bytes(model: ModelSizes, settings: PassSettings, inner_width: float) -> float:
    """Return how much more a layer saves of one token because its activations are float32 between 16-bit matmuls."""
    in_float32 = inner_width
    if settings.layer_code == "cpu kernels":  # The fused MLP saves two vectors in 16 bits, but not under an adapter.
        in_float32 -= 2 * model.activation_width * model.trained_layer_share
    rounded_attention = settings.itemsize * model.query_width  # The output projection saves its own copy.
    expert_outputs = model.experts_per_token * model.width
    added_itemsize = FLOAT32 - settings.itemsize
    return (added_itemsize * in_float32 + rounded_attention) / settings.layout.tp + added_itemsize * expert_outputs


def _residual_bytes(model: ModelSizes, settings: PassSettings) -> int:
    """Return the size of one token's vector in the residual stream."""
    return model.width * (FLOAT32 if settings.widens else model.residual_itemsize)


def saved_bytes_per_token(model: ModelSizes, settings: PassSettings) -> float:
    """Return what all layers together have saved of one token at the end of the forward pass.

    A pipeline saves as much: its first stage has a share of the layers, but holds one micro-batch for every stage.
    """
    if settings.checkpointing:
        layer_input = _residual_bytes(model, settings) / settings.layout.tp
        return model.layers * layer_input
    return model.layers * layer_bytes_per_token(model, settings)


def backward_bytes_per_token(model: ModelSizes, settings: PassSettings) -> float:
    """Return what the backward pass of one layer needs for one token, beyond what the forward pass has saved."""
    layer = layer_bytes_per_token(model, settings)
    gradients = layer  # each saved tensor gets a gradient of its own size
    recomputed = layer if settings.checkpointing else 0
    return gradients + recomputed


def cast_weight_bytes(model: ModelSizes, settings: PassSettings) -> float:
    """Return the size of the 16-bit working copies of the layers' float32 matrices."""
    if settings.itemsize == FLOAT32 or settings.layout.sharded:  # FSDP gathers the weights in the matmuls' type
        return 0
    layers = 1 if settings.checkpointing else model.layers
    return layers * model.float32_parameters * settings.itemsize / settings.layout.tp


def head_bytes(model: ModelSizes, settings: PassSettings, scored_tokens: float) -> float:
    """Return what the output head needs while it computes the loss of this many tokens, and its gradient."""
    vocabulary = model.vocabulary / settings.layout.tp
    if settings.head_rows is None:
        rows = scored_tokens
        bytes_per_logit = 3 * FLOAT32  # the logits, their log-softmax and its gradient
    elif settings.loss_reads_logits:
        rows = min(scored_tokens, max(settings.head_rows // 8, 128))
        bytes_per_logit = 10 * FLOAT32  # autograd keeps each step of a divergence between two models' logits
    else:
        rows = min(scored_tokens, settings.head_rows)
        bytes_per_logit = _softmax_bytes_per_logit(settings)
    hidden_states = scored_tokens * model.width * (settings.itemsize + FLOAT32)  # with their gradient
    return rows * vocabulary * bytes_per_logit + hidden_states + _head_copy_bytes(model, settings)


def _head_copy_bytes(model: ModelSizes, settings: PassSettings) -> float:
    """Return the size of the working copy of the head's weight, which is 0 if that has the matmuls' type."""
    if model.head_itemsize == settings.itemsize:
        return 0
    return model.vocabulary * model.width * settings.itemsize / settings.layout.tp


def _softmax_bytes_per_logit(settings: PassSettings) -> int:
    logits_and_gradient = 2 * settings.itemsize
    if settings.layer_code == "compiled":
        return logits_and_gradient + settings.itemsize  # the compiled softmax is first checked on a copy of the logits
    if settings.itemsize == FLOAT32 or settings.widens:
        return settings.itemsize  # the gradient overwrites the logits
    return logits_and_gradient + FLOAT32  # the uncompiled softmax works on a float32 copy


def micro_batch_bytes(
    model: ModelSizes, settings: PassSettings, *, tokens: float, scored_tokens: float
) -> dict[str, float]:
    """Return the parts of a micro-batch's memory at the moment when it needs the most."""
    tokens /= settings.layout.cp
    scored_tokens /= settings.layout.cp
    saved = tokens * saved_bytes_per_token(model, settings) + cast_weight_bytes(model, settings)
    in_the_head = {"activations": saved, "output head": head_bytes(model, settings, scored_tokens)}
    in_the_last_layer = {"activations": saved + tokens * backward_bytes_per_token(model, settings)}
    # torch fills a whole new table with the embedding's gradient, and then adds it to the accumulated one.
    in_the_embedding = {"embedding's gradient": FLOAT32 * model.trained_embedding_parameters / settings.layout.tp}
    if settings.widens:  # A CPU's fused embedding adds to its tokens' rows alone.
        in_the_embedding = {}
    if not (settings.checkpointing or settings.layout.splits):  # The working copies stay from one pass to the next.
        in_the_last_layer["activations"] += _head_copy_bytes(model, settings)
        in_the_embedding["activations"] = cast_weight_bytes(model, settings) + _head_copy_bytes(model, settings)
    return max(in_the_head, in_the_last_layer, in_the_embedding, key=total_bytes)


def attention_dropout_bytes(model: ModelSizes, settings: PassSettings, query_key_pairs: float) -> float:
    """Return what attention with dropout saves on a CPU, where no fused kernel has dropout."""
    layers = 1 if settings.checkpointing else model.layers
    bytes_per_score = 3 * FLOAT32  # the attention weights, the dropout mask and their product
    return layers * model.heads * query_key_pairs * bytes_per_score / (settings.layout.tp * settings.layout.cp)


def heap_gap_bytes(activation_bytes: float, gradient_bytes: float, *, checkpointing: bool) -> float:
    """Return the memory that a CPU run loses between its short-lived tensors, where glibc cannot reuse it.

    This is the only term that is fitted to measurements, and not derived from the shapes of tensors.
    """
    scattered_bytes = activation_bytes
    if checkpointing:  # Each layer's gradients are then allocated among its recomputed activations.
        scattered_bytes += gradient_bytes
    return min(scattered_bytes, 0.4e9)


def total_bytes(parts: dict[str, float]) -> float:
    return sum(parts.values())


# Keys and values


def cache_bytes_per_token(model: ModelSizes, itemsize: int) -> int:
    """Return the size of one token's keys and values in all layers."""
    return model.cached_width * itemsize


def carried_bytes(model: ModelSizes, settings: PassSettings, tokens: int) -> float:
    """Return the size of the keys and values, with their gradients, that a long sample's chunks keep for later ones."""
    ranks = settings.layout.tp * settings.layout.cp
    return 2 * tokens * cache_bytes_per_token(model, settings.activation_itemsize) / ranks


def default_cache_bytes(*, device_bytes: int, held_bytes: int) -> int:
    """Return the sampler's default KV cache budget: half of what `held_bytes` leave, and at least a tenth of all.

    The memory that is free at the moment plays no part. A resumed run would find more or less of it, batch its samples
    in another way, and so round differently.
    """
    return max((device_bytes - held_bytes) // 2, device_bytes // 10)


# FSDP's buffers


@dataclass(frozen=True)
class GatheredBytes:
    """The sizes of a model's weights when FSDP has gathered them."""

    largest_layer: float
    all_layers: float
    outside_layers: float


def gathered_bytes(weights: Sequence[HeldWeight], itemsize: int, layout: Layout) -> GatheredBytes:
    """Return the sizes of these weights once gathered. Those of a layer are gathered in the matmuls' type."""
    layers: dict[int, float] = defaultdict(float)
    outside_layers = 0.0
    for weight in weights:
        if weight.layer is None:
            outside_layers += weight.parameters * weight.itemsize
            continue
        size = weight.parameters * min(weight.itemsize, itemsize)
        if weight.is_expert:
            size /= layout.ep  # a rank gathers only its own experts
        layers[weight.layer] += size
    return GatheredBytes(
        largest_layer=max(layers.values(), default=0), all_layers=sum(layers.values()), outside_layers=outside_layers
    )


def fsdp_bytes(
    model: ModelSizes,
    settings: PassSettings,
    gathered: GatheredBytes,
    state: StateBytes,
    *,
    keeps_gradients: bool,
    keeps_weights: bool,
) -> float:
    """Return what FSDP holds beside the shards. Given the room, it keeps gradients or weights whole for a step."""
    if not settings.layout.sharded:
        return 0
    total = gathered.outside_layers
    total += 3 * gathered.largest_layer  # the running layer, the next one, and the buffer that a third arrives in
    # A layer's whole gradients exist in the matmuls' type, and once more in float32 for the sum over the ranks.
    layer_gradients = model.trained_layer_share * gathered.largest_layer
    total += layer_gradients * (1 + FLOAT32 / settings.itemsize)
    total += FLOAT32 * model.trained_embedding_parameters / settings.layout.tp  # the head's whole gradient
    if keeps_gradients:
        total += state.gradients * settings.layout.shards
    if keeps_weights:
        total += gathered.all_layers
    return total
