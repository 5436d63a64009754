"""Cuts a language task's global batch into micro-batches, and gives the engine the forward step for each."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from treadle.batching import routes
from treadle.batching.balance import add_fillers, largest_first, split_among_ranks
from treadle.batching.forest import Path
from treadle.batching.planner import Chunk, paths_of, plan
from treadle.batching.rotation_switch import split_at_switch
from treadle.data.images.keys import images_in
from treadle.data.sample import Example
from treadle.distributed.mesh import Mesh
from treadle.engine.engine import Engine
from treadle.engine.hardware import upload
from treadle.engine.output import Output
from treadle.engine.randomness import RandomState
from treadle.errors import require
from treadle.model.compiler import Compiled
from treadle.model.forward.cost import cost_of, flops_of_chunk
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batch import CarriedState, FromLogits, MicroBatch
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.scalar_head import labels_of
from treadle.model.objective import Objective, Scores, TokenBatch, Unit
from treadle.model.shape import shape_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SMALLEST_BUDGET = 16
MICRO_BATCHES_PER_STAGE = 4  # A pipeline wants this many for each of its ranks, to keep them busy.
_TOKENS_WORTH_A_PASS = 128


@dataclass(frozen=True)
class ObjectiveBatch:
    """A batch as the engine gets it, with the objective for each model that should see it.

    A model whose objective is None gives its bare `Scores`.
    """

    batch: TokenBatch
    objectives: Mapping[str, Objective | None]
    counted: bool = True  # whether the computed tokens and operations are added to the metrics
    # These two apply to a model with no objective.
    hidden: bool = False  # whether its scores are the hidden states before the output head
    from_logits: FromLogits | None = None


@dataclass(frozen=True)
class ScheduledMicroBatch:
    """A micro-batch as the engine's schedule handles it."""

    model: str
    inputs: MicroBatch
    boundary: tuple[int, ...]  # the shape of the hidden states that pass between pipeline stages
    dropout_states: list[RandomState]  # the state before each prefill of the forest; its chunks share the list
    counts: dict[str, float]  # its share of the metrics that count tokens and operations
    final: bool  # whether it is the model's last in the batch

    def at(self, stage: int, incoming: Tensor | None) -> "ScheduledMicroBatch":
        """Return this micro-batch for one pipeline stage, with the hidden states from the stage before it."""
        return replace(self, inputs=self.inputs.at_stage(stage, incoming))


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
        """The models must still be whole. With a `shift` of 0, a scored token is read at its own position, as a reward
        model's last token is. `uncompiled_budget` gives the tokens that fit if a model gives up its compiled code.
        """
        self.models = models
        self.budget = budget
        self.shift = shift
        self.given_up: dict[str, str] = {}  # the compiled code that no rank uses any more, with the reasons
        self._mesh = mesh or Mesh()
        self._uncompiled_budget = uncompiled_budget
        self._costs = {name: cost_of(module.model) for name, module in models.items()}
        self._vocabulary_sizes: dict[str, int] = {}
        self._compiled: dict[str, Compiled] = {}
        for name, module in models.items():
            self._vocabulary_sizes[name] = len(module.model.get_input_embeddings().weight)
            for code in module.paths.compiled_code:
                self._compiled[f"{name}: {code.path}"] = code

    def split(self, request: ObjectiveBatch) -> list[ScheduledMicroBatch]:
        """Return this rank's micro-batches, for one model after another. All ranks must call this together."""
        self.share_fallbacks()
        self._require_known_tokens(request)
        token_paths = paths_of(request.batch.samples, shift=self.shift)
        micro_batches = []
        for name in request.objectives:
            micro_batches += self._split_for_model(request, name, token_paths)
        return micro_batches

    def forward(self, modules: Mapping[str, nn.Module], micro: ScheduledMicroBatch) -> Output:
        """Run one micro-batch. This is the engine's forward step."""
        module = self.models[micro.model]
        placement = module.paths.placement
        if placement.keeps_gradients and torch.is_grad_enabled():
            cast(FSDPModule, module).set_requires_gradient_sync(micro.final)
        if placement.keeps_weights and torch.is_grad_enabled():
            cast(FSDPModule, module).set_reshard_after_backward(micro.final)
        with _repeating_dropout(micro, module.device):
            output = modules[micro.model](micro.inputs)
        if placement.has_head(micro.inputs.stage):
            output.metrics = {**output.metrics, **micro.counts}
        return output

    def shrink(self) -> str | None:
        """Halve the token budget, and describe the new one. Return None if it cannot fall any further."""
        if self.budget <= _SMALLEST_BUDGET:
            return None
        self.budget = max(self.budget // 2, _SMALLEST_BUDGET)
        return f"micro-batches of {self.budget} tokens"

    def share_fallbacks(self) -> None:
        """Give up on every rank the compiled code that any rank has given up. All ranks must call this together."""
        if not self._compiled:
            return
        ranks = self._mesh.ranks
        own_failures = {key: code.failure for key, code in self._compiled.items() if code.failure}
        for failures in ranks.gather(own_failures):
            self.give_up(failures)
        if self.given_up and self._uncompiled_budget:
            fitting = ranks.run_on_first(self._uncompiled_budget)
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

    def _require_known_tokens(self, request: ObjectiveBatch) -> None:
        largest = max((sample.tokens.max() for sample in request.batch.samples), default=0)
        size = min(self._vocabulary_sizes[name] for name in request.objectives)
        require(
            largest < size, f"The data has token id {largest}, and the model only {size} tokens. Use its own tokenizer."
        )

    def _split_for_model(
        self, request: ObjectiveBatch, name: str, token_paths: list[Path]
    ) -> list[ScheduledMicroBatch]:
        module = self.models[name]
        objective = request.objectives[name]
        columns = {key: upload(column, module.device) for key, column in request.batch.columns.items()}
        batch = replace(request.batch, columns=columns)
        if batch.weights is not None:
            require(  # Only a stream gets this far, since its later rows cannot be checked before training.
                objective is None or getattr(objective, "weighted", False),
                "The data has loss weights, which the objective does not apply. Name them in --data.ignore_columns.",
            )
            batch = replace(batch, weights=upload(batch.weights, module.device))
        units = _units(token_paths, batch, objective)
        switch = shape_of(module.model.config).rotation_switch
        if switch and module.temperature is not None:  # In RL, each token is scored as it was sampled.
            units = [split_at_switch(unit, switch) for unit in units]
        if module.balance and torch.is_grad_enabled():
            module.balance.begin(sum(len(path.tokens) for path in chain.from_iterable(units)))

        chunks = self._plan(units, name)
        vision = module.paths.vision
        if vision and vision.packs:
            vision.expect(_image_keys(chunks))
        routing_tables = None
        if module.paths.replays_routing:
            routing_tables = routes.consistent_tables(batch.samples, token_paths)

        carried = {chunk.forest: CarriedState() for chunk in chunks}
        dropout_states: dict[object, list[RandomState]] = {chunk.forest: [] for chunk in chunks}
        width = shape_of(module.model.config).width
        gives_logprobs = not request.hidden and not has_scalar_head(module.model)
        micro_batches = []
        for chunk, stock_passes in zip(chunks, self._stock_passes(chunks, name), strict=True):
            routing = None
            if routing_tables and not chunk.filler:
                routing = routes.table_of_chunk(routing_tables, chunk)
            allowed = None
            if gives_logprobs and not chunk.filler:
                allowed = batch.allowed
            inputs = MicroBatch(
                chunk,
                carried[chunk.forest],
                batch,
                _FillerObjective() if chunk.filler else objective,
                from_logits=request.from_logits,
                wants_hidden=request.hidden,
                stock_passes=stock_passes,
                routing=routing,
                allowed=allowed,
            )
            scheduled = ScheduledMicroBatch(
                model=name,
                inputs=inputs,
                boundary=(1, math.ceil(chunk.size / self._mesh.layout.cp), width),
                dropout_states=dropout_states[chunk.forest],
                counts=self._counts(request, name, inputs),
                final=chunk is chunks[-1],
            )
            micro_batches.append(scheduled)
        return micro_batches

    def _plan(self, units: list[list[Path]], name: str) -> list[Chunk]:
        """Return the chunks of this rank's share of the units, in step with the ranks that share its shards."""
        mesh = self._mesh
        capabilities = self.models[name].capabilities
        own_units = split_among_ranks(units, mesh.data_ranks, self._costs[name])[mesh.data_rank]
        plan_own = partial(
            plan,
            own_units,
            self.budget,
            gradients=torch.is_grad_enabled(),
            prefix_block_size=capabilities.prefix_block_size,
            cut=capabilities.chunks and mesh.layout.pp == 1,
        )
        chunks = plan_own(min_micro_batches=self._micro_batches_for_pipeline(own_units))
        if mesh.layout.dp == 1:
            return chunks

        # A rank with fewer micro-batches than the others spreads its samples over as many, before it adds fillers.
        own_count = len([chunk for chunk in chunks if not chunk.prefill])
        chunks = largest_first(plan_own(min_micro_batches=max(self._from_peers(own_count))))
        return add_fillers(chunks, self._from_peers([chunk.prefill for chunk in chunks]))

    def _micro_batches_for_pipeline(self, units: Sequence[Sequence[Path]]) -> int:
        """Return how many micro-batches the units should fill, even if they would fit into fewer."""
        stages = self._mesh.layout.pp
        if stages == 1:
            return 1
        tokens = 0
        for unit in units:
            tokens += sum(len(path.tokens) for path in unit)
        return min(MICRO_BATCHES_PER_STAGE * stages, tokens // _TOKENS_WORTH_A_PASS)

    def _stock_passes(self, chunks: list[Chunk], name: str) -> list[int]:
        """Return how many passes each chunk must make on the stock path.

        Each pass gathers the layers anew, so ranks that share their shards must make equally many.
        """
        if self.models[name].capabilities.packing or self._mesh.layout.dp == 1:
            return [0] * len(chunks)
        own_counts = [len(chunk.forest.segments()) for chunk in chunks]
        return [max(counts) for counts in zip(*self._from_peers(own_counts), strict=True)]

    def _from_peers(self, value: T) -> list[T]:
        """Return this value from each of the ranks that share this one's shards."""
        mesh = self._mesh
        gathered = mesh.ranks.gather((mesh.replica, value))
        return [their_value for replica, their_value in gathered if replica == mesh.replica]

    def _counts(self, request: ObjectiveBatch, name: str, micro: MicroBatch) -> dict[str, float]:
        if not request.counted:
            return {}
        chunk = micro.chunk
        counts = {"flops": flops_of_chunk(self._costs[name], micro.computed_chunk)}
        if name != next(iter(request.objectives)):  # Tokens are counted for one model only, as the batch's are.
            return counts

        counts |= {"computed_tokens": chunk.size, "recomputed_tokens": 0, "shared_tokens": 0}
        if chunk.prefill and not chunk.filler:
            counts["recomputed_tokens"] = chunk.size
        if chunk.last and not chunk.filler:
            counts["shared_tokens"] = int(chunk.forest.sample_counts.sum()) - len(chunk.forest)
        layout = self._mesh.layout
        if layout.shards > 1:
            counts["filler_tokens"] = -chunk.size % layout.cp  # Context parallelism pads the row.
            if chunk.filler:
                counts["filler_tokens"] += 1
        return counts


def read_scores(engine: Engine, model: str, examples: Sequence[Example], *, hidden: bool = False) -> Tensor:
    """Return one model's log-probs, values, logits or `hidden` states at every scored token, in order, on the CPU."""
    batch = TokenBatch.of(examples)
    module = cast(LogProbModel, engine.models[model])
    if hidden:
        values = torch.zeros(batch.token_count, shape_of(module.model.config).width, dtype=engine.dtype)
    else:
        values = torch.zeros(batch.token_count, *value_shape(module.model))
    request = ObjectiveBatch(batch, {model: None}, counted=False, hidden=hidden)
    with engine.evaluating():
        for scores in engine.run(request, forward_only=True).outputs:
            values[scores.index] = scores.values
    return values


def value_shape(model: PreTrainedModel) -> tuple[int, ...]:
    """Return the shape of what the model gives for one scored token. Only a classifier gives more than a number."""
    labels = labels_of(model)
    return (len(labels.names),) if labels else ()


def _units(token_paths: list[Path], batch: TokenBatch, objective: Objective | None) -> list[list[Path]]:
    """Group the paths that must stay in one forest, because the loss couples them."""
    if objective is None or objective.unit != "example":
        return [[path] for path in token_paths]
    remaining = iter(token_paths)
    return [list(islice(remaining, len(example.samples))) for example in batch.examples]


def _image_keys(chunks: Sequence[Chunk]) -> list[int]:
    """Return the keys of these chunks' images, in the order in which they will be needed."""
    keys: list[int] = []
    for chunk in chunks:
        keys += images_in(chunk.forest.tokens[chunk.start : chunk.stop])
    return keys


def _repeating_dropout(micro: ScheduledMicroBatch, device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which a chunk's second run has the same dropout as its prefill had."""
    chunk = micro.inputs.chunk
    if chunk.prefill:
        micro.dropout_states.append(RandomState(device))
    elif micro.dropout_states and not chunk.last:
        return micro.dropout_states.pop().replayed()
    return nullcontext()
