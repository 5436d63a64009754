"""This machine's device: choosing it and its precision, copying to it, and recognising its errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from treadle.engine.options import Device, Precision
from treadle.errors import require
from treadle.host import host_memory
from treadle.internals.torch import cpu_multiplies_bfloat16


def choose_device(name: Device) -> torch.device:
    """Return the device that `--device` names. For "auto", that is the first available of CUDA, MPS and the CPU."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [kind for kind in is_available if is_available[kind]]
    if name == "auto":
        return torch.device(available[0])
    require(
        name in available,
        f"--device {name} is not available on this machine or in this build of torch. Use --device auto.",
    )
    return torch.device(name)


def gpu_names() -> list[str]:
    """Return the GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them for another process."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")
    return [str(number) for number in range(torch.cuda.device_count())]


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype in which matmuls run under `--precision`. It does not change the dtype of trained weights."""
    if precision != "auto":
        return getattr(torch, precision)
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies in bfloat16 without emulating it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_multiplies_bfloat16()


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it. A copy from pinned memory queues behind the work under way."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 off inside the block. With it, a GPU rounds float32 matmuls to ten bits, and no exact check passes."""
    matmul = torch.backends.cuda.matmul
    was_on = matmul.fp32_precision == "tf32"
    if was_on:
        matmul.allow_tf32 = False  # this sets both of torch's flags for it, which must agree
    try:
        yield
    finally:
        if was_on:
            matmul.allow_tf32 = True


def out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that a device ran out of memory. Only CUDA has an exception type for that."""
    messages = ("MPS backend out of memory", "DefaultCPUAllocator: can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(message in str(error) for message in messages)


def out_of_shared_memory(error: BaseException) -> bool:
    """Return whether the error says that a Triton kernel needs more shared memory than the GPU has."""
    return "out of resource" in str(error)  # Inductor passes on only the message of Triton's exception.


def total_memory(device: torch.device) -> int:
    """Return the device's memory, in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return host_memory().total
