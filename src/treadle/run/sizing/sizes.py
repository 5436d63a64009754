"""`Sizes`: what one rank of a run holds and does, counted on weightless models. It gives the default micro-batch."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import psutil
import torch
from torch import nn

from treadle.distributed.layout import Layout
from treadle.errors import InputError
from treadle.model.backbone import POLICY, Model, layers_of
from treadle.model.capabilities import Capabilities
from treadle.model.forward.budget import FEWEST, MOST, activation_bytes, default_budget
from treadle.model.loading.source import ModelSource
from treadle.model.parallel.experts import stacks_of
from treadle.model.parallel.placement import kept_whole
from treadle.model.parallel.stages import stage_bounds
from treadle.model.parallel.tensor_parallel import split_weights
from treadle.model.parallel.vocabulary import tables_to_split
from treadle.model.probing.probe import capabilities_of
from treadle.model.shape import shape_of
from treadle.report.units import gigabytes
from treadle.run.sizing.fake_ranks import held_shares
from treadle.run.sizing.hardware import Hardware, local_ranks
from treadle.run.sizing.weightless import weightless_models
from treadle.tasks.options import LanguageOptions, is_reinforcement
from treadle.tasks.task import Task

logger = logging.getLogger(__name__)

_ACTIVATION_SHARE = 0.9  # of the memory that is left for them, which a default micro-batch takes
KEPT_BY_SAMPLER = 0.2  # of a GPU's memory, at most, while training runs
_MOST_BYTES = 48  # for a parameter of the policy, in any task


@dataclass(frozen=True)
class State:
    """The bytes that a rank holds throughout a step."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer


class Sizes:
    def __init__(
        self, task: Task[LanguageOptions], source: ModelSource, hardware: Hardware, *, compiles: bool = True
    ) -> None:
        """`compiles` is false for a run that has had to give up the compiled code that its options ask for."""
        self._compiles = compiles
        self.task, self.source, self.hardware = task, source, hardware
        self.options, self.layout = task.options, task.context.mesh.layout
        self.dtype = hardware.dtype(self.options.precision)
        self.roles = weightless_models(task, source, self.dtype, cuda=hardware.kind == "cuda")
        self.policy: Model = self.roles[POLICY].model
        self._held: dict[nn.Parameter, float] = {}  # each weight's share on a rank, once it has really been sharded

    def shard_on_fake_ranks(self) -> None:
        """Take `state` from the real sharding code, which is too slow for a search. Without this, shards are even."""
        if self.layout.splits and not torch.distributed.is_initialized():
            self._held = held_shares([role.model for role in self.roles.values()], self.layout, self.dtype)
            vars(self).pop("state", None)

    @cached_property
    def capabilities(self) -> Capabilities:
        can = capabilities_of(self.policy, torch.device("cpu"))
        return can.checkpointed() if self.options.activation_checkpointing else can

    @property
    def trained(self) -> list[str]:
        return [name for name, role in self.roles.items() if any(w.requires_grad for w in role.model.parameters())]

    @cached_property
    def state(self) -> State:
        """With --offload, a GPU holds only the models that train. With --parallel.offload, the host holds all this."""
        moves = getattr(self.options, "offload", False) and self.hardware.kind != "cpu"
        held = {w: rest for name in (moves and self.trained) or self.roles for w, *rest in self._shares(name)}
        optim, weights, gradients, moments = self.options.optim, 0.0, 0.0, 0.0
        for weight, (share, in_layer) in held.items():
            size = weight.nbytes * self._held.get(weight, share / self.layout.shards)
            weights += size
            if weight.requires_grad:
                wide = size * 4 / weight.itemsize  # in float32
                gradients += size if self.layout.sharded else wide
                by_name = {"sgd": int(bool(optim.momentum)), "muon": 1 if in_layer and weight.ndim > 1 else 2}
                moments += wide * (by_name | {"adamw8bit": 0.5}).get(optim.name, 2)
        return State(weights, gradients, moments)

    @property
    def on_device(self) -> State:
        return State() if self.layout.offload and self.hardware.kind != "cpu" else self.state

    @cached_property
    def whole(self) -> tuple[float, float, float]:
        """Before FSDP shards them: the policy's bytes in its largest layer, in all layers, and outside them."""
        shares = list(self._shares(POLICY))
        sizes = {
            w: w.numel() * share * min(w.itemsize, self.dtype.itemsize) for w, share, in_layer in shares if in_layer
        }
        if self.layout.ep > 1:
            sizes |= {w: sizes[w] / self.layout.ep for stack in stacks_of(self.policy) for w in stack.parameters()}
        largest = max((sum(map(sizes.__getitem__, layer.parameters())) for layer in layers_of(self.policy)), default=0)
        outside = sum(weight.nbytes * share for weight, share, in_layer in shares if not in_layer)
        return largest / self._stage_share(self.policy), sum(sizes.values()), outside

    @cached_property
    def kept(self) -> tuple[bool, bool]:
        """Whether the gradients, and the weights, stay whole for a step."""
        memory = self.hardware.memory / (self.layout.size if self.hardware.kind == "cpu" else 1)
        return kept_whole(self.policy, self.layout, memory)

    @property
    def gathered(self) -> float:
        """FSDP's copies: embeddings and head; two layers and the buffer for a third; a layer's gradients, twice."""
        if not self.layout.sharded:
            return 0
        layer, layers, outside = self.whole
        gradients = 0 if self.options.lora.rank else 1 + 4 / self.dtype.itemsize
        return (
            outside
            + layer * (3 + gradients)
            + self.kept[0] * self.state.gradients * self.layout.shards
            + self.kept[1] * layers
        )

    @property
    def token_bytes(self) -> int:
        """The keys and values of one token."""
        shape = shape_of(self.policy.config)
        return 2 * shape.attention_layers * shape.kv_heads * shape.head_size * self.dtype.itemsize

    @property
    def samples_here(self) -> bool:
        """Whether the trainer's own devices generate rollouts."""
        options = self.options
        return is_reinforcement(options) and not (options.rollout.remote or options.rollout.saved)

    def default_budget(self) -> int:
        return suited_budget(self.task, self.source, self.hardware, [role.model for role in self.roles.values()], self)

    def counted_budget(self) -> int:
        """The most tokens in a micro-batch whose counted memory fits a GPU."""
        standing = self.on_device.total + self.gathered
        standing += KEPT_BY_SAMPLER * self.hardware.memory * self.samples_here
        room = _ACTIVATION_SHARE * (self.hardware.usable(self.layout) - standing)
        longest = self.task.longest_sample() if self.task.context.corpus.train else 0

        def needed(tokens: int) -> float:
            carried = 2 * self.token_bytes * max(longest - tokens, 0) / self.layout.tp / self.layout.cp
            return self.activation_bytes(tokens // self.layout.cp) * (1 if self._compiles else 1.25) + carried

        # Memory is all but linear in the tokens, once the head's parts have their full size.
        tokens, low = MOST * self.layout.cp, FEWEST
        if room <= 0:
            return FEWEST
        for _ in range(3):
            if (high := needed(tokens)) <= room or tokens == low:
                break
            share = (room - needed(low)) / max(high - needed(low), 1)
            tokens = max(int(low + share * (tokens - low)) // 64 * 64, low)
        return tokens

    def activation_bytes(self, tokens: int) -> float:
        return tokens * activation_bytes(self.policy, self.dtype, self.options.activation_checkpointing)

    def _shares(self, name: str) -> Iterator[tuple[nn.Parameter, float, bool]]:
        """Each weight, the share that tensor and pipeline parallelism leave the fullest rank, and if a layer has it."""
        model, layout = self.roles[name].model, self.layout
        inside = set(layers_of(model).parameters())
        split = {w for layer in layers_of(model) for w in split_weights(model, layer)} if layout.tp > 1 else set()
        split |= {w for table in tables_to_split(model) for w in table.parameters()}
        table, stage = model.get_input_embeddings().weight, self._stage_share(model)
        for weight in model.parameters():
            if weight in inside:
                yield weight, stage / (layout.tp if weight in split else 1), True
            else:
                yield weight, (layout.pp == 1 or weight is table) / (layout.tp if weight in split else 1), False

    def _stage_share(self, model: Model) -> float:
        if self.layout.pp == 1:
            return 1
        bounds = stage_bounds(model, self.layout.stages)
        layers = [stop - start for start, stop in pairwise(bounds)]
        return max(sum(layers[rank :: self.layout.pp]) for rank in range(self.layout.pp)) / bounds[-1]


def suited_budget(
    task: Task[LanguageOptions],
    source: ModelSource,
    hardware: Hardware,
    models: list[Model],
    sizes: Sizes | None = None,
) -> int:
    """The default tokens in a micro-batch: by a rule of thumb, and on CUDA by the count where memory is the limit."""
    options, memory = task.options, None if hardware.kind == "cpu" else hardware.memory
    dtype, layout = hardware.dtype(options.precision), task.context.mesh.layout
    rough = default_budget(models, memory, dtype, layout, options.activation_checkpointing)
    if hardware.kind != "cuda" or rough == MOST * layout.cp:
        return rough
    return (sizes or Sizes(task, source, hardware)).counted_budget()


def require_room(task: Task[LanguageOptions], source: ModelSource) -> None:
    """Refuse a run whose weights, gradients and optimizer state alone are more than its device has."""
    hardware, layout = Hardware.here(task.context.device), task.context.mesh.layout
    memory = _most_memory(hardware, layout)
    if _MOST_BYTES * sum(weight.numel() for weight in source.skeleton().parameters()) < memory:
        return
    needed = Sizes(task, source, hardware).on_device.total
    if needed > memory:
        raise InputError(
            f"This run cannot fit: its weights, gradients and optimizer state alone take {gigabytes(needed)} on each "
            f"rank, and {hardware.name} has {gigabytes(memory)} for one. `treadle plan {task.options.task}` with the "
            "same flags says what would fit."
        )


def _most_memory(hardware: Hardware, layout: Layout) -> float:
    if hardware.kind == "cuda":
        return hardware.memory
    host = Hardware.here(torch.device("cpu")).memory  # a Mac's GPU may take more than is recommended
    return (host + psutil.swap_memory().total) / local_ranks(layout)
