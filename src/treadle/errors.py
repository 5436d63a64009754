"""Defines the errors that end a run with one message and no traceback, and the functions that raise them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType


class TreadleError(Exception):
    """Something failed, and the message explains it fully. The command prints only that, and exits with status 1."""


class InputError(TreadleError):
    """The user's input was refused. The message says what is wrong, where, and what to do. The exit status is 2."""


class Diverged(TreadleError):
    """Training has given numbers that are not finite, and the same run would give them again."""


class RankOutOfMemory(TreadleError):
    """A rank ran out of memory. The run in `folder` goes on with smaller micro-batches once it is started again."""

    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message, folder)  # pickle rebuilds an exception from these arguments
        self.folder = folder

    def __str__(self) -> str:
        return self.args[0]


class Stopped(BaseException):
    """A signal or the stop file asked for a stop in the middle of a step's preparation or an evaluation.

    It is not an `Exception`, so that no handler in user code swallows it on its way to the trainer.
    """


def require(condition: object, message: str) -> None:
    """Raise `InputError` with this message unless `condition` holds."""
    if not condition:
        raise InputError(message)


@contextmanager
def renaming_flags(new_names: Mapping[str, str]) -> Iterator[None]:
    """Give flags other names in the message of an error from the block, where shared code serves another command."""
    try:
        yield
    except TreadleError as error:
        message = str(error)
        for flag, new_name in new_names.items():
            message = re.sub(rf"{re.escape(flag)}\b", new_name, message)
        error.args = (message, *error.args[1:])
        raise


def import_extra(module: str, name: str, purpose: str) -> ModuleType:
    """Import a module that comes with `pip install "treadle[name]"`, or else tell the user that `purpose` needs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f'{purpose} needs {error.name}. Install it with: pip install "treadle[{name}]"') from None


def first_line(error: BaseException) -> str:
    """Return the start of another library's error message, to quote in one of treadle's."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:200]
