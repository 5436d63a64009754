"""A model's files, in a folder or on the Hugging Face hub, and plain messages for why they cannot be had."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RemoteEntryNotFoundError, RevisionNotFoundError

from treadle.engine.hardware import out_of_memory
from treadle.errors import InputError, TreadleError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class Repository:
    """A local folder, or one commit of a hub repository."""

    name: str  # an absolute path, or a hub id
    commit: str | None = None

    def file(self, name: str) -> Path | None:
        """The file on the local disk, downloaded if need be, or None where the repository has no such file."""
        if self.commit is None:
            return Path(self.name, name) if Path(self.name, name).is_file() else None
        with refusing(f"{name} of {self.name} cannot be fetched"):
            try:
                return Path(hf_hub_download(self.name, name, revision=self.commit))
            except EntryNotFoundError:
                return None

    def files(self, names: Iterable[str]) -> list[Path]:
        """Return those of the named files that the repository has."""
        found = [self.file(name) for name in names]
        return [file for file in found if file is not None]


def locate(model: str, revision: str | None, flag: str = "--model") -> tuple[Repository, Path]:
    """The repository of a model or an adapter, and its config file. One that has both configs is an adapter."""
    folder, names = Path(model).expanduser(), (ADAPTER_CONFIG, CONFIG)
    if folder.is_dir():
        repository = Repository(str(folder.resolve()))
        if file := next(filter(None, map(repository.file, names)), None):
            return repository, file
        raise InputError(f"{flag} {model} has no config.json.")
    for name in names:
        try:
            file = Path(hf_hub_download(model, name, revision=revision))
            return Repository(model, file.parent.name), file
        except Exception as error:  # the hub's client has many kinds
            if name == CONFIG or not isinstance(error, EntryNotFoundError):
                raise InputError(f"{flag} {model} {why_not_fetched(error, revision)}") from None
    raise AssertionError


def why_not_fetched(error: BaseException, revision: str | None) -> str:
    """The rest of a sentence that begins with a repository's name."""
    causes: list[BaseException] = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return "is gated. Ask for access on its page on the Hugging Face hub, and sign in with `hf auth login`."
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"has no branch, tag or commit {revision!r} on the Hugging Face hub. Check the revision."
    if isinstance(error, RemoteEntryNotFoundError):
        return f"has no config.json{f' at the revision {revision!r}' if revision else ''}."
    return (
        f"is no folder, and no model of that name{f' with the revision {revision!r}' if revision else ''} could be "
        "fetched from the Hugging Face hub. Check the spelling and the network; a private model needs `hf auth login`."
    )


def read_json(file: Path) -> dict[str, Any]:
    with refusing(f"{file} cannot be read as a model's config"):
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn a library's error into a refusal that begins with `what`."""
    try:
        yield
    except (TreadleError, MemoryError):
        raise
    except Exception as error:  # each library on the way has error classes of its own
        if isinstance(error, RuntimeError) and out_of_memory(error):
            raise
        raise InputError(f"{what}: {' '.join(str(error).split())[:400]}") from None
