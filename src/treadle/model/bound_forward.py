"""A replacement for one module's `forward` that does not make each layer compile on its own."""

from collections.abc import Callable
from typing import Any


class BoundForward:
    """Works as `functools.partial` does. The compiler ties a graph to a partial's identity, and not to this one's."""

    def __init__(self, func: Callable[..., Any], *args: Any) -> None:
        self.func = func
        self.args = args

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **kwargs)
