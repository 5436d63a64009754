"""Finds a device's peak FLOP/s, for the model FLOP utilisation (MFU), and measures the memory in use."""

import sys
import time

import psutil
import torch

from treadle.model.cpu.matmul import matmul

GIB = 2**30

# These are dense 16-bit TFLOP/s. The first entry whose words are all in the device's name applies.
PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A40": 150,
    "V100": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "MI300X": 1307,
    "MI325X": 1307,
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Return the device's peak FLOP/s, or None for a device that is not known."""
    if device.type == "cpu":
        return _measure_cpu_flops(dtype)
    if device.type == "cuda":
        return listed_flops(torch.cuda.get_device_name(device))
    return None


def listed_flops(name: str) -> float | None:
    """Return the peak FLOP/s of the GPU with this name, or None if `PEAK_TFLOPS` does not list it."""
    words = set(name.upper().replace("-", " ").split())
    if "MIG" in words or "LAPTOP" in words:  # these are a fraction of the card whose name they bear
        return None
    for model, tflops in PEAK_TFLOPS.items():
        if words.issuperset(model.split()):
            return tflops * 1e12
    return None


def _measure_cpu_flops(dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a few matmuls that occupy every thread, using the same routine as training."""
    rows = 256 * min(torch.get_num_threads(), 32)
    width = 768
    # The matrices are constant, since random numbers would move the run's random state.
    left = torch.ones(rows, width, dtype=dtype, device="cpu")
    right = torch.ones(width, width, dtype=dtype, device="cpu")
    out = torch.ones(rows, width, dtype=dtype, device="cpu")
    seconds: list[float] = []
    while len(seconds) < 8 and sum(seconds) < 0.2:  # a CPU that emulates the type is very slow
        start = time.perf_counter()
        matmul(left, right, out)
        seconds.append(time.perf_counter() - start)
    flops = 2 * rows * width * width
    return flops / min(seconds)


def memory(device: torch.device) -> dict[str, float]:
    """Return the metrics of this process's memory in GiB, now and at its peak."""
    resident = psutil.Process().memory_info().rss
    used = {"host": resident, "host_peak": max(resident, _host_peak_bytes())}
    if device.type == "cuda":
        used["device"] = torch.cuda.memory_allocated(device)
        used["device_peak"] = torch.cuda.max_memory_allocated(device)
        used["device_reserved"] = torch.cuda.memory_reserved(device)
    elif device.type == "mps":
        used["device"] = torch.mps.current_allocated_memory()
        used["device_reserved"] = torch.mps.driver_allocated_memory()
    return {f"memory/{name}_gib": round(size / GIB, 4) for name, size in used.items()}


def _host_peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":  # macOS counts bytes, and Linux counts KiB
        return peak
    return peak * 1024
