"""Brings the trainer's weights, from any parallel layout, into a weightless copy of the model.

A weightless copy has the model's modules and buffers, and empty parameters. Whoever samples from a sharded model, or in
another process, holds one. The weights travel with their adapters unmerged, so under LoRA only the adapter is resent.
"""

import copy
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.engine.engine import Engine

NamedTensor = tuple[str, Tensor]  # a whole, unsharded weight under the name that it has in the model


def weightless_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of the model with its buffers, and with empty parameters for `fill_weights` to fill."""
    empty = {id(weight): nn.Parameter(weight.new_empty(0), weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, memo=empty)


def sampling_weights(engine: Engine, name: str, *, trained_only: bool = False) -> Iterator[NamedTensor]:
    """Yield the weights of the engine's model `name`. All ranks must iterate together, since shards are gathered.

    The layers' matrices come in the type that the matmuls run in. Embeddings keep their own type, because it is also
    that of the residual stream.
    """
    for key, weight in engine.whole_weights(name, trained_only=trained_only):
        is_in_layer = any(part.isdigit() for part in key.split("."))
        if is_in_layer and weight.ndim > 1 and weight.is_floating_point():
            weight = weight.to(engine.dtype)
        yield key.removeprefix("model."), weight


def fill_weights(weightless: PreTrainedModel, weights: Iterable[NamedTensor]) -> None:
    """Make these tensors the values of a weightless copy's parameters. They are not copied."""
    for name, weight in weights:
        weightless.get_parameter(name).data = weight.detach()


def empty_weights(parameters: Iterable[nn.Parameter]) -> None:
    """Let go of the values of a weightless copy's parameters."""
    for parameter in parameters:
        parameter.data = parameter.new_empty(0)
