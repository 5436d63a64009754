"""Finds out whether two runs' folders hold the same run, bit for bit."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from treadle.checkpoint.restore import find_checkpoint
from treadle.report import jsonl
from treadle.report.jsonl import JsonObject
from treadle.report.metrics_file import METRICS
from treadle.rollout import files

_TIMED = ("step_seconds", "time/", "speed/", "memory/")  # metrics that begin so depend on the clock or the machine


def trained_weights(run: Path) -> dict[str, dict[str, Tensor]]:
    """Return each trained model's weights in the run's newest checkpoint."""
    return find_checkpoint(Path(run)).read("engine", "weights")


def untimed_metrics(run: Path) -> list[JsonObject]:
    """Return the run's rows of metrics, without the metrics that depend on the clock or the machine."""
    rows = []
    for row in jsonl.read(Path(run) / METRICS):
        rows.append({key: value for key, value in row.items() if not key.startswith(_TIMED)})
    return rows


def rollouts(run: Path) -> list[JsonObject]:
    """Return the rows of all the run's rollout files, in order."""
    rows: list[JsonObject] = []
    for file in sorted(Path(run, files.FOLDER).glob("*.jsonl")):
        rows.extend(jsonl.read(file))
    return rows


def differences(actual: Path, expected: Path) -> Iterator[str]:
    """Yield the name of each trained tensor, metric and rollout field that differs between the two runs."""
    actual_weights = trained_weights(actual)
    for model_name, tensors in trained_weights(expected).items():
        for key, tensor in tensors.items():
            if not torch.equal(tensor, actual_weights[model_name][key]):
                yield f"{model_name}.{key}"
    yield from _row_differences(untimed_metrics(actual), untimed_metrics(expected), what="metrics")
    yield from _row_differences(rollouts(actual), rollouts(expected), what="rollouts")


def _row_differences(actual: list[JsonObject], expected: list[JsonObject], *, what: str) -> Iterator[str]:
    if len(actual) != len(expected):
        yield f"the number of rows of {what}"
    for actual_row, expected_row in zip(actual, expected, strict=False):
        for key in actual_row | expected_row:
            if actual_row.get(key) != expected_row.get(key):
                yield f"{key} at step {actual_row['step']}"
