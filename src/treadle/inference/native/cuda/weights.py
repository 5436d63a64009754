"""A copy of the model for sampling, whose matrices are as the matmuls want them. The rest is shared with the model.

A matrix in another type than the run's is copied into that type. Where memory allows, LoRA is merged too, and the
projections of one input are stacked into one matmul.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle import fallbacks
from treadle.engine.hardware import autocast_kind
from treadle.internals.torch import child_slots, has_forward_hooks, parameter_slots, shallow_copy
from treadle.model.backbone import Model
from treadle.model.cpu.lora import is_plain_lora
from treadle.model.forward.half import group_experts
from treadle.model.loading.lora import has_lora

MERGED = "merged LoRA"

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's mantissa
_STACKED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@dataclass(frozen=True)
class _Copy:
    parameter: nn.Parameter  # empty while the copy is released
    shape: tuple[int, ...]
    pieces: Sequence[tuple[int, Callable[[], Tensor]]]  # the rows of each, and what gives their values


class SamplingCopy:
    """It holds no memory of its own before `refresh`, and after `release`."""

    def __init__(self, model: Model, dtype: torch.dtype | None, room: int) -> None:
        """`dtype` is autocast's, if that is on. Merging and stacking are done if all copies fit in `room` bytes."""
        self._dtype = dtype
        for self._rearranges in (True, False):
            self._copies: list[_Copy] = []
            self._merges = False
            self.model: Model = self._clone(model)
            self.nbytes = sum(torch.Size(each.shape).numel() * each.parameter.itemsize for each in self._copies)
            if self.nbytes <= room:
                break
        self._has_lora = has_lora(model)
        if dtype:
            group_experts(self.model, dtype, model.device)

    def refresh(self) -> None:
        """Take the model's weights as they are now. Copies that hold memory stay where they are."""
        with torch.no_grad(), torch.autocast(autocast_kind(next(self.model.parameters())), enabled=False):
            for each in self._copies:
                if not each.parameter.numel():
                    each.parameter.data = each.parameter.new_empty(each.shape)
                targets = each.parameter.split([rows for rows, _ in each.pieces])
                for target, (_, source) in zip(targets, each.pieces, strict=True):
                    target.copy_(source())
        if self._merges:
            fallbacks.ran(MERGED)
        elif self._has_lora:
            reason = "it is not plain LoRA on linear layers" if self._rearranges else "a merged copy would not fit"
            fallbacks.fell_back(MERGED, f"{reason}, so the sampler runs the adapter beside the weights")

    def release(self) -> None:
        for each in self._copies:
            each.parameter.data = each.parameter.new_empty(0)

    def _clone(self, module: nn.Module) -> nn.Module:
        if self._rearranges and _is_plain_lora(module):
            return _shallow(_base(module), parameters=self._stacked([module]))
        children = child_slots(module)
        replaced: dict[str, nn.Module] = {}
        for names in _STACKED if self._rearranges else ():
            layers: list[Any] = [children.get(name) for name in names]
            if all(map(_is_linear, layers)) and len({_base(layer).in_features for layer in layers}) == 1:
                stack = _Stack([_base(layer).out_features for layer in layers], **self._stacked(layers))
                replaced |= {name: _Projection(stack, index) for index, name in enumerate(names)}
        cloned_children = {
            name: replaced[name] if name in replaced else None if child is None else self._clone(child)
            for name, child in children.items()
        }
        parameters = parameter_slots(module)
        own = {name: weight for name, weight in parameters.items() if weight is not None}
        experts = any(weight.ndim == 3 for weight in own.values())
        if self._dtype and (experts or isinstance(module, nn.Linear | Conv1D)):
            parameters |= {
                name: self._copy(weight, weight.shape[1:], [(len(weight), weight.detach)])
                for name, weight in own.items()
                if weight.is_floating_point() and weight.dtype != self._dtype
            }
        return _shallow(module, parameters=parameters, children=cloned_children)

    def _stacked(self, layers: Sequence[Any]) -> dict[str, nn.Parameter | None]:
        """The weight and the bias of one linear layer that gives the outputs of all these."""
        like = _base(layers[0]).weight
        weights = [(_base(each).out_features, partial(_weight, each, self._dtype or like.dtype)) for each in layers]
        biases = [(_base(each).out_features, partial(_bias, _base(each))) for each in layers]
        biased = any(_base(layer).bias is not None for layer in layers)
        self._merges |= any(map(_is_plain_lora, layers))
        return {
            "weight": self._copy(like, like.shape[1:], weights),
            "bias": self._copy(like, (), biases) if biased else None,
        }

    def _copy(
        self, like: Tensor, row: Sequence[int], pieces: Sequence[tuple[int, Callable[[], Tensor]]]
    ) -> nn.Parameter:
        parameter = nn.Parameter(like.new_empty(0, dtype=self._dtype), requires_grad=False)
        self._copies.append(_Copy(parameter, (sum(rows for rows, _ in pieces), *row), list(pieces)))
        return parameter


class _Stack(nn.Module):
    def __init__(self, sizes: list[int], weight: nn.Parameter | None, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.sizes, self.weight, self.bias = sizes, weight, bias
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}  # the input and output of projections yet to be called


class _Projection(nn.Module):
    """One of a stack's linear layers. The first to be called computes for all, and the others pick up their part."""

    def __init__(self, stack: _Stack, index: int) -> None:
        super().__init__()
        self.stack, self.index = stack, index

    def forward(self, x: Tensor) -> Tensor:
        stack: Any = self.stack
        if self.index not in stack.waiting or stack.waiting[self.index][0] is not x:
            for index, output in enumerate(F.linear(x, stack.weight, stack.bias).split(stack.sizes, -1)):
                stack.waiting[index] = x, output
        return stack.waiting.pop(self.index)[1]


def _shallow(module: nn.Module, **replaced: Any) -> nn.Module:
    """In eval mode, and without any `forward` that treadle gave the module for training, which is bound to it."""
    clone = shallow_copy(module, **replaced)
    clone.training = False
    forward = vars(clone).get("forward")
    if str(getattr(getattr(forward, "func", forward), "__module__", "")).startswith("treadle."):
        del vars(clone)["forward"]
    return clone


def _base(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def _is_linear(layer: nn.Module | None) -> bool:
    """Whether calling it is one matmul, perhaps with an adapter, and nothing else."""
    if type(layer) is not nn.Linear:
        return _is_plain_lora(layer)
    plain = type(layer.weight) is nn.Parameter and "forward" not in vars(_shallow(layer))
    return plain and not has_forward_hooks(layer)


def _is_plain_lora(layer: Any) -> bool:
    return is_plain_lora(layer) and _is_linear(layer.base_layer)


def _bias(layer: nn.Linear) -> Tensor:
    return layer.weight.new_zeros(()) if layer.bias is None else layer.bias


def _weight(layer: Any, dtype: torch.dtype) -> Tensor:
    if type(layer) is nn.Linear or layer.merged or layer.disable_adapters:
        return _base(layer).weight
    merged = layer.base_layer.weight.to(dtype).to(torch.float32, copy=True)
    for name in layer.active_adapters:
        if name in layer.lora_A:
            merged.addmm_(
                layer.lora_B[name].weight.float(), layer.lora_A[name].weight.float(), alpha=layer.scaling[name]
            )
    return merged if dtype == torch.float32 else _dithered(merged, dtype)


def _dithered(merged: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 stochastically to values of a 16-bit type, with the same noise each time. It works in place.

    A young adapter moves a weight by less than half a step of that type, so rounding to the nearest would undo it.
    """
    step = 1 << _DROPPED_BITS[dtype]
    generator = torch.Generator(merged.device).manual_seed(0)
    noise = torch.randint(step, merged.shape, generator=generator, dtype=torch.int32, device=merged.device)
    merged.view(torch.int32).add_(noise).bitwise_and_(-step)
    return merged
