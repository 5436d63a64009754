"""The embedding and the output head, split by vocabulary over the tensor-parallel ranks (arXiv 1909.08053)."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from transformers import PreTrainedModel

from treadle.internals.torch import shallow_copy
from treadle.model.forward.softmax import CompiledSoftmax, Results, softmax_in_place
from treadle.model.parallel.sequence import has_weights
from treadle.model.replacing import Change, change_forward, stock_forward

PATH = "vocabulary parallelism"

Table = nn.Embedding | nn.Linear  # an input embedding or an output head, with a row for each token


def tables_to_split(model: PreTrainedModel) -> list[Table]:
    """Return the embedding and the output head, as far as this rank holds them.

    If a LoRA adapter or trainable token rows wrap either of them, neither can be split, and the list is empty.
    """
    tables = []
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        if table is None or not has_weights(table):
            continue
        if not isinstance(table, Table) or any(table.children()):
            return []
        tables.append(table)
    return tables


def split_vocabulary(tables: list[Table], mesh: DeviceMesh) -> "VocabularySplit":
    """Keep only this rank's rows of each table. Return the split of the last one, which is the head if there is one."""
    shards: dict[Tensor, nn.Parameter] = {}  # A tied weight is split only once, so that it stays tied.
    for table in tables:
        for name, weight in table.named_parameters():
            if weight not in shards:
                sharded = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
                shards[weight] = nn.Parameter(sharded, weight.requires_grad)
            setattr(table, name, shards[weight])
        if isinstance(table, nn.Embedding):
            split = VocabularySplit(mesh, size=len(table.weight))
            change_forward(table, Change.SPLIT, partial(split.embed, table))
    return VocabularySplit(mesh, size=len(tables[-1].weight))


@dataclass(frozen=True)
class OwnRows:
    """This rank's part of an output head."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class VocabularySplit:
    """A vocabulary of `size` tokens, of which each rank of the mesh has one consecutive range."""

    mesh: DeviceMesh
    size: int

    @property
    def most(self) -> int:
        """The number of tokens on each rank. The last rank may have fewer."""
        return math.ceil(self.size / self.mesh.size())

    @property
    def own(self) -> slice:
        """The range of token ids on this rank."""
        start = self.mesh.get_local_rank() * self.most
        return slice(start, min(start + self.most, self.size))

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        """Look the tokens up in a split embedding. One rank has each token's row, and the others add zeros to it."""
        own = self.own
        own_table = shallow_copy(table, parameters={"weight": _to_local(table.weight)})
        own_table.padding_idx = None
        if table.padding_idx is not None and own.start <= table.padding_idx < own.stop:
            own_table.padding_idx = table.padding_idx - own.start
        local_ids, is_own = self._local_ids(tokens)
        rows = stock_forward(own_table, local_ids)  # Some models' embeddings scale the rows in their `forward`.
        rows = rows * is_own[..., None]
        return DTensor.from_local(rows, self.mesh, [Partial()]).full_tensor().clone()

    def rows_of(self, head: Any) -> OwnRows:
        """Return this rank's part of a split output head, as ordinary tensors."""
        bias = None if head.bias is None else _to_local(head.bias)
        return OwnRows(weight=_to_local(head.weight), bias=bias)

    def shared(self, hidden: Tensor) -> Tensor:
        """Return the head's input unchanged, but with a gradient that will be summed over the ranks."""
        return DTensor.from_local(hidden, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def gathered(self, logits: Tensor) -> Tensor:
        """Return the logits over the whole vocabulary, given this rank's. Only an objective that needs all does so."""
        shape = torch.Size((len(logits), self.size))
        return DTensor.from_local(logits, self.mesh, [Shard(1)], shape=shape, stride=(self.size, 1)).full_tensor()

    def softmax(
        self,
        compiled: CompiledSoftmax | None,
        logits: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        temperature: float,
        wants_entropy: bool,
        wants_error: bool,
    ) -> Results:
        """Return what `softmax_in_place` would for the whole vocabulary, given only this rank's logits.

        Each rank takes the softmax of its own logits. The ranks then exchange three numbers for each row, from which
        they correct their results. The error that is returned covers this rank's tokens only.
        """
        local_targets, is_own = self._local_ids(targets[:, 0])
        target_columns = local_targets[:, None]
        target_logits = logits.gather(1, target_columns)[:, 0].float()
        if bias is not None:
            target_logits = target_logits + bias[local_targets]
        if cap:
            target_logits = cap * torch.tanh(target_logits / cap)

        arguments = (logits, bias, target_columns, cap, temperature, wants_entropy, wants_error)
        results = compiled(*arguments) if compiled else None
        if results is None:
            results = softmax_in_place(*arguments)
        local_logprobs, entropy, error = results

        local_logsumexp = target_logits / temperature - local_logprobs
        logprobs_if_own = local_logprobs.where(is_own, -torch.inf)
        local_entropy = local_logprobs if entropy is None else entropy  # Without entropies, this only fills the place.
        gathered = self._gather_from_ranks(torch.stack([local_logsumexp, logprobs_if_own, local_entropy]))
        all_logsumexps, all_logprobs, all_entropies = gathered.unbind(1)  # each is [ranks, rows]
        log_masses = all_logsumexps.log_softmax(0)  # the log of each rank's share of the probability

        if entropy is not None:
            entropy = (log_masses.exp() * (all_entropies - log_masses)).sum(0)
        if error is not None:
            # The error is softmax - one-hot. Rescale the local softmax, and compute the target's column anew, since
            # the local one-hot is wrong in the rows whose target is on another rank.
            own_log_mass = log_masses[self.mesh.get_local_rank()]
            column_logprobs = local_logprobs + own_log_mass
            column_error = torch.where(is_own, column_logprobs.expm1(), column_logprobs.exp())
            if cap:
                column_error = column_error * (1 - (target_logits / cap).square())
            error.mul_(own_log_mass.exp()[:, None])
            error.scatter_(1, target_columns, column_error[:, None].to(error.dtype))
        logprobs = (all_logprobs + log_masses).amax(0)  # Only the rank that has the target gives a finite value.
        return logprobs, entropy, error

    def _gather_from_ranks(self, own: Tensor) -> Tensor:
        """Return all ranks' tensors, stacked along a new first dimension."""
        return DTensor.from_local(own[None], self.mesh, [Shard(0)]).full_tensor()

    def _local_ids(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's row on this rank, and whether the token is on this rank. If it is not, the row is 0."""
        own = self.own
        is_own = (tokens >= own.start) & (tokens < own.stop)
        return (tokens - own.start).where(is_own, 0), is_own


def _to_local(weight: Tensor) -> Tensor:
    """Return this rank's shard of a split weight, such that gradients flow back to the weight."""
    assert isinstance(weight, DTensor)
    return weight.to_local()
