"""An unedited model as pipeline stages: stand-ins take the place of the layers that a stage does not run."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.batching.forest import Path, grow
from treadle.batching.planner import Chunk
from treadle.model.attention.forest import ForestAttention
from treadle.model.attention.interface import Attend
from treadle.model.backbone import Model, hidden_states, layers_of
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, passes
from treadle.model.probing.tiny_model import tiny_model

_SCORED_SHARE = 0.8  # of a typical batch's tokens, which is where the head runs


class Stages:
    """Stage s has the layers from bounds[s] to bounds[s + 1]. All that the stages in `own` do not need is dropped."""

    def __init__(self, model: Model, bounds: Sequence[int], own: Sequence[int]) -> None:
        self.count = len(bounds) - 1
        self._model, self._layers, self._bounds = model, layers_of(model), bounds
        self._stand_ins = [_StandIn(layer) for layer in self._layers]
        kept = {index for stage in own for index in range(bounds[stage], bounds[stage + 1])}
        for index in set(range(len(self._layers))) - kept:
            self._layers[index] = self._stand_ins[index]

        outside = dict(_outside(model, self._layers))
        early = {name for name, part in outside.items() if any(isinstance(m, nn.Embedding) for m in part.modules())}
        late = {weight for name in outside.keys() - early for weight in outside[name].parameters()}
        self.tied = {weight for name in early for weight in outside[name].parameters()} & late
        first, last = 0 in own, self.count - 1 in own
        self.at_an_end = first or last
        for name, part in outside.items():
            # The last stage keeps a tied table too, so that its weight has the same name in every layout.
            if not ((first or (last and self.tied & set(part.parameters()))) if name in early else last):
                model.set_submodule(name, _StandIn(part))

    def run(self, stage: int, incoming: Tensor | None, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The last stage gives what `hidden_states` does, and any other the next stage's input, [1, tokens, width]."""
        start, stop = self._bounds[stage : stage + 2]
        layers = list(self._layers)
        for index, stand_in in enumerate(self._stand_ins):
            if not start <= index < stop:
                self._layers[index], stand_in.act = stand_in, (lambda hidden: incoming) if index < start else _end_stage
        try:
            return hidden_states(self._model, tokens if incoming is None else incoming[0], positions, attend)
        except _StageEnd as end:
            return end.args[0]
        finally:
            for index, layer in enumerate(layers):
                self._layers[index], self._stand_ins[index].act = layer, None


class _StageEnd(Exception):
    """Carries the hidden states out of the model's forward pass, at the end of a stage."""


def _end_stage(hidden: Tensor) -> Tensor:
    raise _StageEnd(hidden)


class _StandIn(nn.Module):
    """Takes a module's place, with its simple attributes, which the model may read, and none of its weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        plain = {name: value for name, value in vars(module).items() if isinstance(value, str | int | float)}
        vars(self).update({name: value for name, value in plain.items() if not name.startswith("_")})
        self.act: Callable[[Tensor], Any] | None = None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.act(hidden_states) if self.act else torch.zeros((), device=hidden_states.device)


def _outside(module: nn.Module, layers: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The largest modules with weights that do not hold the layers."""
    for name, child in module.named_children():
        if layers in child.modules():
            yield from () if child is layers else _outside(child, layers, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()):
            yield prefix + name, child


def stage_bounds(model: Model, count: int) -> list[int]:
    """Stages of about equal work, counting the output head, each with at least one layer."""
    layers, head = layers_of(model), model.get_output_embeddings()
    size = sum(weight.numel() for weight in layers.parameters()) / len(layers)
    work = len(layers) + (0 if head is None else _SCORED_SHARE * head.weight.numel() / size)
    before_last = min(max(round(work * (count - 1) / count), count - 1), len(layers) - 1)
    return [*(before_last * stage // (count - 1) for stage in range(count)), len(layers)]


def runs_in_stages(model: Model) -> bool:
    """Whether the architecture can be cut into stages: a tiny model of it must give the same result in two."""

    def trial() -> bool:
        small, hidden = tiny_model(model), None
        for stage in (0, 1):
            stages = Stages(copy.deepcopy(small), [0, 1, len(layers_of(small))], [stage])
            hidden = stages.run(stage, hidden, *_short_row())
        return hidden is not None and agrees(Results([probe_row(small)]), Results([hidden]), FLOAT32_OPERATION)

    return passes(trial)


def probe_row(small: Model) -> Tensor:
    """A tiny model's hidden states for a few fixed tokens."""
    return hidden_states(small, *_short_row())


def _short_row() -> tuple[Tensor, Tensor, Attend]:
    tokens, zero = torch.arange(1, 9), np.zeros(1, np.int64)
    return tokens, tokens - 1, ForestAttention(Chunk(grow([Path(tokens.numpy(), zero, zero, 0, 0)]), (0, len(tokens))))
