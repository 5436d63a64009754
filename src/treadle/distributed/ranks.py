"""Decisions that all ranks must share. Every rank makes the same calls here, in the same order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.errors import Stopped, TreadleError

T = TypeVar("T")


@dataclass(frozen=True)
class _Attempt:
    """What a function returned on one rank, or the exception that all ranks must raise in its place."""

    result: Any = None
    error: BaseException | None = None


class Ranks:
    """All ranks of a run. Their `group` uses gloo, so that no decision waits for a GPU. None is this process alone."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.first = self.rank == 0
        self._shared_error: BaseException | None = None

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def any(self, flag: bool) -> bool:
        """Return whether the flag is true on any rank."""
        votes = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(votes, group=self.group)
        return bool(votes)

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all the results. It must not communicate with other ranks.

        If it raises `TreadleError` or `Stopped` on any rank, every rank raises that exception.
        """
        if self.size == 1:
            return [work()]
        attempts = self.gather(_attempt(work))
        return self._results_or_raise(attempts)

    def run_on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank only, and return its result, or raise its error, on every rank."""
        if self.size == 1:
            return work()
        attempts = [_attempt(work) if self.first else _Attempt()]
        dist.broadcast_object_list(attempts, src=0, group=self.group)
        return self._results_or_raise(attempts)[0]

    def _results_or_raise(self, attempts: Sequence[_Attempt]) -> list[Any]:
        self._shared_error = None
        for attempt in attempts:
            if attempt.error is not None:
                self._shared_error = attempt.error
                raise attempt.error
        return [attempt.result for attempt in attempts]

    def share_of(self, items: Sequence[T]) -> list[T]:
        """Return this rank's contiguous share of the items."""
        start = len(items) * self.rank // self.size
        stop = len(items) * (self.rank + 1) // self.size
        return list(items[start:stop])

    def all_raised(self, error: BaseException) -> bool:
        """Return whether every rank has raised this error, so that they can still act together."""
        return self.size == 1 or error is self._shared_error


def _attempt(work: Callable[[], object]) -> _Attempt:
    try:
        return _Attempt(result=work())
    except (TreadleError, Stopped) as error:
        return _Attempt(error=error)


ALONE = Ranks()
