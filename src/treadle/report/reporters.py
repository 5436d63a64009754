"""Builds the callbacks that report on a run."""

from treadle.loop.callback import Callback
from treadle.report.console import Console
from treadle.report.health import Health
from treadle.report.jsonl import JsonObject
from treadle.report.metrics_file import MetricsFile
from treadle.report.options import LogOptions, ProfileOptions, WandbOptions
from treadle.report.profiler import Profiler
from treadle.report.throughput import Throughput
from treadle.report.trackers.tensorboard import TensorBoard
from treadle.report.trackers.wandb import Wandb


def reporters(
    log: LogOptions, wandb: WandbOptions, profile: ProfileOptions, settings: JsonObject
) -> dict[str, Callback]:
    """Build the reporting callbacks in their calling order, by their checkpoint keys. A resume may add or drop any."""
    only_rollouts = settings.get("rollout", {}).get("only")
    callbacks: dict[str, Callback] = {
        "throughput": Throughput(log),
        "metrics": MetricsFile(),
        "health": Health(trains=not only_rollouts),
    }
    if log.tensorboard:
        callbacks["tensorboard"] = TensorBoard()
    if wandb.enabled:
        callbacks["wandb"] = Wandb(wandb, settings)
    if profile.start is not None:
        callbacks["profiler"] = Profiler(profile)
    callbacks["console"] = Console(log)
    return callbacks
