"""The forward step of a language model: one micro-batch of a forest in, its share of the loss out."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.planner import Piece
from treadle.engine.output import Output
from treadle.model.backbone import Model, hidden_states, logit_cap
from treadle.model.forest_attention import ForestAttention, KeysValues
from treadle.model.head import Head
from treadle.model.objective import Objective, Scores, TokenBatch


@dataclass
class Carry:
    """What the chunks of one forest leave for each other. All are leaves, which collect the later chunks' gradients."""

    keys_values: list[KeysValues] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)  # only for a loss that couples tokens
    entropies: list[Tensor | None] = field(default_factory=list)


class Scorer(nn.Module):
    """Wraps a causal language model, or with `scalar` a model whose `score` head gives one number a token."""

    def __init__(
        self, model: Model, *, fast: bool, scalar: bool = False, temperature: float | None = None, dropout: bool = True
    ) -> None:
        """`temperature` is that of RL's sampling; with one, entropies are measured too."""
        super().__init__()
        self.model, self.fast, self.scalar = model, fast, scalar
        self.temperature, self.dropout = temperature, dropout

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.dropout)

    def forward(self, piece: Piece, carry: Carry, batch: TokenBatch, objective: Objective | None) -> Output:
        """With no objective, the output holds the `Scores` themselves."""
        if piece.ahead or not torch.is_grad_enabled():
            with torch.no_grad():
                return self._forward_only(piece, carry, batch, objective)
        assert objective is not None
        attention = ForestAttention(piece, carry.keys_values)
        reads = piece.forest.reads_between(piece.start, piece.stop)
        output = Output(loss=self._tensor(np.zeros((), np.float32)))
        owed: list[tuple[Tensor, Tensor]] = []  # a tensor, and the leaf that stood in for it in the later chunks
        if objective.unit == "token" and self.fast and not self.scalar:
            hidden = self._hidden(piece, attention)
            if len(hidden):
                output = self._fused_loss(piece, reads, hidden, batch, objective)
        else:
            values, entropy = self._values(piece, attention)
            if objective.unit == "token" or piece.last:
                output = self._loss(piece, carry, values, entropy, batch, objective)
            else:
                owed.append((values, carry.values.pop()))
        if not piece.last:
            for layer, leaves in carry.keys_values.pop().items():
                owed += zip(attention.made.pop(layer), leaves, strict=True)
        owed = [(tensor, leaf) for tensor, leaf in owed if tensor.requires_grad and leaf.grad is not None]
        if owed:
            output.loss = _Inject.apply(output.loss, [leaf.grad for _, leaf in owed], *(tensor for tensor, _ in owed))
        return output

    def _forward_only(self, piece: Piece, carry: Carry, batch: TokenBatch, objective: Objective | None) -> Output:
        if piece.ahead:
            return self._run_ahead(piece, carry, coupled=objective is not None and objective.unit != "token")
        if not piece.last:
            return self._run_ahead(piece, carry, coupled=True)
        values, entropy = self._values(piece, ForestAttention(piece, carry.keys_values))
        carry.keys_values.clear()
        return self._loss(piece, carry, values, entropy, batch, objective)

    def _run_ahead(self, piece: Piece, carry: Carry, *, coupled: bool) -> Output:
        attention = ForestAttention(piece, carry.keys_values)
        if coupled:
            values, entropy = self._values(piece, attention)
            carry.values.append(values.requires_grad_())
            carry.entropies.append(entropy)
        else:
            self._hidden(piece, attention)
        carry.keys_values.append({layer: (_leaf(key), _leaf(value)) for layer, (key, value) in attention.made.items()})
        return Output()

    def _loss(
        self,
        piece: Piece,
        carry: Carry,
        values: Tensor,
        entropy: Tensor | None,
        batch: TokenBatch,
        objective: Objective | None,
    ) -> Output:
        """The loss on this chunk's values, and on those that the earlier chunks left."""
        reads = piece.forest.reads_between(0 if carry.values else piece.start, piece.stop)
        if reads.start == reads.stop:
            return Output(loss=values.sum())
        if entropy is not None:
            entropy = torch.cat([*carry.entropies, entropy])  # type: ignore[list-item]
        scores = self._scores(piece, reads, torch.cat([*carry.values, values]), entropy)
        return Output(*objective.loss(scores, batch)) if objective else Output(outputs=scores)

    def _fused_loss(
        self, piece: Piece, reads: slice, hidden: Tensor, batch: TokenBatch, objective: Objective
    ) -> Output:
        metrics: dict[str, Any] = defaultdict(float)

        def row_loss(rows: slice, logprobs: Tensor, entropy: Tensor | None) -> Tensor:
            part = slice(reads.start + rows.start, reads.start + rows.stop)
            loss, measured = objective.loss(self._scores(piece, part, logprobs, entropy), batch)
            for name, value in measured.items():
                metrics[name] += torch.as_tensor(value).detach()
            return loss

        return Output(self._head().loss(hidden, self._tensor(piece.forest.targets[reads]), row_loss), metrics)

    def _values(self, piece: Piece, attention: ForestAttention) -> tuple[Tensor, Tensor | None]:
        if not self.fast:
            return self._plain_values(piece)
        hidden = self._hidden(piece, attention)
        if self.scalar:
            return self.model.score(hidden)[:, 0].float(), None
        if not len(hidden):
            nothing = hidden.sum(-1).float()
            return nothing, None if self.temperature is None else nothing.detach()
        targets = piece.forest.targets[piece.forest.reads_between(piece.start, piece.stop)]
        return self._head().logprobs(hidden, self._tensor(targets))

    def _hidden(self, piece: Piece, attention: ForestAttention) -> Tensor:
        """Hidden states where this chunk is read: [reads, width]."""
        forest, rows = piece.forest, slice(piece.start, piece.stop)
        tokens, positions = self._tensor(forest.tokens[rows]), self._tensor(forest.positions[rows])
        reads = forest.reads[forest.reads_between(piece.start, piece.stop)] - piece.start
        with _sparse_if_tied(self.model) if len(reads) and tokens.is_cpu else nullcontext():
            return hidden_states(self.model, tokens, positions, attention).index_select(0, self._tensor(reads))

    def _plain_values(self, piece: Piece) -> tuple[Tensor, Tensor | None]:
        """The stock forward, one sample at a time."""
        forest, values, entropies = piece.forest, [], []
        for sample in forest.segments():
            reads = forest.reads_between(sample.start, sample.stop)
            inputs = {"input_ids": self._tensor(forest.tokens[None, sample.start : sample.stop]), "use_cache": False}
            where = self._tensor(forest.reads[reads] - sample.start)
            if self.scalar:
                values.append(self.model.score(self.model.base_model(**inputs)[0][0, where])[:, 0].float())
                continue
            if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
                logits = self.model(**inputs, logits_to_keep=where).logits[0]
            else:
                logits = self.model(**inputs).logits[0, where]
            logprobs = (logits.float() / (self.temperature or 1.0)).log_softmax(-1)
            values.append(logprobs.gather(1, self._tensor(forest.targets[reads, None]))[:, 0])
            if self.temperature is not None:
                entropies.append(torch.special.entr(logprobs.detach().exp()).sum(-1))
        return torch.cat(values), torch.cat(entropies) if entropies else None

    def _head(self) -> Head:
        linear = self.model.get_output_embeddings()
        return Head(linear, logit_cap(self.model), self.temperature or 1.0, entropy=self.temperature is not None)

    def _scores(self, piece: Piece, reads: slice, values: Tensor, entropy: Tensor | None) -> Scores:
        forest = piece.forest
        targets, index, samples = (self._tensor(a[reads]) for a in (forest.targets, forest.index, forest.samples))
        return Scores(values, targets, index, samples, entropy)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device, non_blocking=self.model.device.type == "cuda")


@contextmanager
def _sparse_if_tied(model: Model) -> Iterator[None]:
    """A tied table's few rows of gradient are added to the head's, so that no second table is filled with zeros."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = isinstance(table, nn.Embedding) and head is not None and head.weight is table.weight
    table.sparse = tied and type(table.weight) is nn.Parameter
    try:
        yield
    finally:
        table.sparse = False


def _leaf(tensor: Tensor) -> Tensor:
    # A copy, because keys may be a view of a larger projection that need not stay alive.
    return tensor.clone().requires_grad_()


class _Inject(torch.autograd.Function):
    """Passes the loss through, and starts the backward pass at each tensor too, with the gradient given for it."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # They come from an earlier backward pass, so any loss scale is in them already.
        return upstream, None, *vars(ctx).pop("grads")
