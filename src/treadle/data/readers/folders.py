"""Lists the data files of a folder or a glob, and keeps the splits of a data set apart.

Under `earlier_rules`, a run that has begun gets the files that it began with, and nothing here refuses it.
"""

import glob
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from treadle.data.readers.files import format_of
from treadle.errors import InputError, require
from treadle.plurals import counted

logger = logging.getLogger(__name__)

# These are the names that each role's split goes by. The first is the default for a hub data set.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test",),
}
_NOT_DATA = re.compile(r"(readme|license|licence)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")
_SPLIT_WORDS = frozenset().union(*SPLIT_NAMES.values())
# Files of these types hold data that treadle cannot read.
_UNREADABLE_ROWS = (".xlsx", ".xls", ".ods", ".bz2", ".xz")
_UNREADABLE_DOCUMENTS = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub", ".html", ".htm", ".rst", ".tex", ".mdx")


def glob_files(pattern: str, role: str, *, earlier_rules: bool) -> list[Path]:
    """Return the data files that match a glob, in name order."""
    expanded = str(Path(pattern).expanduser())
    matches = glob.glob(expanded, recursive=True)  # noqa: PTH207 (pathlib refuses absolute patterns)
    all_files = [Path(match) for match in sorted(matches) if not Path(match).is_dir()]
    files = _without_descriptions(all_files, pattern)
    if not files and "*" in pattern:
        raise InputError(f"--data.{role}: no file matches {pattern}.")
    if not files and "," in pattern:
        raise InputError(f"--data.{role}: {pattern} does not exist. Write several sources as a list, such as '[a, b]'.")
    if not files:
        raise InputError(f"--data.{role}: {pattern} does not exist.")
    if not earlier_rules:
        _require_one_split({path: path.name for path in files}, role, source=pattern)
    return files


def folder_files(folder: Path, role: str, *, earlier_rules: bool) -> list[Path]:
    """Return the data files below a folder, in name order. If it holds the splits of a data set, return the role's."""
    files = []
    unknown = []
    for path in _without_descriptions(sorted(_walk(folder)), str(folder)):
        if format_of(path):
            files.append(path)
        else:
            unknown.append(path)
    require(files, f"--data.{role}: {folder} holds no JSON, CSV, TSV, Parquet, Arrow or text file. Try a glob.")
    if not earlier_rules:
        _require_readable(folder, role, files=files, unknown=unknown)
    if unknown:
        logger.warning("%s: files of unknown types are not read: %s.", folder, _first_and_count(unknown))

    # A downloaded data set keeps its splits side by side, and reading them all would train on the test set.
    names = {path: path.relative_to(folder).as_posix() for path in files}
    splits = {_split_of(name) for name in names.values()}
    has_several_splits = len(splits - {None}) > 1
    is_all_splits = None not in splits and not _are_documents(names)
    if has_several_splits and (is_all_splits or earlier_rules):
        return _files_of_split(names, role, folder)
    if not earlier_rules:
        _require_one_split(names, role, source=str(folder))
    return files


def _first_and_count(files: list[Path]) -> str:
    if len(files) == 1:
        return files[0].name
    return f"{files[0].name} and {len(files) - 1:,} more"


def _files_of_split(names: dict[Path, str], role: str, folder: Path) -> list[Path]:
    chosen = [path for path, name in names.items() if _split_of(name) == role]
    require(chosen, f"--data.{role}: {folder} holds several splits, and none is named {role}. Name the files.")
    logger.info("%s holds several splits: reading %d of its %d files as %s.", folder, len(chosen), len(names), role)
    return chosen


def _without_descriptions(files: list[Path], source: str) -> list[Path]:
    """Return the files without any README, licence, or file that `datasets` keeps beside the data, and count those."""
    descriptions = [path for path in files if _NOT_DATA.fullmatch(path.name.lower())]
    if not descriptions:
        return files
    logger.info("%s: files that describe the data are not read: %s.", source, _first_and_count(descriptions))
    left_out = set(descriptions)
    return [path for path in files if path not in left_out]


def _require_readable(folder: Path, role: str, *, files: list[Path], unknown: list[Path]) -> None:
    """Refuse a folder that holds more data of the same sort in a form which treadle cannot read."""
    suffixes: tuple[str, ...] = _UNREADABLE_ROWS
    if all(format_of(path) == "text" for path in files):
        suffixes += _UNREADABLE_DOCUMENTS
    unread = [path for path in unknown if path.suffix.lower() in suffixes]
    if unread:
        raise InputError(
            f"--data.{role}: {folder} seems to hold data in {counted(len(unread), 'file')} "
            f"({_first_and_count(unread)}), in a form that treadle does not read in a folder. Convert that to text, "
            f"JSON Lines or CSV, or name the files to read with a glob, such as '{folder}/**/*{files[0].suffix}'."
        )


def _require_one_split(names: dict[Path, str], role: str, *, source: str) -> None:
    """Refuse files that mix this role's data with some that is named as another split. `names` are their names."""
    if _are_documents(names):
        return
    others = []
    for path, name in names.items():
        split = _split_of(name)
        is_held_out = role == "train" and split in ("valid", "test")
        is_trained_on = role != "train" and split == "train"
        if is_held_out or is_trained_on:
            others.append(path)
    # Where all files are of another split, the user has picked that split.
    if 0 < len(others) < len(names):
        raise InputError(
            f"--data.{role}: {len(others):,} of the {len(names):,} files of {source} are named like another split, "
            f"such as {others[0]}. Name the files to read with a narrower glob, or with a list of files and globs "
            "such as '[a.jsonl, \"more-*.jsonl\"]', which may also include those."
        )


def _are_documents(names: dict[Path, str]) -> bool:
    """Return whether these files are plain texts in whose names words such as "test" stand only by chance.

    The splits of a data set have names that differ in nothing else, as wiki.train.txt and wiki.test.txt do.
    """
    if any(format_of(path) != "text" for path in names):
        return False
    splits_by_rest: dict[tuple[str, ...], set[str | None]] = {}
    top_folders = set()
    for name in names.values():
        rest = tuple(word for word in _words_of(name) if word not in _SPLIT_WORDS)
        splits_by_rest.setdefault(rest, set()).add(_split_of(name))
        top_folders.add(name.partition("/")[0].lower())
    has_split_folders = len({_split_of(folder) for folder in top_folders & _SPLIT_WORDS}) > 1
    has_split_files = any(len(splits - {None}) > 1 for splits in splits_by_rest.values())
    return not (has_split_folders or has_split_files)


def _split_of(name: str) -> str | None:
    """Return the role ("train", "valid" or "test") that a word in a file's name or path names, if any does."""
    words = set(_words_of(name))
    for role, split_names in SPLIT_NAMES.items():
        if words.intersection(split_names):
            return role
    return None


def _words_of(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files below a folder, except hidden ones.

    Unlike `Path.rglob`, this follows links to folders. It also yields broken links and raises on an unreadable folder,
    so that no data goes missing in silence.
    """
    resolved = folder.resolve()
    if resolved in ancestors:  # a link has led back to a folder that is being listed
        return
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, (*ancestors, resolved))
        elif path.is_file() or not path.exists():
            yield path
