"""Runs `treadle predict`, which gives each row of some data its label and its probabilities, or its score."""

from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import overload

from treadle.checkpoint.restore import find_source
from treadle.commands.predict.classifier import classify_rows
from treadle.commands.predict.options import CLASSIFIER_DATA_FLAGS, DATA_FLAGS
from treadle.commands.predict.output import Prediction, require_replaceable, write_predictions
from treadle.commands.predict.reward_model import score_rows
from treadle.data.options import DataOptions
from treadle.data.readers.sources import ObjectRows
from treadle.engine.hardware import choose_device, choose_dtype
from treadle.engine.options import Device, Precision
from treadle.errors import renaming_flags, require
from treadle.report.run_log import console_log
from treadle.run.classifier_input import text_column


@overload
def predict(
    model: str | PathLike[str],
    data: object,
    to: None = None,
    *,
    device: Device = ...,
    precision: Precision = ...,
    data_options: DataOptions | None = ...,
) -> list[Prediction]: ...
@overload
def predict(
    model: str | PathLike[str],
    data: object,
    to: str | PathLike[str],
    *,
    device: Device = ...,
    precision: Precision = ...,
    data_options: DataOptions | None = ...,
) -> Path: ...
def predict(
    model: str | PathLike[str],
    data: object,
    to: str | PathLike[str] | None = None,
    *,
    device: Device = "auto",
    precision: Precision = "auto",
    data_options: DataOptions | None = None,
) -> list[Prediction] | Path:
    """Return for each row of `data`, in order, a classifier's `label` and `probabilities`, or a reward model's `score`.

    `data` is a file, a hub id, a data set, a DataFrame, or a list of rows or of texts. With `to`, the predictions are
    written into that JSON Lines file instead, and its path is returned.
    """
    with console_log():
        predictions = _predictions(model, data, data_options or DataOptions(), device=device, precision=precision)
        if to is None:
            return list(predictions)
        path = Path(to).expanduser()
        require_replaceable(path)
        write_predictions(predictions, path)
        return path


def _predictions(
    model: str | PathLike[str], data: object, options: DataOptions, *, device: Device, precision: Precision
) -> Iterator[Prediction]:
    """Yield the predictions. Nothing is read or loaded until the first is asked for."""
    source = find_source(Path(model) if isinstance(model, PathLike) else model)
    require(
        source.scalar,
        f"--model {model} is neither a classifier nor a reward model. Train one from it with `treadle classify` or "
        "`treadle reward`, or sample its replies with `treadle generate`.",
    )
    is_classifier = bool(source.labels) or source.encoder
    _require_effects(options, is_classifier=is_classifier)
    chosen_device = choose_device(device)
    dtype = choose_dtype(precision, chosen_device)
    if isinstance(data, list | tuple):  # In training, a list of strings would name files.
        column = options.text_field or text_column(source)
        data = ObjectRows("the list", [{column: row} if isinstance(row, str) else row for row in data])
    options = replace(options, train=data)
    with renaming_flags({"--data.train": "--data"}):
        if is_classifier:
            yield from classify_rows(source, options, device=chosen_device, dtype=dtype)
        else:
            yield from score_rows(str(model), options, device=chosen_device, dtype=dtype)


def _require_effects(options: DataOptions, *, is_classifier: bool) -> None:
    """Refuse the options that the prediction would pass over."""
    used = set(DATA_FLAGS)
    if not is_classifier:
        used.difference_update(CLASSIFIER_DATA_FLAGS)
    defaults = vars(DataOptions())
    unused = [f"--data.{name}" for name, value in vars(options).items() if name not in used and value != defaults[name]]
    model = "a classifier" if is_classifier else "a reward model"
    require(not unused, f"In the predictions of {model}, {', '.join(unused)} would have no effect. Leave that out.")
