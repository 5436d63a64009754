"""Writes the file of `treadle predict`, which may replace earlier predictions and nothing else."""

import json
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle.commands.json_lines_name import refuse_table_name
from treadle.errors import InputError, TreadleError, require
from treadle.files import sync
from treadle.report import jsonl

Prediction = dict[str, Any]  # `label` and `probabilities`, or `score`

_KEYS = ({"label", "probabilities"}, {"score"})


def require_replaceable(path: Path) -> None:
    """Refuse a path that holds anything but predictions. A file of data never passes, since its rows have a text."""
    try:
        require(not path.is_dir(), f"--to {path} is a folder. Name a file, such as predictions.jsonl.")
        is_replaceable = not path.exists() or (path.is_file() and _has_only_predictions(path))
    except OSError as error:
        raise InputError(f"--to {path} cannot be written: {error.strerror}.") from None
    require(is_replaceable, f"--to {path} holds something other than earlier predictions, and will not be overwritten.")
    refuse_table_name(path)


def _has_only_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return all(set(jsonl.decode(line) or ()) in _KEYS for line in file)


def write_predictions(predictions: Iterable[Prediction], path: Path) -> None:
    """Write a line for each prediction into a hidden file, which takes the place of `path` once it is complete."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("x", encoding="utf-8")
    except OSError as error:
        raise InputError(f"--to {path} cannot be written: {error.strerror}.") from None
    try:
        with file:
            for prediction in predictions:
                file.write(json.dumps(prediction, ensure_ascii=False) + "\n")
        sync(partial)
        partial.replace(path)
    except OSError as error:
        raise TreadleError(f"Cannot write {path}: {error.strerror}. Fix that, then run the same command.") from None
    finally:
        partial.unlink(missing_ok=True)
