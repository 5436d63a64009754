"""Records which fast paths a run used, and its fallbacks. The run's summary lists both.

A fallback is the giving up of a fast path, such as a kernel that fails its check, for slower code with the same result.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.notices import Notice, give, scope

_ran: list[set[str]] = [set()]  # the first set is the process's, and each open block below adds one


def fell_back(path: str, reason: str) -> None:
    """Say, once for each run, that the fast path with this short name (such as "FlexAttention") is not used.

    Call this each time that the choice is made, even if a cached check makes it, because one process may make
    several runs.
    """
    give(Notice("fallback", path, f"{path} is not used: {reason.rstrip('. ')}."))


def ran(path: str) -> None:
    """Note that the fast path with this short name has really run. Call it each time, from any thread."""
    _ran[-1].add(path)  # adding to a set is atomic, and so is copying one


def paths_run() -> set[str]:
    """Return the fast paths that have run in the innermost `recording_paths` block, or else in this process."""
    return _ran[-1].copy()


@contextmanager
def not_recording_paths() -> Iterator[None]:
    """Record no fast path and give no notice within the block, because a check of a fast path is no part of the run."""
    _ran.append(set())
    try:
        with scope(quiet=True):
            yield
    finally:
        _ran.pop()


@contextmanager
def recording_paths() -> Iterator[set[str]]:
    """Yield a set that collects the fast paths which run within the block. Each run opens such a block.

    Blocks nest, and the paths of an inner block are added to the outer one when it ends.
    """
    paths: set[str] = set()
    _ran.append(paths)
    try:
        yield paths
    finally:
        _ran.pop()
        _ran[-1].update(paths)
