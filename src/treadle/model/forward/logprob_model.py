"""The forward step of a language model: one micro-batch of a forest goes in, and its share of the loss comes out.

A forest over the token budget is cut into chunks. All chunks but the last first run as a *prefill*, without gradients,
and leave their keys and values. Then all run with gradients, the last one first. The gradients that later chunks have
left for an earlier chunk's keys and values are injected into that chunk's backward pass.
"""

from dataclasses import fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.engine.hardware import upload
from treadle.engine.inject import inject
from treadle.engine.output import Output
from treadle.model.backbone import tower_weights
from treadle.model.experts.balancing import BalancingLoss
from treadle.model.forward.capabilities import Capabilities
from treadle.model.forward.chunk_pass import ChunkPass
from treadle.model.forward.micro_batch import MicroBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.head.teacher import TeacherHead
from treadle.model.objective import Scores
from treadle.model.running import Routing, routed

_USUAL_PATHS = ModelPaths()


class LogProbModel(nn.Module):
    """Computes the log-probs of a micro-batch's scored tokens, and an objective's loss on them.

    In place of each log-prob, a reward model gives the number of its scalar head, and a classifier its logits.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        paths: ModelPaths = _USUAL_PATHS,
        *,
        device: torch.device | None = None,
        temperature: float | None = None,
        dropout: bool = True,
        aux_loss_weight: float = 0.0,
        teacher: TeacherHead | None = None,
    ) -> None:
        """`paths` comes from `prepare_model`. With RL's sampling `temperature`, entropies are measured too.

        `aux_loss_weight` is the weight of the experts' load-balancing loss. The objective gets the logits of any
        `teacher` beside this model's.
        """
        super().__init__()
        self.model = model
        self.paths = paths
        self.device = device or model.device
        self.temperature = temperature
        self.dropout = dropout
        self.teacher = teacher
        self.balance: BalancingLoss | None = None
        if aux_loss_weight:
            self.balance = BalancingLoss(model, aux_loss_weight)

    @property
    def capabilities(self) -> Capabilities:
        return self.paths.capabilities

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.dropout)

    def forward(self, micro: MicroBatch) -> Output:
        if micro.routing is None:
            return self._forward(micro)
        own_tokens = self.paths.placement.tokens.own_entries(np.arange(len(micro.routing)))
        with routed(Routing(upload(micro.routing[own_tokens], self.device))):
            return self._forward(micro)

    def _forward(self, micro: MicroBatch) -> Output:
        run = ChunkPass(
            self.model, self.paths, micro, device=self.device, temperature=self.temperature, teacher=self.teacher
        )
        if micro.chunk.prefill or not torch.is_grad_enabled():
            with torch.no_grad():
                return self._without_gradients(run, micro)

        if self.balance:
            with self.balance.recording() as router_logits:
                output = self._with_gradients(run, micro)
            chunk = micro.chunk
            sample_counts = self.paths.placement.tokens.own_entries(
                chunk.forest.sample_counts[chunk.start : chunk.stop]
            )
            output.aux_loss = self.balance.loss(router_logits, upload(sample_counts, self.device))
        else:
            output = self._with_gradients(run, micro)
        if self.paths.vision and output.loss is not None:
            output.loss = output.loss + self._zero_from_towers()
        return output

    def _without_gradients(self, run: ChunkPass, micro: MicroBatch) -> Output:
        if micro.chunk.prefill or not micro.chunk.last:
            _prefill(run, micro)
            return Output()
        if not self.paths.placement.has_head(micro.stage):
            return Output(outputs=run.row())
        values, entropy = run.values()
        micro.carried.keys_values.clear()
        return self._loss(run, micro, values, entropy)

    def _with_gradients(self, run: ChunkPass, micro: MicroBatch) -> Output:
        objective = micro.objective
        assert objective is not None
        if not self.paths.placement.has_head(micro.stage):
            return Output(outputs=run.row())

        # Each pair is a tensor of this pass, and the leaf that stood in for it in the later chunks.
        stand_ins: list[tuple[Tensor, Tensor]] = []
        if objective.unit == "token" and run.can_fuse_loss:
            output = run.fused_loss(objective)
        elif objective.unit == "token" or micro.chunk.last:
            values, entropy = run.values()
            output = self._loss(run, micro, values, entropy)
        else:  # The last chunk has computed the loss, and has left its gradient for this chunk's outputs.
            values, _ = run.values()
            output = Output()
            stand_ins.append((values, micro.carried.outputs.pop()))
        if not micro.chunk.last:
            for layer, leaves in micro.carried.keys_values.pop().items():
                stand_ins += zip(run.attention.made.pop(layer), leaves, strict=True)
        output.loss = _with_later_gradients(output.loss, stand_ins)
        return output

    def _loss(self, run: ChunkPass, micro: MicroBatch, values: Tensor, entropy: Tensor | None) -> Output:
        """Compute the loss on this chunk's outputs, and on any that the earlier chunks have left."""
        chunk = micro.chunk
        carried = micro.carried
        outputs = chunk.outputs
        if carried.outputs:
            outputs = chunk.forest.outputs_between(0, chunk.stop)
        if outputs.start == outputs.stop:
            return Output(loss=values.sum())

        values = torch.cat([*carried.outputs, values])
        if entropy is not None:
            entropy = torch.cat([*carried.entropies, entropy])
        scores = run.scores(outputs, values, entropy)
        if micro.objective is None:
            return Output(outputs=_on_host(scores))
        loss, metrics = micro.objective.loss(scores, micro.batch)
        return Output(loss, metrics)

    def _zero_from_towers(self) -> Tensor | int:
        """Return a zero that gives the vision tower a gradient, so that it does not matter which rank got an image."""
        towers = tower_weights(self.model)
        trained = [weight for weight in self.model.parameters() if weight in towers and weight.requires_grad]
        return sum(weight.flatten()[:0].sum() for weight in trained)


def _prefill(run: ChunkPass, micro: MicroBatch) -> None:
    """Run a chunk without gradients, and carry what the later chunks of its forest need."""
    carried = micro.carried
    per_token = micro.objective is None or micro.objective.unit == "token"
    if micro.chunk.prefill and per_token:  # The chunk's second run will compute its own loss.
        run.hidden()
    else:
        values, entropy = run.values()
        carried.outputs.append(values.requires_grad_())
        if entropy is not None:
            carried.entropies.append(entropy)

    leaves = {}
    for layer, tensors in run.attention.made.items():
        # Each is copied, because keys may be a view of a larger projection that need not stay alive.
        leaves[layer] = tuple(tensor.clone().requires_grad_() for tensor in tensors)
    carried.keys_values.append(leaves)


def _with_later_gradients(loss: Tensor | None, stand_ins: list[tuple[Tensor, Tensor]]) -> Tensor | None:
    """Return the loss, changed so that its backward pass also gives each tensor the gradient of its stand-in."""
    tensors = []
    gradients = []
    for tensor, leaf in stand_ins:
        if tensor.requires_grad and leaf.grad is not None:
            tensors.append(tensor)
            gradients.append(leaf.grad)
    if not tensors:
        return loss
    return inject(loss, tensors, gradients)


def _on_host(scores: Scores) -> Scores:
    """Copy the scores to the CPU. From a GPU the copies are only queued, and the engine waits for them later."""
    copies = {}
    for field in fields(scores):
        value = getattr(scores, field.name)
        if isinstance(value, Tensor):
            copies[field.name] = value.to("cpu", non_blocking=value.is_cuda)
    return replace(scores, **copies)  # type: ignore[arg-type]
