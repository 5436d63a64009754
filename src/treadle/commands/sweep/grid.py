"""Turns a grid into a list of settings, and each setting into the options of a trial."""

import difflib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError, require
from treadle.flags import declared_flags, default_of, with_flags
from treadle.report.secrets import redact
from treadle.run.settings import setting, stored_settings
from treadle.tasks.options import LanguageOptions, is_reinforcement

# A grid gives each of some flags a list of values. A list of grids stands for the settings of them all.
Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Advise = Callable[[str], str | None]  # returns what to type for a name that is no flag, if it knows

EXAMPLE = "--grid '{optim.lr: [1e-4, 1e-3], lora.rank: [8, 32]}'"
# A grid cannot have a flag that begins with one of these, for the reason that they stand under.
_FIXED_FLAGS = {
    "the sweep decides it for each trial": ("out", "stop_after"),
    "it does not change what a trial learns": ("device", "log.", "wandb.", "profile.", "save.every_", "save.keep"),
    "all trials must be ranked by the same measurement": (
        "save.best",
        "data.valid",
        "rollout.verifiers_valid",
        "eval.max_",
        "eval.samples",
        "eval.pass_reward",
        "eval.reward",
    ),
}


@dataclass(frozen=True)
class Setting:
    """One point of the grid."""

    options: LanguageOptions
    values: dict[str, Any]  # of the grid's flags, as plain data with secrets masked


def combinations_of(
    grid: Grid, options_class: type[LanguageOptions], *, advise: Advise = lambda name: None
) -> list[dict[str, Any]]:
    """Return every combination of the grid's values, each by the flags' dotted names. Refuse a malformed grid."""
    parts = grid if isinstance(grid, Sequence) else [grid]
    require(
        parts and all(isinstance(part, Mapping) and part for part in parts),
        f"--grid must give some flags a list of values each, as in {EXAMPLE}.",
    )
    known_flags = [flag for flag, _ in declared_flags(options_class)]
    combinations = []
    for part in parts:
        choices: dict[str, Sequence[Any]] = {}
        for flag, values in _dotted_items(part, known_flags):
            _check_flag(flag, known_flags, task=options_class.task, advise=advise)
            require(flag not in choices, f"--grid has {flag} twice. Put all its values in one list.")
            require(
                isinstance(values, list | tuple | range) and values,
                f"In --grid, {flag} needs a list of the values to try, such as [a, b].",
            )
            choices[flag] = values
        for values in itertools.product(*choices.values()):
            combinations.append(_with_one_length(dict(zip(choices, values, strict=True))))
    return combinations


def _dotted_items(grid: Mapping[str, Any], known_flags: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each flag with its values, whether its name is dotted or stands inside its group, as in a config file."""
    for key, values in grid.items():
        name = str(key).removeprefix("--")
        if isinstance(values, Mapping) and name not in known_flags:
            for inner_key, inner_values in values.items():
                yield f"{name}.{inner_key}", inner_values
        else:
            yield name, values


def _check_flag(flag: str, known_flags: list[str], *, task: str, advise: Advise) -> None:
    if flag not in known_flags:
        similar = [known for known in known_flags if known.endswith(f".{flag}")]
        similar = similar or difflib.get_close_matches(flag, known_flags, n=1)
        advice = f"Did you mean {similar[0]}?" if similar else f"See treadle {task} --help all."
        raise InputError(f"--grid has {flag}, which is not a flag of treadle {task}. {advise(flag) or advice}")
    for reason, prefixes in _FIXED_FLAGS.items():
        require(not flag.startswith(prefixes), f"--grid cannot have {flag}, since {reason}. Take it out of the grid.")


def _with_one_length(combination: dict[str, Any]) -> dict[str, Any]:
    """Let the grid's `steps` replace the other flags' `epochs`, and the reverse, since a run takes only one."""
    if combination.get("steps") is not None:
        combination.setdefault("epochs", None)
    if combination.get("epochs") is not None:
        combination.setdefault("steps", None)
    return combination


def settings_of(options: LanguageOptions, grid: Grid) -> list[Setting]:
    """Return the grid's settings. Its values take the place of those in `options`."""
    combinations = combinations_of(grid, type(options))
    flags = list(dict.fromkeys(itertools.chain.from_iterable(combinations)))
    settings = []
    for combination in combinations:
        with naming_the_setting(combination):
            changed = _with_one_checkpoint(with_flags(options, combination))
        _require_sweepable(changed)
        stored = plain_settings(changed)
        settings.append(Setting(options=changed, values={flag: setting(stored, flag) for flag in flags}))
    for first, second in itertools.combinations(settings, 2):
        require(first.values != second.values, f"--grid has the setting {describe(first.values)} twice. Keep one.")
    return settings


def plain_settings(options: LanguageOptions) -> dict[str, Any]:
    """Return all of a trial's flags as they come back from a JSON file, with secrets masked."""
    return json.loads(json.dumps(redact(stored_settings(options))))


def _with_one_checkpoint(options: LanguageOptions) -> LanguageOptions:
    """Keep only the newest checkpoint by default, since every trial leaves its own on the disk."""
    if options.save.keep != default_of(options.save, "keep"):
        return options
    return with_flags(options, {"save.keep": 1})


def _require_sweepable(options: LanguageOptions) -> None:
    require(options.stop_after is None, "A sweep stops its trials itself, so leave out --stop_after.")
    require(
        not options.model_in_memory,
        "Each trial has a process of its own, and loads its model from files. Save the model with save_pretrained(), "
        "and pass its folder.",
    )
    if is_reinforcement(options):
        require(not options.rollout.only, "--rollout.only trains nothing, so a sweep would have nothing to compare.")
        require(
            not options.rollout.url,
            "The trials would overwrite each other's weights on the server at --rollout.url. Leave it out, so that "
            "each trial samples by itself, or use --rollout.workers.",
        )


def varied_flags(settings: Sequence[Setting]) -> list[str]:
    """Return the grid's flags that do not have the same value in all settings."""
    first = settings[0].values
    return [flag for flag in first if any(other.values[flag] != first[flag] for other in settings)]


def describe(values: Mapping[str, Any]) -> str:
    """Return a setting as text, such as `optim.lr 0.001, lora.rank 8`."""
    words = []
    for flag, value in values.items():
        is_unused_length = flag in ("steps", "epochs") and value is None
        if not is_unused_length:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            words.append(f"{flag} {text}")
    return ", ".join(words)


@contextmanager
def naming_the_setting(values: Mapping[str, Any]) -> Iterator[None]:
    """Say in any refusal inside the block which setting it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"With {describe(values)}: {error}") from None
