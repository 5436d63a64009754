"""A copy of the model for sampling, whose matrices are in the form that decodes fastest. The rest is shared.

A matrix that is held in another type than the matmuls' is copied into that type. Where memory allows, LoRA is merged
too, and the projections that read the same input are stacked into one matmul.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from treadle import fallbacks
from treadle.internals.torch import child_slots, has_forward_hooks, parameter_slots, shallow_copy
from treadle.model.experts.grouped import group_experts
from treadle.model.fused.lora import is_plain_lora
from treadle.model.loading.lora import has_lora
from treadle.model.replacing import computes_as_its_class, undo_changes
from treadle.model.weights.merge import merged_matrix
from treadle.model.weights.rounding import Rounding, StochasticRounding
from treadle.model.weights.weightless import empty_weights

MERGED = "merged LoRA"

_STACKED_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class SamplingCopy:
    """The model that the sampler runs. Its copied weights hold memory only between `refresh` and `release`."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype | None, room: int) -> None:
        """`dtype` is autocast's type, or None without autocast. `room` is the bytes that the copies may take.

        If merged and stacked copies would take more than that, only the matrices of another type are copied.
        """
        cloner = _Cloner(dtype, merge_and_stack=True)
        clone = cloner.clone(model)
        if cloner.nbytes() > room:
            cloner = _Cloner(dtype, merge_and_stack=False)
            clone = cloner.clone(model)
        if dtype:
            group_experts(clone, dtype, model.device)
        self.model: PreTrainedModel = clone
        self.nbytes = cloner.nbytes()
        self._cloner = cloner
        self._has_lora = has_lora(model)

    def refresh(self) -> None:
        """Copy the model's weights as they are now. A copy that holds memory keeps its address, for the CUDA graphs."""
        copies = self._cloner.copies
        roundings = {copy.parameter.dtype: StochasticRounding(copy.parameter.dtype) for copy in copies}
        with torch.no_grad(), torch.autocast(self.model.device.type, enabled=False):
            for copy in copies:
                copy.refresh(roundings[copy.parameter.dtype])
        self._report_merging()

    def release(self) -> None:
        """Free the memory of the copied weights."""
        empty_weights(copy.parameter for copy in self._cloner.copies)

    def _report_merging(self) -> None:
        if self._cloner.has_merged:
            fallbacks.ran(MERGED)
        elif self._has_lora:
            if self._cloner.merge_and_stack:
                reason = "it is not plain LoRA on linear layers"
            else:
                reason = "a merged copy would not fit"
            fallbacks.fell_back(MERGED, f"{reason}, so the sampler runs the adapter beside the weights")


@dataclass(frozen=True)
class _Rows:
    """The rows of a copied weight that come from one weight of the model."""

    count: int
    fill: Callable[[Tensor, Rounding], None]  # writes their present values into the tensor that it is given


@dataclass(frozen=True)
class _CopiedWeight:
    parameter: nn.Parameter  # It is empty while the copy is released.
    shape: tuple[int, ...]
    parts: Sequence[_Rows]

    def refresh(self, rounding: Rounding) -> None:
        if not self.parameter.numel():
            self.parameter.data = self.parameter.new_empty(self.shape)
        targets = self.parameter.split([part.count for part in self.parts])
        for part, target in zip(self.parts, targets, strict=True):
            part.fill(target, rounding)


class _Cloner:
    """Clones a model's modules, and lists the weights that the clone does not share with the model."""

    def __init__(self, dtype: torch.dtype | None, *, merge_and_stack: bool) -> None:
        self._dtype = dtype
        self.merge_and_stack = merge_and_stack
        self.copies: list[_CopiedWeight] = []
        self.has_merged = False

    def nbytes(self) -> int:
        return sum(math.prod(copy.shape) * copy.parameter.itemsize for copy in self.copies)

    def clone(self, module: nn.Module) -> nn.Module:
        if self.merge_and_stack and _is_mergeable(module):
            weight, bias = self._joined([module])
            return _plain_clone(_base_layer(module), parameters={"weight": weight, "bias": bias})
        projections = self._stacked_projections(module) if self.merge_and_stack else {}
        children = child_slots(module)
        for name, child in children.items():
            if name in projections:
                children[name] = projections[name]
            elif child is not None:
                children[name] = self.clone(child)
        return _plain_clone(module, parameters=self._parameters_in_matmul_type(module), children=children)

    def _stacked_projections(self, module: nn.Module) -> dict[str, nn.Module]:
        """Return replacements for those of a module's children that can share one matmul, by their names."""
        children = dict(module.named_children())
        projections: dict[str, nn.Module] = {}
        for names in _STACKED_PROJECTIONS:
            if not all(name in children and _is_one_matmul(children[name]) for name in names):
                continue
            layers = [children[name] for name in names]
            if len({_base_layer(layer).in_features for layer in layers}) > 1:
                continue
            weight, bias = self._joined(layers)
            stack = _Stack([_base_layer(layer).out_features for layer in layers], weight, bias)
            for index, name in enumerate(names):
                projections[name] = _Projection(stack, index)
        return projections

    def _parameters_in_matmul_type(self, module: nn.Module) -> dict[str, nn.Parameter | None]:
        """Return a module's own parameters, with a copy in place of each that autocast would cast at every step."""
        parameters = parameter_slots(module)
        own = {name: weight for name, weight in parameters.items() if weight is not None}
        has_stacked_experts = any(weight.ndim == 3 for weight in own.values())
        if not self._dtype or not (has_stacked_experts or isinstance(module, nn.Linear | Conv1D)):
            return parameters
        for name, weight in own.items():
            if weight.is_floating_point() and weight.dtype != self._dtype:
                rows = _Rows(len(weight), partial(_fill_with, weight))
                parameters[name] = self._new_copy([rows], like=weight, row_shape=weight.shape[1:])
        return parameters

    def _joined(self, layers: Sequence[nn.Module]) -> tuple[nn.Parameter, nn.Parameter | None]:
        """Return the weight and the bias of one linear layer that gives the outputs of all these, side by side."""
        bases = [_base_layer(layer) for layer in layers]
        like = bases[0].weight
        if any(_is_mergeable(layer) for layer in layers):
            self.has_merged = True
        weight_rows = [_Rows(_base_layer(layer).out_features, partial(_fill_weight, layer)) for layer in layers]
        weight = self._new_copy(weight_rows, like=like, row_shape=like.shape[1:])
        if all(base.bias is None for base in bases):
            return weight, None
        bias_rows = [_Rows(base.out_features, partial(_fill_bias, base)) for base in bases]
        return weight, self._new_copy(bias_rows, like=like, row_shape=())

    def _new_copy(self, parts: Sequence[_Rows], *, like: Tensor, row_shape: Sequence[int]) -> nn.Parameter:
        parameter = nn.Parameter(like.new_empty(0, dtype=self._dtype), requires_grad=False)
        row_count = sum(part.count for part in parts)
        self.copies.append(_CopiedWeight(parameter, (row_count, *row_shape), parts))
        return parameter


class _Stack(nn.Module):
    """The joined weights of several linear layers, whose outputs have the widths `sizes`."""

    def __init__(self, sizes: list[int], weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.sizes = sizes
        self.weight = weight
        self.bias = bias
        # The input and output of each projection that has been computed, and not yet called.
        self.waiting: dict[int, tuple[Tensor, Tensor]] = {}


class _Projection(nn.Module):
    """One of a stack's linear layers. The first to be called computes for all, and the others pick up their part."""

    def __init__(self, stack: _Stack, index: int) -> None:
        super().__init__()
        self.stack = stack
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        stack = self.stack
        is_computed = self.index in stack.waiting and stack.waiting[self.index][0] is x
        if not is_computed:
            outputs = F.linear(x, stack.weight, stack.bias).split(stack.sizes, dim=-1)
            for index, output in enumerate(outputs):
                stack.waiting[index] = (x, output)
        _, output = stack.waiting.pop(self.index)
        return output


def _fill_with(weight: Tensor, target: Tensor, rounding: Rounding) -> None:
    target.copy_(weight)


def _fill_bias(layer: nn.Linear, target: Tensor, rounding: Rounding) -> None:
    if layer.bias is None:
        target.zero_()
    else:
        target.copy_(layer.bias)


def _fill_weight(layer: nn.Module, target: Tensor, rounding: Rounding) -> None:
    frozen = _base_layer(layer).weight
    if type(layer) is nn.Linear or layer.merged or layer.disable_adapters:
        target.copy_(frozen)
        return
    # In training, autocast rounds the frozen weight before the adapter's output is added, so the sampler does too.
    rounding.copy(merged_matrix(layer, frozen.to(target.dtype)), into=target)


def _plain_clone(
    module: nn.Module,
    *,
    parameters: Mapping[str, Tensor | None] | None = None,
    children: Mapping[str, nn.Module | None] | None = None,
) -> nn.Module:
    """Return a shallow copy in eval mode. It has none of treadle's `forward`s, which are bound to the original."""
    clone = shallow_copy(module, parameters=parameters, children=children)
    clone.training = False
    undo_changes(clone)
    return clone


def _base_layer(layer: nn.Module) -> nn.Linear:
    """Return a linear layer without its adapter, if it has one."""
    return getattr(layer, "base_layer", layer)  # type: ignore[arg-type]


def _is_one_matmul(layer: nn.Module) -> bool:
    """Return whether calling the layer is one matmul, perhaps with a mergeable adapter, and nothing else."""
    if type(layer) is not nn.Linear:
        return _is_mergeable(layer)
    is_whole = type(layer.weight) is nn.Parameter
    return is_whole and computes_as_its_class(layer) and not has_forward_hooks(layer)


def _is_mergeable(layer: nn.Module) -> bool:
    return is_plain_lora(layer) and _is_one_matmul(_base_layer(layer))
