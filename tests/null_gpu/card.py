"""Choosing the card that the null GPU stands in for, and reading its counter."""

import ctypes
import os
from pathlib import Path

import torch

# Each card's compute capability, and the MiB that a program gets. driver.c has the rest of their properties.
CARDS = {"h100": (90, 81000), "rtx-3090": (86, 24000), "t4": (75, 15000)}


def is_loaded():
    """Return whether launch.py has started this process."""
    return hasattr(ctypes.CDLL(None), "null_launches")


def insert(name, *, mib=None, count=1):
    """Make torch see `count` cards of this kind. Call it before torch first looks for a device."""
    capability, own_mib = CARDS[name]
    cache = Path(os.environ["XDG_CACHE_HOME"]) / name
    (cache / "kernels").mkdir(parents=True, exist_ok=True)
    os.environ["NULL_GPU_CAPABILITY"] = str(capability)
    os.environ["NULL_GPU_MIB"] = str(mib or own_mib)
    os.environ["NULL_GPU_COUNT"] = str(count)
    os.environ["PYTORCH_KERNEL_CACHE_PATH"] = str(cache / "kernels")
    use_compiler_cache(cache)
    turn_off_cudnn()


def use_compiler_cache(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


def turn_off_cudnn():
    """The driver has no cuDNN."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)


def skip_large_copies():
    """Skip copies of over 1 MiB, so that a model of real size takes little host memory."""
    os.environ["NULL_GPU_LARGEST_COPY"] = str(2**20)


def launches():
    """Return how many kernels, matmuls, copies and fills this process has launched."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "null_launches").value
