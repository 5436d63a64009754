"""One model's optimizer: parameter groups, clipping, and state that is keyed by parameter name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.mesh import local
from treadle.engine.optim.adamw8bit import AdamW8bit, new_state
from treadle.engine.optim.muon import Muon
from treadle.engine.options import OptimOptions
from treadle.internals.torch import multiply_each, norms_of

_HEADS = {"lm_head", "embed_out", "score", "classifier", "head"}


class Optimizer:
    def __init__(
        self,
        model: nn.Module,
        options: OptimOptions,
        scales: Mapping[str, float],
        no_decay: set[str],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.options, self._device = options, device
        self.lr_scale = 1.0
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        hidden = _hidden_matrices(model) if options.name == "muon" else set()
        members = defaultdict(list)
        for name, parameter in self.parameters.items():
            decay = 0.0 if parameter.ndim < 2 or name in no_decay else options.weight_decay
            mesh = getattr(parameter, "device_mesh", None)  # a fused update takes tensors of one mesh
            members[parameter in hidden, scales.get(name, 1.0), decay, mesh].append(parameter)
        groups: dict[bool, list[dict[str, Any]]] = defaultdict(list)
        for (muon, scale, decay, _), parameters in members.items():
            groups[muon].append({"params": parameters, "scale": scale, "weight_decay": decay})
        self.parts = [self._build(part, muon, dtype) for muon, part in groups.items()]
        self._reserved: list[Tensor] = []

    def _build(self, groups: list[dict[str, Any]], muon: bool, dtype: torch.dtype) -> torch.optim.Optimizer:
        options = self.options
        if muon:
            momentum = 0.95 if options.momentum is None else options.momentum
            return Muon(groups, momentum, dtype if dtype == torch.bfloat16 else torch.float32, self._device)
        if options.name == "sgd":
            return torch.optim.SGD(groups, momentum=options.momentum or 0.0)
        if options.name == "adamw8bit":
            for parameter in self.parameters.values():
                if parameter.dtype == torch.bfloat16 and local(parameter) is parameter:  # FSDP sets a shard's itself
                    parameter.grad_dtype = torch.float32  # or adding up the micro-batches would round
            return AdamW8bit(groups, options.betas, options.eps, {p: name for name, p in self.parameters.items()})
        fused = all(parameter.is_floating_point() for parameter in self.parameters.values())
        return torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=fused)

    def reserve(self) -> None:
        """Until the first update, hold the memory that its moments will take, so that the passes cannot use it up."""
        if not self._reserved and not any(part.state for part in self.parts):
            self._reserved = [
                torch.empty_like(local(parameter), dtype=torch.int16 if isinstance(part, AdamW8bit) else None)
                for part in self.parts
                for group in part.param_groups
                for parameter in group["params"] * _moments_kept(part)
            ]

    def grads(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}

    def squared_norm(self, copies: Mapping[str, int] | None = None) -> float:
        """The squared norm of this rank's gradients, each divided by the number of ranks (`copies`) that hold it."""
        named = {name: local(grad) for name, grad in self.grads().items() if local(grad).numel()}
        if not named:
            return 0.0
        grads = list(named.values())
        if grads[0].is_cpu:
            # One float32 sum over millions of elements drifts on the CPU, so rows are summed first.
            grads = [torch.linalg.vector_norm(grad, dim=-1).double() for grad in grads]
        norms = norms_of(grads).tolist()
        return sum(norm * norm / (copies[name] if copies else 1) for name, norm in zip(named, norms, strict=True))

    def multiply_gradients(self, factor: float) -> None:
        if factor != 1 and (grads := self.grads()):
            multiply_each([local(grad) for grad in grads.values()], factor)

    def step(self, lr: float, grad_norm: float) -> None:
        if 0 < self.options.clip_norm < grad_norm:
            self.multiply_gradients(self.options.clip_norm / (grad_norm + 1e-6))
        self._reserved = []
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = lr * self.lr_scale * group["scale"]
            part.step()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """The moments, by parameter name. The learning rate and the other settings always come from the options."""
        states = {parameter: state for part in self.parts for parameter, state in part.state.items()}
        return {name: dict(states[parameter]) for name, parameter in self.parameters.items() if parameter in states}

    def room_for(self, outline: Mapping[str, Mapping[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """Empty tensors to load saved moments into, sharded as their parameters are."""
        if self.options.name == "adamw8bit":
            return {
                name: new_state(parameter.detach()) for name, parameter in self.parameters.items() if name in outline
            }
        return {
            name: {key: t if key == "step" else torch.empty_like(parameter) for key, t in outline[name].items()}
            for name, parameter in self.parameters.items()
            if name in outline
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        names = {parameter: name for name, parameter in self.parameters.items()}
        for part in self.parts:
            part.state.clear()
            for parameter in (p for group in part.param_groups for p in group["params"] if names[p] in state):
                part.state[parameter] = {key: t.to(parameter.device) for key, t in state[names[parameter]].items()}


def _moments_kept(part: torch.optim.Optimizer) -> int:
    """Tensors of a parameter's size."""
    if isinstance(part, torch.optim.SGD):
        return int(part.defaults["momentum"] > 0)
    return 2 if isinstance(part, torch.optim.AdamW) else 1


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that Muon takes: matrices and stacks of them, but no embedding, output head or convolution."""
    inner, outer = set[nn.Parameter](), set[nn.Parameter]()
    for name, module in model.named_modules():
        layer = getattr(module, "base_layer", module)  # trained token rows go with their table
        special = isinstance(layer, nn.Embedding | nn.Conv1d) or name.rpartition(".")[2] in _HEADS
        (outer if special else inner).update(p for p in module.parameters(recurse=False) if p.ndim in (2, 3))
    return inner - outer
