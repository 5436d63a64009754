"""One model's optimizer: parameter groups, clipping, and state that is keyed by parameter name."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from treadle.distributed.mesh import local
from treadle.engine.optim.adamw8bit import AdamW8bit, new_state
from treadle.engine.optim.muon import Muon
from treadle.engine.optim.used_rows import UsedRows
from treadle.engine.options import OptimOptions
from treadle.internals.torch import multiply_each, norms_of

_OUTPUT_HEAD_NAMES = {"lm_head", "embed_out", "score", "classifier", "head"}
_MUON_MOMENTUM = 0.95


@dataclass(frozen=True)
class _GroupSettings:
    """What all parameters of one parameter group have in common."""

    lr_scale: float
    weight_decay: float
    device_mesh: DeviceMesh | None  # A fused update takes tensors of one mesh only.


class Optimizer:
    """Updates one model's trained parameters, with one torch optimizer, or with Muon and AdamW side by side.

    `lr_factor` multiplies the whole model's learning rate, and `lr_scales` that of single parameters, by name.
    `no_decay` names the parameters without weight decay. `dtype` is the run's precision.
    """

    def __init__(
        self,
        model: nn.Module,
        options: OptimOptions,
        *,
        lr_factor: float,
        lr_scales: Mapping[str, float],
        no_decay: set[str],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.options = options
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._names = {parameter: name for name, parameter in self.parameters.items()}
        self._lr_factor = lr_factor
        self._reserved_memory: list[Tensor] = []
        self._used_rows: dict[nn.Parameter, UsedRows] = {}

        muon_weights = _hidden_matrices(model) if options.name == "muon" else set()
        for_muon = {name: weight for name, weight in self.parameters.items() if weight in muon_weights}
        others = {name: weight for name, weight in self.parameters.items() if weight not in muon_weights}
        self._torch_optimizers: list[torch.optim.Optimizer] = []
        if others:
            groups = self._parameter_groups(others, lr_scales, no_decay)
            self._torch_optimizers.append(self._build_elementwise(groups))
        if for_muon:
            groups = self._parameter_groups(for_muon, lr_scales, no_decay)
            self._torch_optimizers.append(self._build_muon(groups, dtype, device))

    def _parameter_groups(
        self, parameters: Mapping[str, nn.Parameter], lr_scales: Mapping[str, float], no_decay: set[str]
    ) -> list[dict[str, Any]]:
        members = defaultdict(list)
        for name, parameter in parameters.items():
            decays = parameter.ndim >= 2 and name not in no_decay
            settings = _GroupSettings(
                lr_scale=lr_scales.get(name, 1.0),
                weight_decay=self.options.weight_decay if decays else 0.0,
                device_mesh=getattr(parameter, "device_mesh", None),
            )
            members[settings].append(parameter)
        return [
            {"params": group, "lr_scale": settings.lr_scale, "weight_decay": settings.weight_decay}
            for settings, group in members.items()
        ]

    def _build_muon(self, groups: list[dict[str, Any]], dtype: torch.dtype, device: torch.device) -> Muon:
        momentum = _MUON_MOMENTUM if self.options.momentum is None else self.options.momentum
        iteration_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        return Muon(groups, momentum=momentum, dtype=iteration_dtype, device=device)

    def _build_elementwise(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return SGD or a form of AdamW, as the options ask. Beside Muon, it is AdamW."""
        options = self.options
        if options.name == "sgd":
            return torch.optim.SGD(groups, momentum=options.momentum or 0.0)
        if options.name == "adamw8bit":
            for parameter in self.parameters.values():
                is_sharded = local(parameter) is not parameter  # FSDP sets the dtype of a shard's gradient itself.
                if parameter.dtype == torch.bfloat16 and not is_sharded:
                    parameter.grad_dtype = torch.float32  # Otherwise, adding up the micro-batches would round.
            return AdamW8bit(groups, betas=options.betas, eps=options.eps, names=self._names)
        fused = all(parameter.is_floating_point() for parameter in self.parameters.values())
        return torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=fused)

    def reserve_state_memory(self) -> None:
        """Until the first update, hold the memory that the moments will take, so that the passes cannot use it up."""
        has_state = any(optimizer.state for optimizer in self._torch_optimizers)
        if has_state or self._reserved_memory:
            return
        reserved = []
        for optimizer in self._torch_optimizers:
            for parameter in _parameters_of(optimizer):
                reserved += _memory_for_moments(optimizer, local(parameter))
        self._reserved_memory = reserved

    def release_reserved_memory(self) -> None:
        self._reserved_memory = []

    def grads(self) -> dict[str, Tensor]:
        """Return the gradients of the parameters that have one, by name."""
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}

    def names_with_nonzero_gradients(self) -> set[str]:
        """Return the names of the parameters of whose gradients this rank holds any number other than zero."""
        flags = {name: _held_numbers(grad).any() for name, grad in self.grads().items()}
        if not flags:
            return set()
        return set(compress(flags, torch.stack(list(flags.values())).tolist()))

    def finish_sparse_gradients(self, *, must_be_dense: bool) -> None:
        """Sum the entries of each sparse gradient, such as an embedding may have. Most are made dense."""
        for parameter in self.parameters.values():
            if parameter.grad is None or not parameter.grad.is_sparse:
                continue
            parameter.grad = parameter.grad.coalesce()
            if must_be_dense or parameter.grad.sparse_dim() != 1 or not self._track_used_rows(parameter):
                parameter.grad = parameter.grad.to_dense()

    def _track_used_rows(self, table: nn.Parameter) -> bool:
        """Return whether the update can pass over this weight's unused rows, and if so, keep track of them."""
        if self.options.name != "adamw" or self.options.weight_decay or not self.options.eps:
            return False
        [adamw] = self._torch_optimizers
        if table not in self._used_rows and table in adamw.state and UsedRows.suits(table):
            self._used_rows[table] = UsedRows(table, adamw.state[table])
        return table in self._used_rows

    def squared_norm(self, copies: Mapping[str, int] | None = None) -> float:
        """Return the squared norm of this rank's gradients.

        `copies` says how many ranks hold each gradient. Its term is divided by that, so that all ranks' results add up.
        """
        shards = {name: _held_numbers(grad) for name, grad in self.grads().items() if _held_numbers(grad).numel()}
        if not shards:
            return 0.0
        tensors = list(shards.values())
        if tensors[0].is_cpu:
            # One float32 sum over millions of elements drifts on the CPU, so rows are summed first.
            tensors = [torch.linalg.vector_norm(tensor, dim=-1).double() for tensor in tensors]
        terms = []
        for name, norm in zip(shards, norms_of(tensors).tolist(), strict=True):
            count = copies[name] if copies else 1
            terms.append(norm * norm / count)
        return sum(terms)

    def multiply_gradients(self, factor: float) -> None:
        if factor == 1:
            return
        shards = [_held_numbers(grad) for grad in self.grads().values()]
        if shards:
            multiply_each(shards, factor)

    def step(self, lr: float, grad_norm: float) -> None:
        """Clip the gradients, whose norm over all ranks is `grad_norm`, and update the parameters."""
        if 0 < self.options.clip_norm < grad_norm:
            self.multiply_gradients(self.options.clip_norm / (grad_norm + 1e-6))
        self.release_reserved_memory()
        with ExitStack() as tables:
            for table, used_rows in list(self._used_rows.items()):
                if table.grad is not None and table.grad.is_sparse:
                    tables.enter_context(used_rows.only_used())
                else:  # A dense gradient may bring any row into use.
                    del self._used_rows[table]
            for optimizer in self._torch_optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr * self._lr_factor * group["lr_scale"]
                optimizer.step()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return the moments, by parameter name. The learning rate and other settings always come from the options."""
        states: dict[Tensor, dict[str, Tensor]] = {}
        for optimizer in self._torch_optimizers:
            states.update(optimizer.state)
        return {name: dict(states[parameter]) for name, parameter in self.parameters.items() if parameter in states}

    def empty_state(self, outline: Mapping[str, Mapping[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """Return tensors to read saved moments into, sharded as their parameters are.

        `outline` is the saved `state_dict` with a meta tensor in the place of each tensor.
        """
        states = {}
        for name, parameter in self.parameters.items():
            if name not in outline:
                continue
            if self.options.name == "adamw8bit":
                states[name] = new_state(parameter.detach())
                continue
            states[name] = dict(outline[name])
            for key in outline[name]:
                if key != "step":
                    states[name][key] = torch.empty_like(parameter)
        return states

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        self._used_rows.clear()
        for optimizer in self._torch_optimizers:
            optimizer.state.clear()
            for parameter in _parameters_of(optimizer):
                saved = state.get(self._names[parameter])
                if saved is not None:
                    optimizer.state[parameter] = {key: tensor.to(parameter.device) for key, tensor in saved.items()}


def _held_numbers(grad: Tensor) -> Tensor:
    """Return the numbers of a gradient that this rank holds: all of them, its shard, or a sparse gradient's rows."""
    return grad.values() if grad.is_sparse else local(grad)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def _memory_for_moments(optimizer: torch.optim.Optimizer, shard: Tensor) -> list[Tensor]:
    """Return empty tensors that take as much memory as this optimizer's moments for a parameter's shard will."""
    if isinstance(optimizer, AdamW8bit):
        return [torch.empty_like(shard, dtype=torch.int16)]  # Its two moments have 8 bits each.
    if isinstance(optimizer, torch.optim.AdamW):
        return [torch.empty_like(shard), torch.empty_like(shard)]
    if isinstance(optimizer, torch.optim.SGD) and optimizer.defaults["momentum"] == 0:
        return []
    return [torch.empty_like(shard)]


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights for Muon: matrices and stacks of them, but no embedding, output head or convolution."""
    matrices = set()
    excluded = set()
    for name, module in model.named_modules():
        own_matrices = {weight for weight in module.parameters(recurse=False) if weight.ndim in (2, 3)}
        matrices |= own_matrices
        layer = getattr(module, "base_layer", module)  # peft's trainable token rows are treated as their embedding is.
        attribute = name.rpartition(".")[2]
        if isinstance(layer, nn.Embedding | nn.Conv1d) or attribute in _OUTPUT_HEAD_NAMES:
            excluded |= own_matrices
    return matrices - excluded
