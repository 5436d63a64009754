"""A copy of the model for sampling, whose matrices are in the form that decodes fastest. The rest is shared.

Where memory allows, LoRA is merged, and the projections that read the same input are stacked into one matmul. A
runner's `MatmulForm` says which weights are worth copying on its device, and in which type.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.engine.narrowing import copy_narrowed, narrowed
from treadle.inference.sampling.runners.stacking import base_layer, is_one_matmul, stacked_projections
from treadle.internals.torch import child_slots, parameter_slots, shallow_copy
from treadle.model.cpu.packed import PackedLinear
from treadle.model.fused.lora import is_linear_lora
from treadle.model.replacing import undo_changes
from treadle.model.weights.merge import merged_matrix
from treadle.model.weights.rounding import Rounding, StochasticRounding
from treadle.model.weights.weightless import empty_weights


class MatmulForm(Protocol):
    """How a runner wants its weights."""

    @property
    def dtype(self) -> torch.dtype | None:
        """The 16-bit type in which autocast runs the matmuls, or None without autocast."""

    @property
    def packs(self) -> bool:
        """Whether each copied matrix becomes a `PackedLinear`."""

    def wants_copy(self, layer: nn.Module, *, is_stacked: bool) -> bool:
        """Return whether a linear layer, which may have an adapter, is faster as a copy of its own or in a stack."""

    def type_of(self, module: nn.Module, weight: nn.Parameter) -> torch.dtype:
        """Return the type that any other floating-point weight must have. It is copied if it has another."""


class SamplingCopy:
    """The model that the sampler runs. Its copied weights hold memory only between `refresh` and `release`."""

    def __init__(self, model: PreTrainedModel, form: MatmulForm, room: int) -> None:
        """`room` is the bytes that the copies may take. If they would take more, only those that must be are made."""
        cloner = _Cloner(form, merge_and_stack=True)
        clone = cloner.clone(model)
        if cloner.nbytes() > room:
            cloner = _Cloner(form, merge_and_stack=False)
            clone = cloner.clone(model)
        self.model: PreTrainedModel = clone
        self.nbytes = cloner.nbytes()
        self.had_room = cloner.merge_and_stack
        self.has_merged = cloner.has_merged
        self._copies = cloner.copies
        self._device = model.device

    def refresh(self) -> None:
        """Copy the model's weights as they are now. A copy that holds memory keeps its address, for the CUDA graphs."""
        roundings = {copy.parameter.dtype: StochasticRounding(copy.parameter.dtype) for copy in self._copies}
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            for copy in self._copies:
                copy.refresh(roundings[copy.parameter.dtype])

    def release(self) -> None:
        """Free the memory of the copied weights."""
        for copy in self._copies:
            copy.release()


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
    packed_layer: PackedLinear | None = None  # Such a layer takes the values over, and `parameter` stays empty.

    def refresh(self, rounding: Rounding) -> None:
        if not self.parameter.numel():
            self.parameter.data = self.parameter.new_empty(self.shape)
        targets = self.parameter.split([part.count for part in self.parts])
        for part, target in zip(self.parts, targets, strict=True):
            part.fill(target, rounding)
        if self.packed_layer:
            self.packed_layer.pack(self.parameter.data)
            empty_weights([self.parameter])

    def release(self) -> None:
        empty_weights([self.parameter])
        if self.packed_layer:
            self.packed_layer.release()


class _Cloner:
    """Clones a model's modules, and lists the weights that the clone does not share with the model."""

    def __init__(self, form: MatmulForm, *, merge_and_stack: bool) -> None:
        self._form = form
        self._clones: dict[nn.Module, nn.Module] = {}
        self.merge_and_stack = merge_and_stack
        self.copies: list[_CopiedWeight] = []
        self.has_merged = False

    def nbytes(self) -> int:
        return sum(math.prod(copy.shape) * copy.parameter.itemsize for copy in self.copies)

    def clone(self, module: nn.Module) -> nn.Module:
        """Return the module's clone. A module that has several parents is cloned once."""
        if module not in self._clones:
            self._clones[module] = self._new_clone(module)
        return self._clones[module]

    def _new_clone(self, module: nn.Module) -> nn.Module:
        if self._is_copied(module, is_stacked=False):
            return self._joined([module])
        projections = stacked_projections(module, can_join=partial(self._is_copied, is_stacked=True), join=self._joined)
        children = child_slots(module)
        for name, child in children.items():
            if name in projections:
                children[name] = projections[name]
            elif child is not None:
                children[name] = self.clone(child)
        return _plain_clone(module, parameters=self._parameters_in_their_types(module), children=children)

    def _is_copied(self, layer: nn.Module, *, is_stacked: bool) -> bool:
        if not self.merge_and_stack or not (is_one_matmul(layer) or _is_mergeable(layer)):
            return False
        return self._form.wants_copy(layer, is_stacked=is_stacked)

    def _parameters_in_their_types(self, module: nn.Module) -> dict[str, nn.Parameter | None]:
        """Return a module's own parameters, with a copy in place of each that the form wants in another type."""
        parameters = parameter_slots(module)
        for name, weight in parameters.items():
            if weight is None or not weight.is_floating_point():
                continue
            dtype = self._form.type_of(module, weight)
            if dtype != weight.dtype:
                parameters[name] = self._copy_in_type(weight, dtype)
        return parameters

    def _copy_in_type(self, weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
        if weight.ndim == 0:  # A single number has no rows to fill, and takes the type of what it meets.
            return weight
        parameter = _empty_like(weight, dtype)
        rows = _Rows(len(weight), partial(_fill_with, weight))
        self.copies.append(_CopiedWeight(parameter, tuple(weight.shape), [rows]))
        return parameter

    def _joined(self, layers: Sequence[nn.Module]) -> nn.Module:
        """Return one linear layer that gives the outputs of all these side by side, with their adapters merged."""
        if any(_is_mergeable(layer) for layer in layers):
            self.has_merged = True
        first = base_layer(layers[0])
        parts = [_Rows(base_layer(layer).out_features, partial(_fill_weight, layer)) for layer in layers]
        shape = (sum(part.count for part in parts), first.in_features)
        weight = _empty_like(first.weight, self._form.dtype)
        bias = self._joined_bias([base_layer(layer) for layer in layers])
        if self._form.packs:
            packed = PackedLinear(bias)
            self.copies.append(_CopiedWeight(weight, shape, parts, packed))
            return packed
        self.copies.append(_CopiedWeight(weight, shape, parts))
        linear = _plain_clone(first, parameters={"weight": weight, "bias": bias})
        vars(linear)["out_features"] = shape[0]
        return linear

    def _joined_bias(self, layers: Sequence[nn.Linear]) -> nn.Parameter | None:
        biased = [layer for layer in layers if layer.bias is not None]
        if not biased:
            return None
        bias = _empty_like(biased[0].bias, self._form.type_of(biased[0], biased[0].bias))
        parts = [_Rows(layer.out_features, partial(_fill_bias, layer)) for layer in layers]
        self.copies.append(_CopiedWeight(bias, (sum(part.count for part in parts),), parts))
        return bias


def _empty_like(weight: Tensor, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(weight.new_empty(0, dtype=dtype), requires_grad=False)


def _fill_with(weight: Tensor, target: Tensor, rounding: Rounding) -> None:
    copy_narrowed(weight, into=target)


def _fill_bias(layer: nn.Linear, target: Tensor, rounding: Rounding) -> None:
    if layer.bias is None:
        target.zero_()
    else:
        target.copy_(layer.bias)


def _fill_weight(layer: nn.Module, target: Tensor, rounding: Rounding) -> None:
    frozen = base_layer(layer).weight
    if type(layer) is nn.Linear or layer.merged or layer.disable_adapters:
        copy_narrowed(frozen, into=target)
        return
    # In training, the frozen weight is rounded before the adapter's output is added, so the sampler does too.
    rounding.copy(merged_matrix(layer, narrowed(frozen, target.dtype)), into=target)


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


def _is_mergeable(layer: nn.Module) -> bool:
    return is_linear_lora(layer) and is_one_matmul(base_layer(layer))
