"""A device's peak FLOP/s, for the model FLOP utilisation (MFU), and the memory in use."""

import sys
import time

import psutil
import torch

from treadle.model.cpu.matmul import matmul

GIB = 2**30

# Dense 16-bit TFLOP/s. The first entry whose words are all in the device's name holds.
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
    """The device's peak FLOP/s, or None for a device that is not known."""
    if device.type == "cpu":
        return _measured_flops(dtype)
    return listed_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


def listed_flops(name: str) -> float | None:
    words = set(name.upper().replace("-", " ").split())
    if words & {"MIG", "LAPTOP"}:  # a fraction of the card whose name they bear
        return None
    return next((rate * 1e12 for model, rate in PEAK_TFLOPS.items() if words.issuperset(model.split())), None)


def _measured_flops(dtype: torch.dtype) -> float:
    """The best rate of a few matmuls that are large enough to occupy every thread, by the routine that runs use."""
    rows, width = 256 * min(torch.get_num_threads(), 32), 768
    # Constants, since random numbers would move the run's random state.
    left, right, out = (torch.ones(n, width, dtype=dtype, device="cpu") for n in (rows, width, rows))
    seconds: list[float] = []
    while len(seconds) < 8 and sum(seconds) < 0.2:  # a CPU that emulates the type is very slow
        start = time.perf_counter()
        matmul(left, right, out)
        seconds.append(time.perf_counter() - start)
    return 2 * rows * width * width / min(seconds)


def memory(device: torch.device) -> dict[str, float]:
    """This process's memory in GiB, now and at its peak."""
    info = psutil.Process().memory_info()
    used = {"host": info.rss, "host_peak": max(info.rss, _host_peak())}
    if device.type == "cuda":
        used["device"] = torch.cuda.memory_allocated(device)
        used["device_peak"] = torch.cuda.max_memory_allocated(device)
        used["device_reserved"] = torch.cuda.memory_reserved(device)
    elif device.type == "mps":
        used["device"] = torch.mps.current_allocated_memory()
        used["device_reserved"] = torch.mps.driver_allocated_memory()
    return {f"memory/{name}_gib": round(size / GIB, 4) for name, size in used.items()}


def _host_peak() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
