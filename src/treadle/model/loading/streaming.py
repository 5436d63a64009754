"""Writing a model's weights a module at a time, with adapters merged on the way, so that it is never held whole."""

import copy
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from treadle.internals.transformers import names_never_saved
from treadle.model.backbone import Model
from treadle.model.loading.deferred import deferred_like, is_mapped, release, value_of, with_weights
from treadle.model.loading.lora import has_lora, merge_layers, merge_lora
from treadle.model.quantized import QuantizedLinear, dequantize
from treadle.model.token_rows import TokenRows

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_FILE_BYTES = 45e9  # the hub takes no file over 50 GB
_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.float8_e4m3fn: "F8_E4M3",
}


def merged_view(model: Model, stored: torch.dtype | None = None) -> Model:
    """A plain model with no adapter and no quantised layer, whose weights are deferred. `model` is left as it is.

    `stored` is given where it will be saved in the type of its frozen weights, so that a table needs no wider copy.
    """
    bare = _copy(model, lambda weight: torch.empty_like(weight, device="meta"))
    merge_lora(bare) if has_lora(bare) else dequantize(bare)

    @lru_cache(maxsize=1)  # stacked experts have several weights in one module
    def merged(path: str) -> nn.Module:
        holder = nn.Sequential(_copy(model.get_submodule(path), lambda weight: value_of(weight).cpu()))
        merge_layers(holder)
        return holder[0]

    def read(path: str, key: str) -> Tensor:
        module = model.get_submodule(path)
        if stored and isinstance(module, TokenRows) and key == "weight":
            return module.merged(torch.device("cpu"), stored)
        changed = hasattr(module, "base_layer") or isinstance(module, QuantizedLinear)
        value = value_of(getattr(merged(path) if changed else module, key))
        value = value.to("cpu", copy=is_mapped(value))
        if not any(weight.requires_grad for weight in module.parameters(recurse=False)):
            for weight in module.parameters(recurse=changed):
                release(weight)
        return value

    return with_weights(
        bare, lambda path, key, like: deferred_like(like, partial(read, path, key), requires_grad=False)
    )


def _copy(module: nn.Module, values: Callable[[Tensor], Tensor]) -> Model:
    return copy.deepcopy(module, {id(weight): nn.Parameter(values(weight), False) for weight in module.parameters()})


def save_weights(model: Model, folder: Path, dtype: torch.dtype | None, others: Mapping[str, Tensor]) -> float:
    """Under the names of the model's own checkpoints, with `others` beside them. Returns the rounding's error."""
    squares = [0.0, 0.0]

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    def rounded(tensor: Tensor) -> Tensor:
        result = cast(value := value_of(tensor).cpu())
        for ours, theirs in zip(result.flatten().split(1 << 20), value.flatten().split(1 << 20), strict=True):
            squares[0] += float((ours.float() - theirs).square().sum()) if result is not value else 0
            squares[1] += float(theirs.float().square().sum())
        return result

    def stored(group: Mapping[str, Tensor], values: Callable[[Tensor], Tensor]) -> Mapping[str, Tensor]:
        tensors = {name: values(tensor) for name, tensor in group.items()}
        return tensors if group is others else revert_weight_conversion(model, tensors)

    groups = [*_groups(model), others]
    outlines = [stored(group, lambda tensor: cast(torch.empty_like(tensor, device="meta"))) for group in groups]
    files: list[list[int]] = [[]]
    sizes = [sum(tensor.nbytes for tensor in outline.values()) for outline in outlines]
    for number, size in enumerate(sizes):
        if files[-1] and size + sum(sizes[each] for each in files[-1]) > _FILE_BYTES:
            files.append([])
        files[-1].append(number)
    places: dict[str, str] = {}
    for count, numbers in enumerate(files, 1):
        name = WEIGHTS if len(files) == 1 else f"model-{count:05d}-of-{len(files):05d}.safetensors"
        outline = {key: tensor for number in numbers for key, tensor in outlines[number].items()}
        _write(folder / name, outline, (stored(groups[number], rounded) for number in numbers))
        places |= dict.fromkeys(outline, name)
    if len(files) > 1:
        (folder / INDEX).write_text(
            json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": places}, indent=2)
        )
    return math.sqrt(squares[0] / (squares[1] or 1))


def _groups(model: Model) -> Iterator[dict[str, Tensor]]:
    """The weights of sibling modules, which a checkpoint may store as one tensor. A tied weight comes once."""
    state, first = model.state_dict(keep_vars=True), dict[Tensor, str]()
    for name in sorted(state, key=lambda name: name in (model.all_tied_weights_keys or ())):
        first.setdefault(state[name], name)
    names = [name for name in state if first[state[name]] == name and name not in names_never_saved(model)]
    for _, siblings in groupby(names, key=lambda name: name.rsplit(".", 2)[0]):
        yield {name: state[name] for name in siblings}


def _write(path: Path, outline: Mapping[str, Tensor], groups: Iterable[Mapping[str, Tensor]]) -> None:
    """A safetensors file. That library's own writer wants every tensor at once."""
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in sorted(outline.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for group in groups:
            for name, tensor in group.items():
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
