"""How functions and objects travel between the processes of one run."""

import pickle
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def pickler() -> ModuleType:
    """Return cloudpickle if it is installed, and otherwise pickle.

    cloudpickle also takes closures and a script's own functions, while pickle takes only what it can import by name.
    """
    return import_module("cloudpickle") if find_spec("cloudpickle") else pickle
