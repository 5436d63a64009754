"""How functions and objects travel between the processes of one run."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from treadle.errors import InputError


def pickler() -> ModuleType:
    """Return cloudpickle if it is installed, and otherwise pickle.

    cloudpickle also takes closures and a script's own functions, while pickle takes only what it can import by name.
    """
    return import_module("cloudpickle") if find_spec("cloudpickle") else pickle


def pickle_or_refuse(work: object, *, problem: str, remedy: str) -> bytes:
    """Pickle the work for another process, or refuse it with the `problem`, the pickler's reason and the `remedy`."""
    try:
        return pickler().dumps(work)
    except Exception as error:  # Each type that cannot be pickled raises an exception of its own choice.
        raise InputError(f"{problem}: {error}. {remedy}") from None


@contextmanager
def main_script_hidden() -> Iterator[None]:
    """Hide the caller's script, which each new process would otherwise run again.

    Whatever the process needs from that script is pickled by value.
    """
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
