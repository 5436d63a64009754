"""One model's optimizer: parameter groups, clipping, and state that is keyed by parameter name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.muon import Muon
from treadle.engine.options import OptimOptions

_HEADS = {"lm_head", "embed_out", "score", "classifier", "head"}


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        options: OptimOptions,
        scales: Mapping[nn.Parameter, float],
        no_decay: set[nn.Parameter],
        dtype: torch.dtype,
    ) -> None:
        self.options = options
        self.lr_scale = 1.0
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        hidden = _hidden_matrices(model) if options.name == "muon" else set()
        members = defaultdict(list)
        for parameter in self.parameters.values():
            decay = 0.0 if parameter.ndim < 2 or parameter in no_decay else options.weight_decay
            members[parameter in hidden, scales.get(parameter, 1.0), decay].append(parameter)
        groups: dict[bool, list[dict[str, Any]]] = defaultdict(list)
        for (muon, scale, decay), parameters in members.items():
            groups[muon].append({"params": parameters, "scale": scale, "weight_decay": decay})
        self.parts = [self._build(part, muon, dtype) for muon, part in groups.items()]

    def _build(self, groups: list[dict[str, Any]], muon: bool, dtype: torch.dtype) -> torch.optim.Optimizer:
        options = self.options
        if muon:
            momentum = 0.95 if options.momentum is None else options.momentum
            return Muon(groups, momentum, dtype if dtype == torch.bfloat16 else torch.float32)
        if options.name == "sgd":
            return torch.optim.SGD(groups, momentum=options.momentum or 0.0)
        fused = all(parameter.is_floating_point() for parameter in self.parameters.values())
        return torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=fused)

    def grad_norm(self) -> Tensor:
        grads = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        if grads and grads[0].is_cpu:
            # One float32 sum over millions of elements drifts on the CPU, so rows are summed first.
            grads = [torch.linalg.vector_norm(grad, dim=-1).double() for grad in grads]
        return torch.nn.utils.get_total_norm(grads)

    def step(self, lr: float, grad_norm: float) -> None:
        if 0 < self.options.clip_norm < grad_norm:
            grads = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
            torch._foreach_mul_(grads, self.options.clip_norm / (grad_norm + 1e-6))
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = lr * self.lr_scale * group["scale"]
            part.step()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Moments alone: the rate and the other settings always come from the options."""
        states = {parameter: state for part in self.parts for parameter, state in part.state.items()}
        return {name: dict(states[parameter]) for name, parameter in self.parameters.items() if parameter in states}

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        names = {parameter: name for name, parameter in self.parameters.items()}
        for part in self.parts:
            part.state.clear()
            for parameter in (p for group in part.param_groups for p in group["params"] if names[p] in state):
                part.state[parameter] = {key: t.to(parameter.device) for key, t in state[names[parameter]].items()}


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Matrices and stacks of them, but for embeddings, output heads and convolutions."""
    inner, outer = set[nn.Parameter](), set[nn.Parameter]()
    for name, module in model.named_modules():
        special = isinstance(module, nn.Embedding | nn.Conv1d) or name.rpartition(".")[2] in _HEADS
        (outer if special else inner).update(p for p in module.parameters(recurse=False) if p.ndim in (2, 3))
    return inner - outer
