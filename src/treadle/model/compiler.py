"""Wraps torch.compile so that one graph serves every length, is checked before use, and is given up if it fails."""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from treadle import fallbacks, notices
from treadle.engine.hardware import out_of_memory, out_of_shared_memory
from treadle.internals.torch import compiling_for_every_length, recompile_error, refusing_to_recompile
from treadle.model.checking import cause_of
from treadle.model.running import current_pass

logger = logging.getLogger(__name__)

T = TypeVar("T")
Form = TypeVar("Form")

DOES_NOT_COMPILE = "it does not compile here"
EXAMPLE_TOKENS = 1103  # A layer is compiled on an example of this length, which no block size divides.
OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # Dropout draws what it would uncompiled, so a chunk's second run repeats its first.
    "emulate_precision_casts": True,  # The code rounds alike with gradients and without, however it is fused.
    "triton.mix_order_reduction": False,  # That kernel needs 4,096 tokens, so a shorter row would compile again.
}


class WrongResult(Exception):
    """A check has found that compiled code cannot be trusted. The message says why."""


class Compiled:
    """A compiled function. After its first failure it is given up, and the run says so under the name `path`."""

    def __init__(self, function: Callable[..., Any], path: str) -> None:
        self.path = path
        self.failure: str | None = None
        self._function = function
        self._checked: set[Hashable] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the compiled function, with no check and no handling of errors."""
        with compiling_for_every_length():
            return _compile(self._function)(*args, **kwargs)

    def run(self, call: Callable[[], T], check: Callable[[], None] = lambda: None, kind: Hashable = None) -> T | None:
        """Return the result of `call`, which calls this object, or None once the compiled function is given up.

        `check` runs before the first call of each `kind`, and before any call that needs a new graph. It must call this
        object on an example of a fixed size, and may raise `WrongResult`. Inductor shapes its sums by the sizes that it
        first sees, so a graph that was compiled for whichever batch came first would round differently after a resume.
        """
        forward_pass = current_pass()
        ran_compiled = forward_pass.ran_compiled if forward_pass else set()
        # Activation checkpointing must repeat a layer's first run, even if a later layer has since given compiling up.
        if self.failure and (self, kind) not in ran_compiled:
            return None
        try:
            result = self._checked_call(call, check, kind)
        except WrongResult as error:
            self.give_up(str(error))
            return None
        except Exception as error:  # The compiler's errors have no common class.
            # Activation checkpointing ends its second run early with an exception of its own.
            if out_of_memory(error) or type(error).__module__ == "torch.utils.checkpoint":
                raise
            logger.debug("%s does not compile.", self.path, exc_info=True)
            self.give_up(f"{DOES_NOT_COMPILE} ({cause_of(error)})")
            return None
        ran_compiled.add((self, kind))
        fallbacks.ran(self.path)
        return result

    def _checked_call(self, call: Callable[[], T], check: Callable[[], None], kind: Hashable) -> T:
        if kind not in self._checked:
            check()
            self._checked.add(kind)
        for _ in range(2):  # A library may set itself up inside a new graph, which voids that graph.
            try:
                with refusing_to_recompile():
                    return call()
            except recompile_error():
                check()
        if torch.are_deterministic_algorithms_enabled():
            message = f"{self.path} needs a graph for a batch of this run, so a resume may differ by rounding."
            notices.warn(f"{self.path} on a batch", message)
        return call()

    def give_up(self, reason: str) -> None:
        """Stop using the compiled function, and tell the run why."""
        self.failure = reason
        fallbacks.fell_back(self.path, reason)


def first_that_fits(forms: Sequence[Form], attempt: Callable[[Form], object]) -> Form:
    """Try a kernel's forms from the largest to the smallest, and return the first that fits the GPU's shared memory."""
    for form in forms[:-1]:
        try:
            attempt(form)
        except Exception as error:
            if not out_of_shared_memory(error):
                raise
        else:
            return form
    attempt(forms[-1])
    return forms[-1]


def resized(tensor: Tensor, axis: int, length: int) -> Tensor:
    """Cut or repeat a tensor to this length along one axis. The copy has the layout that the compiler saw in it."""
    shape = list(tensor.shape)
    shape[axis] = length
    strides = tensor.stride()
    outermost_first = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
    copy = torch.empty_permuted(shape, outermost_first, dtype=tensor.dtype, device=tensor.device)
    places = torch.arange(length, device=tensor.device) % tensor.shape[axis]
    copy.copy_(tensor.detach().index_select(axis, places))
    return copy.requires_grad_(tensor.requires_grad)


def outside_checkpointing() -> AbstractContextManager[Any]:
    """Return a context whose saved tensors activation checkpointing does not see, for a check in mid-pass."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, fullgraph=True, options=OPTIONS)
