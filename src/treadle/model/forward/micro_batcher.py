"""Cuts a language task's global batch into micro-batches, and gives the engine the forward step for each."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from treadle.batching import routes
from treadle.batching.balance import Cost, in_step, largest_first, shares
from treadle.batching.forest import Path
from treadle.batching.planner import Chunk, paths_of, plan
from treadle.data.images.keys import images_in
from treadle.data.sample import Example
from treadle.distributed.mesh import Mesh
from treadle.engine.engine import Engine
from treadle.engine.hardware import upload
from treadle.engine.output import Output
from treadle.engine.randomness import RandomState
from treadle.errors import require
from treadle.model.backbone import body_of
from treadle.model.forward.logprob_model import CarriedState, LogProbModel, MicroBatch
from treadle.model.objective import Objective, Scores, TokenBatch, Unit
from treadle.model.quantized import QuantizedLinear
from treadle.model.shape import shape_of

logger = logging.getLogger(__name__)

_SMALLEST_BUDGET = 16
_PIPELINE_FILL = 4  # micro-batches wanted for each pipeline rank
_WORTH_A_PASS = 128  # tokens


@dataclass(frozen=True)
class ObjectiveBatch:
    """A batch as the engine gets it: the objective for each model that should see it, or None for its bare scores."""

    batch: TokenBatch
    objectives: Mapping[str, Objective | None]
    counted: bool = True  # whether to add the computed tokens and operations to the metrics
    hidden: bool = False  # with no objective: whether the scores are the hidden states before the output head
    from_logits: Callable[[Tensor, Tensor | None], Tensor] | None = None  # with no objective: in place of its method


@dataclass(frozen=True)
class _Scheduled:
    model: str
    inputs: MicroBatch
    boundary: tuple[int, ...]
    dropout_states: list[RandomState]  # one for each chunk that ran ahead
    counts: dict[str, float]
    final: bool  # whether it is the model's last in the batch

    def at(self, stage: int, incoming: Tensor | None) -> "_Scheduled":
        inputs = copy.copy(self.inputs)
        inputs.stage, inputs.incoming = stage, incoming
        return replace(self, inputs=inputs)


class _FillerObjective:
    """A loss of zero, for the filler micro-batches that keep sharded ranks in step."""

    unit: Unit = "token"

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return scores.values.sum() * 0, {}


class MicroBatcher:
    """Splits batches for some named log-prob models, by a token budget that falls when memory runs out."""

    def __init__(
        self,
        models: Mapping[str, LogProbModel],
        budget: int,
        *,
        shift: int = 1,
        mesh: Mesh | None = None,
        uncompiled_budget: Callable[[], int] | None = None,
    ) -> None:
        """With `shift` 0, a scored token is read at its own position, as a reward model's last token is.

        `uncompiled_budget` gives the tokens that fit if a model has to give up its compiled code.
        """
        self._uncompiled_budget = uncompiled_budget
        self._compiled = {f"{name}: {code.path}": code for name, each in models.items() for code in each.compiled_code}
        self.given_up: dict[str, str] = {}  # the compiled code that no rank uses any more, with the reasons
        self.models, self.budget, self.shift, self._mesh = models, budget, shift, mesh or Mesh()
        self._vocabularies = {name: len(each.model.get_input_embeddings().weight) for name, each in models.items()}
        self._mixes = {name: not module.is_stochastic() for name, module in models.items()}
        self._costs = {name: _cost(module) for name, module in models.items()}

    def split(self, request: ObjectiveBatch) -> list[_Scheduled]:
        """This rank's micro-batches."""
        self.share_fallbacks()
        paths = paths_of(request.batch.samples, shift=self.shift)
        largest = max((sample.tokens.max() for sample in request.batch.samples), default=0)
        vocabulary = min(self._vocabularies[name] for name in request.objectives)
        require(
            largest < vocabulary,
            f"The data has token id {largest}, and the model only {vocabulary} tokens. Use its own tokenizer.",
        )
        micro_batches, layout = [], self._mesh.layout
        for name, objective in request.objectives.items():
            module = self.models[name]
            columns = {key: upload(column, module.device) for key, column in request.batch.columns.items()}
            batch = replace(request.batch, columns=columns)
            if module.balance and torch.is_grad_enabled():
                module.balance.begin(sum(len(path.tokens) for path in paths))
            units = [[path] for path in paths]
            if objective is not None and objective.unit == "example":
                rest = iter(paths)
                units = [list(islice(rest, len(example.samples))) for example in batch.examples]
            chunks = self._plan(units, name)
            if module.vision and module.vision.packs:
                rows = (chunk.forest.tokens[chunk.start : chunk.stop] for chunk in chunks)
                module.vision.images.expect(key for row in rows for key in images_in(row))
            tables = routes.agreed(batch.samples, paths) if module.replays_routing else None
            shared = {chunk.forest: (CarriedState(), list[RandomState]()) for chunk in chunks}
            width = shape_of(module.model.config).width
            for chunk, passes in zip(chunks, self._passes(chunks, name), strict=True):
                counts = {"flops": _flops(self._costs[name], chunk)} if request.counted else {}
                if request.counted and name == next(iter(request.objectives)):  # of one model, as `tokens` is
                    counts |= _token_counts(chunk)
                    filler = int(chunk.filler) + -(chunk.stop - chunk.start) % layout.cp
                    counts |= {"filler_tokens": filler} if layout.shards > 1 else {}
                carried, states = shared[chunk.forest]
                inputs = MicroBatch(chunk, carried, batch, _FillerObjective() if chunk.filler else objective)
                inputs.routing = routes.of_chunk(tables, chunk) if tables and not chunk.filler else None
                inputs.hidden, inputs.passes = request.hidden, passes
                inputs.from_logits = inputs.from_logits or request.from_logits
                boundary = (1, -((chunk.start - chunk.stop) // layout.cp), width)
                micro_batches.append(_Scheduled(name, inputs, boundary, states, counts, chunk is chunks[-1]))
        return micro_batches

    def share_fallbacks(self) -> None:
        """Give up on every rank the compiled code that any rank has given up. All ranks must call this together."""
        if not self._compiled:
            return
        ranks = self._mesh.ranks
        for failures in ranks.gather({key: code.failure for key, code in self._compiled.items() if code.failure}):
            self.give_up(failures)
        if self.given_up and self._uncompiled_budget:
            fitting = ranks.decide(self._uncompiled_budget)
            self._uncompiled_budget = None
            if fitting < self.budget:
                self.budget = fitting
                logger.info("Uncompiled layers need more memory, so micro-batches now have %d tokens.", fitting)

    def give_up(self, failures: Mapping[str, str]) -> None:
        """Stop using the compiled code that these entries of `given_up` name."""
        for key, reason in failures.items():
            if key in self._compiled and key not in self.given_up:
                self.given_up[key] = reason
                self._compiled[key].give_up(reason)

    def _plan(self, units: list[list[Path]], name: str) -> list[Chunk]:
        mesh, layout, can = self._mesh, self._mesh.layout, self.models[name].capabilities
        own = shares(units, mesh.shares, self._costs[name])[mesh.share]
        cut = can.chunks and layout.pp == 1
        planned = partial(
            plan, own, self.budget, gradients=torch.is_grad_enabled(), grain=can.grain, cut=cut, mix=self._mixes[name]
        )
        tokens = sum(len(path.tokens) for unit in own for path in unit)
        chunks = planned(spread=min(_PIPELINE_FILL * layout.pp, tokens // _WORTH_A_PASS) if layout.pp > 1 else 1)
        if layout.dp == 1:
            return chunks
        chunks = largest_first(planned(spread=max(self._peers(sum(not chunk.ahead for chunk in chunks)))))
        return in_step(chunks, self._peers([chunk.ahead for chunk in chunks]))

    def _passes(self, chunks: list[Chunk], name: str) -> list[int]:
        """Each pass of the fallback gathers the layers anew, so ranks that share them must make as many passes."""
        if self.models[name].capabilities.packing or self._mesh.layout.dp == 1:
            return [0] * len(chunks)
        return list(map(max, *self._peers([len(chunk.forest.segments()) for chunk in chunks])))

    def _peers(self, value: Any) -> list[Any]:
        """The values of the ranks that share this one's shards."""
        mesh = self._mesh
        return [each for replica, each in mesh.ranks.gather((mesh.replica, value)) if replica == mesh.replica]

    def forward(self, modules: Mapping[str, nn.Module], micro: _Scheduled) -> Output:
        chunk, module = micro.inputs.chunk, self.models[micro.model]
        fsdp: Any = module
        if module.keeps_gradients and torch.is_grad_enabled():
            fsdp.set_requires_gradient_sync(micro.final)
        if module.keeps_weights and torch.is_grad_enabled():
            fsdp.set_reshard_after_backward(micro.final)
        if chunk.ahead:
            micro.dropout_states.append(RandomState(module.device))
        again = micro.dropout_states and not (chunk.ahead or chunk.last)
        with micro.dropout_states.pop().replayed() if again else nullcontext():  # the dropout that it ran ahead with
            output = modules[micro.model](micro.inputs)
        if module.has_head(micro.inputs.stage):
            output.metrics = {**output.metrics, **micro.counts}
        return output

    def shrink(self) -> str | None:
        if self.budget <= _SMALLEST_BUDGET:
            return None
        self.budget = max(self.budget // 2, _SMALLEST_BUDGET)
        return f"micro-batches of {self.budget} tokens"


def read_scores(engine: Engine, model: str, examples: Sequence[Example], *, hidden: bool = False) -> Tensor:
    """One model's log-probs, values or `hidden` states at every scored token, in the batch's order, on the CPU."""
    wrapper: Any = engine.models[model]
    batch, width = TokenBatch.of(examples), shape_of(wrapper.model.config).width
    values = torch.zeros(batch.token_count, width, dtype=engine.dtype) if hidden else torch.zeros(batch.token_count)
    with engine.evaluating():
        for scores in engine.run(ObjectiveBatch(batch, {model: None}, False, hidden), forward_only=True).outputs:
            values[scores.index] = scores.values
    return values


def _token_counts(chunk: Chunk) -> dict[str, float]:
    size, forest = chunk.stop - chunk.start, chunk.forest
    own = not chunk.filler
    shared = int(forest.users.sum()) - len(forest) if own and chunk.last else 0
    return {"computed_tokens": size, "recomputed_tokens": size * (own and chunk.ahead), "shared_tokens": shared}


def _cost(module: LogProbModel) -> Cost:
    model, shape = module.model, shape_of(module.model.config)

    def cost(weight: Tensor) -> float:
        active = (shape.experts_per_token or len(weight)) / len(weight) if weight.ndim == 3 else 1
        return (6 if weight.requires_grad else 4) * weight.numel() * active

    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    body = sum(cost(weight) for weight in body_of(model).parameters() if weight.ndim > 1 and weight not in tables)
    packed = (part for part in model.modules() if isinstance(part, QuantizedLinear))
    body += sum(4 * (part.in_features * part.out_features - part.codes.numel()) for part in packed)
    head = sum(map(cost, (model.score if module.scalar else model.get_output_embeddings()).parameters()))
    return Cost(body, head, 12 * shape.heads * shape.head_size * shape.layers)


def _flops(cost: Cost, chunk: Chunk) -> float:
    """A chunk's floating-point operations. Recomputation, for chunks or activation checkpointing, does not count."""
    if chunk.ahead or chunk.filler:
        return 0.0
    reads = chunk.forest.reads_between(chunk.start, chunk.stop)
    depths = chunk.forest.positions[chunk.start : chunk.stop] + 1
    return float(cost.body * len(depths) + cost.head * (reads.stop - reads.start) + cost.attention * depths.sum())
