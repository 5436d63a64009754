"""Decides which charts the report has, and in what order."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.report.html.stored_run import StoredRun, has_eval_reward

# A chart's group is chosen by the first part of its metric's name. Any other metric goes under "Training".
RL_METRICS = ("left_out", "failed", "length", "truncated", "entropy", "kl")
RESULTS = ("reward", "accuracy", "eval", "test")
COSTS = ("speed", "step_seconds", "memory")
TOKENS = ("tokens", "computed_tokens", "shared_tokens", "recomputed_tokens", "generated_tokens")
COUNTERS = ("time", *TOKENS, "rollouts", "flops", "samples", "epoch", "episode", "skipped")
_AVERAGE_SUFFIXES = ("_last_10", "_last_50", "_run")

# A chart is the names of its metrics: one, or a training metric and then the same on each validation set.
Chart = list[str]


@dataclass(frozen=True)
class Charts:
    """The charts of a report, by their place on the page."""

    main: list[Chart]  # on the first screen
    groups: dict[str, list[Chart]]  # by title
    flat: dict[str, float]  # the metrics that never moved, with their values


def arrange_charts(runs: Sequence[StoredRun]) -> Charts:
    """Give each metric of these runs one place on the page. Each stage takes its charts out of those that remain."""
    remaining = _charts_by_metric(_charted_metrics(runs))
    main = _take_main(remaining, runs)
    flat = _take_flat(remaining, runs)
    results = _take_by_prefix(remaining, RL_METRICS + RESULTS)
    costs = _take_by_prefix(remaining, COSTS)
    counters = _take_by_prefix(remaining, COUNTERS)
    groups = {
        "Results": results,
        "Training": list(remaining.values()),
        "Speed and memory": costs,
        "Seconds by phase, and counters": counters,
    }
    filled_groups = {title: group for title, group in groups.items() if group}
    return Charts(main=main, groups=filled_groups, flat=flat)


def _charted_metrics(runs: Sequence[StoredRun]) -> list[str]:
    """Return the name of each metric that gets a curve, in the order in which the runs first have them."""
    names = []
    seen = set()
    for run in runs:
        for name in run.curves:
            if name not in seen and _is_charted(name, runs):
                names.append(name)
            seen.add(name)
    return names


def _is_charted(name: str, runs: Sequence[StoredRun]) -> bool:
    """Return whether a metric gets a curve. A set's size, a single test and a moving average are left to the totals."""
    if name.endswith("/examples"):
        return False
    if name.startswith("test/"):
        return any(len(run.curves[name].steps) >= 2 for run in runs if name in run.curves)
    is_average = name.startswith("speed/") and name.endswith(_AVERAGE_SUFFIXES)
    return not is_average


def _charts_by_metric(names: list[str]) -> dict[str, Chart]:
    """Give each metric a chart, but put `eval/METRIC` and `eval/SET/METRIC` on that of `METRIC`, where there is one."""
    charts = {name: [name] for name in names}
    for name in names:
        if not name.startswith("eval/"):
            continue
        without_eval = name.removeprefix("eval/")
        without_set = without_eval.partition("/")[2]
        for training_metric in (without_eval, without_set):
            if training_metric and training_metric in charts:
                charts[training_metric].extend(charts.pop(name))
                break
    return charts


def _take_main(charts: dict[str, Chart], runs: Sequence[StoredRun]) -> list[Chart]:
    """Remove and return the chart of each run's main metric, which is its reward if it has one, and else its loss."""
    main: list[Chart] = []
    for run in runs:
        if has_eval_reward(run.settings):  # In RL, these curves are on the chart of the training reward already.
            validation_rewards = [name for name in charts if name.startswith("eval/") and name.endswith("/reward")]
            main.extend(charts.pop(name) for name in validation_rewards)
        followed = run.curves.get(run.best.metric or "")
        if run.task == "classify" and followed and len(followed.steps) > 1 and run.best.metric in charts:
            main.append(charts.pop(run.best.metric))
        name = "reward" if "reward" in run.curves else "loss"
        if name in charts:
            main.append(charts.pop(name))
    # A mean reward says little without the share of the rollouts that it leaves out.
    if "left_out" in charts and _constant_value(charts["left_out"], runs) != 0:
        main.append(charts.pop("left_out"))
    return main


def _take_flat(charts: dict[str, Chart], runs: Sequence[StoredRun]) -> dict[str, float]:
    """Remove the charts that would show a single value throughout, and return that value of each."""
    flat = {}
    for name, chart in list(charts.items()):
        value = _constant_value(chart, runs)
        if value is not None:
            flat[name] = value
            del charts[name]
    return flat


def _constant_value(chart: Chart, runs: Sequence[StoredRun]) -> float | None:
    """Return the one value of all a chart's curves, or None if they have several, or one that was not finite."""
    values: set[float] = set()
    for run in runs:
        for metric in chart:
            curve = run.curves.get(metric)
            if curve is None:
                continue
            if curve.gaps:
                return None
            values.update(curve.values)
    if len(values) != 1:
        return None
    return values.pop()


def _take_by_prefix(charts: dict[str, Chart], prefixes: Sequence[str]) -> list[Chart]:
    """Remove and return the charts whose names have one of `prefixes` as their first part, in that order."""
    taken = []
    for prefix in prefixes:
        for name in list(charts):
            if name.partition("/")[0] == prefix:
                taken.append(charts.pop(name))
    return taken
