"""Looks after a run's checkpoints/ folder: finds the newest intact checkpoint, adds one, and deletes old ones."""

import re
import shutil
from collections.abc import Container
from pathlib import Path

from treadle.checkpoint.format import MANIFEST, Checkpoint, Snapshot
from treadle.distributed.ranks import ALONE, Ranks
from treadle.errors import InputError

_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})")
# A scratch folder is a checkpoint that is half written or half deleted. Its name never looks like a checkpoint's, so a
# killed run leaves nothing misleading.
_SCRATCH_NAME = re.compile(r"\.(writing|deleting)-\d{8,}")


class Store:
    """The checkpoints of the run whose folder is `run`."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def path(self, step: int) -> Path:
        """Return the folder of this step's checkpoint, whether or not it exists."""
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, intact or not, from the oldest to the newest."""
        steps = []
        for path in self.folder.glob("step-*"):
            match = _CHECKPOINT_NAME.fullmatch(path.name)
            if match:
                steps.append(int(match[1]))
        return sorted(steps)

    def newest(self, ranks: Ranks = ALONE) -> tuple[Checkpoint | None, dict[int, str]]:
        """Return the newest intact checkpoint, and what is wrong with each later one, by its step.

        The checkpoint is None if the run has none. If it has some and all are damaged, this raises `InputError`.
        """
        damaged: dict[int, str] = {}
        steps = ranks.run_on_first(self.steps)
        for step in reversed(steps):
            checkpoint = Checkpoint(self.path(step))
            damage = checkpoint.damage(ranks)
            if damage is None:
                return checkpoint, damaged
            damaged[step] = damage
        if damaged:
            details = "; ".join(f"{self.path(step).name}: {damage}" for step, damage in damaged.items())
            raise InputError(
                f"No checkpoint in {self.folder} is usable ({details}). "
                "Restore one from a copy, or start again with another --out."
            )
        return None, {}

    def set_aside(self, step: int) -> Path:
        """Rename a damaged checkpoint so that its step can be saved again, and return its new path."""
        name = f"damaged-{step:08d}"
        destination = self.folder / name
        number = 0
        while destination.exists():
            number += 1
            destination = self.folder / f"{name}-{number}"
        return self.path(step).rename(destination)

    def clear_scratch(self) -> None:
        """Delete the half-written and half-deleted checkpoints that a killed run left."""
        for path in self.folder.glob(".*"):
            if _SCRATCH_NAME.fullmatch(path.name):
                shutil.rmtree(path)

    def write(self, step: int, snapshot: Snapshot, ranks: Ranks = ALONE) -> None:
        """Write `snapshot` as this step's checkpoint. Every rank must call this."""
        scratch = self.folder / f".writing-{step:08d}"
        snapshot.write(self.path(step), scratch, ranks)

    def prune(self, keep: int, spared: Container[int | None]) -> None:
        """Delete all checkpoints but the newest `keep`, the `spared` steps, and any to which a user has added files."""
        for step in self.steps()[:-keep]:
            path = self.path(step)
            if step not in spared and _has_only_our_files(path):
                scratch = path.rename(self.folder / f".deleting-{step:08d}")
                shutil.rmtree(scratch)


def _has_only_our_files(path: Path) -> bool:
    """Return whether a checkpoint is a real folder, and holds nothing but its manifest and the files listed there."""
    try:
        our_files = {MANIFEST, *Checkpoint(path).files()}
    except (OSError, ValueError, InputError):
        return False
    if path.is_symlink():
        return False
    return all(file.name in our_files for file in path.iterdir())
