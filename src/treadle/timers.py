"""Measures the wall-clock time of set-up and of each phase of a step."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass


@dataclass(frozen=True)
class _RunningTimer:
    name: str
    includes_inner: bool  # whether the time of the timers inside it counts as its own


class Timers:
    """Keeps a total of seconds for each name. The block of `with timers("name"):` adds to that name's total.

    Timers nest, and an inner one pauses the outer, so the totals add up to the time spent.
    """

    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        # The profiler replaces this, to mark each timed phase in its trace.
        self.annotate: Callable[[str], AbstractContextManager[object]] = nullcontext
        self._running: list[_RunningTimer] = []
        self._since = 0.0

    @contextmanager
    def __call__(self, name: str, *, includes_inner: bool = False) -> Iterator[None]:
        """Time the block under this name.

        With `includes_inner`, inner timers do not pause this one, so that a forward pass in an evaluation
        counts as evaluation.
        """
        self._add_elapsed_time()
        if self._running and self._running[-1].includes_inner:
            self._running.append(self._running[-1])
        else:
            self._running.append(_RunningTimer(name, includes_inner=includes_inner))
        try:
            with self.annotate(name):
                yield
        finally:
            self._add_elapsed_time()
            self._running.pop()

    def _add_elapsed_time(self) -> None:
        """Add the time since the last call to the innermost running timer."""
        now = time.perf_counter()
        if self._running:
            self.totals[self._running[-1].name] += now - self._since
        self._since = now

    def state_dict(self) -> dict[str, float]:
        return dict(self.totals)

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Add the earlier starts' times to what this start has already spent on set-up."""
        for name, seconds in state.items():
            self.totals[name] += seconds
