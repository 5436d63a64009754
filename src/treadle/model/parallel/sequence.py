"""Sequence parallelism (arXiv 2205.05198): between blocks, each tensor-parallel rank has only some of the tokens.

A block is a part of a layer that has matrices, such as its attention or its MLP. Hooks gather the tokens as they enter
one and scatter them as they leave, so norms and residuals run on a rank's own tokens, and the model needs no edit.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from transformers import PreTrainedModel

from treadle.model.backbone import has_weights, layers_of
from treadle.model.running import current_pass

PATH = "sequence parallelism"

# A function that changes a module's hidden states. It also gets the keyword arguments of the module's call, if known.
_Transform = Callable[[Tensor, dict[str, Any]], Tensor]


class TokenExchange(Protocol):
    """Converts hidden states of [..., tokens, width] between all of the tokens and one rank's share of them."""

    def scatter(self, whole: Tensor, summed: bool) -> Tensor:
        """Return this rank's tokens. With `summed`, the ranks' tensors are added up first (a reduce-scatter)."""

    def gather(self, own: Tensor, summed: bool) -> Tensor:
        """Return all tokens, with the padding that made the shares equal.

        With `summed`, the ranks' gradients of the result are added up.
        """


@dataclass(frozen=True)
class OverRanks:
    """The `TokenExchange` between the ranks of a tensor-parallel mesh."""

    mesh: DeviceMesh

    def scatter(self, whole: Tensor, summed: bool) -> Tensor:
        padding = -whole.shape[-2] % self.mesh.size()
        rows = F.pad(whole.flatten(0, -2), (0, 0, 0, padding))
        placement = Partial() if summed else Replicate()
        sharded = DTensor.from_local(rows, self.mesh, [placement]).redistribute(placements=[Shard(0)])
        return sharded.to_local().view(*whole.shape[:-2], -1, whole.shape[-1])

    def gather(self, own: Tensor, summed: bool) -> Tensor:
        sharded = DTensor.from_local(own.flatten(0, -2), self.mesh, [Shard(0)])
        whole = sharded.redistribute(placements=[Replicate()])  # torch 2.11 cannot compile `full_tensor`.
        grad_placement = Partial() if summed else Replicate()
        rows = whole.to_local(grad_placements=[grad_placement])
        return rows.view(*own.shape[:-2], -1, own.shape[-1])


def blocks_of(layer: nn.Module) -> list[nn.Module]:
    """Return the layer's children that have matrices, such as its attention and its MLP."""
    return [child for child in layer.children() if _has_matrix(child)]


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim > 1 for weight in module.parameters())


def split_sequence(model: PreTrainedModel, exchange: TokenExchange, summed: Collection[nn.Module]) -> None:
    """Add the hooks that split the sequence between blocks. A pipeline stage's input and output stay whole.

    `summed` has the blocks whose outputs the exchange must add up over the ranks.
    """
    for is_on_this_rank, consecutive_layers in groupby(layers_of(model), key=has_weights):
        if not is_on_this_rank:
            continue
        stage = list(consecutive_layers)
        _transform_input(stage[0], partial(_scatter, exchange, summed=False))
        _transform_output(stage[-1], partial(_gather, exchange, summed=False))
        for layer in stage:
            for block in blocks_of(layer):
                _transform_input(block, partial(_gather, exchange, summed=block in summed))
                _transform_output(block, partial(_scatter, exchange, summed=block in summed))


def _transform_input(module: nn.Module, transform: _Transform) -> None:
    module.register_forward_pre_hook(partial(_input_hook, transform), with_kwargs=True)


def _transform_output(module: nn.Module, transform: _Transform) -> None:
    module.register_forward_hook(partial(_output_hook, transform))


def _input_hook(
    transform: _Transform, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        hidden_states = transform(args[0], kwargs)
        return (hidden_states, *args[1:]), kwargs
    hidden_states = transform(kwargs["hidden_states"], kwargs)
    return args, kwargs | {"hidden_states": hidden_states}


def _output_hook(transform: _Transform, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    if isinstance(output, tuple):
        return (transform(output[0], {}), *output[1:])
    return transform(output, {})


def _scatter(exchange: TokenExchange, whole: Tensor, kwargs: dict[str, Any], *, summed: bool) -> Tensor:
    return exchange.scatter(whole, summed)


def _gather(exchange: TokenExchange, own: Tensor, kwargs: dict[str, Any], *, summed: bool) -> Tensor:
    padded = exchange.gather(own, summed)
    return padded[..., : _token_count(kwargs), :]


def _token_count(kwargs: dict[str, Any]) -> int | None:
    """Return the number of tokens without the padding, or None if that is not known.

    Inside a compiled layer, only the attention's arguments have the number. Padding does no harm to the other blocks.
    """
    if torch.compiler.is_compiling():
        return kwargs["treadle_attend"].length if "treadle_attend" in kwargs else None
    running = current_pass()
    assert running
    return len(running.positions)
