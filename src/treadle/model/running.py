"""Tracks the forward pass of ours that this thread is in. The operations that we replace find their caller here."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from treadle.model.attention.interface import Attend
    from treadle.model.replacing import Forward


@dataclass
class Routing:
    """The experts of a row's tokens. Those in `given` are used; without any, the routers' choices are recorded."""

    given: Tensor | None = None  # [tokens, mixtures, experts of a token]; -1 leaves the choice to the router
    chosen: dict[int, Tensor] = field(default_factory=dict)  # by the mixture's number: [tokens, experts of a token]

    def table(self) -> Tensor:
        """Return the recorded choices in the form of `given`."""
        return torch.stack([self.chosen[number] for number in sorted(self.chosen)], 1)


_routing = ContextVar[Routing | None]("routing", default=None)


@dataclass
class Pass:
    """One flat row on its way through a model."""

    attend: "Attend"  # For a model with recurrent layers, this object also computes those.
    positions: Tensor  # [tokens]
    calls: int = 0  # how many attentions and recurrences have run
    # In an encoder, this wraps the module at whose output each sample becomes one vector.
    pools: "Mapping[nn.Module, Forward]" = field(default_factory=dict)
    # A layer that activation checkpointing runs again needs these two, in order to repeat its first run.
    routing: Routing | None = field(default_factory=_routing.get)
    ran_compiled: set[Hashable] = field(default_factory=set)

    def number(self) -> int:
        """Return the next operation's number. A layer may have several operations, so they are counted as they run."""
        number = self.calls
        self.calls += 1
        return number


_current = ContextVar[Pass | None]("pass", default=None)
current_pass = _current.get


def current_routing() -> Routing | None:
    """Return the `Routing` that the mixtures of experts must now follow or fill, if there is one."""
    forward_pass = current_pass()
    if forward_pass:
        return forward_pass.routing
    return _routing.get()


@contextmanager
def routed(routing: Routing | None) -> Iterator[None]:
    """Passes that begin inside the block follow or fill this `Routing`."""
    token = _routing.set(routing)
    try:
        yield
    finally:
        _routing.reset(token)


@contextmanager
def running(forward_pass: Pass) -> Iterator[None]:
    """Inside the block, `current_pass` returns this pass."""
    token = _current.set(forward_pass)
    try:
        yield
    finally:
        _current.reset(token)
