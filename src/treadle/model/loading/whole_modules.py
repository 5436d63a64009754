"""Lets the modules of `--lora.also_train` train whole beside an adapter, as peft's `modules_to_save` does.

peft keeps each such module twice, in a wrapper. Here it stays an ordinary module, which every fast path can take.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.errors import require
from treadle.model.backbone import has_weights, tower_weights
from treadle.model.loading.deferred import release, value_of
from treadle.model.loading.lora_targets import is_named
from treadle.model.loading.vocabulary import tables_of
from treadle.model.quantized import is_quantized, remember_update

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # peft cannot save one of these.


def choose_whole_modules(model: PreTrainedModel, names: Sequence[str], *, towers: bool) -> list[str]:
    """Return the paths of the modules that the names stand for, none of which is inside another.

    A tied embedding and head are one matrix, so either name stands for both. Names reach a tower only with `towers`.
    """
    if not names:
        return []
    candidates = _candidates(model, towers=towers)
    chosen: set[str] = set()
    for name in names:
        paths = [path for path in candidates if is_named(path, name)]
        choices = sorted({path.rpartition(".")[2] for path in candidates if not path[-1].isdigit()})
        require(paths, f"--lora.also_train: {name!r} is no module that can train. Choose from {', '.join(choices)}.")
        require(
            not any(is_quantized(candidates[path]) for path in paths),
            f"--lora.also_train: {name!r} is quantised in this model's files, so it cannot train. Pass the model that "
            "they were made from, with --quantize.",
        )
        chosen.update(paths)
    weights = {weight for path in chosen for weight in candidates[path].parameters()}
    chosen.update(path for path, table in tables_of(model).items() if table.weight in weights)
    return [path for path in candidates if path in chosen and not is_inside(path.rpartition(".")[0], chosen)]


def is_inside(path: str, others: Sequence[str] | set[str]) -> bool:
    """Return whether the module at `path` is one of the `others`, or a part of one."""
    return any(f"{path}.".startswith(f"{other}.") for other in others)


def train_whole(model: PreTrainedModel, paths: Sequence[str]) -> None:
    """Give these modules float32 weights that train. They are copies, since another model may share the frozen ones."""
    copies: dict[Tensor, nn.Parameter] = {}  # by the frozen weight, so that tied weights stay tied
    for path in paths:
        for module in model.get_submodule(path).modules():
            for key, weight in list(module.named_parameters(recurse=False)):
                if weight not in copies:
                    copies[weight] = nn.Parameter(value_of(weight).to(torch.float32, copy=True))
                    release(weight)
                setattr(module, key, copies[weight])
            if isinstance(module, nn.Linear):
                remember_update(module, None)  # The weight will no longer be quantised values plus an update.


def keeps_tables_tied(model: PreTrainedModel) -> bool:
    """Return whether the embedding and the head train as one matrix, in a way that peft's `ensure_weight_tying` has."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear) or head.bias is not None:
        return False
    return head.weight.requires_grad and head.weight is model.get_input_embeddings().weight


def _candidates(model: PreTrainedModel, *, towers: bool) -> dict[str, nn.Module]:
    """Return the modules that could train whole, by their paths."""
    unused = set() if towers else tower_weights(model)
    candidates = {}
    for path, module in model.named_modules():
        can_be_saved = path and has_weights(module) and not isinstance(module, _CONTAINERS)
        if can_be_saved and unused.isdisjoint(module.parameters()):
            candidates[path] = module
    return candidates
