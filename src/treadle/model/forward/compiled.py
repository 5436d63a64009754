"""Whole decoder layers under torch.compile, once for every length. Each is checked against itself uncompiled."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from treadle.internals.torch import tree_map_only
from treadle.model.attention.flex import TILES
from treadle.model.attention.interface import Attend, AttentionCall
from treadle.model.backbone import Model, layers_of
from treadle.model.compiler import Compiled, first_that_fits, resized
from treadle.model.forward.compiled_check import check_module
from treadle.model.running import current_pass, running

PATH = "torch.compile"


@runtime_checkable
class Traceable(Protocol):
    """An `Attend` function that can also run inside a compiled layer."""

    @property
    def length(self) -> int:
        """The number of tokens in the pass."""

    @property
    def can_be_traced(self) -> bool: ...

    def __call__(self, call: AttentionCall) -> Tensor: ...

    def traced(self, layer: int, tiles: str) -> AbstractContextManager[Attend]:
        """Give that layer's attention in a form that the compiler can follow. `tiles` is a key of `TILES`."""

    def example(self, layer: int) -> "Traceable":
        """Return the attention of a short pass that needs the same graph, and whose sizes no data decides."""

    def reference(self) -> Attend:
        """Return the same attention by other means, to check the compiled layer against."""


def compile_layers(model: Model, path: str = PATH) -> Compiled:
    """Compile the model's layers. They share their code and fall back together, under the name `path`."""
    compiled = Compiled(stock_forward, path)
    tiles: dict[Hashable, str] = {}
    for index, layer in enumerate(layers_of(model)):
        layer.forward = _CompiledLayer(layer, index, compiled, tiles)
    return compiled


def stock_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class _CompiledLayer:
    """A layer's `forward`. `tiles` has the size of attention's tiles that fits the GPU, for each kind of layer."""

    def __init__(self, layer: nn.Module, index: int, compiled: Compiled, tiles: dict[Hashable, str]) -> None:
        self._layer = layer
        self._index = index
        self._compiled = compiled
        self._tiles = tiles
        self._trains = any(weight.requires_grad for weight in layer.parameters())
        self._shapes = tuple(weight.shape for weight in layer.parameters())

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        attend = kwargs.get("treadle_attend")
        if not (isinstance(attend, Traceable) and attend.can_be_traced):
            self._set_call_number()
            return stock_forward(self._layer, hidden_states, *args, **kwargs)

        gradients = torch.is_grad_enabled()
        # The first layer's input must look like the others', or that layer would be compiled apart.
        if not gradients:
            hidden_states = hidden_states.detach()
        elif self._trains and not hidden_states.requires_grad:
            hidden_states = hidden_states.detach().requires_grad_()
        kind = (self._shapes, gradients)

        def call() -> Any:
            return self._run_compiled(attend, self._tiles[kind], args, kwargs, hidden_states)

        def check() -> None:
            known = [self._tiles[kind]] if kind in self._tiles else list(TILES)
            self._tiles[kind] = first_that_fits(known, partial(self._check, attend, args, kwargs, hidden_states))

        output = self._compiled.run(call, check, kind=(self._index, gradients))
        if output is None:
            return self._run(stock_forward, attend, args, kwargs, hidden_states)
        return output

    def _check(self, attend: Traceable, args: Any, kwargs: Any, hidden: Tensor, tiles: str) -> None:
        """Compile and check the layer on the pass's own inputs, cut or repeated to the length of an example."""
        example = attend.example(self._index)

        def like_example(tensor: Tensor) -> Tensor:
            if attend.length not in tensor.shape:
                return tensor
            return resized(tensor, tensor.shape.index(attend.length), example.length)

        args, kwargs = tree_map_only(Tensor, like_example, (args, kwargs))
        ranks = -(-attend.length // hidden.shape[1])  # under sequence parallelism, each has a share of the tokens
        hidden = resized(hidden, 1, -(-example.length // ranks))
        forward = current_pass()
        with running(replace(forward, positions=like_example(forward.positions))) if forward else nullcontext():
            compiled = partial(self._run_compiled, example, tiles, args, kwargs)
            stock = partial(self._run, stock_forward, example.reference(), args, kwargs)
            check_module(compiled, stock, hidden, list(self._layer.parameters()), fillers=ranks - 1)

    def _run_compiled(self, attend: Traceable, tiles: str, args: Any, kwargs: Any, hidden: Tensor) -> Any:
        with attend.traced(self._index, tiles) as traced:
            return self._run(self._compiled, traced, args, kwargs, hidden)

    def _run(self, forward: Callable[..., Any], attend: Attend, args: Any, kwargs: Any, hidden: Tensor) -> Any:
        self._set_call_number()
        return forward(self._layer, hidden, *args, **kwargs | {"treadle_attend": attend})

    def _set_call_number(self) -> None:
        """Compiled layers do not count their one attention each, and a layer may run several times in a check."""
        if forward := current_pass():
            forward.calls = self._index
