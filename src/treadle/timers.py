"""Named wall-clock timers for set-up and for the phases of a step."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext


class Timers:
    """`with timers("name"):` adds to that name's total.

    Timers nest, and an inner one pauses the outer, so the totals add up to the time spent.
    """

    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        # The profiler swaps this in, to mark each timed phase in its trace.
        self.annotate: Callable[[str], AbstractContextManager[object]] = nullcontext
        self._running: list[tuple[str, bool]] = []
        self._since = 0.0

    @contextmanager
    def __call__(self, name: str, *, whole: bool = False) -> Iterator[None]:
        """With `whole`, inner timers do not pause this one: a forward pass in an evaluation is evaluation."""
        self._charge()
        self._running.append(self._running[-1] if self._running and self._running[-1][1] else (name, whole))
        try:
            with self.annotate(name):
                yield
        finally:
            self._charge()
            self._running.pop()

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._running:
            self.totals[self._running[-1][0]] += now - self._since
        self._since = now

    def state_dict(self) -> dict[str, float]:
        return dict(self.totals)

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Add the earlier starts' times to what this start has already spent on set-up."""
        for name, seconds in state.items():
            self.totals[name] += seconds
