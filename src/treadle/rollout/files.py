"""Writes a run's rollouts to rollouts/*.jsonl, and the groups that dynamic sampling has dropped to filtered/*.jsonl."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.files import write_atomically
from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.report import jsonl
from treadle.rollout.episodes import Episodes
from treadle.rollout.rollout import Group, rollouts_in
from treadle.rollout.rows import to_row

FOLDER = "rollouts"
FILTERED_FOLDER = "filtered"
_FILE_NAME = re.compile(r"episode-(?P<episode>\d+)-step-(?P<step>\d+)\.jsonl")


@dataclass(frozen=True, order=True)
class RolloutFile:
    """The file of one training step's rollouts."""

    episode: int
    step: int
    path: Path


def list_files(folder: Path) -> list[RolloutFile]:
    """Return the rollout files in a folder, in the order in which they were trained on."""
    files = []
    for path in folder.glob("*.jsonl"):
        match = _FILE_NAME.fullmatch(path.name)
        if match:
            files.append(RolloutFile(episode=int(match["episode"]), step=int(match["step"]), path=path))
    return sorted(files)


class RolloutFiles(Callback):
    """Writes each rollout once, after the first step that trains on it. If a write fails, the resume repeats it."""

    _run: Path  # the run's folder, which `on_start` is given

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    def on_start(self, trainer: Trainer) -> None:
        """Delete the files that a killed start wrote after its last checkpoint."""
        self._run = trainer.folder
        for folder in (FOLDER, FILTERED_FOLDER):
            for file in list_files(self._run / folder):
                if file.step > trainer.state.step:
                    file.path.unlink()

    def after_step(self, state: State, result: StepResult) -> None:
        step = self._episodes.unwritten
        if step is None:
            return
        self._write(FOLDER, state.step, step.new_groups)
        if step.filtered_groups:
            self._write(FILTERED_FOLDER, state.step, step.filtered_groups)
        self._episodes.unwritten = None

    def _write(self, folder: str, step: int, groups: Sequence[Group]) -> None:
        lines = [jsonl.encode({"step": step, **to_row(rollout)}) for rollout in rollouts_in(groups)]
        name = f"episode-{self._episodes.episode:06d}-step-{step:08d}.jsonl"
        write_atomically(self._run / folder / name, b"".join(lines).decode())
