"""Compiles the MLPs and norms where whole layers cannot be compiled: on a CPU, or in a hybrid model."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.model.backbone import layers_of
from treadle.model.compiled.check import check_module
from treadle.model.compiled.layers import PATH
from treadle.model.compiler import EXAMPLE_TOKENS, Compiled, resized
from treadle.model.experts.grouped import is_expert_stack
from treadle.model.replacing import Change, change_forward, stock_forward


@cache
def can_compile(device: torch.device) -> bool:
    """Return whether torch.compile works here. It needs a C++ compiler on a CPU, and Triton on a GPU."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(2, device=device))
    except Exception:  # Each missing tool has an error of its own.
        return False
    return True


def compile_blocks(model: PreTrainedModel) -> Compiled:
    """Compile the layers' dense MLPs and RMS norms, in one graph for every length. They are given up together."""
    compiled = Compiled(stock_forward, PATH)
    for name, module in layers_of(model).named_modules():
        if _is_dense_mlp(name, module) or _is_rms_norm(module):
            change_forward(module, Change.COMPILED, _CompiledBlock(module, compiled))
    return compiled


def _is_dense_mlp(name: str, module: nn.Module) -> bool:
    has_experts = any(is_expert_stack(part) or isinstance(part, nn.ModuleList) for part in module.modules())
    return name.endswith(".mlp") and not has_experts


def _is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm") and all(weight.ndim == 1 for weight in module.parameters())


class _CompiledBlock:
    """Takes the place of the `forward` of a module that treats each token by itself."""

    def __init__(self, block: nn.Module, compiled: Compiled) -> None:
        self._block = block
        self._compiled = compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # While the compiler traces, this is a norm inside an MLP that is being compiled.
        if torch.compiler.is_compiling() or len(args) != 1 or kwargs:
            return stock_forward(self._block, *args, **kwargs)

        (hidden,) = args
        rows = hidden.flatten(0, -2).contiguous()[None]  # With one layout, one graph serves every caller.
        if rows.shape[1] < 2:  # A single row would need a graph of its own.
            return stock_forward(self._block, hidden)
        call = partial(self._compiled, self._block, rows)
        output = self._compiled.run(call, partial(self._check, rows), kind=(self, torch.is_grad_enabled()))
        if output is None:
            return stock_forward(self._block, hidden)
        return output.view(*hidden.shape[:-1], -1)

    def _check(self, rows: Tensor) -> None:
        compiled = partial(self._compiled, self._block)
        stock = partial(stock_forward, self._block)
        check_module(compiled, stock, resized(rows, 1, EXAMPLE_TOKENS), list(self._block.parameters()))
