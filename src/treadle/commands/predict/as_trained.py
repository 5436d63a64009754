"""Finds the flags with which a classifier's run read its texts, so that a prediction gives the model the same input."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.checkpoint.restore import checkpoint_behind
from treadle.data.formats.labelled.columns import HEADER_NAMES
from treadle.data.options import DataOptions
from treadle.data.readers.rows import plain_name
from treadle.data.readers.sources import find_shards
from treadle.errors import InputError
from treadle.run.settings import read_config

logger = logging.getLogger(__name__)

_COLUMN_FLAGS = ("text_field", "prompt_field", "response_field", "context_field")


def as_trained(options: DataOptions, model: str) -> DataOptions:
    """Return the options with the run's own values for the flags that are not set, if `model` belongs to a run.

    The run's columns are taken only if the user names none, and the data has all of them.
    """
    stored = _data_settings(Path(model).expanduser())
    taken = {name: stored[name] for name in ("max_length", "system") if stored.get(name) and not getattr(options, name)}
    if not (options.named_columns or options.ignore_columns):
        columns = {name: stored[name] for name in (*_COLUMN_FLAGS, "ignore_columns") if stored.get(name)}
        if _has_named_columns(replace(options, **columns)):
            taken |= columns
    if taken:
        logger.info("As in training: %s.", ", ".join(f"--data.{name} {value!r:.60}" for name, value in taken.items()))
    return replace(options, **taken)


def _data_settings(model: Path) -> dict[str, Any]:
    """Return the `--data.*` settings of the model's run, or none if it has no run."""
    with suppress(InputError):  # A run's model/ is still whole when its checkpoints have been deleted.
        checkpoint = checkpoint_behind(model)
        if checkpoint:
            return read_config(checkpoint.path.resolve().parent.parent).get("data", {})
    return {}


def _has_named_columns(options: DataOptions) -> bool:
    """Return whether the data's first row has every column that the options name."""
    named = {plain_name(name.partition(".")[0]) for name in options.named_columns}
    for shard in find_shards(options.train, "train", options):
        for row in shard.rows(header_names=HEADER_NAMES):
            if isinstance(row.value, dict):
                return named <= {plain_name(str(key).partition(".")[0]) for key in row.value}
    return False
