"""Runs `treadle report`, which finds runs' folders and writes one HTML page about them."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.checkpoint.sweep_record import SweepRecord, is_sweep, read_sweep
from treadle.errors import InputError, require
from treadle.report.html.page import render
from treadle.report.html.stored_run import StoredRun, has_run, read_run
from treadle.report.jsonl import plain
from treadle.tasks.options import Fit
from treadle.tasks.registry import TASKS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

logger = logging.getLogger(__name__)

_SEARCH_DEPTH = 3  # so many levels of folders are searched for runs


def write_report(runs: Sequence[str | Path], to: str | Path) -> Path:
    """Write one self-contained HTML page about these runs, and return its path.

    A folder that is not a run itself stands for all the runs in it. The trials of a sweep are ranked.
    """
    require(runs and not isinstance(runs, str), "Give a list of one or more run folders.")
    to = Path(to).expanduser()
    if to.exists():
        is_page = not to.is_dir() and to.suffix in (".html", ".htm")
        require(is_page, f"{to} exists and is not an HTML file. Name the page to write, such as report.html.")

    runs_by_folder: dict[Path, StoredRun] = {}
    sweeps: dict[Path, SweepRecord] = {}
    for given in runs:
        folder = Path(given).expanduser()
        found = _read_runs(folder)
        if not has_run(folder):  # A trial that is named alone is reported as any other run is.
            sweeps |= {run.parent: read_sweep(run.parent) for run in found if is_sweep(run.parent)}
        runs_by_folder |= found
    runs_by_folder = _with_trials_ranked(runs_by_folder, sweeps)
    names = _display_names(list(runs_by_folder))
    runs_by_name = dict(zip(names, runs_by_folder.values(), strict=True))
    options_classes = {**TASKS, Fit.task: Fit}
    defaults = {task: _defaults_of(options_class) for task, options_class in options_classes.items()}
    page = render(runs_by_name, defaults, sweeps=sweeps)

    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(page, encoding="utf-8", errors="replace")  # a model can write half a surrogate pair
    except OSError as error:
        raise InputError(f"Cannot write {to}: {error.strerror}. Name another place for the page.") from error
    return to


def _read_runs(given: Path) -> dict[Path, StoredRun]:
    """Return the run in this folder, or else all the runs below it, by their absolute paths.

    A run below it that cannot be read is left out with a warning.
    """
    folders = []
    if not has_run(given):
        folders = list(_find_runs(given, depth=_SEARCH_DEPTH))
    if not folders:
        run = read_run(given)  # this says what is wrong if the folder is no run either
        return {given.resolve(): run}
    runs = {}
    for folder in folders:
        try:
            runs[folder.resolve()] = read_run(folder)
        except InputError as error:
            logger.warning("%s is left out of the report. %s", folder, error)
    require(runs, f"None of the runs in {given} can be read. The warnings above say why.")
    return runs


def _find_runs(parent: Path, *, depth: int) -> Iterator[Path]:
    for folder in sorted(parent.glob("*/")):
        if has_run(folder):
            yield folder
        elif depth > 1:
            yield from _find_runs(folder, depth=depth - 1)


def _with_trials_ranked(runs: dict[Path, StoredRun], sweeps: dict[Path, SweepRecord]) -> dict[Path, StoredRun]:
    """Return the runs with each sweep's trials first, in the order of its ranking."""
    ranked = {}
    for folder, sweep in sweeps.items():
        for trial in sweep.ranking():
            path = folder / trial.name
            if path in runs:
                ranked[path] = runs[path]
    return ranked | runs


def _display_names(folders: list[Path]) -> list[str]:
    """Return each folder's name. If two names are equal, return each path from the folders' common parent instead."""
    names = [folder.name for folder in folders]
    if len(set(names)) == len(names):
        return names
    common_parent = os.path.commonpath(folders)
    return [str(folder.relative_to(common_parent)) for folder in folders]


def _defaults_of(options_class: "type[DataclassInstance]", prefix: str = "") -> dict[str, object]:
    """Return the default of each flag of an options class, as config.yaml would store it."""
    defaults: dict[str, object] = {}
    for field in fields(options_class):
        name = prefix + field.name
        if isinstance(field.type, type) and is_dataclass(field.type):
            defaults |= _defaults_of(field.type, prefix=f"{name}.")
        elif field.default_factory is MISSING:
            defaults[name] = plain(field.default)
        else:
            defaults[name] = plain(field.default_factory())
    return defaults
