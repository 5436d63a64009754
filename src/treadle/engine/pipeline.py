"""The pipeline schedules: 1F1B, and interleaved 1F1B where a rank has several stages (arXiv 2104.04473).

torch.distributed.pipelining fixes the shape of micro-batches and bounds their number, and ours vary in both.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from treadle.distributed.mesh import Mesh
from treadle.engine.inject import inject
from treadle.engine.output import Output


class Staged(Protocol):
    """A micro-batch that can go through a pipeline. Any stage but the last gives its activations as `outputs`."""

    @property
    def boundary(self) -> tuple[int, ...]:
        """The shape of the activations between two stages."""

    def at(self, stage: int, incoming: Tensor | None) -> Any:
        """Return the forward step's input on that stage, given the activations from the stage before."""


class Action(NamedTuple):
    """The forward or the backward pass of one micro-batch on one stage."""

    backward: bool
    micro_batch: int
    stage: int


def actions(rank: int, ranks: int, stages: int, micro_batches: int, *, gradients: bool = True) -> list[Action]:
    """Return one rank's passes in order: some forwards, then a forward and a backward in turn, then the rest."""
    own_stages = range(rank, stages, ranks)
    # A round of micro-batches goes through all of a rank's stages before the next round begins. A round with fewer
    # micro-batches than there are ranks would stall the pipeline.
    round_count = max(micro_batches // ranks, 1)
    rounds = [numbers.tolist() for numbers in np.array_split(np.arange(micro_batches), round_count)]
    forwards = _passes(rounds, own_stages, backward=False)
    if not gradients:
        return forwards
    backwards = _passes(rounds, own_stages[::-1], backward=True)

    later_ranks = ranks - 1 - rank
    warmup = later_ranks
    if len(own_stages) > 1:
        warmup = 2 * later_ranks + (len(own_stages) - 1) * len(rounds[0])
    order = forwards[:warmup]
    steady_forwards = forwards[warmup:]
    for forward, backward in zip(steady_forwards, backwards, strict=False):
        order += [forward, backward]
    return order + backwards[len(steady_forwards) :]


def _passes(rounds: Iterable[Sequence[int]], stages: Sequence[int], *, backward: bool) -> list[Action]:
    passes = []
    for numbers in rounds:
        for stage in stages:
            passes += [Action(backward=backward, micro_batch=number, stage=stage) for number in numbers]
    return passes


@dataclass(frozen=True)
class _Activations:
    """What entered and left a stage in one forward pass, kept until its backward pass."""

    incoming: Tensor | None  # None on the first stage
    outgoing: Tensor | None  # None on the last stage


@dataclass(frozen=True)
class _Transfer:
    """Identifies a tensor that one stage sends to another: activations going forward, or their gradient going back."""

    micro_batch: int
    source: int
    target: int


@dataclass(frozen=True)
class _PendingSend:
    work: dist.Work
    tensor: Tensor  # It must stay alive until the send has completed.


class Pipeline:
    """The `Schedule` for pipeline parallelism. Each rank returns the outputs of its own stages."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh = mesh
        self._device = device
        self._pending_sends: dict[_Transfer, _PendingSend] = {}
        self._connect_stages()

    def _connect_stages(self) -> None:
        """Send one message over each link now. On NCCL the first one blocks its sender, which could stall 1F1B."""
        mesh = self._mesh
        message = torch.zeros(1, device=self._device)
        for stage in range(mesh.layout.stages - 1):
            for source, target in ((stage, stage + 1), (stage + 1, stage)):
                link = mesh.pipeline_link(source, target)
                if source in mesh.stages:
                    dist.send(message, mesh.rank_of_stage(target), link)
                elif target in mesh.stages:
                    dist.recv(message, mesh.rank_of_stage(source), link)

    def __call__(
        self,
        micro_batches: Sequence[Staged],
        forward: Callable[[Any], Output],
        backward: Callable[[Output], None] | None,
    ) -> list[Output]:
        layout = self._mesh.layout
        order = actions(self._mesh.pp, layout.pp, layout.stages, len(micro_batches), gradients=backward is not None)
        outputs: dict[tuple[int, int], Output] = {}  # by micro-batch and stage
        activations: dict[tuple[int, int], _Activations] = {}
        for action in order:
            micro_batch = micro_batches[action.micro_batch]
            key = (action.micro_batch, action.stage)
            if action.backward:
                assert backward is not None
                self._run_backward(action, micro_batch, backward, outputs[key], activations.pop(key))
            else:
                outputs[key], activations[key] = self._run_forward(action, micro_batch, forward)
                if backward is None:
                    del activations[key]
        for transfer in list(self._pending_sends):
            self._finish_send(transfer)
        return [outputs[key] for key in sorted(outputs)]

    def _run_forward(
        self, action: Action, micro_batch: Staged, forward: Callable[[Any], Output]
    ) -> tuple[Output, _Activations]:
        stage = action.stage
        incoming = None
        if stage > 0:
            incoming = self._receive(micro_batch.boundary, source=stage - 1, target=stage)
            incoming.requires_grad_(torch.is_grad_enabled())
        output = forward(micro_batch.at(stage, incoming))
        outgoing = None
        if stage < self._mesh.layout.stages - 1:
            outgoing = output.outputs
            output.outputs = None
            self._send(outgoing, _Transfer(action.micro_batch, source=stage, target=stage + 1))
        return output, _Activations(incoming=incoming, outgoing=outgoing)

    def _run_backward(
        self,
        action: Action,
        micro_batch: Staged,
        backward: Callable[[Output], None],
        output: Output,
        activations: _Activations,
    ) -> None:
        stage = action.stage
        if activations.outgoing is not None:
            outgoing_grad = self._receive(micro_batch.boundary, source=stage + 1, target=stage)
            output.loss = inject(output.loss, [activations.outgoing], [outgoing_grad])
            # The activations must have arrived, since their gradient has come back.
            self._finish_send(_Transfer(action.micro_batch, source=stage, target=stage + 1))
        backward(output)
        if activations.incoming is not None:
            incoming_grad = activations.incoming.grad
            if incoming_grad is None:
                incoming_grad = torch.zeros_like(activations.incoming)
            self._send(incoming_grad, _Transfer(action.micro_batch, source=stage, target=stage - 1))

    def _send(self, tensor: Tensor, transfer: _Transfer) -> None:
        """Start to send a tensor, and release those whose sends have completed."""
        completed = [earlier for earlier, send in self._pending_sends.items() if send.work.is_completed()]
        for earlier in completed:
            self._finish_send(earlier)
        tensor = tensor.detach().float().contiguous()
        link = self._mesh.pipeline_link(transfer.source, transfer.target)
        work = dist.isend(tensor, self._mesh.rank_of_stage(transfer.target), link)
        assert work is not None
        self._pending_sends[transfer] = _PendingSend(work, tensor)

    def _finish_send(self, transfer: _Transfer) -> None:
        send = self._pending_sends.pop(transfer, None)
        if send is not None:
            send.work.wait()

    def _receive(self, shape: tuple[int, ...], *, source: int, target: int) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.float32, device=self._device)
        dist.recv(tensor, self._mesh.rank_of_stage(source), self._mesh.pipeline_link(source, target))
        return tensor
