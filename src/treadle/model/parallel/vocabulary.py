"""The embedding and the output head, split by vocabulary over the tensor-parallel ranks (arXiv 1909.08053)."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from treadle.internals.torch import shallow_copy
from treadle.model.backbone import Model
from treadle.model.forward.softmax import CompiledSoftmax, Results, softmax_in_place

PATH = "vocabulary parallelism"


def tables_to_split(model: Model) -> list[Any]:
    """The embedding and any head that this rank holds; or none, where an adapter or trained rows wrap one."""
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    held = [table for table in tables if table is not None and any(True for _ in table.parameters())]
    plain = all(isinstance(table, nn.Embedding | nn.Linear) and not any(table.children()) for table in held)
    return held if plain else []


def split_vocabulary(tables: list[Any], mesh: Any) -> "VocabularySplit":
    """Leave this rank its rows of each table. Returns the split of the last, which is the head where there is one."""
    shards = dict[Tensor, nn.Parameter]()
    for table in tables:
        for name, weight in table.named_parameters():
            if weight not in shards:  # so tied weights stay tied
                own = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None)
                shards[weight] = nn.Parameter(own, weight.requires_grad)
            setattr(table, name, shards[weight])
        if isinstance(table, nn.Embedding):
            table.forward = partial(VocabularySplit(mesh, len(table.weight)).embed, table)  # type: ignore[method-assign]
    return VocabularySplit(mesh, len(tables[-1].weight))


@dataclass(frozen=True)
class OwnRows:
    """This rank's part of an output head."""

    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class VocabularySplit:
    mesh: Any
    size: int

    @property
    def most(self) -> int:
        """The tokens of a rank. The last may have fewer."""
        return -(-self.size // self.mesh.size())

    @property
    def own(self) -> slice:
        start = self.mesh.get_local_rank() * self.most
        return slice(start, min(start + self.most, self.size))

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        """By the table's own `forward`, which may scale the rows. One rank has each token, and the others add zeros."""
        weight: Any = table.weight
        part = shallow_copy(table, parameters={"weight": weight.to_local()})
        own = self.own
        padding = -1 if table.padding_idx is None else table.padding_idx
        part.padding_idx = padding - own.start if own.start <= padding < own.stop else None
        places, here = self._places(tokens)
        rows = type(table).forward(part, places) * here[..., None]
        return DTensor.from_local(rows, self.mesh, [Partial()]).full_tensor().clone()

    def rows_of(self, head: Any) -> OwnRows:
        return OwnRows(head.weight.to_local(), None if head.bias is None else head.bias.to_local())

    def shared(self, hidden: Tensor) -> Tensor:
        """The head's input, whose gradient is the sum over the ranks."""
        return DTensor.from_local(hidden, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def gathered(self, logits: Tensor) -> Tensor:
        """Some rows' logits over the whole vocabulary, for an objective that has a function of them."""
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
        *wants: bool,
    ) -> Results:
        """Each rank takes the softmax of its own logits. Three numbers for each row then make it the whole one's."""
        places, here = self._places(targets[:, 0])
        score = logits.gather(1, places[:, None])[:, 0].float() + (0 if bias is None else bias[places])
        score = cap * torch.tanh(score / cap) if cap else score
        inputs: Any = (logits, bias, places[:, None], cap, temperature, *wants)
        chosen, entropy, error = (compiled and compiled(*inputs)) or softmax_in_place(*inputs)

        own = [score / temperature - chosen, chosen.where(here, -torch.inf), chosen if entropy is None else entropy]
        totals, logprobs, entropies = self._stacked(torch.stack(own)).unbind(1)
        shares = totals.log_softmax(0)  # the log of each rank's share of the probability
        if entropy is not None:
            entropy = (shares.exp() * (entropies - shares)).sum(0)
        if error is not None:
            share, slope = shares[self.mesh.get_local_rank()], 1 - (score / cap).square() if cap else 1
            at_place = torch.where(here, (chosen + share).expm1(), (chosen + share).exp()) * slope
            error.mul_(share.exp()[:, None]).scatter_(1, places[:, None], at_place[:, None].to(error.dtype))
        return (logprobs + shares).amax(0), entropy, error

    def _stacked(self, own: Tensor) -> Tensor:
        return DTensor.from_local(own[None], self.mesh, [Shard(0)]).full_tensor()

    def _places(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row on this rank, and whether it has one. If not, the row is 0."""
        here = (tokens >= self.own.start) & (tokens < self.own.stop)
        return (tokens - self.own.start) * here, here
