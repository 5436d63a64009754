"""Fused versions of a model's matmuls, norms, MLPs and rotary embeddings. Its classes and weights stay as they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.fallbacks import fell_back
from treadle.model.backbone import Model
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, passes
from treadle.model.cpu import blocks, lora, matmul, rotary
from treadle.model.cpu.kernels import probe


def fuse_layers(model: Model, device: torch.device) -> None:
    for module, forward in fused_forwards(model, device).items():
        module.forward = forward


@contextmanager
def overridden(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, these modules have these functions as their `forward`, unless they have one of their own."""
    before = {module: vars(module).get("forward") for module in forwards if not matmul.has_own_forward(module)}
    for module in before:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module, forward in before.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward


def fused_forwards(model: Model, device: torch.device) -> dict[nn.Module, Callable[..., Any]]:
    """A cheaper `forward` for each module that still has its class's own, if the class passes a check."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    kernels = device.type == "cpu" and probe.kernels_work()
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) is nn.Linear and kernels and matmul.kernel_is_faster():
            forwards[module] = matmul.LinearForward(module)
        elif device.type == "cpu" and lora.is_plain_lora(module):
            forwards[module] = partial(lora.forward, module)
        elif _is_rms_norm(module):
            forwards[module] = partial(blocks.rms_norm, module)
        elif _is_swiglu(module):
            forwards[module] = partial(blocks.swiglu, module)
        elif kernels and rotary.can_fuse(module):
            forwards[module] = partial(rotary.attention, module)
        elif kernels and type(module).__name__.endswith("RMSNorm"):
            fell_back("C++ RMSNorm", f"{type(module).__name__} has another formula")
        elif kernels and (hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj")):
            fell_back("C++ SwiGLU", f"{type(module).__name__} has another activation or other projections")
    return forwards


def _is_rms_norm(module: nn.Module) -> bool:
    if not (type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")):
        return False
    return _agrees(module, blocks.rms_norm, {"weight": nn.Parameter(torch.linspace(-2, 3, 4))})


def _is_swiglu(module: nn.Module) -> bool:
    children = dict(module.named_children())
    if children.keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    projections = {"gate_proj": nn.Tanhshrink(), "up_proj": nn.Softplus(), "down_proj": nn.Identity()}
    return _agrees(module, blocks.swiglu, projections | {"act_fn": children["act_fn"]})


class _NotForKernels(Tensor):
    """Keeps `_agrees` off the C++ kernels, which have their own check, and which a run on a GPU should not build."""


def _agrees(module: nn.Module, ours: Callable[[Any, Tensor], Tensor], parts: dict[str, Any]) -> bool:
    """Whether the class's own forward gives our result, on a stand-in with the module's settings and small parts."""
    stand_in = nn.Module.__new__(type(module))
    nn.Module.__init__(stand_in)
    vars(stand_in).update({name: value for name, value in vars(module).items() if not name.startswith("_")})
    for name, part in parts.items():
        setattr(stand_in, name, part)
    x = torch.linspace(-1, 1, 16).view(1, 4, 4) * torch.tensor([1e-3, 1.0, 10.0, 100.0])[:, None]
    x = torch.cat([x, -x], dim=1).as_subclass(_NotForKernels)

    def trial() -> bool:
        with torch.enable_grad():
            stock = type(module).forward(stand_in, x)
            found = ours(stand_in, x)
        return agrees(Results([stock[..., None]]), Results([found[..., None]]), FLOAT32_OPERATION)  # number by number

    return passes(trial)
