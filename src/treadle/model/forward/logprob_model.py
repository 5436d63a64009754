"""The forward step of a language model: one micro-batch of a forest in, its share of the loss out."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from treadle import fallbacks
from treadle.batching.forest import Ints
from treadle.batching.planner import Chunk
from treadle.engine.hardware import autocast_kind, upload
from treadle.engine.inject import inject
from treadle.engine.output import Output
from treadle.model.attention.flex import Flex
from treadle.model.attention.flex_probe import probe_flex
from treadle.model.attention.forest import ForestAttention, KeysValues
from treadle.model.backbone import Model, hidden_states, our_operations, stock_hidden_states, tower_weights
from treadle.model.capabilities import ALL, Capabilities
from treadle.model.forward.compiled import compile_layers
from treadle.model.forward.embedding import adding_rows
from treadle.model.forward.experts import Balance
from treadle.model.forward.head import Head, part_rows, with_column
from treadle.model.forward.softmax import CompiledSoftmax, plain_logprobs
from treadle.model.forward.stock_passes import Inputs, stock_passes
from treadle.model.forward.teacher import TEACHER, TeacherHead
from treadle.model.images.vision import Vision
from treadle.model.objective import Objective, Scores, TokenBatch
from treadle.model.parallel.context import TokenSplit
from treadle.model.parallel.stages import Stages
from treadle.model.parallel.vocabulary import VocabularySplit
from treadle.model.running import Pass, Routing, routed
from treadle.model.shape import shape_of

PACKING = "packing"


@dataclass
class CarriedState:
    """What one forest's earlier chunks keep for its later ones: autograd leaves, which collect the later gradients."""

    keys_values: list[KeysValues] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)  # only for a loss that couples tokens
    entropies: list[Tensor | None] = field(default_factory=list)


class MicroBatch:
    """A chunk of a forest, and its objective. No dataclass, because FSDP would search one and pass on a copy."""

    def __init__(self, chunk: Chunk, carried: CarriedState, batch: TokenBatch, objective: Objective | None) -> None:
        """With no objective, the output holds the `Scores` themselves."""
        self.chunk, self.carried, self.batch, self.objective = chunk, carried, batch, objective
        self.from_logits = getattr(objective, "from_logits", None)
        self.hidden = False  # whether the scores are the hidden states, as for a teacher
        self.passes = 0  # the fallback makes at least this many, to keep in step with the other ranks' shards
        self.routing: np.ndarray | None = None  # the experts that the chunk's tokens must go to
        self.stage = 0
        self.incoming: Tensor | None = None  # from the pipeline stage before


class LogProbModel(nn.Module):
    """Computes target log-probs with a causal language model, or with `scalar` one number a token by its `score`."""

    def __init__(
        self,
        model: Model,
        capabilities: Capabilities = ALL,
        *,
        scalar: bool = False,
        temperature: float | None = None,
        dropout: bool = True,
        flex: bool = False,
        compiled: bool = False,
        aux_loss_weight: float = 0.0,
        device: torch.device | None = None,
        teacher: TeacherHead | None = None,
        vision: Vision | None = None,
    ) -> None:
        """With RL's sampling `temperature`, entropies are measured too.

        `flex` and `compiled` are for GPUs: FlexAttention, and torch.compile on whole layers and the head's softmax.
        """
        super().__init__()
        self.model, self.capabilities, self.scalar = model, capabilities, scalar
        self.temperature, self.dropout, self.teacher = temperature, dropout, teacher
        self.device, self.vision = device or model.device, vision
        self.flex = Flex(self.device, shape_of(model.config).window, probe_flex) if flex else None
        rows = part_rows(self.device, shape_of(model.config).vocabulary)
        self.softmax = CompiledSoftmax(rows) if compiled else None
        self.compiled_code = [self.softmax.compiled] if self.softmax else []  # without it, a pass needs more memory
        if compiled and capabilities.compiles:
            self.compiled_code.append(compile_layers(model))
        self.balance = (
            Balance(model, aux_loss_weight, compiled=compiled and capabilities.compiles) if aux_loss_weight else None
        )
        self.stages: Stages | None = None
        self.split = TokenSplit()
        self.vocabulary: VocabularySplit | None = None
        self.sharded = self.replays_routing = False
        self.keeps_gradients = self.keeps_weights = False  # whether FSDP leaves them whole between micro-batches

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.dropout)

    def forward(self, micro: MicroBatch) -> Output:
        if micro.routing is None:
            return self._forward(micro)
        with routed(Routing(self._tensor(micro.routing[self.split.own(np.arange(len(micro.routing)))]))):
            return self._forward(micro)

    def _forward(self, micro: MicroBatch) -> Output:
        if micro.chunk.ahead or not torch.is_grad_enabled():
            with torch.no_grad():
                return self._forward_only(micro)
        watching: Any = self.balance.watching() if self.balance else nullcontext()
        with watching as logits:
            output = self._with_gradients(micro)
        if self.balance:
            users = self._tensor(self.split.own(micro.chunk.forest.users[micro.chunk.start : micro.chunk.stop]))
            output.aux_loss = self.balance.loss(logits, users)
        if self.vision and output.loss is not None:
            # The tower has a gradient also without an image, so that it does not matter which rank got them.
            towers = tower_weights(self.model)
            trained = (weight for weight in self.model.parameters() if weight in towers and weight.requires_grad)
            output.loss = output.loss + sum(weight.flatten()[:0].sum() for weight in trained)
        return output

    def _with_gradients(self, micro: MicroBatch) -> Output:
        chunk, carried, objective = micro.chunk, micro.carried, micro.objective
        assert objective is not None
        attention = self._attention(micro)
        if not self.has_head(micro.stage):
            return Output(outputs=self._row(micro, attention))
        output = Output()
        pending: list[tuple[Tensor, Tensor]] = []  # a tensor, and the leaf that stood in for it in the later chunks
        if objective.unit == "token" and self.capabilities.head and not (self.scalar or self.split.group):
            hidden = self._hidden(micro, attention)
            output = self._fused_loss(micro, hidden, objective) if len(hidden) else Output(hidden.sum().float())
        else:
            values, entropy = self._values(micro, attention)
            if objective.unit == "token" or chunk.last:
                output = self._loss(micro, values, entropy)
            else:
                guests = chunk.forest.reads_between(chunk.start, max(chunk.guests, chunk.start))
                count = guests.stop - guests.start
                if count:
                    scores = self._scores(micro, guests, values[:count], None if entropy is None else entropy[:count])
                    output = Output(*objective.loss(scores, micro.batch))
                pending.append((values[count:], carried.values.pop()))
        if not chunk.last:
            for layer, leaves in carried.keys_values.pop().items():
                pending += zip(attention.made.pop(layer), leaves, strict=True)
        pending = [(tensor, leaf) for tensor, leaf in pending if tensor.requires_grad and leaf.grad is not None]
        if pending:
            output.loss = inject(output.loss, [tensor for tensor, _ in pending], [leaf.grad for _, leaf in pending])
        return output

    def _attention(self, micro: MicroBatch) -> ForestAttention:
        lookahead = self.vision.lookahead(micro.chunk.forest.tokens) if self.vision else None
        return ForestAttention(micro.chunk, micro.carried.keys_values, flex=self.flex, lookahead=lookahead)

    def is_stochastic(self) -> bool:
        """Whether a pass may draw random numbers (dropout), so that only one of the same shape can repeat it."""
        settings = self.model.config.get_text_config().to_dict()
        rates = [rate for name, rate in settings.items() if "drop" in name or "jitter" in name]
        rates += [module.p for module in self.modules() if isinstance(module, nn.Dropout)]
        return self.dropout and any(isinstance(rate, float) and rate > 0 for rate in rates)

    def has_head(self, stage: int) -> bool:
        return self.stages is None or stage == self.stages.count - 1

    def _forward_only(self, micro: MicroBatch) -> Output:
        chunk, carried, objective = micro.chunk, micro.carried, micro.objective
        if chunk.ahead or not chunk.last:
            per_token = objective is None or objective.unit == "token"
            return self._run_ahead(micro, coupled=not (chunk.ahead and per_token))
        attention = self._attention(micro)
        if not self.has_head(micro.stage):
            return Output(outputs=self._row(micro, attention))
        values, entropy = self._values(micro, attention)
        carried.keys_values.clear()
        return self._loss(micro, values, entropy)

    def _run_ahead(self, micro: MicroBatch, *, coupled: bool) -> Output:
        """Run a chunk without gradients, and carry its keys and values, and if `coupled` its outputs, to later ones."""
        carried = micro.carried
        attention = self._attention(micro)
        if coupled:
            values, entropy = self._values(micro, attention)
            carried.values.append(values.requires_grad_())
            carried.entropies.append(entropy)
        else:
            self._hidden(micro, attention)
        carried.keys_values.append({layer: tuple(map(_leaf, made)) for layer, made in attention.made.items()})
        return Output()

    def _loss(self, micro: MicroBatch, values: Tensor, entropy: Tensor | None) -> Output:
        """The loss on this chunk's values, and on those that the earlier chunks left."""
        chunk, carried = micro.chunk, micro.carried
        reads = chunk.forest.reads_between(chunk.guests if carried.values else chunk.start, chunk.stop)
        if reads.start == reads.stop:
            return Output(loss=values.sum())
        if entropy is not None:
            entropy = torch.cat([*carried.entropies, entropy])  # type: ignore[list-item]
        scores = self._scores(micro, reads, torch.cat([*carried.values, values]), entropy)
        if micro.objective is None:
            queued = self.device.type == "cuda"  # the engine waits for the device after the last micro-batch
            tensors: dict[str, Any] = {
                key: t.to("cpu", non_blocking=queued) for key, t in vars(scores).items() if isinstance(t, Tensor)
            }
            return Output(outputs=replace(scores, **tensors))
        return Output(*micro.objective.loss(scores, micro.batch))

    def _fused_loss(self, micro: MicroBatch, hidden: Tensor, objective: Objective) -> Output:
        chunk = micro.chunk
        reads = chunk.forest.reads_between(chunk.start, chunk.stop)
        metrics: dict[str, Any] = defaultdict(float)

        def row_loss(rows: slice, logprobs: Tensor, entropy: Tensor | None) -> Tensor:
            part = slice(reads.start + rows.start, reads.start + rows.stop)
            loss, measured = objective.loss(self._scores(micro, part, logprobs, entropy), micro.batch)
            for name, value in measured.items():
                metrics[name] += torch.as_tensor(value).detach()
            return loss

        return Output(self._head(micro).loss(hidden, self._tensor(chunk.forest.targets[reads]), row_loss), metrics)

    def _values(self, micro: MicroBatch, attention: ForestAttention) -> tuple[Tensor, Tensor | None]:
        """The outputs at all the chunk's scored tokens, and their entropies."""
        values, entropy = self._own_values(micro, attention)
        places = self._places(micro.chunk)
        return self.split.joined(values, places), None if entropy is None else self.split.joined(entropy, places)

    def _places(self, chunk: Chunk) -> Ints:
        """Where in the chunk an output is wanted."""
        return chunk.forest.reads[chunk.forest.reads_between(chunk.start, chunk.stop)] - chunk.start

    def _own_reads(self, chunk: Chunk) -> Ints:
        """Which of the forest's outputs this rank computes in this chunk."""
        return chunk.forest.reads_between(chunk.start, chunk.stop).start + self.split.mine(self._places(chunk))

    def _own_values(self, micro: MicroBatch, attention: ForestAttention) -> tuple[Tensor, Tensor | None]:
        chunk = micro.chunk
        if not (self.capabilities.head or self.scalar or micro.hidden):
            return self._by_stock_head(micro, attention)
        hidden = self._hidden(micro, attention)
        if micro.hidden:
            return _in_run_precision(hidden), None
        if self.scalar:
            return self.model.score(hidden)[:, 0].float(), None
        if not len(hidden):
            nothing = hidden.sum(-1).float()
            entropy = None if self.temperature is None else nothing.detach()
            return with_column(nothing, nothing) if micro.from_logits else nothing, entropy
        targets = chunk.forest.targets[self._own_reads(chunk)]
        return self._head(micro).logprobs(hidden, self._tensor(targets))

    def _hidden(self, micro: MicroBatch, attention: ForestAttention) -> Tensor:
        """The hidden states at the positions that predict a scored token: [reads, width]."""
        if not self.capabilities.packing:
            return self._fallback(micro, self._stock_hidden)
        reads = self._inputs(micro)[2]
        hidden = self._row(micro, attention).index_select(0, reads)
        if self.sharded and not len(reads) and not self.scalar:
            # Ranks that sum their gradients must have gradients for the same weights.
            head = self.model.get_output_embeddings().parameters()
            hidden = hidden + sum((w.to_local() if self.vocabulary else w).flatten()[0] for w in head)
        return hidden

    def _inputs(self, micro: MicroBatch) -> list[Tensor]:
        """This rank's tokens and their positions, and the places among them whose outputs are wanted."""
        chunk, forest = micro.chunk, micro.chunk.forest
        parts = [self.split.own(each[chunk.start : chunk.stop]) for each in (forest.tokens, forest.positions)]
        parts.append((forest.reads[self._own_reads(chunk)] - chunk.start) // self.split.ranks)
        return list(self._tensor(np.concatenate(parts)).split([len(part) for part in parts]))

    def _row(self, micro: MicroBatch, attention: ForestAttention) -> Tensor:
        tokens, positions, _ = self._inputs(micro)
        attend = self.split.attention(attention, micro.chunk.stop - micro.chunk.start)
        fallbacks.ran(PACKING)
        if self.stages is None:
            with adding_rows(self.model):
                return hidden_states(self.model, tokens, positions, attend, self._image_inputs(micro.chunk))
        return self.stages.run(micro.stage, micro.incoming, tokens, positions, attend)

    def _image_inputs(self, chunk: Chunk) -> dict[str, Any] | None:
        forest, own = chunk.forest, slice(chunk.start, chunk.stop)
        if self.vision is None or forest.tokens.min() >= 0:
            return None
        inputs = self.vision.inputs(forest.tokens[own])
        if self.vision.has_axes:
            positions = self.vision.positions(forest.tokens, forest.positions, forest.until)
            inputs["position_ids"] = self._tensor(np.ascontiguousarray(positions[:, None, own]))
        return inputs

    def _fallback(self, micro: MicroBatch, forward: Callable[[Inputs, Ints], tuple[Tensor, Any]]) -> Tensor:
        outputs = list(stock_passes(micro.chunk.forest, self._stock_inputs, forward))
        zeros = np.zeros(2, np.int64)
        filler = {"input_ids": self._tensor(zeros)[None], "use_cache": False}
        return torch.cat(outputs + [forward(filler, zeros[:0])[0] for _ in range(micro.passes - len(outputs))])

    def _stock_inputs(self, tokens: Ints) -> Inputs:
        return self.vision.stock_inputs(tokens) if self.vision else {"input_ids": self._tensor(tokens)[None]}

    def _stock_hidden(self, inputs: Inputs, places: Ints) -> tuple[Tensor, Any]:
        pictures = self.vision and inputs.keys() - {"input_ids", "use_cache"}
        hidden, result = stock_hidden_states(self.model, inputs, towers=bool(pictures))
        return hidden[self._tensor(places)], result

    def _by_stock_head(self, micro: MicroBatch, attention: ForestAttention) -> tuple[Tensor, Tensor | None]:
        """Log-probs and entropies from the model's own logits, where it changes them in a way that `Head` does not."""
        chunk, forest = micro.chunk, micro.chunk.forest
        reads = forest.reads_between(chunk.start, chunk.stop)
        if self.capabilities.packing:
            tokens, positions, _ = self._inputs(micro)
            with our_operations(self.model, Pass(attention, positions)):
                inputs = {"input_ids": tokens[None], "position_ids": positions[None], "treadle_attend": attention}
                logits, _ = self._stock_logits({**inputs, "use_cache": False}, self._places(chunk))
        else:
            logits = self._fallback(micro, self._stock_logits)
        targets = self._tensor(forest.targets[reads, None])
        chosen, entropy = plain_logprobs(logits, targets, self.temperature or 1.0, self.temperature is not None)
        return with_column(chosen, self._from_logits(micro, reads, logits)) if micro.from_logits else chosen, entropy

    def _stock_logits(self, inputs: Inputs, places: Ints) -> tuple[Tensor, Any]:
        where = self._tensor(places)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            return (result := self.model(**inputs, logits_to_keep=where)).logits[0].float(), result
        return (result := self.model(**inputs)).logits[0, where].float(), result

    def _head(self, micro: MicroBatch) -> Head:
        def from_logits(rows: slice, logits: Tensor) -> Tensor:
            return self._from_logits(micro, self._own_reads(micro.chunk)[rows], logits)

        linear, cap = self.model.get_output_embeddings(), shape_of(self.model.config).logit_cap
        settings = (self.temperature or 1.0, self.temperature is not None, self.softmax)
        head = Head(linear, cap, *settings, from_logits=micro.from_logits and from_logits)
        return head.on_rank(self.vocabulary) if self.vocabulary else head

    def _from_logits(self, micro: MicroBatch, reads: slice | Ints, logits: Tensor) -> Tensor:
        assert micro.from_logits
        with torch.autocast(autocast_kind(logits), enabled=False):
            index = self._tensor(micro.chunk.forest.index[reads])
            return micro.from_logits(logits, self.teacher and self.teacher(micro.batch.columns[TEACHER][index]))

    def _scores(self, micro: MicroBatch, reads: slice, values: Tensor, entropy: Tensor | None) -> Scores:
        forest = micro.chunk.forest
        values, from_logits = values.unbind(1) if micro.from_logits else (values, None)
        targets, index, samples = (self._tensor(a[reads]) for a in (forest.targets, forest.index, forest.samples))
        return Scores(values, targets, index, samples, entropy, from_logits, forest.samples[reads])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)


def _in_run_precision(hidden: Tensor) -> Tensor:
    kind = autocast_kind(hidden)
    return hidden.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else hidden


def _leaf(tensor: Tensor) -> Tensor:
    # A copy, because keys may be a view of a larger projection that need not stay alive.
    return tensor.clone().requires_grad_()
