"""Choosing the device and the precision for this machine."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from torch import Tensor

from treadle.engine.options import Device, Precision
from treadle.errors import require
from treadle.internals.torch import configure_allocator, cpu_has_amx


def choose_device(name: Device) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, there in available.items() if there))
    require(available.get(name), f"--device {name}: this machine or this build of torch has none. Use --device auto.")
    return torch.device(name)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """The type of the matmuls. Trained weights are float32 in every case."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    has_amx = device.type == "cpu" and cpu_has_amx()
    return torch.bfloat16 if has_amx else torch.float32


def autocast_kind(tensor: Tensor) -> str:
    """The device type whose autocast applies. A meta tensor has none, so in a count it follows the CPU's."""
    return "cpu" if tensor.is_meta else tensor.device.type


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it: from pinned memory, the copy queues behind the work under way."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def use_expandable_segments(device: torch.device) -> None:
    """Let CUDA's allocator grow its blocks in place, since micro-batches of every size would fragment fixed ones.

    A user's own settings for the allocator are left alone. Windows cannot do it, and that includes WSL.
    """
    configured = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    on_linux = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    if device.type == "cuda" and on_linux and not configured:
        configure_allocator("expandable_segments:True")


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


def limit_cpu_matmul_cache() -> None:
    """Call it before the first 16-bit matmul. oneDNN keeps about a megabyte for each of its last 1,024 shapes.

    Each micro-batch has new shapes, so a run would grow by a gigabyte that it never uses again.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # its own cache, and torch's above it
        os.environ.setdefault(name, "96")


def keep_freed_memory(*, frugal: bool = False) -> None:
    """Stop glibc from returning freed activations to the system, or each micro-batch faults every page in again.

    With `frugal`, only the small ones. That is slower, and large temporaries leave no gaps in the heap.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, (1 if frugal else 32) * 2**20)  # at most 32; setting either stops both from adapting


def return_freed_memory() -> None:
    """Hand the system the holes in glibc's heap, which large temporaries leave between the tensors that stay."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def out_of_memory(error: BaseException) -> bool:
    """Whether a device ran out of memory. Only CUDA has an exception type for it."""
    signs = ("MPS backend out of memory", "DefaultCPUAllocator: can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def out_of_shared_memory(error: BaseException) -> bool:
    """Whether a Triton kernel needs more shared memory than the GPU has. Inductor passes on only the message."""
    return "out of resource" in str(error)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else psutil.virtual_memory().total
