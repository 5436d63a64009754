"""Decides whether a command continues the sweep that its folder holds. Scores from other flags must never be mixed."""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from treadle.checkpoint.sweep_record import SweepRecord
from treadle.commands.sweep.checking import CheckedSetting
from treadle.commands.sweep.grid import Setting, describe, plain_settings
from treadle.errors import require
from treadle.run.settings import changed_flags, describe_changes

# A flag that begins with one of these may change between the starts of a sweep.
_FREE_FLAGS = (
    # These say where and how fast the trials run.
    "device",
    "compile",
    "micro_batch_tokens",
    "activation_checkpointing",
    "offload",
    "parallel.",
    "data.cache",
    "rollout.cache_gb",
    "rollout.ray_address",
    "rollout.reward_timeout",
    "judge.concurrency",
    # These say what the trials save and report.
    "save.every_",
    "save.keep",
    "save.background",
    "guard.stall_seconds",
    "log.",
    "wandb.",
    "profile.",
    # These name inputs, which a trial's identity describes by their content.
    "model",
    "revision",
    "tokenizer",
    "data.train",
)


def in_recorded_order(
    record: SweepRecord, settings: Sequence[Setting], *, halving: bool, folder: Path
) -> list[Setting]:
    """Return the settings in the order of the record's trials. Refuse another task, another grid or other flags."""
    task = settings[0].options.task
    if task != record.task:
        _refuse([f"The task was {record.task}, and is now {task}."], folder)
    recorded = [trial.settings for trial in record.trials]
    given = [setting.values for setting in settings]
    changes = [f"--grid had the setting {describe(values)}." for values in recorded if values not in given][:1]
    changes += [f"--grid now has the setting {describe(values)}." for values in given if values not in recorded][:1]
    if halving != record.halving:
        changes.append(f"--sweep.halving was {str(record.halving).lower()}.")
    _refuse(changes, folder)

    ordered = [settings[given.index(values)] for values in recorded]
    options = ordered[0].options
    changed = {}
    for flag, change in changed_flags(record.settings, plain_settings(options), options).items():
        # A function from Python is stored with the name of its file, which in a notebook is new after each restart.
        is_function = callable(attrgetter(flag)(options))
        if not (flag.startswith(_FREE_FLAGS) or flag == "data.valid" or is_function):
            changed[flag] = change
    _refuse(describe_changes(changed), folder)
    return ordered


def require_same_inputs(record: SweepRecord, checked: Sequence[CheckedSetting], *, folder: Path) -> None:
    """Refuse a model or data whose content has changed since the sweep began."""
    changes = []
    for trial, now in zip(record.trials, checked, strict=True):
        for key, before in trial.identity.items():
            if now.identity.get(key, before) != before:
                changes.append(f"There is a change in {key}.")
    _refuse(list(dict.fromkeys(changes)), folder)


def _refuse(changes: list[str], folder: Path) -> None:
    require(
        not changes,
        f"{folder} holds a sweep that this command does not continue. {' '.join(changes)} Undo the change, or name "
        "another --out.",
    )
