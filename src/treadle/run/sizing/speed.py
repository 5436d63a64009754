"""An estimate of a step's time, from its floating-point operations and the bytes that it moves."""

import torch

from treadle.model.backbone import POLICY
from treadle.model.memory.formula import FLOAT32, ModelSizes
from treadle.report.hardware import listed_flops, peak_flops
from treadle.run.sizing.estimate import MemoryEstimate
from treadle.run.sizing.workload import FirstBatches, StepWork
from treadle.tasks.options import is_reinforcement

# These are the shares of a device's peak speeds that a run is assumed to reach.
_GPU_FLOPS_SHARE = 0.5
_CPU_FLOPS_SHARE = 0.75
_BANDWIDTH_SHARE = 0.85
_GPU_FLOAT32_SHARE = 1 / 15  # of the 16-bit rate, since float32 matmuls do not use the tensor cores


def step_seconds(estimate: MemoryEstimate, survey: FirstBatches, step: StepWork) -> float | None:
    """Return a step's time without its rewards, tools and servers, or None if the device's speed is not known."""
    speeds = estimate.hardware.speeds
    flops_rate = _flops_per_second(estimate)
    if speeds is None or flops_rate is None:
        return None
    layout = estimate.layout
    bandwidth = _BANDWIDTH_SHARE * speeds.memory

    flops = sum(_training_flops(estimate, name, step) for name in estimate.sizes)
    passes = flops / (layout.tp * layout.cp * layout.pp) / flops_rate
    passes *= 1 + (layout.pp - 1) / step.micro_batches  # a pipeline fills and drains once in a step
    sending = traffic_bytes(estimate, step) / speeds.link  # it overlaps the passes
    # The update goes over the gradients or the weights five times, and reads and writes the optimizer's state.
    update = (5 * estimate.state.gradients + 2 * estimate.state.optimizer) / bandwidth
    sampling = _sampling_seconds(estimate, survey, flops_rate=flops_rate, bandwidth=bandwidth)
    return max(passes, sending) + update + sampling


def _flops_per_second(estimate: MemoryEstimate) -> float | None:
    if estimate.hardware.is_cpu:
        peak = peak_flops(torch.device("cpu"), estimate.dtype)
        share = _CPU_FLOPS_SHARE
    else:
        peak = listed_flops(estimate.hardware.name)
        share = _GPU_FLOPS_SHARE
        if estimate.dtype == torch.float32:
            share *= _GPU_FLOAT32_SHARE
    return None if peak is None else peak * share


def _layer_parameters(model: ModelSizes) -> float:
    """Return how many parameters of all layers one token is multiplied by."""
    return model.layers * model.width * model.inner_width


def _training_flops(estimate: MemoryEstimate, name: str, step: StepWork) -> float:
    """Return the operations of the model of this name in one step. A multiplication and an addition count as two."""
    model = estimate.sizes[name]
    matmuls = 2 * _layer_parameters(model) * step.tokens
    attention = 4 * model.layers * model.query_width * step.attended_keys
    head = 2 * model.vocabulary * model.width * step.scored_tokens
    forward = matmuls + attention + head
    if name not in estimate.trained:
        return forward
    # A matmul runs once more for the gradient of its input, and once more if its weight trains.
    backward = (matmuls + head) * (1 + model.trained_layer_share) + 2.5 * attention
    repeated_share = step.prefill_tokens / step.tokens
    if estimate.options.activation_checkpointing:
        repeated_share += 1
    return forward + backward + repeated_share * (matmuls + attention)


def _sampling_seconds(estimate: MemoryEstimate, survey: FirstBatches, *, flops_rate: float, bandwidth: float) -> float:
    options = estimate.options
    if not (is_reinforcement(options) and estimate.samples_on_device):
        return 0
    rollout = options.rollout
    model = estimate.sizes[POLICY]
    parameters = _layer_parameters(model) + model.vocabulary * model.width
    rows = len(survey.batches[0])
    prefill = 2 * parameters * survey.prompt_tokens / flops_rate

    # Each decoded token takes as long as its arithmetic, or as reading the weights and the KV cache.
    mean_cached_tokens = survey.prompt_tokens + rows * rollout.max_new_tokens / 2
    bytes_read = parameters * estimate.dtype.itemsize + mean_cached_tokens * estimate.cache_bytes_per_token
    one_token = max(2 * parameters * rows / flops_rate, bytes_read / bandwidth)
    return (prefill + rollout.max_new_tokens * one_token) / rollout.passes


def traffic_bytes(estimate: MemoryEstimate, step: StepWork) -> float:
    """Return how much one rank sends to the others in a step."""
    layout = estimate.layout
    weights = estimate.gathered.all_layers + estimate.gathered.outside_layers
    if not estimate.keeps_weights:
        weights *= 2 * step.micro_batches  # they are gathered for each forward pass and each backward pass
    gradients = estimate.state.gradients * layout.shards / layout.ep
    if not estimate.keeps_gradients:
        gradients *= step.micro_batches
    between_shards = _sent_share(layout.shards) * (weights + gradients)
    between_replicas = _sent_share(layout.replicas) * 2 * estimate.state.gradients

    passes = 3 if estimate.options.activation_checkpointing else 2
    token_passes = (passes * step.tokens + step.prefill_tokens) / layout.cp
    return between_shards + between_replicas + token_passes * _bytes_sent_per_token(estimate)


def _bytes_sent_per_token(estimate: MemoryEstimate) -> float:
    """Return what one rank sends of one token's activations in one pass through its layers."""
    layout = estimate.layout
    model = estimate.sizes[POLICY]
    tensor_parallel = _sent_share(layout.tp) * 4 * model.width
    attention_width = 2 * model.query_width + model.cached_width / model.layers
    context_parallel = _sent_share(layout.cp) * attention_width / layout.tp
    expert_parallel = _sent_share(layout.ep) * 2 * model.experts_per_token * model.width
    layer = (tensor_parallel + context_parallel + expert_parallel) * estimate.dtype.itemsize
    total = layer * model.layers / layout.pp
    if layout.pp > 1:
        total += FLOAT32 * model.width  # the hidden states that go to the next stage
    return total


def _sent_share(ranks: int) -> float:
    """Return the share of a tensor that a rank sends when this many ranks exchange it."""
    return 1 - 1 / ranks
