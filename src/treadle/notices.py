"""Lets any package give the user a notice once for each run: a warning, or word that a fast path is not used.

A notice is logged at once. The trainer then records it among the run's events, from which the summary and the report
take it, and from which a resume knows not to repeat it. Outside a run, a notice is given once for each process.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Notice:
    """One thing that the user is told. Notices of one kind and name count as the same, whatever their messages."""

    kind: Literal["warning", "fallback"]
    name: str
    message: str = field(compare=False)


@dataclass(eq=False)
class _Scope:
    """The notices of one run, or those of the process outside any run."""

    given: list[Notice]
    recorded: int  # how many of the given notices are among the run's events
    quiet: bool = False  # whether new notices are dropped


_scopes = [_Scope(given=[], recorded=0)]  # the last is the current one
_lock = threading.Lock()


def warn(name: str, message: str) -> None:
    """Warn that the run is going wrong. `name` identifies the warning, and `message` ends with its likely remedy."""
    give(Notice("warning", name, message))


def give(notice: Notice) -> None:
    """Log the notice and keep it for the run's events, unless the run has had it already."""
    with _lock:
        current = _scopes[-1]
        if current.quiet or notice in current.given:
            return
        current.given.append(notice)
    logger.warning("%s", notice.message, extra={"label": notice.kind})


def given() -> list[Notice]:
    """Return every notice of the current run, those of its earlier starts included."""
    return list(_scopes[-1].given)


def unrecorded() -> list[Notice]:
    """Return the notices that are not yet among the run's events."""
    current = _scopes[-1]
    return current.given[current.recorded :]


def take_unrecorded() -> list[Notice]:
    """Return the notices that are not yet among the run's events, and rely on the caller to record them there."""
    new = unrecorded()
    _scopes[-1].recorded += len(new)
    return new


@contextmanager
def scope(earlier: Iterable[Notice] = (), *, quiet: bool = False) -> Iterator[None]:
    """Keep the notices of one run apart from all others. With `quiet`, drop them.

    `earlier` are the notices that the run had before it was resumed, which are not repeated.
    """
    known = list(earlier)
    opened = _Scope(given=known, recorded=len(known), quiet=quiet)
    _scopes.append(opened)
    try:
        yield
    finally:
        _scopes.remove(opened)
