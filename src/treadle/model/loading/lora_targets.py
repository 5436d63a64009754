"""Turns `--lora.targets` into the modules and the stacked experts that peft adapts, or refuses it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from treadle.errors import require
from treadle.model.backbone import tower_weights
from treadle.model.options import ALL_LINEAR
from treadle.model.quantized import QuantizedLinear

# peft refuses an adapter on the out_proj of these families, since a fused kernel reads that weight directly.
_MAMBA_FAMILIES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# A stack of experts also goes by the names of the matrices that it joins: those of most families, or Mixtral's.
_PARTS_OF_STACK = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}


@dataclass(frozen=True, kw_only=True)
class Targets:
    """What gets an adapter, in the terms of peft's `LoraConfig`."""

    modules: str | list[str]  # its `target_modules`
    excluded: list[str]  # its `exclude_modules`
    stacks: list[str]  # its `target_parameters`


def choose_targets(
    model: PreTrainedModel,
    names: Sequence[str],
    *,
    towers: bool,
    unadaptable: Mapping[str, str],
    spelled_out: bool = False,
) -> Targets:
    """Return the targets that the names stand for, and refuse every name that would give no adapter that works.

    `unadaptable` says by a layer's path why no adapter can work on it, as in "gets no gradient". Names reach a vision
    or audio tower only with `towers`, and "all-linear" never does. With `spelled_out`, "all-linear" is not left to
    peft, which in some families adapts every router and expert, excluded or not.
    """
    reasons = {**unadaptable, **_not_plain_layers(model), **_fused_mamba_layers(model)}
    tower_layers = _tower_layers(model)
    stacks = expert_stacks(model)
    usable_stacks = [stack for stack in stacks if stack.rpartition(".")[0] not in reasons]
    named = [name for name in names if name != ALL_LINEAR]
    if not named and not (spelled_out and stacks):
        return Targets(modules=ALL_LINEAR, excluded=[*reasons, *tower_layers], stacks=_short_names(stacks, stacks))

    if not towers:
        reasons |= dict.fromkeys(tower_layers, "is for images or sound, of which the data has none")
    if ALL_LINEAR in names:
        chosen_stacks = usable_stacks
    else:
        chosen_stacks = [stack for stack in usable_stacks if _names_whole_stack(named, stack)]
    _require_usable(model, named, reasons=reasons, stacks=usable_stacks, chosen_stacks=chosen_stacks)

    stack_holders = [stack.rpartition(".")[0] for stack in stacks]
    modules = [name for name in named if not any(is_named(holder, name) for holder in stack_holders)]
    if ALL_LINEAR in names:
        head = model.get_output_embeddings()
        left_out = {*reasons, *tower_layers}
        modules += [path for path, layer in _linear_layers(model).items() if layer is not head and path not in left_out]
    return Targets(modules=modules, excluded=list(reasons), stacks=_short_names(chosen_stacks, stacks))


def literal_targets(model: PreTrainedModel, names: Sequence[str], *, towers: bool, experts: bool) -> Targets:
    """Return targets that leave the names to peft, unchecked. With `experts`, "all-linear" includes stacked experts."""
    excluded = list(_not_plain_layers(model))
    if ALL_LINEAR not in names:
        if not towers:
            excluded += _tower_layers(model)
        return Targets(modules=list(names), excluded=excluded, stacks=[])
    excluded += [*_tower_layers(model), *_fused_mamba_layers(model)]
    stacks = []
    if experts:
        stacks = [stack for stack in expert_stacks(model) if stack.split(".")[-2] == "experts"]
    return Targets(modules=ALL_LINEAR, excluded=excluded, stacks=_short_names(stacks, stacks))


def expert_stacks(model: nn.Module) -> list[str]:
    """Return the paths of the weights that hold one matrix of each of a layer's experts."""
    stacks = []
    for path, module in model.named_modules():
        if path.endswith(".experts") or type(module).__name__.endswith("Experts"):
            stacks += [f"{path}.{name}" for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    return stacks


def joined_matrices(stack: str) -> list[list[str]]:
    """Return the paths that the matrices in a stack of experts would have apart, once for each way to name them."""
    holder, _, name = stack.rpartition(".")
    spellings = []
    for parts in _PARTS_OF_STACK.get(name, ()):
        spellings.append([f"{holder}.{part}" for part in parts])
    return spellings


def _names_whole_stack(names: Sequence[str], stack: str) -> bool:
    """Return whether the names mean a stack: by its own name, its module's, or those of all the matrices in it."""
    holder, _, _ = stack.rpartition(".")
    for paths in ([stack], [holder], *joined_matrices(stack)):
        if all(_has_name_in(path, names) for path in paths):
            return True
    return False


def _touches_stack(name: str, stack: str) -> bool:
    """Return whether the name means a stack, or any of the matrices in it."""
    paths = [stack, stack.rpartition(".")[0]]
    for parts in joined_matrices(stack):
        paths += parts
    return any(is_named(path, name) for path in paths)


def _require_usable(
    model: PreTrainedModel,
    names: Sequence[str],
    *,
    reasons: Mapping[str, str],
    stacks: Sequence[str],
    chosen_stacks: Sequence[str],
) -> None:
    """Refuse the names that match nothing, only layers for which there are `reasons`, or only a part of a stack."""
    module_paths = [path for path, _ in model.named_modules()]
    unknown = []
    problems = []
    for name in names:
        paths = [path for path in module_paths if is_named(path, name)]
        touched = [stack for stack in stacks if _touches_stack(name, stack)]
        partly_named = [stack for stack in touched if stack not in chosen_stacks]
        if partly_named:
            problems.append(
                f"{name!r} is only one half of {partly_named[0]}, which takes one adapter for both. "
                "Name both gate_proj and up_proj, or neither."
            )
        elif not paths and not touched:
            unknown.append(repr(name))
        elif not touched and all(path in reasons for path in paths):
            problems.append(f"{paths[0]} {reasons[paths[0]]}, so it takes no adapter. Leave {name!r} out.")
    if unknown:
        usable = [path for path in _linear_layers(model) if path not in reasons]
        usable += [stack.removesuffix(".weight") for stack in stacks]
        choices = sorted({path.rpartition(".")[2] for path in usable})
        problems.append(f"The model has no layer {' or '.join(unknown)}. Its linear layers are {', '.join(choices)}.")
    require(not problems, f"--lora.targets: {' '.join(problems)}")


def _short_names(chosen: Sequence[str], stacks: Sequence[str]) -> list[str]:
    """Name the chosen stacks as "experts.down_proj" is named, unless that would also match others of the `stacks`."""
    names = sorted({".".join(stack.split(".")[-2:]) for stack in chosen})
    if any(_has_name_in(stack, names) for stack in set(stacks) - set(chosen)):
        return list(chosen)
    return names


def is_named(path: str, name: str) -> bool:
    """Return whether the name is the module's path or the end of it, which is how peft matches names."""
    return path == name or path.endswith(f".{name}")


def _has_name_in(path: str, names: Sequence[str]) -> bool:
    return any(is_named(path, name) for name in names)


def _linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    return {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}


def _tower_layers(model: PreTrainedModel) -> list[str]:
    """Return the paths of the layers that only images or sound pass through."""
    weights = tower_weights(model)
    return [path for path, module in model.named_modules() if weights & set(module.parameters(recurse=False))]


def _fused_mamba_layers(model: PreTrainedModel) -> dict[str, str]:
    if model.config.model_type not in _MAMBA_FAMILIES:
        return {}
    paths = [path for path, _ in model.named_modules() if path.endswith(".out_proj")]
    return dict.fromkeys(paths, "has its weight read directly by a fused kernel")


def _not_plain_layers(model: PreTrainedModel) -> dict[str, str]:
    paths = [path for path, module in model.named_modules() if _does_more_than_linear(module)]
    return dict.fromkeys(paths, "is not a plain linear layer")


def _does_more_than_linear(module: nn.Module) -> bool:
    """Return whether a module is a subclass of `nn.Linear` with another kind of output, as some routers are."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear or isinstance(module, QuantizedLinear):
        return False
    rows = 3
    weights = {name: torch.empty(weight.shape, device="meta") for name, weight in module.named_parameters()}
    try:
        output = torch.func.functional_call(module, weights, torch.empty(rows, module.in_features, device="meta"))
        return output.shape != (rows, module.out_features)
    except Exception:  # The module takes another kind of input, or returns a tuple.
        return True
