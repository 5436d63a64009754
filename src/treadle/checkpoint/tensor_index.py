"""Reads a checkpoint's index of tensors, the file `.metadata`, without running any code from it.

torch.distributed.checkpoint stores the index as a pickle, and a pickle can call any function as it loads. The reader
here allows only the classes that an index is made of.
"""

import pickle
from enum import Enum
from pathlib import Path, PurePosixPath

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata

from treadle.errors import InputError
from treadle.internals.torch import CHECKPOINT_INDEX_HELPERS

INDEX = ".metadata"
_ALLOWED_HELPERS = ("torch.Size", *CHECKPOINT_INDEX_HELPERS)


class SafeReader(dcp.FileSystemReader):
    """Reads a checkpoint's tensors as torch's own reader does, but refuses an index that would run code."""

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        with (Path(self.path) / INDEX).open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        package = module.partition(".")[0]
        if package == "pathlib":  # the index records where it was written, which may have been on any system
            return PurePosixPath
        if module == "builtins" and name == "getattr":
            return _enum_member
        if _is_dtype(module, name) or _is_index_class(module, name) or f"{module}.{name}" in _ALLOWED_HELPERS:
            return super().find_class(module, name)
        raise InputError(f"The checkpoint's index asks to run {module}.{name}, which treadle never writes. Not loaded.")


def _is_dtype(module: str, name: str) -> bool:
    return module == "torch" and isinstance(vars(torch).get(name), torch.dtype)


def _is_index_class(module: str, name: str) -> bool:
    """Return whether torch defines this class for its index. There is no fixed list, as a newer torch may add some."""
    if module != Metadata.__module__:
        return False
    found = vars(dcp.metadata).get(name)
    return isinstance(found, type) and found.__module__ == module


def _enum_member(owner: object, name: str) -> Enum:
    """Stand in for `getattr`, by which the first releases of Python 3.11 pickle a member of an enum."""
    if isinstance(owner, type) and issubclass(owner, Enum) and name in owner.__members__:
        return owner[name]
    raise InputError(
        f"The checkpoint's index asks to read the attribute {name}, which treadle never writes. Not loaded."
    )
