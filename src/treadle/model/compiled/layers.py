"""Compiles whole decoder layers, in one graph for every length. Each layer is checked against itself uncompiled."""

import math
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.internals.torch import tree_map_only
from treadle.model.attention.flex import TILES
from treadle.model.attention.interface import Attend, AttentionCall
from treadle.model.backbone import has_trained_weights, layers_of
from treadle.model.compiled.check import check_module
from treadle.model.compiler import Compiled, first_that_fits, resized
from treadle.model.replacing import Change, Forward, change_forward, stock_forward
from treadle.model.running import current_pass, running

PATH = "torch.compile"


@runtime_checkable
class Traceable(Protocol):
    """An `Attend` function that can also run inside a compiled layer."""

    @property
    def length(self) -> int:
        """The number of tokens in the pass."""

    @property
    def can_be_traced(self) -> bool:
        """Whether `traced` can be used in this pass."""

    def __call__(self, call: AttentionCall) -> Tensor: ...

    def traced(self, layer: int, tiles: str) -> AbstractContextManager[Attend]:
        """Give that layer's attention in a form that the compiler can follow. `tiles` is a key of `TILES`."""

    def example(self, layer: int) -> "Traceable":
        """Return the attention of a short pass that needs the same graph, and whose sizes no data decides."""

    def reference(self) -> Attend:
        """Return the same attention by other means, to check the compiled layer against."""


def compile_layers(model: PreTrainedModel, path: str = PATH) -> Compiled:
    """Compile the model's layers. They share their code, and are given up together under the name `path`."""
    compiled = Compiled(stock_forward, path)
    tiles: dict[Hashable, str] = {}
    for index, layer in enumerate(layers_of(model)):
        change_forward(layer, Change.COMPILED, _CompiledLayer(layer, index, compiled, tiles))
    return compiled


@dataclass(frozen=True)
class _Arguments:
    """What a layer is called with, beside its hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _CompiledLayer:
    """Takes the place of a layer's `forward`.

    All layers share `tiles`, which has the size of attention's tiles that fits the GPU, for each kind of layer.
    """

    def __init__(self, layer: nn.Module, index: int, compiled: Compiled, tiles: dict[Hashable, str]) -> None:
        self._layer = layer
        self._index = index
        self._compiled = compiled
        self._tiles = tiles
        self._trains = has_trained_weights(layer)
        self._shapes = tuple(weight.shape for weight in layer.parameters())

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        attend = kwargs.get("treadle_attend")
        if not (isinstance(attend, Traceable) and attend.can_be_traced):
            self._set_call_number()
            return stock_forward(self._layer, hidden_states, *args, **kwargs)

        gradients = torch.is_grad_enabled()
        # The first layer's input must look like the others', or that layer would need a graph of its own.
        if not gradients:
            hidden_states = hidden_states.detach()
        elif self._trains and not hidden_states.requires_grad:
            hidden_states = hidden_states.detach().requires_grad_()
        arguments = _Arguments(args, kwargs)
        kind = (self._shapes, gradients)

        def call() -> Any:
            return self._run_compiled(attend, self._tiles[kind], arguments, hidden_states)

        def check() -> None:
            candidates = [self._tiles[kind]] if kind in self._tiles else list(TILES)
            self._tiles[kind] = first_that_fits(candidates, partial(self._check, attend, arguments, hidden_states))

        output = self._compiled.run(call, check, kind=(self._index, gradients))
        if output is None:
            return self._run(stock_forward, attend, arguments, hidden_states)
        return output

    def _check(self, attend: Traceable, arguments: _Arguments, hidden: Tensor, tiles: str) -> None:
        """Compile and check the layer on the pass's own inputs, cut or repeated to the length of an example."""
        example = attend.example(self._index)

        def like_example(tensor: Tensor) -> Tensor:
            if attend.length not in tensor.shape:
                return tensor
            return resized(tensor, tensor.shape.index(attend.length), example.length)

        arguments = _Arguments(*tree_map_only(Tensor, like_example, (arguments.args, arguments.kwargs)))
        ranks = math.ceil(attend.length / hidden.shape[1])  # Under sequence parallelism, each has a share of the row.
        hidden = resized(hidden, 1, math.ceil(example.length / ranks))
        in_example_pass: AbstractContextManager[None] = nullcontext()
        forward_pass = current_pass()
        if forward_pass:
            in_example_pass = running(replace(forward_pass, positions=like_example(forward_pass.positions)))
        with in_example_pass:
            compiled = partial(self._run_compiled, example, tiles, arguments)
            stock = partial(self._run, stock_forward, example.reference(), arguments)
            check_module(compiled, stock, hidden, list(self._layer.parameters()), fillers=ranks - 1)

    def _run_compiled(self, attend: Traceable, tiles: str, arguments: _Arguments, hidden: Tensor) -> Any:
        with attend.traced(self._index, tiles) as traced:
            return self._run(self._compiled, traced, arguments, hidden)

    def _run(self, forward: Forward, attend: Attend, arguments: _Arguments, hidden: Tensor) -> Any:
        self._set_call_number()
        kwargs = {**arguments.kwargs, "treadle_attend": attend}
        return forward(self._layer, hidden, *arguments.args, **kwargs)

    def _set_call_number(self) -> None:
        """Give this layer's attention its number. Compiled code does not count, and a check runs a layer repeatedly."""
        forward_pass = current_pass()
        if forward_pass:
            forward_pass.calls = self._index
