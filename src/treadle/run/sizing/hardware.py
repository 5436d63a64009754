"""The device that a run is sized for: this machine's, or a GPU that is named."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from treadle.distributed.layout import Layout, given_ranks
from treadle.engine.hardware import choose_dtype
from treadle.engine.options import Precision
from treadle.errors import require
from treadle.report.hardware import GIB, listed_flops

# The GiB that a program gets, and the makers' GB/s: of the memory, and one way to a GPU of the same machine.
GPUS = {
    "b200": (178, 7700, 900),
    "h200": (139, 4800, 450),
    "h100": (79, 3350, 450),
    "a100": (79, 2040, 300),
    "a100-40gb": (39, 1555, 300),
    "l40s": (44, 864, 32),
    "a40": (44, 696, 32),
    "l4": (22, 300, 32),
    "rtx-4090": (23, 1008, 32),
    "rtx-3090": (23, 936, 32),
    "t4": (14.5, 320, 16),
}
_WITHOUT_BFLOAT16 = {"t4"}
_CPU_BANDWIDTH, _CPU_LINK = 20e9, 2e9  # bytes a second that a few cores reach; gloo on loopback
_GPU_CONTEXT, _GPU_USABLE = 1e9, 0.95  # the driver's own memory, and what fragmentation leaves of the rest


@dataclass(frozen=True)
class Hardware:
    name: str
    kind: str  # a device type
    memory: int  # bytes
    bandwidth: float | None = None  # bytes a second; None for a GPU that is not listed
    link: float | None = None
    present: bool = True

    @classmethod
    def here(cls, device: torch.device) -> "Hardware":
        if device.type == "cpu":
            return cls("this CPU", "cpu", _host_memory(), _CPU_BANDWIDTH, _CPU_LINK)
        if device.type == "mps":
            return cls("this Mac's GPU", "mps", torch.mps.recommended_max_memory())
        card = torch.cuda.get_device_properties(device)
        words = set(card.name.lower().replace("-", " ").split())
        listed = [name for name in GPUS if words.issuperset(name.split("-"))]
        speeds = cls.named(max(listed, key=len)) if listed else cls("", "cuda", 0)
        return replace(speeds, name=card.name, memory=card.total_memory, present=True)

    @classmethod
    def named(cls, name: str) -> "Hardware":
        name = "-".join(name.lower().replace("_", " ").replace("rtx", "rtx ").replace("-", " ").split())
        require(name in GPUS, f"--hardware {name} is not known. There are: {', '.join(GPUS)}.")
        memory, bandwidth, link = GPUS[name]
        return cls(name, "cuda", int(memory * GIB), bandwidth * 1e9, link * 1e9, present=False)

    def dtype(self, precision: Precision) -> torch.dtype:
        if self.present or precision != "auto":
            return choose_dtype(precision, torch.device(self.kind))
        return torch.float16 if self.name in _WITHOUT_BFLOAT16 else torch.bfloat16

    def usable(self, layout: Layout) -> float:
        """The bytes that one rank's peak may reach."""
        if self.kind == "cpu":
            return self.memory / local_ranks(layout)
        return _GPU_USABLE * (self.memory - _GPU_CONTEXT)

    @property
    def flops(self) -> float | None:
        """A listed GPU's dense 16-bit FLOP/s."""
        return listed_flops(self.name)


def local_ranks(layout: Layout) -> int:
    """How many ranks share this machine. Where another launcher does not say, as few as may."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if given_ranks() else layout.size


def _host_memory() -> int:
    """The machine's memory, or a container's limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
