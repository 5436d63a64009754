"""The fallback: a forest through the model's stock forward pass, one segment at a time.

A branch continues from a copy of the cache that its parent left, as in generation but with gradients. So a model whose
attention treadle cannot replace still computes a common prefix once.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.generation.utils import ALL_CACHE_NAMES

from treadle.batching.forest import Forest, Ints, Segment

Inputs = dict[str, Any]  # the keywords of a stock forward pass


def stock_passes(
    forest: Forest, inputs_of: Callable[[Ints], Inputs], forward: Callable[[Inputs, Ints], tuple[Tensor, Any]]
) -> Iterator[Tensor]:
    """Each segment's outputs. `forward` gives those at some places of its inputs, and the model's whole result."""
    ancestors: list[tuple[Segment, Inputs]] = []
    for segment in forest.segments():
        ancestors = [each for each in ancestors if each[0].until > segment.start]
        inputs, has_children = inputs_of(forest.tokens[segment.start : segment.stop]), segment.until > segment.stop
        inputs["use_cache"] = has_children or bool(ancestors)
        places = forest.reads[forest.reads_between(segment.start, segment.stop)] - segment.start
        outputs, result = forward(inputs | (_forked(ancestors[-1][1]) if ancestors else {}), places)
        if has_children:
            ancestors.append((segment, _cache_in(result)))
        yield outputs


def _cache_in(result: Any) -> Inputs:
    if not (cache := {name: result[name] for name in ALL_CACHE_NAMES if name in result}):
        raise NotImplementedError("it gives no cache that a branch could continue from")
    return cache


def _forked(cache: Inputs) -> Inputs:
    with _KeepingGradients():
        cache = copy.deepcopy(cache)
    for layer in (layer for each in cache.values() for layer in getattr(each, "layers", ())):
        if hasattr(layer, "update_recurrent_state"):
            layer.update_recurrent_state = partial(_replace_state, layer.recurrent_states)
    return cache


def _replace_state(states: dict[int, Tensor], state: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
    """The stock cache overwrites the state that a layer began from, which the backward pass still needs."""
    states[state_idx] = state
    return state


class _KeepingGradients(TorchFunctionMode):
    """Makes `copy.deepcopy` clone tensors, so that a copy's gradient reaches the original."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
