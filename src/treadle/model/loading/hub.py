"""Finds a model's files in a folder or on the Hugging Face hub, and says plainly why they cannot be had."""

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

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# A classifier's adapter has the model's config, with its labels, in this file. A config.json would hide the base model.
CLASSIFIER_CONFIG = "classifier_config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

_LONGEST_QUOTE = 400  # characters of another library's error


@dataclass(frozen=True)
class Repository:
    """A local folder, or one commit of a repository on the hub."""

    name: str  # an absolute path, or a hub id
    commit: str | None = None  # None for a local folder

    def file(self, name: str) -> Path | None:
        """Return the file on the local disk, downloaded if need be, or None if the repository has no such file."""
        if self.commit is None:
            file = Path(self.name, name)
            return file if file.is_file() else None
        with as_input_error(f"{name} of {self.name} cannot be fetched"):
            try:
                return Path(hf_hub_download(self.name, name, revision=self.commit))
            except EntryNotFoundError:
                return None

    def files(self, names: Iterable[str]) -> list[Path]:
        """Return those of the named files that the repository has."""
        found = [self.file(name) for name in names]
        return [file for file in found if file is not None]


def locate(model: str, revision: str | None, flag: str = "The model") -> tuple[Repository, Path]:
    """Return the repository of a model or an adapter, and its config file. `flag` begins any error message.

    A repository that has both kinds of config is an adapter.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        repository = Repository(str(folder.resolve()))
        config_file = repository.file(ADAPTER_CONFIG) or repository.file(CONFIG)
        if config_file is None:
            raise InputError(f"{flag} {model} has no config.json.")
        return repository, config_file
    try:
        config_file = _download_config(model, revision)
    except Exception as error:  # The hub's client raises errors of many kinds.
        raise InputError(f"{flag} {model} {why_not_fetched(error, revision)}") from None
    commit = config_file.parent.name  # The hub's cache names each snapshot's folder by its commit.
    return Repository(model, commit), config_file


def _download_config(model: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(model, ADAPTER_CONFIG, revision=revision))
    except EntryNotFoundError:
        return Path(hf_hub_download(model, CONFIG, revision=revision))


def why_not_fetched(error: BaseException, revision: str | None) -> str:
    """Explain an error of the hub's client, as the rest of a sentence that begins with the repository's name."""
    if _is_caused_by(error, GatedRepoError):
        return "is gated. Ask for access on its page on the Hugging Face hub, and sign in with `hf auth login`."
    if _is_caused_by(error, RevisionNotFoundError):
        return f"has no branch, tag or commit {revision!r} on the Hugging Face hub. Check the revision."
    if isinstance(error, RemoteEntryNotFoundError):
        at_revision = f" at the revision {revision!r}" if revision else ""
        return f"has no config.json{at_revision}."
    with_revision = f" with the revision {revision!r}" if revision else ""
    return (
        f"is no folder, and no model of that name{with_revision} could be fetched from the Hugging Face hub. "
        "Check the spelling and the network; a private model needs `hf auth login`."
    )


def _is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    while error is not None:
        if isinstance(error, kind):
            return True
        error = error.__cause__
    return False


def read_json(file: Path) -> dict[str, Any]:
    """Return the settings in a config file, or refuse a file that is not a JSON object."""
    with as_input_error(f"{file} cannot be read as a model's config"):
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))


@contextmanager
def as_input_error(problem: str) -> Iterator[None]:
    """Inside the block, turn another library's error into an `InputError` whose message begins with `problem`."""
    try:
        yield
    except (TreadleError, MemoryError):
        raise
    except Exception as error:  # Each library on the way has error classes of its own.
        if isinstance(error, RuntimeError) and out_of_memory(error):
            raise
        one_line = " ".join(str(error).split())
        raise InputError(f"{problem}: {one_line[:_LONGEST_QUOTE]}") from None
