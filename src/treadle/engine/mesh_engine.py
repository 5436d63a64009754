"""The engine on several ranks. Each runs its share of the batch on its part of the models, and all update as one."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from treadle.distributed.mesh import Mesh, shard_count, whole
from treadle.engine.engine import Engine
from treadle.engine.module_state import saved_buffers
from treadle.engine.output import Output, Totals
from treadle.engine.pipeline import Pipeline
from treadle.engine.replicas import ReplicaSum, all_reduce_shards


@dataclass(frozen=True)
class PartialGrads:
    """The names of a model's parameters whose gradients must still be summed over other ranks."""

    # Each tensor-parallel rank applies these to its own attention heads or tokens only.
    across_tp: frozenset[str] = frozenset()
    # These are tied between a pipeline's first stage and its last.
    across_ends: frozenset[str] = frozenset()
    # A backward pass finishes these one by one, in this order, so their sums over replicas can begin before it ends.
    early: tuple[str, ...] = ()


Place = Callable[[Any], PartialGrads]


@dataclass(frozen=True)
class _WeightSource:
    """The pipeline rank that holds a weight, and the dtype in which the other ranks receive it from there."""

    pipeline_rank: int
    dtype: torch.dtype


@dataclass(frozen=True)
class _RankResult:
    """What one rank contributes to the totals of a batch."""

    totals: Totals
    elapsed_seconds: float
    busy_seconds: float


class MeshEngine(Engine):
    """An `Engine` that sums its totals and gradients over the ranks of a mesh.

    `place(model)` leaves this rank's part of a model on its device. Without it, every rank gets a whole copy of the
    first rank's model. The other arguments are those of `Engine`.
    """

    def __init__(self, *args: Any, mesh: Mesh, place: Place | None = None, **kwargs: Any) -> None:
        self.mesh = mesh
        self._place = place or self._replicate
        super().__init__(*args, **kwargs)
        if mesh.layout.pp > 1:
            self._schedule = Pipeline(mesh, self.device)
        self._replicas: ReplicaSum | None = None
        if mesh.layout.replicas > 1:
            self._replicas = self._replica_sum()
            self._schedule = self._replicas.overlapping(self._schedule)
        self._weight_sources = self._gather_weight_sources()
        self._run_started_at = 0.0
        self._busy_before_run = 0.0

    def _place_models(self) -> None:
        self._partial_grads = {name: self._place(model) for name, model in self.models.items()}

    def _replicate(self, model: nn.Module) -> PartialGrads:
        model.to(self.device)
        self._copy_from_first_replica([*model.parameters(), *saved_buffers(model).values()])
        return PartialGrads()

    def _copy_from_first_replica(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            contiguous = tensor.detach().contiguous()
            dist.broadcast(contiguous, group_src=0, group=self.mesh.group("replicas"))
            tensor.detach().copy_(contiguous)

    def _replica_sum(self) -> ReplicaSum:
        weights: list[nn.Parameter] = []
        early: list[nn.Parameter] = []
        for name, optimizer in reversed(self.optimizers.items()):
            trained = optimizer.parameters
            weights += trained.values()
            early += [trained[key] for key in self._partial_grads[name].early if key in trained]
        return ReplicaSum(weights, early, group=self.mesh.group("replicas"), device=self.device)

    def _gather_weight_sources(self) -> dict[tuple[str, str], _WeightSource]:
        """Return the source of every weight, by the names of its model and of the weight itself."""
        mesh = self.mesh
        own_sources = {}
        if mesh.data_rank == 0 and mesh.tp == 0 and mesh.cp == 0:  # The ranks of one pipeline answer for all.
            for name, model in self.models.items():
                for key, weight in model.named_parameters():
                    own_sources[name, key] = _WeightSource(pipeline_rank=mesh.pp, dtype=weight.dtype)
        sources = {}
        for rank_sources in mesh.ranks.gather(own_sources):
            sources.update(rank_sources)
        return sources

    def run(self, batch: Any, *, forward_only: bool = False) -> Totals:
        self._run_started_at = time.perf_counter()
        self._busy_before_run = self._busy_seconds()
        with self.timers("wait"):
            totals = super().run(batch, forward_only=forward_only)
        self._reshard()
        if forward_only:
            del totals.metrics["speed/idle"]
        return totals

    def _reshard(self) -> None:
        """Free the whole weights that FSDP keeps after a pass with no backward, since an update would outdate them."""
        for model in self.models.values():
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def _busy_seconds(self) -> float:
        return sum(self.timers.totals.get(phase, 0.0) for phase in ("forward", "backward", "device"))

    def _total(self, outputs: Sequence[Output]) -> Totals:
        elapsed_seconds = time.perf_counter() - self._run_started_at
        busy_seconds = self._busy_seconds() - self._busy_before_run
        own_result = _RankResult(self._own_totals(outputs), elapsed_seconds, busy_seconds)
        results = self.mesh.ranks.gather(own_result)

        totals = Totals.of([result.totals for result in results])
        mean_busy_seconds = sum(result.busy_seconds for result in results) / len(results)
        longest_seconds = max(result.elapsed_seconds for result in results)
        totals.metrics["speed/idle"] = 1 - mean_busy_seconds / longest_seconds
        return totals

    def _own_totals(self, outputs: Sequence[Output]) -> Totals:
        """Return this rank's totals, without whatever an earlier rank reports as well."""
        if self.mesh.tp > 0:  # Tensor-parallel ranks all have the same totals.
            return Totals()
        totals = Totals.of(outputs)
        if self.mesh.cp > 0:  # So do context-parallel ranks, except that each has the aux loss of its own tokens.
            return Totals(aux_loss=totals.aux_loss)
        return totals

    def _finish_gradients(self) -> None:
        """Make the sums over ranks that FSDP and the backward pass have not made, and give all replicas one state."""
        with self.timers("reduce"):
            if self._replicas:
                self._replicas.finish()
            super()._finish_gradients()
            for name, optimizer in self.optimizers.items():
                if self._replicas:
                    self._copy_from_first_replica(saved_buffers(self.models[name]).values())
                grads = optimizer.grads()
                partial = self._partial_grads[name]
                across_tp = [grad for key, grad in grads.items() if key in partial.across_tp]
                all_reduce_shards(across_tp, self.mesh.group("tp"))
                across_ends = [grad for key, grad in grads.items() if key in partial.across_ends]
                all_reduce_shards(across_ends, self.mesh.pipeline_ends)

    def zero_grad(self) -> None:
        if self._replicas:
            self._replicas.reset()
        super().zero_grad()

    def _grad_norm(self, name: str) -> float:
        optimizer = self.optimizers[name]
        ranks_per_stage = self.mesh.layout.size // self.mesh.layout.pp
        copies = {}  # how many ranks hold each number of a parameter's gradient
        for key, parameter in optimizer.parameters.items():
            copies[key] = ranks_per_stage // shard_count(parameter)
            if key in self._partial_grads[name].across_ends:
                copies[key] *= 2
        squared_norms = self.mesh.ranks.gather(optimizer.squared_norm(copies))
        return math.sqrt(sum(squared_norms))

    def whole_weights(self, name: str, *, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        own_weights = dict(self.models[name].named_parameters())
        for key, spec in self.parameter_specs[name].items():
            if trained_only and not spec.trained:
                continue
            source = self._weight_sources[name, key]
            if source.pipeline_rank == self.mesh.pp:
                weight = whole(own_weights[key].detach()).to(self.device).contiguous()
            else:
                weight = torch.empty(spec.shape, dtype=source.dtype, device=self.device)
            if self.mesh.layout.pp > 1:
                dist.broadcast(weight, group_src=source.pipeline_rank, group=self.mesh.group("pp"))
            yield key, weight
