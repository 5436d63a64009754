"""Resolves a data source (a path, folder, glob, hub id or Python object) to its shards: files or in-memory rows."""

import hashlib
import math
import pickle
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from treadle.data.options import DataOptions
from treadle.data.readers.class_names import class_names_of_features
from treadle.data.readers.files import DataFile, format_of
from treadle.data.readers.folders import SPLIT_NAMES, folder_files, glob_files
from treadle.data.readers.frames import frame_rows, is_frame
from treadle.data.readers.rows import Expected, Row
from treadle.data.readers.seeds import SEEDS_PREFIX, seed_rows
from treadle.errors import InputError, require
from treadle.internals.datasets import fingerprint_of

if TYPE_CHECKING:
    import datasets

_Dataset: TypeAlias = "datasets.Dataset | datasets.IterableDataset"
_DatasetDict: TypeAlias = "datasets.DatasetDict | datasets.IterableDatasetDict"

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
_PATH_LENGTH_LIMIT = 4096


class ObjectRows:
    """A shard that is a Python object: a list of rows, or a data set of the `datasets` library."""

    def __init__(self, name: str, records: Iterable[object]) -> None:
        self.name = name
        self.folder = Path.cwd()  # the paths of images in the rows are relative to this
        self.size: int | None = None  # the number of rows, which a stream does not know
        if isinstance(records, Sized):
            self.size = len(records)
        self._records = records
        self._rows_read = 0

    def progress(self) -> int:
        """Return how many of the shard's `size` rows have been read."""
        return self._rows_read

    def rows(self, expected: Expected = "rows", header_names: Collection[str] = ()) -> Iterator[Row]:
        """Yield the rows. The arguments have no effect here, and are taken so that all shards are read alike."""
        records = self._records
        columnar = _is_dataset(records)
        features = getattr(records, "features", None)
        class_names = class_names_of_features(features.to_dict() if features else None)
        try:
            if _is_untransformed_dataset(records):
                records = records.with_format(None)  # this gives Python values in place of arrays or tensors
            for number, value in enumerate(records, start=1):
                self._rows_read = number
                yield Row(f"{self.name}, row {number}", value, columnar=columnar, class_names=class_names)
        except (OSError, ImportError) as error:  # decoding an image or audio column needs a library of its own
            raise InputError(f"{self.name} cannot be read: {error}") from None

    def digest(self) -> str:
        """Return a hash of the content, for the token cache's key."""
        if _is_untransformed_dataset(self._records):
            return fingerprint_of(self._records)
        digest = hashlib.sha256()
        for row in self.rows():
            try:
                digest.update(pickle.dumps(row.value))
            except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
                raise InputError(f"{row.where} cannot be stored in the cache: {error}. Use plain values.") from None
        return digest.hexdigest()


Shard = DataFile | ObjectRows


def weighted_sources(train: object) -> list[tuple[object, float]]:
    """Return the training sources with their weights in the mix. Without weights, `train` is one source."""
    if isinstance(train, Mapping) and not _is_dataset(train):
        pairs = list(train.items())
    elif isinstance(train, list) and train and all(map(_is_pair, train)):
        pairs = train
    else:
        return [(train, 1.0)]
    require(pairs, "--data.train names no source.")
    for source, weight in pairs:
        require(
            isinstance(weight, int | float) and 0 < weight < math.inf,
            f"--data.train: the weight of {str(source)[:80]} must be a number above 0, not {str(weight)[:80]}.",
        )
    return pairs


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2


def named_sources(sets: object) -> dict[str, object]:
    """Return the evaluation sets by name. A single set that was given no name has the empty string as its name."""
    if sets is None:
        return {}
    if isinstance(sets, Mapping) and not _is_dataset(sets):
        return {str(name): source for name, source in sets.items()}
    return {"": sets}


def find_shards(source: object, role: str, options: DataOptions, *, earlier_rules: bool = False) -> list[Shard]:
    """Return the shards of a source, in order. `role` names the source's flag: "train", "valid" or "test"."""
    if isinstance(source, str | PathLike):
        return _shards_from_name(str(source), role, options, earlier_rules=earlier_rules)
    if isinstance(source, ObjectRows):  # These are rows to which a command has given a name of its own.
        return [source]
    if is_frame(source):
        require(len(source), f"--data.{role} is an empty DataFrame.")
        return [ObjectRows(f"the {role} DataFrame", frame_rows(source))]
    if _is_dataset(source):
        return [_dataset_shard(source, role)]
    if not isinstance(source, list | tuple):
        raise InputError(
            f"--data.{role} must be a path, a hub id, a data set, a DataFrame or a list, not {type(source).__name__}."
        )
    require(source, f"--data.{role} is an empty list.")
    if not all(map(_is_source, source)):
        return [ObjectRows(f"the {role} list", source)]
    shards = []
    for item in source:
        shards.extend(find_shards(item, role, options, earlier_rules=earlier_rules))
    return shards


def describe(shards: list[Shard]) -> str:
    """Return the name that messages use for the source with these shards."""
    if len(shards) == 1:
        return shards[0].name
    return f"{shards[0].name} and {len(shards) - 1:,} more"


def _is_source(item: object) -> bool:
    """Return whether an item of a list is a source of its own, rather than a row."""
    return isinstance(item, str | PathLike) or _is_dataset(item) or is_frame(item)


def _is_dataset(source: object) -> TypeGuard["_Dataset | _DatasetDict"]:
    """Return whether the source is a data set, or a dict of splits, of the `datasets` library."""
    # The library takes seconds to import, and a caller who holds one of its objects has imported it already.
    library = sys.modules.get("datasets")
    if library is None:
        return False
    classes = (library.Dataset, library.IterableDataset, library.DatasetDict, library.IterableDatasetDict)
    return isinstance(source, classes)


def _is_untransformed_dataset(source: object) -> TypeGuard[_Dataset]:
    """Return whether the source is a `datasets` object that gives its rows as stored, with no `with_transform`."""
    if not _is_dataset(source):
        return False
    output_format = getattr(source, "format", {})
    return output_format.get("type") != "custom"


def _dataset_shard(dataset: "_Dataset | _DatasetDict", role: str) -> ObjectRows:
    """Return the shard of a `datasets` object. From a dict of splits, it takes the split that fits the role."""
    import datasets

    if isinstance(dataset, Mapping):
        splits = [name for name in SPLIT_NAMES[role] if name in dataset]
        require(splits, f"--data.{role} has the splits {', '.join(dataset)}. Pass one of them.")
        dataset = dataset[splits[0]]
    if role != "train" and not isinstance(dataset, Sized):  # only training data can be streamed
        dataset = datasets.Dataset.from_list(list(dataset), features=dataset.features)
    return ObjectRows(f"the {role} data set", dataset)


def _shards_from_name(name: str, role: str, options: DataOptions, *, earlier_rules: bool) -> list[Shard]:
    """Return the shards of a folder, a file, a hub id or a glob, which are tried in that order."""
    if not name.strip() or len(name) >= _PATH_LENGTH_LIMIT:
        raise InputError(f"--data.{role} is not a path or a hub id: {name[:80]!r}.")
    if name.startswith(SEEDS_PREFIX):
        return [ObjectRows(name, seed_rows(name, role))]
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return [DataFile(file, options) for file in folder_files(path, role, earlier_rules=earlier_rules)]
        if path.exists():
            require(path.is_file(), f"--data.{role}: {name} can be read only once. Save it as a file first.")
            return [DataFile(path, options)]
    except OSError as error:
        unreadable = str(error.filename or name)
        raise InputError(f"--data.{role}: {unreadable[:200]} cannot be read: {error.strerror}.") from None

    hub_id = _HUB_ID.fullmatch(name)
    if hub_id and not _looks_like_local_path(Path(hub_id["name"])):
        return [_hub_shard(hub_id, role, streaming=options.stream and role == "train")]
    return [DataFile(file, options) for file in glob_files(name, role, earlier_rules=earlier_rules)]


def _looks_like_local_path(path: Path) -> bool:
    """Return whether a name that could be a hub id has a data file's suffix, or starts with a folder that exists."""
    if format_of(path):
        return True
    return len(path.parts) > 1 and path.parent.is_dir()


def _hub_shard(hub_id: re.Match[str], role: str, *, streaming: bool) -> ObjectRows:
    """Load a data set from the Hugging Face Hub."""
    import datasets

    split = hub_id["split"] or SPLIT_NAMES[role][0]
    try:
        with _bars_like_the_hubs():
            dataset = datasets.load_dataset(hub_id["name"], hub_id["config"], split=split, streaming=streaming)
    except Exception as error:  # the hub client, the file systems and the builders share no base class
        cause = " ".join(str(error).split())
        raise InputError(
            f"--data.{role}: {hub_id.string} is no file or folder, and did not load as a hub data set "
            f"(NAME[:CONFIG][@SPLIT]): {cause[:400]}"
        ) from None
    return ObjectRows(hub_id.string, dataset)


@contextmanager
def _bars_like_the_hubs() -> Iterator[None]:
    """Hide the progress bars of `datasets` inside this block, if those of the Hub's client are hidden."""
    import datasets
    from huggingface_hub.utils import are_progress_bars_disabled

    with ExitStack() as restore:
        if are_progress_bars_disabled() and datasets.logging.is_progress_bar_enabled():
            restore.callback(datasets.logging.enable_progress_bar)
            datasets.logging.disable_progress_bar()
        yield
