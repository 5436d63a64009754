"""Reads a run's folder for the report, whether it has finished, was killed or is still going."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from treadle.checkpoint.folder import is_run, read_marker
from treadle.errors import InputError, require
from treadle.loop.best import Best
from treadle.report import jsonl
from treadle.report.events import EVENTS, listed_notices
from treadle.report.html.curves import Curve
from treadle.report.html.extremes import Extremes, find_extremes
from treadle.report.metrics_file import METRICS
from treadle.report.secrets import redact
from treadle.report.summary import SUMMARY, Summary

CONFIG, MARKER = "config.yaml", "run.json"


@dataclass
class StoredRun:
    folder: Path
    task: str
    outcome: str  # "unfinished" where the last start has left no summary
    finished_early: bool
    settings: dict[str, Any]  # by flag: `optim.lr`
    summary: Summary
    best: Best
    curves: dict[str, Curve]
    seconds: dict[str, float]  # by timer
    events: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    fallbacks: list[dict[str, Any]]
    rollouts: Extremes

    @property
    def model(self) -> Any:
        configured = self.settings.get("model.model_type")
        return self.settings.get("model") or (f"{configured}, from scratch" if configured else "–")

    @property
    def data(self) -> Any:
        mixed = [flag.removeprefix("data.train.") for flag in self.settings if flag.startswith("data.train.")]
        return self.settings.get("data.train") or mixed or "–"

    @property
    def error(self) -> dict[str, Any] | None:
        """The event of the error that ended a failed run."""
        errors = [event for event in self.events if event["kind"] == "error"]
        return errors[-1] if errors and self.outcome == "failed" else None


def has_run(folder: Path) -> bool:
    return (folder / METRICS).is_file() or (folder / MARKER).is_file()


def read_run(folder: Path) -> StoredRun:
    require(
        has_run(folder) or (folder / CONFIG).is_file(),
        f"{folder} is not a run's folder, and holds none. Give the folder that --out named, or one above it.",
    )
    try:
        settings = _read_settings(folder / CONFIG)
        marker = read_marker(folder) if is_run(folder) else {}  # a copy of a run's metrics may come without it
        summary, curves, best = _read_metrics(folder / METRICS, settings)
        ending = _read_json(folder / SUMMARY)
        if ending.get("step") != summary.step:  # left by an earlier start
            ending = {}
        if "best_step" in ending:  # the run's own choice, which also knows whether its validation data changed
            best = Best(metric=ending["best_metric"], step=ending["best_step"], value=ending["best_value"])
        in_steps = {name[5:]: sum(curve.values) for name, curve in curves.items() if name.startswith("time/")}
        return StoredRun(
            folder=folder,
            task=marker.get("task") or "–",
            outcome=ending.get("outcome", "unfinished"),
            finished_early=ending.get("outcome") == "finished" and bool(ending["state"].get("finished_early")),
            settings=settings,
            summary=summary,
            best=replace(best, exported=best.step is not None and best.step == marker.get("exported")),
            curves=curves,
            seconds=ending.get("seconds", in_steps),
            events=list(jsonl.read(folder / EVENTS)),
            **listed_notices(folder),
            rollouts=find_extremes(row for path in sorted(folder.glob("rollouts/*.jsonl")) for row in jsonl.read(path)),
        )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error


def _read_json(path: Path) -> dict[str, Any]:
    return (jsonl.decode(path.read_bytes()) if path.is_file() else None) or {}


def _read_metrics(path: Path, settings: dict[str, Any]) -> tuple[Summary, dict[str, Curve], Best]:
    summary, best = Summary(), Best(mode=settings.get("save.best_mode", "auto"), metric=settings.get("save.best"))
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
            best.add(step, {name: value for name, value in scalars.items() if name.startswith("eval/")})
        for name, value in row.items():
            if value is None:
                curves[name].gaps.append(step)
    return summary, {name: curve for name, curve in curves.items() if name != "step"}, best


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = (yaml.safe_load(path.read_bytes()) if path.is_file() else None) or {}
    except yaml.YAMLError as error:
        raise InputError(redact(f"{path} is not valid YAML. Fix or remove it. {error}")) from error
    require(isinstance(settings, dict), f"{path} does not hold settings by name. Fix or remove it.")
    return jsonl.flatten(redact(settings), ".")
