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
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from treadle.errors import InputError, TreadleError
from treadle.files import sync
from treadle.loop.encoding import decode, encode

FORMAT = 1
MANIFEST = "manifest.json"
_STATE = "state.json"

warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")


@dataclass(frozen=True)
class Snapshot:
    """State that is ready to be written."""

    document: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, record: dict[str, Any], state: dict[str, Any], *, copy: bool) -> "Snapshot":
        """Without `copy`, it must be written before training goes on."""
        tensors: dict[str, Tensor] = {}
        document = {"record": record, "state": encode(state, tensors)}
        return cls(document, {key: t.to("cpu", copy=True) for key, t in tensors.items()} if copy else tensors)

    def write(self, path: Path, scratch: Path) -> None:
        """Fill `scratch`, and rename it to `path` once every byte is on the disk."""
        try:
            scratch.mkdir(parents=True)
            dcp.save(self.tensors, storage_writer=dcp.FileSystemWriter(scratch), no_dist=True)
            (scratch / _STATE).write_text(json.dumps(self.document))
            files = {file.name: _sha256(file) for file in sorted(scratch.iterdir())}
            (scratch / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=2))
            sync(*scratch.iterdir(), scratch)
            scratch.rename(path)
            sync(path.parent)
        except (OSError, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            # torch.save hides the operating system's error behind one of its own.
            while not isinstance(cause, OSError) and cause.__context__ is not None:
                cause = cause.__context__
            shutil.rmtree(scratch, ignore_errors=True)
            size = sum(tensor.nbytes for tensor in self.tensors.values())
            raise TreadleError(
                f"Could not write {path}: {getattr(cause, 'strerror', None) or cause}. A checkpoint needs about "
                f"{size / 1e6:,.0f} MB. Earlier checkpoints are intact: make room, then run the same command."
            ) from None


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return self._document["state"]["counters"]["step"]

    @property
    def record(self) -> dict[str, Any]:
        """What the run was: its identity, its settings, and what was resolved at its first start."""
        return self._document["record"]

    @cached_property
    def _document(self) -> dict[str, Any]:
        return json.loads((self.path / _STATE).read_text())

    def files(self) -> dict[str, str]:
        """Its files and their checksums. Raises OSError or ValueError where the manifest is damaged."""
        match json.loads((self.path / MANIFEST).read_text()):
            case {"format": int(version)} if version > FORMAT:
                raise InputError(
                    f"{self.path} has format {version}, and this treadle reads up to {FORMAT}. Upgrade it."
                )
            case {"format": int(), "files": {"state.json": _, ".metadata": _} as files}:
                return files
        raise ValueError("not a manifest")

    def damage(self) -> str | None:
        """What is wrong with it, or None where every checksum holds."""
        try:
            files = self.files()
        except (OSError, ValueError):
            return f"{MANIFEST} is missing or unreadable"
        for name, checksum in files.items():
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if _sha256(self.path / name) != checksum:
                return f"{name} does not match its checksum"
        return None

    def read(self, *keys: str) -> Any:
        """The saved state, or only the part of it under `keys`, with its tensors on the CPU."""
        part = self._document["state"]
        for key in keys:
            part = part[key]
        reader = _Reader(self.path)
        entries = reader.read_metadata().state_dict_metadata
        tensors: dict[str, Tensor] = {}

        def allocate(key: str) -> Tensor:
            entry = entries[key]
            if not isinstance(entry, TensorStorageMetadata):  # anything else would be unpickled
                raise InputError(f"{self.path} holds something other than a tensor at {key}. It was not loaded.")
            tensors[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
            return tensors[key]

        state = decode(part, allocate)
        if tensors:
            dcp.load(tensors, storage_reader=reader, no_dist=True)
        return state


class _Reader(dcp.FileSystemReader):
    """torch keeps its index of tensors as a pickle. This reads it with nothing but the index's own classes."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED = frozenset(
        {"torch.Size", "torch.serialization._get_layout", "torch.distributed.checkpoint.filesystem._StorageInfo"}
        | {
            f"torch.distributed.checkpoint.metadata.{name}"
            for name in (
                "Metadata",
                "MetadataIndex",
                "StorageMeta",
                "TensorStorageMetadata",
                "ChunkStorageMetadata",
                "TensorProperties",
                "_MEM_FORMAT_ENCODING",
            )
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where it was written, on any system
            return PurePosixPath
        if f"{module}.{name}" in self._ALLOWED or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        raise InputError(f"The checkpoint's index asks to run {module}.{name}, which treadle never writes. Not loaded.")


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
