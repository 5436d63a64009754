"""The chunked output head: log-probs for a few rows at a time, so that the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.engine.hardware import autocast_kind
from treadle.errors import require
from treadle.internals.torch import assert_on_device
from treadle.model.cpu.matmul import add_matmul, matmul
from treadle.model.forward.softmax import CompiledSoftmax, plain_logprobs, softmax_in_place
from treadle.model.parallel.vocabulary import OwnRows, VocabularySplit
from treadle.model.token_rows import TokenRows, frozen_part

ROWS = 256  # in one part, on a CPU
_MOST_ROWS = 4096

# Given some rows, their log-probs and their entropies: those rows' share of a per-token loss.
RowLoss = Callable[[slice, Tensor, Tensor | None], Tensor]
_Upstream = Callable[[slice, Tensor, Tensor | None], Tensor | None]


@dataclass(frozen=True)
class Head:
    """Log-probs of target tokens under softmax(cap(linear(hidden)) / temperature)."""

    linear: nn.Linear | TokenRows | OwnRows
    cap: float | None = None
    temperature: float = 1.0
    entropy: bool = False
    softmax: CompiledSoftmax | None = None
    rows: int | None = None  # in one part; by default, what suits the device
    # Given some rows and their logits, one more number for each. The log-probs are then [rows, 2], with it second.
    from_logits: Callable[[slice, Tensor], Tensor] | None = None
    split: VocabularySplit | None = None

    def on_rank(self, split: VocabularySplit) -> "Head":
        """The same head, where its weight is split by vocabulary. All ranks must make the same calls."""
        softmax: Any = partial(split.softmax, self.softmax)
        rows = part_rows(self.linear.weight.device, split.most)
        return replace(self, linear=split.rows_of(self.linear), softmax=softmax, rows=rows, split=split)

    def logprobs(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """Log-probs and entropies. The backward pass computes the logits again."""
        return _Logprobs.apply(self, targets, *self._inputs(hidden))

    def loss(self, hidden: Tensor, targets: Tensor, row_loss: RowLoss) -> Tensor:
        """The sum of a per-token loss. Its gradient is taken while the logits are at hand, which saves a matmul.

        Except in float16, the weight may receive its share at once. So the backward pass must follow, unscaled.
        """
        return _Loss.apply(self, targets, row_loss, *self._inputs(hidden))

    def _inputs(self, hidden: Tensor) -> tuple[Tensor | None, ...]:
        """What gradients flow to: the hidden states, the weight, the bias, and what trained token rows add."""
        changes = self.linear.logit_changes(hidden) if isinstance(self.linear, TokenRows) else None
        hidden = self.split.shared(hidden) if self.split else hidden
        return hidden, self.linear.weight, frozen_part(self.linear).bias, changes


def part_rows(device: torch.device, vocabulary: int) -> int:
    """The most rows whose logits exist at once. Each part reads the whole weight, so a GPU takes large ones."""
    if device.type != "cuda":
        return ROWS
    return gpu_part_rows(torch.cuda.get_device_properties(device).total_memory, vocabulary)


def gpu_part_rows(memory: int, vocabulary: int) -> int:
    room = memory // 64  # for 16-bit logits
    return min(max(room // (2 * vocabulary), ROWS), _MOST_ROWS)


class _Sweep:
    """One pass of the head over all rows, which can accumulate gradients as it goes."""

    def __init__(
        self, head: Head, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, changes: Tensor | None
    ) -> None:
        device = autocast_kind(hidden)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        self.head, self.targets, self.bias = head, targets[:, None], bias
        self.hidden, self.weight = hidden.to(dtype), weight.to(dtype)
        self.changes = None if changes is None else changes.to(dtype)
        self.changed: Any = getattr(head.linear, "ids", ())  # the tokens whose logits they are added to
        most = head.rows or part_rows(hidden.device, len(weight))
        parts = -(-len(hidden) // (max(most // 8, ROWS // 2) if head.from_logits else most))  # autograd keeps copies
        self.size = -(-len(hidden) // parts)

    def run(self, upstream_of: _Upstream, needs: tuple[bool, ...], into: Tensor | None = None) -> list[Any]:
        """The gradients that `needs` asks for. `upstream_of` maps each part's log-probs to dL/dlogp.

        The weight's gradient is added to `into` where that is given, and is then not returned.
        """
        head, hidden, weight = self.head, self.hidden, self.weight
        shapes = (hidden.shape, weight.shape, weight.shape[:1], (len(hidden), len(self.changed)))
        grads = [
            (_zeros(shape, hidden.device) if given is None else given) if need else None
            for shape, need, given in zip(shapes, needs, (None, into, None, None), strict=True)
        ]
        buffer = _scratch((self.size, len(weight)), hidden)
        with torch.autocast(autocast_kind(hidden), enabled=False):
            for start in range(0, len(hidden), self.size):
                rows = slice(start, min(start + self.size, len(hidden)))
                logits = matmul(hidden[rows], weight.T, out=buffer[: rows.stop - start])
                if self.changes is not None:
                    logits.index_add_(1, self.changed, self.changes[rows])
                if head.from_logits:
                    self._by_autograd(logits, rows, upstream_of, grads if any(needs) else None)
                    continue
                inputs = (logits, self.bias, self.targets[rows], head.cap, head.temperature, head.entropy, any(needs))
                chosen, entropy, error = (head.softmax and head.softmax(*inputs)) or softmax_in_place(*inputs)
                weights = upstream_of(rows, chosen, entropy)
                if weights is not None and error is not None:
                    self._add_gradients(grads, rows, error, -weights / head.temperature)
        return [None if grad is into else grad for grad in grads]

    def _by_autograd(self, raw: Tensor, rows: slice, upstream_of: _Upstream, grads: list[Any] | None) -> None:
        """One part, where the objective has a function of the logits, whose gradient only autograd knows."""
        head = self.head
        assert head.from_logits
        raw = raw.float() if self.bias is None else raw.float() + self.bias
        raw = head.split.gathered(raw) if head.split else raw
        with torch.set_grad_enabled(grads is not None):
            logits = leaf = raw.detach().requires_grad_(grads is not None)
            if head.cap:
                logits = head.cap * torch.tanh(logits / head.cap)
            chosen, entropy = plain_logprobs(logits, self.targets[rows], head.temperature, head.entropy)
            outputs = with_column(chosen, head.from_logits(rows, logits))
        weights = upstream_of(rows, outputs.detach(), entropy)
        if grads is not None and weights is not None:
            (error,) = torch.autograd.grad(outputs, leaf, weights)
            error = error[:, head.split.own] if head.split else error
            largest = error.abs().amax(1).clamp(min=1e-30)
            self._add_gradients(grads, rows, error.div_(largest[:, None]), largest)

    def _add_gradients(self, grads: list[Any], rows: slice, error: Tensor, weights: Tensor) -> None:
        # The weights go on the narrow side of each matmul: it is less work, and float16 cannot underflow.
        hidden_grad, weight_grad, bias_grad, changes_grad = grads
        if changes_grad is not None:
            changes_grad[rows] = error[:, self.changed].float() * weights[:, None]
        if bias_grad is not None:
            bias_grad.addmv_(error.T.float(), weights)
        error = error.to(self.weight.dtype)
        if hidden_grad is not None:
            hidden_grad[rows] = matmul(error, self.weight) * weights[:, None]
        if weight_grad is not None and error.dtype == torch.float32:
            add_matmul(weight_grad, error.T, self.hidden[rows] * weights[:, None])
        elif weight_grad is not None and (error.is_cuda or error.is_meta) and error.dtype == torch.bfloat16:
            scaled = (self.hidden[rows] * weights[:, None]).to(error.dtype)
            torch.addmm(weight_grad, error.T, scaled, out_dtype=torch.float32, out=weight_grad)
        elif weight_grad is not None:
            largest = weights.abs().max().clamp(min=1e-30)
            weight_grad.addcmul_(error.T @ (self.hidden[rows] * (weights / largest)[:, None]).to(error.dtype), largest)


def with_column(logprobs: Tensor, given: Tensor) -> Tensor:
    require(
        isinstance(given, Tensor) and given.shape == logprobs.shape,
        "The objective's from_logits must return a tensor with one number for each row of logits.",
    )
    return torch.stack([logprobs, given.float()], 1)


def _zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    # NumPy asks the system for huge pages. With small ones, first touching so large a table costs as much as using it.
    return torch.from_numpy(np.zeros(shape, np.float32)) if device.type == "cpu" else torch.zeros(shape, device=device)


def _scratch(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return _zeros(shape, like.device).to(like.dtype) if like.is_cpu else like.new_empty(shape)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, targets: Tensor, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        ctx.sweep, ctx.weight = _Sweep(head, targets, *inputs), head.linear.weight
        parts: list[Any] = []
        ctx.sweep.run(lambda rows, *outputs: parts.append(outputs), (False,) * len(inputs))
        entropy = torch.cat([part[1] for part in parts]) if head.entropy else None
        if entropy is not None:
            ctx.mark_non_differentiable(entropy)
        return torch.cat([part[0] for part in parts]), entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        sweep = vars(ctx).pop("sweep")
        grads = sweep.run(lambda rows, *_: upstream[rows], ctx.needs_input_grad[2:], _accumulated_grad(ctx.weight))
        return None, None, *_assign_weight_grad(grads, ctx.weight)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, targets: Tensor, row_loss: RowLoss, *inputs: Any) -> Tensor:
        losses = []

        def upstream_of(rows: slice, logprobs: Tensor, entropy: Tensor | None) -> Tensor:
            with torch.enable_grad():
                leaf = logprobs.detach().requires_grad_()
                loss = row_loss(rows, leaf, entropy)
            losses.append(loss.detach())
            return torch.autograd.grad(loss, leaf)[0]

        sweep, ctx.weight = _Sweep(head, targets, *inputs), head.linear.weight
        into = _accumulated_grad(ctx.weight) if sweep.hidden.dtype != torch.float16 else None
        ctx.grads, ctx.accumulated = sweep.run(upstream_of, ctx.needs_input_grad[3:], into), into is not None
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = vars(ctx).pop("grads")
        if ctx.accumulated:
            assert_on_device(upstream == 1, "The head's weight has its gradient already, so the loss cannot be scaled.")
        elif not upstream.is_cpu or upstream != 1:
            grads = [grad if grad is None else grad.mul_(upstream) for grad in grads]
        return None, None, None, *_assign_weight_grad(grads, ctx.weight)


def _accumulated_grad(weight: Tensor) -> Tensor | None:
    """The gradient that earlier micro-batches left. Adding to it saves allocating a second one of that size."""
    grad = weight.grad if weight.is_leaf else None
    return grad if type(grad) is Tensor and grad.dtype == torch.float32 and not grad.is_sparse else None


def _assign_weight_grad(grads: list[Any], weight: Tensor) -> list[Any]:
    """Give the weight its gradient now. Autograd would copy it, and for tied embeddings hold it to the very end."""
    if grads[1] is None or not weight.is_leaf or weight.grad_dtype != torch.float32:
        return grads
    weight.grad = grads[1] if weight.grad is None else weight.grad.add_(grads[1])
    return [grads[0], None, *grads[2:]]
