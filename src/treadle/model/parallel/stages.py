"""Runs an unedited model as pipeline stages: stand-ins take the place of the layers that a stage does not run."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.batching.forest import build_forest
from treadle.batching.planner import Chunk, paths_of
from treadle.data.sample import Sample
from treadle.model.attention.forest import ForestAttention
from treadle.model.attention.interface import Attend
from treadle.model.backbone import has_weights, hidden_states, layers_of
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, passes
from treadle.model.probing.tiny_model import tiny_model

_SCORED_SHARE = 0.8  # of a typical batch's tokens. The head runs only on those.


class Stages:
    """A model cut into stages, of which this rank runs those in `own`.

    Stage s has the layers from `bounds[s]` up to `bounds[s + 1]`.
    """

    def __init__(self, model: PreTrainedModel, bounds: Sequence[int], own: Sequence[int]) -> None:
        self.count = len(bounds) - 1
        self._model = model
        self._bounds = bounds
        self._own = own
        self._layers = layers_of(model)
        self._stand_ins = [_StandIn(layer) for layer in self._layers]

    def drop_other_stages(self) -> set[nn.Parameter]:
        """Remove from the model all that this rank's stages do not need.

        Return the weights that the first stage and the last share, as a tied embedding and head do.
        """
        for stage in range(self.count):
            if stage not in self._own:
                for index in range(self._bounds[stage], self._bounds[stage + 1]):
                    self._layers[index] = self._stand_ins[index]

        before_layers = {}
        after_layers = {}
        for name, module in _outside(self._model, self._layers):
            if any(isinstance(part, nn.Embedding) for part in module.modules()):
                before_layers[name] = module
            else:
                after_layers[name] = module
        tied = _weights_of(before_layers) & _weights_of(after_layers)

        has_first = 0 in self._own
        has_last = self.count - 1 in self._own
        for name, module in before_layers.items():
            # The last stage keeps a tied table too, so that its weight has the same name in every layout.
            holds_tied = not tied.isdisjoint(module.parameters())
            if not (has_first or (has_last and holds_tied)):
                self._model.set_submodule(name, _StandIn(module))
        if not has_last:
            for name, module in after_layers.items():
                self._model.set_submodule(name, _StandIn(module))
        return tied

    def run(self, stage: int, incoming: Tensor | None, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run one stage. The last returns what `hidden_states` does, and any other the next stage's input.

        `incoming` is the result of the stage before: [1, tokens, width].
        """
        start = self._bounds[stage]
        stop = self._bounds[stage + 1]
        held_layers = list(self._layers)
        for index, stand_in in enumerate(self._stand_ins):
            if start <= index < stop:
                continue
            stand_in.action = (lambda hidden: incoming) if index < start else _end_stage
            self._layers[index] = stand_in
        inputs = tokens if incoming is None else incoming[0]
        try:
            return hidden_states(self._model, inputs, positions, attend)
        except _StageEnd as end:
            return end.args[0]
        finally:
            for index, layer in enumerate(held_layers):
                self._layers[index] = layer
                self._stand_ins[index].action = None


def stage_bounds(model: PreTrainedModel, count: int) -> list[int]:
    """Return the bounds of `count` stages of about equal work, counting the head. Each has at least one layer."""
    layers = layers_of(model)
    work = float(len(layers))  # in layers
    head = model.get_output_embeddings()
    if head is not None:
        layer_size = sum(weight.numel() for weight in layers.parameters()) / len(layers)
        work += _SCORED_SHARE * head.weight.numel() / layer_size

    earlier_stages = count - 1
    earlier_layers = round(work * earlier_stages / count)
    earlier_layers = min(max(earlier_layers, earlier_stages), len(layers) - 1)
    starts = [earlier_layers * stage // earlier_stages for stage in range(count)]
    return [*starts, len(layers)]


def runs_in_stages(model: PreTrainedModel) -> bool:
    """Return whether the architecture can be cut into stages: a tiny model of it must give the same result in two."""

    def trial() -> bool:
        tiny = tiny_model(model)
        bounds = [0, 1, len(layers_of(tiny))]

        def run_stage(stage: int, incoming: Tensor | None) -> Tensor:
            stages = Stages(copy.deepcopy(tiny), bounds, own=[stage])
            stages.drop_other_stages()
            return stages.run(stage, incoming, *_short_row())

        staged = run_stage(1, run_stage(0, None))
        return agrees(Results([probe_row(tiny)]), Results([staged]), FLOAT32_OPERATION)

    return passes(trial)


def probe_row(tiny: PreTrainedModel) -> Tensor:
    """Return a tiny model's hidden states for a few fixed tokens."""
    return hidden_states(tiny, *_short_row())


def _short_row() -> tuple[Tensor, Tensor, Attend]:
    """Return the tokens, the positions and the attention of one short sample."""
    tokens = np.arange(1, 9)
    forest = build_forest(paths_of([Sample(tokens, np.ones(len(tokens), bool))], shift=0))
    attention = ForestAttention(Chunk(forest, cuts=(0, len(forest))))
    return torch.from_numpy(forest.tokens), torch.from_numpy(forest.positions), attention


class _StageEnd(Exception):
    """Carries the hidden states out of the model's forward pass, at the end of a stage."""


def _end_stage(hidden: Tensor) -> Tensor:
    raise _StageEnd(hidden)


class _StandIn(nn.Module):
    """Takes a module's place. It has none of its weights, but its simple attributes, which the model may read."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name, value in vars(module).items():
            if isinstance(value, str | int | float) and not name.startswith("_"):
                vars(self)[name] = value
        self.action: Callable[[Tensor], Tensor | None] | None = None  # what it does with its input in this pass

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if self.action:
            return self.action(hidden_states)
        return torch.zeros((), device=hidden_states.device)


def _outside(module: nn.Module, layers: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield, with their names, the largest modules that have weights and do not hold the layers."""
    for name, child in module.named_children():
        if child is layers:
            continue
        if layers in child.modules():
            yield from _outside(child, layers, f"{prefix}{name}.")
        elif has_weights(child):
            yield prefix + name, child


def _weights_of(modules: dict[str, nn.Module]) -> set[nn.Parameter]:
    weights: set[nn.Parameter] = set()
    for module in modules.values():
        weights.update(module.parameters())
    return weights
