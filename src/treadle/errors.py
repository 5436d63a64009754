"""The errors that end a run with one message, and the exit status of each."""

from importlib import import_module
from pathlib import Path
from types import ModuleType


class TreadleError(Exception):
    """A failure whose message is the whole story. The command prints it with no traceback and exits 1."""


class InputError(TreadleError):
    """The user's input was refused: the message says what is wrong, where, and what to do. Exit status 2."""


class RankOutOfMemory(TreadleError):
    """A rank ran out of memory. The run in `folder` goes on with smaller micro-batches once it is started again."""

    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message, folder)  # so that it can be pickled
        self.folder = folder

    def __str__(self) -> str:
        return self.args[0]


class Stopped(BaseException):
    """A signal or the stop file asked for a stop in the middle of a step's preparation or an evaluation.

    Not an `Exception`, so that no handler in user code swallows it on its way to the trainer.
    """


def require(condition: object, message: str) -> None:
    """Refuse the input unless `condition` holds."""
    if not condition:
        raise InputError(message)


def extra(module: str, name: str, purpose: str) -> ModuleType:
    """Import a module that comes with the extra of that name, or say how to get it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f'{purpose} needs {error.name}. Install it with: pip install "treadle[{name}]"') from None


def first_line(error: BaseException) -> str:
    """Another library's error in brief, to quote in a message of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
