"""Writes a stream of tensors as safetensors files. That library's own writer needs every tensor in memory at once."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from treadle.model.weights.stream import TensorGroup, TensorStream, TypeRule, outline_of, own_type, stream_of_tensors

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"  # names the file of each tensor, where a model has several files

_FILE_BYTES = 45e9  # The hub takes no file over 50 GB.
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_tensors(file: Path, tensors: Mapping[str, Tensor], type_of: TypeRule = own_type) -> None:
    """Write tensors that are at hand as one file. They may be on any device, and may share their memory."""
    write_file(file, stream_of_tensors(tensors, type_of))


def write_shards(folder: Path, stream: TensorStream) -> None:
    """Write a model's weights as transformers expects them: one file, or several and their index."""
    shards = _split(stream)
    if len(shards) == 1:
        write_file(folder / WEIGHTS, stream)
        return
    file_of_tensor: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_file(folder / name, shard)
        file_of_tensor |= dict.fromkeys(outline_of(shard), name)
    total_size = sum(group.nbytes for group in stream)
    index = {"metadata": {"total_size": total_size}, "weight_map": file_of_tensor}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def shard_names(index: Path) -> list[str]:
    """Return the names of the files that an index lists."""
    file_of_tensor = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
    return sorted(set(file_of_tensor.values()))


def write_file(file: Path, stream: TensorStream) -> None:
    """Write a stream as one file: the length of its header, the header in JSON, and then each tensor's bytes."""
    places = _places(outline_of(stream))
    header = json.dumps({"__metadata__": {"format": "pt"}, **places}).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as output:
        output.write(len(header).to_bytes(8, "little"))
        output.write(header)
        data_start = output.tell()
        for group in stream:
            for name, tensor in group.read().items():
                start, _ = places[name]["data_offsets"]
                output.seek(data_start + start)
                output.write(bytes_of(tensor).numpy().data)


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes as a flat tensor of uint8, which shares the memory of a contiguous tensor."""
    # A tensor of one number counts as contiguous whatever its stride is, but cannot be viewed as bytes unless it is 1.
    flat = tensor.detach().contiguous().as_strided(size=(tensor.numel(),), stride=(1,))
    return flat.view(torch.uint8)


def _places(outline: Mapping[str, Tensor]) -> dict[str, dict]:
    """Return each tensor's entry in a file's header. The widest types come first, so that every tensor is aligned."""
    places = {}
    start = 0
    for name in sorted(outline, key=lambda name: outline[name].itemsize, reverse=True):
        tensor = outline[name]
        end = start + tensor.nbytes
        places[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    return places


def _split(stream: TensorStream) -> list[list[TensorGroup]]:
    shards: list[list[TensorGroup]] = [[]]
    filled = 0
    for group in stream:
        if shards[-1] and filled + group.nbytes > _FILE_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(group)
        filled += group.nbytes
    return shards
