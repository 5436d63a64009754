"""The stock path: a forest goes through the model's own forward pass, one segment at a time.

A branch continues from a copy of the cache that its parent left, as in generation but with gradients. So a model whose
attention treadle cannot replace still computes a common prefix once.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from treadle.batching.forest import Forest, Ints
from treadle.model.backbone import Inputs

# Runs the stock model on these inputs. It returns the outputs at these places, and the model's whole result.
StockForward = Callable[[Inputs, Ints], tuple[Tensor, ModelOutput]]


@dataclass(frozen=True)
class _Ancestor:
    subtree_end: int
    cache: Inputs


def stock_passes(forest: Forest, inputs_of: Callable[[Ints], Inputs], forward: StockForward) -> Iterator[Tensor]:
    """Yield the outputs of each of the forest's segments. `inputs_of` turns token ids into the model's inputs."""
    ancestors: list[_Ancestor] = []
    for segment in forest.segments():
        ancestors = [ancestor for ancestor in ancestors if ancestor.subtree_end > segment.start]
        has_children = segment.subtree_end > segment.stop
        inputs = inputs_of(forest.tokens[segment.start : segment.stop])
        inputs["use_cache"] = has_children or bool(ancestors)
        if ancestors:
            inputs |= _copy_of(ancestors[-1].cache)
        places = forest.logits_indices[forest.outputs_between(segment.start, segment.stop)] - segment.start
        outputs, result = forward(inputs, places)
        if has_children:
            ancestors.append(_Ancestor(segment.subtree_end, _cache_in(result)))
        yield outputs


def _cache_in(result: ModelOutput) -> Inputs:
    cache = {name: result[name] for name in ALL_CACHE_NAMES if name in result}
    if not cache:
        raise NotImplementedError("it gives no cache that a branch could continue from")
    return cache


def _copy_of(cache: Inputs) -> Inputs:
    with _KeepingGradients():
        cache = copy.deepcopy(cache)
    for part in cache.values():
        for layer in getattr(part, "layers", ()):
            if hasattr(layer, "update_recurrent_state"):
                layer.update_recurrent_state = partial(_replace_state, layer.recurrent_states)
    return cache


def _replace_state(states: dict[int, Tensor], state: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
    """Store a layer's new state. The stock cache would overwrite the old one, which the backward pass still needs."""
    states[state_idx] = state
    return state


class _KeepingGradients(TorchFunctionMode):
    """Makes `copy.deepcopy` clone tensors, so that a copy's gradient reaches the original."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].clone()
        return func(*args, **kwargs or {})
