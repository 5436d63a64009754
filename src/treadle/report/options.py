"""Defines the flags that say what a run reports: `--log.*`, `--wandb.*` and `--profile.*`."""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal, get_args

from treadle.choices import Strings, as_list
from treadle.errors import require

Level = Literal["debug", "info", "warning", "error"]
WandbMode = Literal["online", "offline", "disabled"]


@dataclass
class LogOptions:
    """The console, run.log and TensorBoard."""

    level: Level = "info"
    """The lowest level of log message to print. run.log always has those of level info too."""
    progress: bool = True
    """Show a live progress bar on a terminal or in a notebook, in place of plain lines."""
    tensorboard: bool = True
    """Write the metrics to tensorboard/ in the run's folder."""
    peak_tflops: float | None = None
    """One device's peak TFLOP/s, for the MFU metric. By default looked up for a GPU and measured on a CPU."""

    def __post_init__(self) -> None:
        levels = get_args(Level)
        require(self.level in levels, f"--log.level is {self.level!r}. Choose one of {', '.join(levels)}.")
        require(
            self.peak_tflops is None or 0 < self.peak_tflops < math.inf,
            f"--log.peak_tflops is {self.peak_tflops}. Give a positive number, such as 989 for an H100.",
        )


@dataclass
class WandbOptions:
    """Weights & Biases. Off unless a project or a mode is given."""

    project: str | None = None
    """The W&B project to log to. Giving one turns W&B on."""
    mode: WandbMode | None = None
    """Send the metrics, keep them for `wandb sync`, or do neither. Giving online or offline turns W&B on."""
    entity: str | None = None
    """The W&B user or team that owns the project."""
    name: str | None = None
    """The run's display name in W&B. By default the name of the run's folder."""
    group: str | None = None
    """The W&B group of related runs that this run belongs to."""
    tags: Strings = field(default_factory=list)
    """The run's tags in W&B."""
    notes: str | None = None
    """A description of the run, shown in W&B."""

    def __post_init__(self) -> None:
        self.tags = as_list(self.tags)
        modes = get_args(WandbMode)
        require(self.mode in (None, *modes), f"--wandb.mode is {self.mode!r}. Choose one of {', '.join(modes)}.")
        require(
            self.project is None or _is_project_name(self.project),
            f"--wandb.project is {self.project!r}. W&B takes 1 to 128 characters, none of / \\ # ? % :. "
            "A team goes in --wandb.entity.",
        )
        require(
            all(0 < len(tag) <= 64 for tag in self.tags),
            f"--wandb.tags is {self.tags!r}. Give a list of tags of 1 to 64 characters each.",
        )
        require(
            not self.enabled or _wandb_installed(),
            "W&B was requested, but it is not installed. "
            "Run `pip install 'treadle[wandb]'`, or pass --wandb.mode disabled.",
        )

    @property
    def enabled(self) -> bool:
        """Whether the run logs to W&B."""
        if self.mode == "disabled":
            return False
        return self.mode is not None or self.project is not None


def _is_project_name(name: str) -> bool:
    """Return whether W&B accepts `name` as the name of a project."""
    return 0 < len(name) <= 128 and set(name).isdisjoint("/\\#?%:")


def _wandb_installed() -> bool:
    spec = find_spec("wandb")
    # A wandb/ folder of old logs in the working directory is found too, as a package with no origin.
    return spec is not None and spec.origin is not None


@dataclass
class ProfileOptions:
    """A profiling window. Off unless a first step is given."""

    start: int | None = None
    """The first step to profile, counted from 1."""
    steps: int = 3
    """How many steps to profile."""
    torch: bool = True
    """Write a torch.profiler trace to profile/ in the run's folder."""
    nsys: bool = False
    """Mark the window for `nsys profile --capture-range=cudaProfilerApi`, with an NVTX range for each phase."""

    def __post_init__(self) -> None:
        require(self.start is None or self.start >= 1, f"--profile.start is {self.start}. Steps are counted from 1.")
        require(self.steps >= 1, f"--profile.steps is {self.steps}. Profile at least 1 step.")
        require(self.start is not None or not self.nsys, "--profile.nsys needs a window. Give --profile.start too.")
        require(
            self.start is None or self.torch or self.nsys,
            "--profile.start is given, but nothing would record. Set --profile.torch or --profile.nsys to true.",
        )
