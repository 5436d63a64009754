"""Defines `Context`: what the run gives to a task before any weights are loaded."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from treadle.data.corpus import Corpus
from treadle.distributed.mesh import Mesh
from treadle.loop.callback import Callback
from treadle.loop.state import State
from treadle.model.labels import Labels
from treadle.rollout.user_code import UserFiles
from treadle.timers import Timers


@dataclass(frozen=True)
class Context:
    """The parts of a run that a task may use. The defaults suit `treadle eval`, which has no run folder and no loop."""

    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus
    device: torch.device
    mesh: Mesh
    resources: ExitStack  # Whatever a task enters here is closed when the run ends.
    _: KW_ONLY
    state: State = field(default_factory=State)
    timers: Timers = field(default_factory=Timers)
    # This function raises `Stopped` once a signal or the stop file has asked the run to stop.
    check_stop: Callable[[], None] = lambda: None
    folder: Path | None = None
    callbacks: Sequence[Callback] = ()  # These are the callbacks that the user passed to `treadle.train`.
    # A task records here the hub commit of each further model that it names, so that a resume loads the same commits.
    commits: dict[str, str] = field(default_factory=dict)
    files: UserFiles = field(default_factory=UserFiles)
    # This function returns a checksum of all the inputs and settings that decide the run's updates.
    updates_checksum: Callable[[], str] = lambda: ""
    model_labels: Labels | None = None  # These are the labels of `--model`, if it is a classifier already.
    # `treadle plan` sets this, so that the task loads no reward function and contacts no server.
    planning: bool = False
