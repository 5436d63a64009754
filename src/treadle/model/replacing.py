"""The one place where treadle replaces a module's `forward`, or a function of a model family.

Models are `transformers`' own, and their classes are never edited. A change is made to a single module, under a name
from `Change`. Where a module has several changes, the order of that list decides which is used, and not the order in
which they were made. `prepare_model` in `model/preparing/prepare.py` makes the lasting changes.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum, auto
from functools import partial
from typing import Any

from torch import nn

Forward = Callable[..., Any]

_ATTRIBUTE = "treadle_changes"  # The changes live on the module, so that a deep copy of it takes them along.


class Change(IntEnum):
    """A kind of change to a module's `forward`. Of those that replace it, the last in this list is used."""

    FUSED = auto()  # a faster form of the same computation, from `model/fused/`
    COMPILED = auto()  # the class's own `forward` under torch.compile
    DECODING = auto()  # a faster form for the few rows of a decoding step, while the sampler runs
    FOREIGN = auto()  # a `forward` that another library had given the module
    GROUPED_EXPERTS = auto()  # a stack of experts as grouped matmuls, or their adapted router in float32
    SPLIT = auto()  # a module whose weights are split over several ranks
    # These four wrap the `forward` that is used. They get it as their first argument.
    WORKING_COPIES = auto()  # a layer that reads its matrices' 16-bit working copies
    ROUTING = auto()
    CHECKPOINTING = auto()
    POOLING = auto()  # a module of an encoder whose output has one vector for each sample, during a packed pass


_WRAPPERS = (Change.WORKING_COPIES, Change.ROUTING, Change.CHECKPOINTING, Change.POOLING)


def change_forward(module: nn.Module, change: Change, forward: Forward) -> None:
    """Give the module this `forward`, in place of any earlier one of the same kind."""
    changes = dict(changes_of(module))
    changes[change] = forward
    _apply(module, changes)


@contextmanager
def changed_forwards(change: Change, forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Inside the block, each of these modules has its function as a change of this kind."""
    for module, forward in forwards.items():
        change_forward(module, change, forward)
    try:
        yield
    finally:
        for module in forwards:
            changes = dict(changes_of(module))
            changes.pop(change, None)
            _apply(module, changes)


def changes_of(module: nn.Module) -> Mapping[Change, Forward]:
    """Return the changes that have been made to the module's `forward`."""
    attributes = vars(module)
    if _ATTRIBUTE in attributes:
        return attributes[_ATTRIBUTE]
    if "forward" in attributes:
        return {Change.FOREIGN: attributes["forward"]}
    return {}


def computes_as_its_class(module: nn.Module) -> bool:
    """Return whether other code may do the module's work in its place, by its class's formula and its weights."""
    changes = changes_of(module)
    return Change.FOREIGN not in changes and Change.SPLIT not in changes


def undo_changes(module: nn.Module) -> None:
    """Give the module back the `forward` that it had before treadle changed it."""
    changes = changes_of(module)
    if Change.FOREIGN in changes:
        _apply(module, {Change.FOREIGN: changes[Change.FOREIGN]})
    else:
        _apply(module, {})


def stock_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run the `forward` of the module's class, whatever has been changed."""
    return type(module).forward(module, *args, **kwargs)


def wrap_family_function(family: str, name: str, wrapper: Forward) -> None:
    """Wrap a function in a model family's Python module. The wrapper gets the stock function as its first argument.

    Every model of the family in this process then calls the wrapper, so it must leave other callers the stock result.
    """
    names = vars(sys.modules[family])
    stock = names[name]
    if isinstance(stock, nn.Module):
        # The `kernels` package has made the function a module, and it unpickles a model by that module's type.
        vars(stock)["forward"] = partial(wrapper, stock.forward)
    else:
        names[name] = partial(wrapper, stock)


def _apply(module: nn.Module, changes: dict[Change, Forward]) -> None:
    attributes = vars(module)
    attributes.pop("forward", None)
    attributes.pop(_ATTRIBUTE, None)
    if not changes:
        return
    forward = module.forward
    for change in sorted(changes):
        if change in _WRAPPERS:
            forward = partial(changes[change], forward)
        else:
            forward = changes[change]
    attributes["forward"] = forward
    attributes[_ATTRIBUTE] = changes
