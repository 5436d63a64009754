"""The forward pass of ours that this thread is in. The operations that we replace find their caller here."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Routing:
    """The experts of a row's tokens: those to use, or with none `given`, a record of those that the routers choose."""

    given: Tensor | None = None  # [tokens, mixtures, experts of a token]; -1 leaves the choice to the router
    chosen: dict[int, Tensor] = field(default_factory=dict)  # by mixture

    def table(self) -> Tensor:
        return torch.stack([self.chosen[number] for number in sorted(self.chosen)], 1)


_routing = ContextVar[Routing | None]("routing", default=None)


@dataclass
class Pass:
    """One flat row on its way through a model."""

    attend: Any  # an `Attend` function, which for a model with recurrent layers also `Recurs`
    positions: Tensor  # [tokens]
    calls: int = 0
    routing: Routing | None = field(default_factory=_routing.get)  # kept here for a layer that is run again
    ran_compiled: set[Hashable] = field(default_factory=set)  # the calls that such a layer must again make compiled

    def number(self) -> int:
        """Operations are numbered in the order in which they run, since a layer may have several, or run twice."""
        self.calls += 1
        return self.calls - 1


_current = ContextVar[Pass | None]("pass", default=None)
current_pass = _current.get


def current_routing() -> Routing | None:
    forward = current_pass()
    return forward.routing if forward else _routing.get()


@contextmanager
def routed(routing: Routing | None) -> Iterator[None]:
    token = _routing.set(routing)
    try:
        yield
    finally:
        _routing.reset(token)


@contextmanager
def running(forward: Pass) -> Iterator[None]:
    token = _current.set(forward)
    try:
        yield
    finally:
        _current.reset(token)
