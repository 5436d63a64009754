"""Folds LoRA adapters and trained token rows into a model's weights. No other module merges.

The sum is taken in float32, whatever type the frozen weight has, and `rounding.py` then rounds it once. An adapter over
a quantised layer is added to the quantised values that it was trained over, and not to the original ones.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.model.fused.lora import is_linear_lora
from treadle.model.loading.deferred import deferred_like, is_mapped, release, replace_weights, value_of
from treadle.model.loading.lora import ADAPTER_NAME, forget_adapter, has_lora, is_dora_layer, lora_layers
from treadle.model.loading.vocabulary import record_if_untied
from treadle.model.quantized import QuantizedLinear, dequantize
from treadle.model.replacing import undo_changes
from treadle.model.token_rows import TokenRows
from treadle.model.weights.rounding import NearestRounding, Rounding, rounded

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

_CPU = torch.device("cpu")


@torch.no_grad()
def merged_matrix(layer: LoraLayer, frozen: Tensor) -> Tensor:
    """Return `frozen + scaling * B @ A` for a linear layer, as a new float32 tensor. DoRA then scales each row.

    The result has the bits of peft's own merge, which needs a float32 copy of `frozen` as well. Autocast must be off.
    """
    down = layer.lora_A[ADAPTER_NAME].weight.float()
    up = layer.lora_B[ADAPTER_NAME].weight.float()
    update = up @ down
    update.mul_(layer.scaling[ADAPTER_NAME])
    merged = update.add_(frozen)
    if is_dora_layer(layer):
        magnitudes = layer.lora_magnitude_vector[ADAPTER_NAME].weight
        factors = magnitudes / torch.linalg.norm(merged, dim=1)
        merged.mul_(factors[:, None])
    return merged


def merge_lora(model: PreTrainedModel) -> None:
    """Turn a model with an adapter into a plain one, in place.

    Each merged weight is a new float32 tensor, so another model that shared the frozen weight keeps it unchanged.
    """
    _merge_layers(model)
    forget_adapter(model)
    record_if_untied(model)


def merged_view(model: PreTrainedModel, rounding: Rounding | None = None) -> PreTrainedModel:
    """Return the model without adapters or quantised layers, and leave `model` as it is.

    The view's weights are deferred: each is merged when it is read, and comes on the CPU. So a model that is larger
    than the memory can be written out. Merged matrices have the type of `rounding`, or without one, float32. Other
    weights keep their type.
    """
    rounding = rounding or NearestRounding(torch.float32)
    view = _copy(model, values_of=partial(torch.empty_like, device="meta"))
    if has_lora(view):
        merge_lora(view)
    else:
        dequantize(view)

    @lru_cache(maxsize=1)  # A module of stacked experts has several weights, and is merged once for all of them.
    def merged_layer(path: str) -> nn.Module:
        layer = _copy(_module_at(model, path), values_of=lambda weight: value_of(weight).cpu())
        # A changed `forward` refers back to its module, which would keep the merged weight until garbage is collected.
        for module in layer.modules():
            undo_changes(module)
        parent = nn.Sequential(layer)
        _merge_layers(parent)
        return parent[0]

    def read(path: str, key: str) -> Tensor:
        layer = _module_at(model, path)
        if not _needs_merging(layer):
            value = value_of(getattr(layer, key))
        elif not isinstance(layer, TokenRows):
            value = value_of(getattr(merged_layer(path), key))
            if value.ndim > 1:
                value = rounded(value, rounding)
        elif key == "weight":
            value = _merged_table(layer, rounding, _CPU)
        else:
            value = value_of(layer.base_layer.get_parameter(key))
        value = value.to(_CPU, copy=is_mapped(value))
        _release_if_frozen(layer)
        return value

    def deferred_weight(path: str, key: str, outline: Tensor) -> nn.Parameter:
        if outline.ndim > 1 and _needs_merging(_module_at(model, path)):
            outline = outline.to(rounding.dtype)
        return deferred_like(outline, partial(read, path, key), requires_grad=False)

    return replace_weights(view, deferred_weight)


def base_view(model: PreTrainedModel) -> PreTrainedModel:
    """Return a view like `merged_view`'s in which the LoRA adapters are left out, and not merged."""
    base = _copy(model, values_of=Tensor.detach)
    for path, layer in reversed(lora_layers(base).items()):
        base.set_submodule(path, layer.get_base_layer())
    forget_adapter(base)
    return merged_view(base)


def _merge_layers(root: nn.Module) -> None:
    """Replace each quantised or adapted layer below `root` by a plain layer that gives the same outputs."""
    dequantize(root)
    _merge_token_rows(root)
    # The deepest go first, because two adapters on one module's stacked experts are nested.
    for path, layer in reversed(lora_layers(root).items()):
        base = layer.get_base_layer()
        if is_linear_lora(layer):
            base.weight = nn.Parameter(merged_matrix(layer, base.weight))
        else:
            # peft knows how to merge embeddings, convolutions and stacked experts. It adds in the base's type.
            for name, weight in base.named_parameters(recurse=False):
                setattr(base, name, nn.Parameter(weight.detach().to(torch.float32, copy=True)))
            layer.merge()
        root.set_submodule(path, base)


def _merge_token_rows(root: nn.Module) -> None:
    tables: dict[tuple[Tensor, Tensor], nn.Parameter] = {}
    for path, layer in list(root.named_modules()):
        if not isinstance(layer, TokenRows):
            continue
        parts = (layer.weight, layer.delta)  # A tied embedding and head have the same parts, and so stay tied.
        if parts not in tables:
            table = _merged_table(layer, NearestRounding(torch.float32), layer.weight.device)
            tables[parts] = nn.Parameter(table)
        layer.base_layer.weight = tables[parts]
        root.set_submodule(path, layer.base_layer)


def _merged_table(layer: TokenRows, rounding: Rounding, device: torch.device) -> Tensor:
    """Return a copy of an embedding or output head with its trained rows. Only those rows are widened to float32."""
    frozen = value_of(layer.weight)
    ids = layer.ids.to(frozen.device)
    rows = frozen[ids].float() + layer.delta.detach().to(frozen.device)
    table = frozen.to(device, rounding.dtype, copy=True)
    return table.index_copy_(0, ids.to(device), rounded(rows.to(device), rounding))


def _module_at(model: nn.Module, path: str) -> nn.Module:
    """Return the module that has this path once the adapters are merged. Until then, they may wrap its parents."""
    module = model
    for name in filter(None, path.split(".")):
        while not hasattr(module, name) and hasattr(module, "base_layer"):
            module = module.get_submodule("base_layer")
        module = module.get_submodule(name)
    return module


def _needs_merging(layer: nn.Module) -> bool:
    return hasattr(layer, "base_layer") or isinstance(layer, QuantizedLinear)


def _release_if_frozen(layer: nn.Module) -> None:
    """Give back the memory that reading a frozen layer from its file has taken."""
    if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
        return
    for weight in layer.parameters(recurse=_needs_merging(layer)):
        release(weight)


def _copy(module: nn.Module, *, values_of: Callable[[Tensor], Tensor]) -> PreTrainedModel:
    """Return a deep copy of a module, in which each parameter is frozen and has the values that `values_of` gives."""
    parameters = {id(weight): nn.Parameter(values_of(weight), requires_grad=False) for weight in module.parameters()}
    return copy.deepcopy(module, memo=parameters)
