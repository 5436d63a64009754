"""One checkpoint on disk: writing it atomically, checking it, and reading it without running any code from it.

manifest.json       the format version, and the SHA-256 of every other file
state.json          the run's record and all state, with each tensor replaced by its key
.metadata, *.distcp the tensors, written by torch.distributed.checkpoint
"""

import hashlib
import json
import pickle
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, reduce
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from treadle.checkpoint.encoding import decode, encode, merged
from treadle.checkpoint.migration import FORMAT, migrate
from treadle.distributed.ranks import ALONE, Ranks
from treadle.errors import InputError, TreadleError, require
from treadle.files import sync
from treadle.internals.torch import CHECKPOINT_INDEX_HELPERS

MANIFEST = "manifest.json"
_STATE = "state.json"

warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")


@dataclass(frozen=True)
class Snapshot:
    """A run's state in the form in which it is written: a JSON document, and the tensors that it names."""

    document: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, record: dict[str, Any], state: dict[str, Any], *, copy: bool) -> "Snapshot":
        """Encode `state`. Without `copy`, the tensors are live, and must be written before training goes on."""
        tensors: dict[str, Tensor] = {}
        document = {"record": record, "state": encode(state, tensors)}
        return cls(document, {key: t.to("cpu", copy=True) for key, t in tensors.items()} if copy else tensors)

    def write(self, path: Path, scratch: Path, ranks: Ranks = ALONE) -> None:
        """Write every rank's tensors into the folder `scratch`, and then commit that as the checkpoint `path`."""

        def synced_files() -> tuple[dict[str, str], Any]:
            with self._explained(path):
                files = sorted(scratch.glob(f"__{ranks.rank}_*.distcp"))
                sync(*files)
                return {file.name: _sha256(file) for file in files}, self.document["state"]

        try:
            with self._explained(path):
                writer = dcp.FileSystemWriter(scratch, per_thread_copy_ahead=0)  # or this thread would open GPU 0
                dcp.save(self.tensors, storage_writer=writer, process_group=ranks.group, no_dist=ranks.size == 1)
            parts = ranks.each(synced_files)
            ranks.decide(lambda: self._commit(scratch, path, parts))
        except TreadleError:
            if ranks.first:
                shutil.rmtree(scratch, ignore_errors=True)
            raise

    def _commit(self, scratch: Path, path: Path, parts: list[tuple[dict[str, str], Any]]) -> None:
        """Make the checkpoint complete. `parts` has each rank's file checksums and encoded state."""
        with self._explained(path):
            state = reduce(merged, (state for _, state in parts))
            (scratch / _STATE).write_text(json.dumps({**self.document, "state": state}))
            files = {name: checksum for files, _ in parts for name, checksum in files.items()}
            files |= {name: _sha256(scratch / name) for name in (".metadata", _STATE)}
            (scratch / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=2))
            sync(*(scratch / name for name in (".metadata", _STATE, MANIFEST)), scratch)
            scratch.rename(path)  # atomic: before this no checkpoint exists, and after it a complete one
            sync(path.parent)

    @contextmanager
    def _explained(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            # torch.save hides the operating system's error behind one of its own.
            while not isinstance(cause, OSError) and cause.__context__ is not None:
                cause = cause.__context__
            size = sum(tensor.nbytes for tensor in self.tensors.values())
            raise TreadleError(
                f"Could not write {path}: {getattr(cause, 'strerror', None) or cause}. A checkpoint needs about "
                f"{size / 1e6:,.0f} MB. Earlier checkpoints are intact: free some space, then run the same command."
            ) from None


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return self._document["state"]["counters"]["step"]

    @property
    def record(self) -> dict[str, Any]:
        """The run's description: its identity, its settings, and what was resolved at its first start."""
        return self._document["record"]

    @cached_property
    def _document(self) -> dict[str, Any]:
        return migrate(json.loads((self.path / _STATE).read_text()), self._manifest()["format"])

    def files(self) -> dict[str, str]:
        """The checkpoint's files and their checksums. Raises OSError or ValueError where the manifest is damaged."""
        return self._manifest()["files"]

    def _manifest(self) -> dict[str, Any]:
        manifest = json.loads((self.path / MANIFEST).read_text())
        match manifest:
            case {"format": int(version)} if version > FORMAT:
                raise InputError(
                    f"{self.path} has format {version}, and this treadle reads up to {FORMAT}. Upgrade it."
                )
            case {"format": int(), "files": {"state.json": _, ".metadata": _}}:
                return manifest
        raise ValueError("not a manifest")

    def damage(self, ranks: Ranks = ALONE) -> str | None:
        """What is wrong with the checkpoint, or None if every checksum holds. The ranks share the reading."""
        return next(filter(None, ranks.each(lambda: self._damage(slice(ranks.rank, None, ranks.size)))), None)

    def _damage(self, share: slice) -> str | None:
        try:
            files = self.files()
        except (OSError, ValueError):
            return f"{MANIFEST} is missing or unreadable"
        for name, checksum in list(files.items())[share]:
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if _sha256(self.path / name) != checksum:
                return f"{name} does not match its checksum"
        return None

    def names(self, *keys: str) -> list[str]:
        """The keys of the mapping under `keys`, which may be absent."""
        return list(reduce(lambda part, key: part.get(key, {}), keys, self._document["state"]))

    def read(self, *keys: str, room_for: Callable[[Any], Any] = lambda outline: outline) -> Any:
        """The saved state, or only the part of it under `keys`, with its tensors on the CPU.

        `room_for` gets the state with meta tensors. It may drop parts, and put in tensors or shards to read into.
        """
        part = self._document["state"]
        for key in keys:
            part = part[key]
        reader = _Reader(self.path)
        entries = reader.read_metadata().state_dict_metadata

        def outline(key: str) -> Tensor:
            entry = entries[key]
            if not isinstance(entry, TensorStorageMetadata):  # anything else would be unpickled
                raise InputError(f"{self.path} holds something other than a tensor at {key}. It was not loaded.")
            return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

        tensors: dict[str, Tensor] = {}
        wanted = encode(room_for(decode(part, outline)), tensors, "".join(f"/{key}" for key in keys))
        for key, tensor in tensors.items():
            require(key in entries and outline(key).shape == tensor.shape, f"{self.path} does not fit at {key[1:]}.")
            tensors[key] = torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor
        if tensors:
            dcp.load(tensors, storage_reader=reader, no_dist=True)
        return decode(wanted, tensors.__getitem__)


class _Reader(dcp.FileSystemReader):
    """torch keeps its index of tensors as a pickle. This reads it with nothing but the index's own classes."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    _HELPERS = ("torch.Size", *CHECKPOINT_INDEX_HELPERS)

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where it was written, on any system
            return PurePosixPath
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        # Any record that torch defines for its index, since a newer torch may add some.
        kind = vars(dcp.metadata).get(name)
        record = module == Metadata.__module__ and isinstance(kind, type) and kind.__module__ == module
        if dtype or record or f"{module}.{name}" in self._HELPERS:
            return super().find_class(module, name)
        raise InputError(f"The checkpoint's index asks to run {module}.{name}, which treadle never writes. Not loaded.")


def _enum_member(kind: object, name: str) -> Enum:
    """Stand in for `getattr`, by which the first releases of Python 3.11 pickle a member of an enum."""
    if isinstance(kind, type) and issubclass(kind, Enum) and name in kind.__members__:
        return kind[name]
    raise InputError(
        f"The checkpoint's index asks to read the attribute {name}, which treadle never writes. Not loaded."
    )


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
