"""Renders any number of runs as one HTML page that needs no network."""

import json
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePath

from jinja2 import Environment, PackageLoader

from treadle.checkpoint.sweep_record import SweepRecord
from treadle.report import units
from treadle.report.html.charts import arrange_charts
from treadle.report.html.groups import Replies, excerpt, read_groups
from treadle.report.html.mistakes import Mistakes, read_mistakes
from treadle.report.html.stored_run import StoredRun
from treadle.report.jsonl import JsonObject
from treadle.report.summary import best_text, phases, reward_text

EVENTS_SHOWN = 50  # the latest events of each kind
REPLY_CHARACTERS = 3_000_000  # on the whole page
# These settings have a place of their own on the page, or follow from other settings.
_NOT_LISTED_AS_CHANGED = ("out", "model", "revision", "data.train", "optim.decay_steps")
_SHORT_CHARACTERS = 60

# A table has a row for each label, and in it a cell for each run. The cell is None if that run lacks the value.
Table = dict[str, list[str | None]]


def render(
    named: Mapping[str, StoredRun], defaults: Mapping[str, Mapping[str, object]], *, sweeps: Mapping[Path, SweepRecord]
) -> str:
    """Return the page about these runs.

    `defaults` has each task's default settings, by flag. `sweeps` has those that the runs belong to, by their folders.
    """
    runs = list(named.values())
    settings = _side_by_side([_settings_column(run) for run in runs])
    differing = _differing_rows(settings)
    totals = _side_by_side([_totals_column(run) for run in runs])
    changed = {}
    replies = {}
    mistakes: dict[str, list[Mistakes]] = {}
    chart_data = []
    for name, run in named.items():
        changed[name] = _changed_settings(run, defaults=defaults.get(run.task), differing=differing)
        replies[name] = Replies(groups=[], complete=True)
        mistakes[name] = []
        if run.task == "classify":  # Its evaluations leave predictions, where those of other tasks leave replies.
            mistakes[name] = read_mistakes(run.folder, exported_step=run.best.step if run.best.exported else None)
        else:
            replies[name] = read_groups(run.folder, budget=REPLY_CHARACTERS // len(runs))
        chart_data.append(_chart_data(name, run))
    template = _templates().get_template("report.html")
    return template.render(
        runs=named,
        folders=[run.folder.resolve() for run in runs],
        sweeps=sweeps,
        now=time.time(),
        changed=changed,
        totals=totals,
        charts=arrange_charts(runs),
        replies=replies,
        mistakes=mistakes,
        phases=_phase_names(runs),
        settings=settings,
        differing=differing,
        events_shown=EVENTS_SHOWN,
        data=chart_data,
    )


def _templates() -> Environment:
    """Return the Jinja environment of the page's templates, with the filters that they use."""
    templates = Environment(loader=PackageLoader("treadle.report.html", "assets"), autoescape=True, trim_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters |= {
        "number": units.number,
        "duration": units.duration,
        "phases": phases,
        "excerpt": excerpt,
        "setting": _setting_text,
        "short": _short_setting_text,
        "best": best_text,
        "clock": _utc_text,
    }
    return templates


def _chart_data(name: str, run: StoredRun) -> JsonObject:
    """Return what the page's script needs to draw one run's curves."""
    curves = {metric: curve.thinned() for metric, curve in run.curves.items()}
    resume_steps = {event["step"] for event in run.events if event["kind"] == "resume"}
    return {
        "name": name,
        "curves": curves,
        "resumes": sorted(resume_steps),
        "best": {"metric": run.best.metric, "step": run.best.step},
    }


def _phase_names(runs: list[StoredRun]) -> list[str]:
    """Return the phases that took any time, longest first over all the runs together."""
    seconds: Counter[str] = Counter()
    for run in runs:
        seconds.update(phases(run.seconds))
    return [name for name, total in seconds.most_common() if total]


def _changed_settings(run: StoredRun, *, defaults: Mapping[str, object] | None, differing: Table) -> JsonObject:
    """Return the settings that set a run apart: from the other runs if they differ, and otherwise from the defaults."""
    listed = {flag: value for flag, value in run.settings.items() if not flag.startswith(_NOT_LISTED_AS_CHANGED)}
    if differing:
        return {flag: value for flag, value in listed.items() if flag in differing}
    if not defaults:
        return {}
    return {flag: value for flag, value in listed.items() if value != defaults.get(flag)}


def _settings_column(run: StoredRun) -> dict[str, str]:
    return {flag: _setting_text(value) for flag, value in run.settings.items()}


def _totals_column(run: StoredRun) -> dict[str, str]:
    """Return a run's totals and last values as text, by label."""
    summary = run.summary
    column = {"steps": units.number(summary.step)}
    if "reward" in summary.last:
        column["last reward"] = reward_text(summary.last)
    if "loss" in summary.last:
        column["last loss"] = units.number(summary.last["loss"])
    for name, value in summary.evaluation.items():
        column[name] = units.number(value)
    column.update(summary.facts())
    return column


def _side_by_side(columns: list[dict[str, str]]) -> Table:
    """Join the runs' columns into one table, which has every label that any of them has."""
    table: Table = {}
    for column in columns:
        for label in column:
            if label not in table:
                table[label] = [other.get(label) for other in columns]
    return table


def _differing_rows(table: Table) -> Table:
    """Return the rows in which two runs have different values. A missing value is not a difference."""
    differing = {}
    for label, cells in table.items():
        values = set(cells) - {None}
        if len(values) > 1:
            differing[label] = cells
    return differing


def _setting_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _short_setting_text(value: object) -> str:
    """Return a setting's text for a crowded place: a path loses its leading folders, and long text loses its end."""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, list) and value:
        text = ", ".join(_short_setting_text(item) for item in value)
    else:
        text = _setting_text(value)
    parts = PurePath(text).parts
    if text.startswith("/") and len(parts) > 3:
        text = f"…/{parts[-2]}/{parts[-1]}"
    if len(text) > _SHORT_CHARACTERS:
        text = text[: _SHORT_CHARACTERS - 1] + "…"
    return text


def _utc_text(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(timestamp))
