"""Summing gradients over replicas, as DDP does: once a step, and where possible during the last backward pass."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.distributed.mesh import local
from treadle.engine.output import Output
from treadle.engine.schedule import Schedule


class _PendingSum:
    """An all-reduce, in place, of this rank's shard of a gradient. It starts at once, and `wait` completes it."""

    def __init__(self, grad: Tensor, group: dist.ProcessGroup | None) -> None:
        self._shard = local(grad)
        self._contiguous = self._shard.contiguous()
        self._work = None
        if self._shard.numel():
            self._work = dist.all_reduce(self._contiguous, group=group, async_op=True)

    def wait(self) -> None:
        if self._work is None:
            return
        self._work.wait()
        if not self._shard.is_contiguous():
            self._shard.copy_(self._contiguous)


def all_reduce_shards(grads: Iterable[Tensor], group: dist.ProcessGroup | None) -> None:
    """Sum this rank's shards of the gradients over the group, in place."""
    pending_sums = [_PendingSum(grad, group) for grad in grads]
    for pending in pending_sums:
        pending.wait()


class ReplicaSum:
    """Sums the gradients of `weights` over a group of replicas.

    Those of the `early` weights are sent during the last backward pass. Every replica sends them in the given order,
    whatever passes it has had to run. torch's DDP and FSDP's own replication would need all replicas to run their last
    pass through the same weights.
    """

    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        early: Sequence[nn.Parameter],
        *,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self._weights = weights
        self._early = early
        self._group = group
        self._device = device
        self._early_are_summed = False
        self._sent_as_zeros: set[Tensor] = set()  # early weights for which this replica had no gradient
        # These three are in use only during a batch's last backward pass.
        self._unsent: deque[nn.Parameter] = deque()
        self._ready: set[Tensor] = set()
        self._pending_sums: list[_PendingSum] = []
        for weight in early:
            weight.register_post_accumulate_grad_hook(self._on_gradient)

    def overlapping(self, schedule: Schedule) -> Schedule:
        """Return a schedule that runs this one, and sums the early weights' gradients during its last backward pass."""
        if not self._early:
            return schedule
        return partial(self._run_overlapping, schedule)

    def _run_overlapping(
        self,
        schedule: Schedule,
        micro_batches: Sequence[Any],
        forward: Callable[[Any], Output],
        backward: Callable[[Output], None] | None,
    ) -> list[Output]:
        if backward is None:
            return schedule(micro_batches, forward, None)
        if self._early_are_summed:
            # This is another batch for the same update. The gradients will be summed again, so each replica keeps
            # only its fraction of the sum so far.
            self._sent_as_zeros.clear()
            for weight in self._early:
                local(_gradient_or_zeros(weight)).div_(self._group.size())
        passes_left = len(micro_batches)

        def backward_and_send_if_last(output: Output) -> None:
            nonlocal passes_left
            passes_left -= 1
            self._unsent = deque(self._early) if passes_left == 0 else deque()
            backward(output)

        self._unsent = deque(self._early)  # A replica that has no micro-batch must send them too.
        outputs = schedule(micro_batches, forward, backward_and_send_if_last)
        while self._unsent:
            self._send(self._unsent.popleft())
        while self._pending_sums:
            self._pending_sums.pop().wait()
        self._early_are_summed = True
        self._ready.clear()
        return outputs

    def _on_gradient(self, weight: Tensor) -> None:
        """Note that the weight's gradient is complete, and send all complete ones whose turn has come."""
        if self._unsent:
            self._ready.add(weight)
        while self._unsent and self._unsent[0] in self._ready:
            self._send(self._unsent.popleft())

    def _send(self, weight: nn.Parameter) -> None:
        if weight.grad is None:
            self._sent_as_zeros.add(weight)
        weight.grad = _gradient_or_zeros(weight)
        self._pending_sums.append(_PendingSum(weight.grad, self._group))

    def finish(self) -> None:
        """Sum the gradients that have not been summed yet. A weight that no replica used is left without a gradient."""
        # A replica that had no samples, or took another branch of the model, lacks gradients that the others have.
        has_gradient = [weight.grad is not None and weight not in self._sent_as_zeros for weight in self._weights]
        replica_counts = torch.tensor(has_gradient, dtype=torch.int32, device=self._device)
        dist.all_reduce(replica_counts, group=self._group)

        already_summed = set(self._early) if self._early_are_summed else set()
        remaining = []
        for weight, count in zip(self._weights, replica_counts.tolist(), strict=True):
            if count == 0:
                weight.grad = None
                continue
            weight.grad = _gradient_or_zeros(weight)
            if weight not in already_summed:
                remaining.append(weight.grad)
        all_reduce_shards(remaining, self._group)

    def reset(self) -> None:
        """Forget which gradients have been summed, because they have been cleared."""
        self._early_are_summed = False
        self._sent_as_zeros.clear()


def _gradient_or_zeros(weight: nn.Parameter) -> Tensor:
    if weight.grad is None:
        return torch.zeros_like(weight, dtype=weight.grad_dtype)
    return weight.grad
