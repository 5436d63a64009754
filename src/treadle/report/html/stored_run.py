"""Reads a run's folder for the report, whether it has finished, was killed or is still going."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from treadle.checkpoint.marker import Marker, is_run, read_marker
from treadle.errors import InputError, require
from treadle.loop.best import Best
from treadle.report import jsonl
from treadle.report.events import EVENTS, ListedNotice, listed_notices
from treadle.report.html.curves import Curve
from treadle.report.html.extremes import Extremes, find_extremes
from treadle.report.jsonl import JsonObject
from treadle.report.metrics_file import METRICS
from treadle.report.secrets import redact
from treadle.report.summary import SUMMARY, Summary

CONFIG = "config.yaml"
MARKER = "run.json"
_UNKNOWN = "–"


@dataclass
class StoredRun:
    """What the report shows of one run, as read from its folder."""

    folder: Path
    task: str
    outcome: str  # "unfinished" where the last start has left no summary
    finished_early: bool
    settings: JsonObject  # by flag, such as `optim.lr`
    summary: Summary
    best: Best
    curves: dict[str, Curve]
    seconds: dict[str, float]  # by timer
    events: list[JsonObject]
    warnings: list[ListedNotice]
    fallbacks: list[ListedNotice]
    rollouts: Extremes

    @property
    def model(self) -> object:
        """The `model` setting, or the architecture of a model that was trained from scratch."""
        model = self.settings.get("model")
        if model:
            return model
        model_type = self.settings.get("model.model_type")
        if model_type:
            return f"{model_type}, from scratch"
        return _UNKNOWN

    @property
    def data(self) -> object:
        """The `data.train` setting, or the names of the sources in a mixture."""
        data = self.settings.get("data.train")
        if data:
            return data
        sources = [flag.removeprefix("data.train.") for flag in self.settings if flag.startswith("data.train.")]
        return sources or _UNKNOWN

    @property
    def error(self) -> JsonObject | None:
        """The event of the error that ended a failed run."""
        errors = [event for event in self.events if event["kind"] == "error"]
        if errors and self.outcome == "failed":
            return errors[-1]
        return None


def has_run(folder: Path) -> bool:
    """Return whether `folder` itself is a run's folder, or holds a copy of a run's metrics."""
    return (folder / METRICS).is_file() or (folder / MARKER).is_file()


def read_run(folder: Path) -> StoredRun:
    """Read the run in `folder`, or raise an `InputError` that says why it cannot be read."""
    require(
        has_run(folder) or (folder / CONFIG).is_file(),
        f"{folder} is not a run's folder, and holds none. Give the folder that --out named, or one above it.",
    )
    try:
        return _read_files(folder)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error


def _read_files(folder: Path) -> StoredRun:
    settings = _read_settings(folder / CONFIG)
    marker = Marker()
    if is_run(folder):  # a copy of a run's metrics may come without the marker
        marker = read_marker(folder)
    summary, curves, best = _read_metrics(folder / METRICS, settings, task=marker.get("task"))

    ending = _read_json(folder / SUMMARY)
    if ending.get("step") != summary.step:  # an earlier start left this summary
        ending = {}
    outcome = ending.get("outcome", "unfinished")
    finished_early = outcome == "finished" and bool(ending["state"].get("finished_early"))
    if "best_step" in ending:  # this is the run's own choice, which also knows whether its validation data changed
        best = Best(
            metric=ending["best_metric"],
            step=ending["best_step"],
            value=ending["best_value"],
            left_out=ending.get("best_left_out", 0.0),
        )
    best_is_exported = best.step is not None and best.step == marker.get("exported")

    events = list(jsonl.read(folder / EVENTS))
    notices = listed_notices(folder)
    return StoredRun(
        folder=folder,
        task=marker.get("task") or _UNKNOWN,
        outcome=outcome,
        finished_early=finished_early,
        settings=settings,
        summary=summary,
        best=replace(best, exported=best_is_exported),
        curves=curves,
        seconds=ending.get("seconds", _seconds_in_steps(curves)),
        events=events,
        warnings=notices["warnings"],
        fallbacks=notices["fallbacks"],
        rollouts=find_extremes(_read_rollouts(folder)),
    )


def _seconds_in_steps(curves: dict[str, Curve]) -> dict[str, float]:
    """Return each timer's seconds within training steps, which is all that is known of a run with no summary."""
    seconds = {}
    for name, curve in curves.items():
        if name.startswith("time/"):
            seconds[name.removeprefix("time/")] = sum(curve.values)
    return seconds


def _read_rollouts(folder: Path) -> Iterator[JsonObject]:
    for path in sorted(folder.glob("rollouts/*.jsonl")):
        yield from jsonl.read(path)


def _read_json(path: Path) -> JsonObject:
    """Return the object in a JSON file, or an empty one if the file is missing or damaged."""
    if not path.is_file():
        return {}
    return jsonl.decode(path.read_bytes()) or {}


def _read_metrics(path: Path, settings: JsonObject, *, task: str | None) -> tuple[Summary, dict[str, Curve], Best]:
    """Return the totals, the curves and the best validation, from one pass over metrics.jsonl."""
    summary = Summary()
    best = Best(mode=settings.get("save.best_mode", "auto"), metric=settings.get("save.best"))
    if task == "classify":
        best.preferred = "f1"
    if has_eval_reward(settings):
        best.preferred = "reward"
    curves: dict[str, Curve] = defaultdict(Curve)
    for row in jsonl.read(path):
        step = row.get("step")
        if not isinstance(step, int):
            raise InputError(f"{path} has a row with no whole-numbered step, so treadle did not write it.")
        summary.add(row)
        scalars = jsonl.scalars(row)
        for name, value in scalars.items():
            curves[name].add(step, value)
        if step:
            validation = {name: value for name, value in scalars.items() if name.startswith("eval/")}
            best.add(step, validation)
        for name, value in row.items():
            if value is None:
                curves[name].gaps.append(step)
    curves.pop("step", None)
    return summary, dict(curves), best


def has_eval_reward(settings: JsonObject) -> bool:
    """Return whether a run with these settings, which are by flag, had `--eval.reward`."""
    return bool(settings.get("eval.reward") or settings.get("eval.reward.name"))  # The second has a weight.


def _read_settings(path: Path) -> JsonObject:
    """Return the settings in config.yaml by flag, with their secrets masked."""
    if not path.is_file():
        return {}
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(redact(f"{path} is not valid YAML. Fix or remove it. {error}")) from error
    require(isinstance(settings, dict), f"{path} does not hold settings by name. Fix or remove it.")
    return jsonl.flatten(redact(settings), separator=".")
