"""torch.compile as treadle uses it: one graph for every length, and a fall-back that is announced."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch

from treadle import fallbacks
from treadle.engine.hardware import out_of_memory
from treadle.errors import first_line

logger = logging.getLogger(__name__)

OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # dropout draws what it would uncompiled, so a chunk's second run repeats its first
    "emulate_precision_casts": True,  # it rounds alike with gradients and without, however it is fused
}


class Compiled:
    """A compiled function. After its first failure it is given up, and the run says so under the name `path`."""

    def __init__(self, function: Callable[..., Any], path: str) -> None:
        self.path = path
        self.failure: str | None = None
        self._function = function

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The compiled function's result, or None once it has been given up."""
        result = self.attempt(*args, **kwargs)
        if result is not None:
            fallbacks.ran(self.path)
        return result

    def attempt(self, *args: Any, **kwargs: Any) -> Any:
        """Like `run`, for a result that is still to be checked: the path does not count as having run."""
        if self.failure:
            return None
        try:
            with _settings():
                return _compile(self._function)(*args, **kwargs)
        except Exception as error:  # the compiler's errors have no common class
            # Activation checkpointing ends its second run early with an exception of its own.
            if out_of_memory(error) or type(error).__module__ == "torch.utils.checkpoint":
                raise
            logger.debug("%s does not compile.", self.path, exc_info=True)
            self.give_up(f"it does not compile here ({first_line(getattr(error, 'inner_exception', error))})")
            return None

    def give_up(self, reason: str) -> None:
        self.failure = reason
        fallbacks.fell_back(self.path, reason)


def aside() -> AbstractContextManager[Any]:
    """For a check in the middle of a pass: activation checkpointing does not see what is saved inside the block."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, fullgraph=True, options=OPTIONS)


@contextmanager
def _settings() -> Iterator[None]:
    import torch._functorch.config
    import torch.fx.experimental._config

    with (
        # FlexAttention cannot compile a soft cap that is a symbol. A hook that is added later must not be skipped.
        torch._dynamo.config.patch(specialize_float=True, recompile_limit=64, skip_nnmodule_hook_guards=False),
        # A length that happens to equal the model's width must not be taken for it.
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # The backward pass is compiled now, where a failure can still fall back.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield
