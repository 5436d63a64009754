"""Turns options into *settings*: plain data that config.yaml and checkpoints store, and that a resume compares."""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml

from treadle.checkpoint.journal_settings import counted_in_checksum
from treadle.checkpoint.marker import is_run
from treadle.flags import Effects, declared_flags, default_of, json_text
from treadle.report import jsonl
from treadle.report.secrets import MASK, redact
from treadle.rollout.rewards.items import JUDGE
from treadle.tasks.options import GenerativeOptions, RunOptions

# In config.yaml, this key lists the flags in whose values a secret was masked. The file has it if any value has the
# mask's text, which may also be the user's own.
MASKED_KEY = "masked"

# `affects_updates` is false for each flag that begins with one of these.
_IGNORED_FOR_UPDATES = (
    # These say where, how fast and for how long a run goes.
    "out",
    "steps",
    "epochs",
    "stop_after",
    "optim.decay_steps",
    "device",
    "compile",
    "micro_batch_tokens",
    "activation_checkpointing",
    "offload",
    "parallel.",
    "sync.",
    "rollout.backend",
    "rollout.url",
    "rollout.server_",
    "rollout.max_gap",
    "rollout.workers",
    "rollout.ray_",
    "rollout.cache_gb",
    "rollout.agent_host",
    "rollout.verifiers_concurrency",
    "rollout.tool_timeout",
    "rollout.reward_timeout",
    "judge.url",
    "judge.concurrency",
    # These say what a run saves, checks and reports.
    "save.",
    "eval.",
    "export.",
    "guard.",
    "log.",
    "wandb.",
    "profile.",
    # These name inputs, which the run's identity describes by their content.
    "model",
    "revision",
    "tokenizer",
    "data.",
    "rollout.schema",
    "rollout.verifiers_valid",
    "rollout.verifiers_tasks",
)


@dataclass(frozen=True)
class FlagChange:
    """The value that a flag had when the run last started, and the value that it has now."""

    old: Any
    new: Any


def stored_settings(options: Any) -> dict[str, Any]:
    """Return a dataclass of options as nested dicts of plain values.

    Local paths become absolute, so that config.yaml works from any folder. A Python object is only described.
    """
    settings = {}
    for field in fields(options):
        effects = field.metadata.get("effects", Effects())
        settings[field.name] = _plain(getattr(options, field.name), effects)
    if isinstance(options, GenerativeOptions) and not options.judge.url:  # A name in an API is never a path.
        for group in (settings, settings["eval"]):
            if "reward" in group:
                group["reward"] = _with_absolute_judges(group["reward"])
    return settings


def default_settings(options_class: type[RunOptions]) -> dict[str, Any]:
    """Return the default of each of a task's flags, by its dotted name, in the form that `stored_settings` gives."""
    defaults: dict[str, Any] = {}
    for field in fields(options_class):
        default = default_of(options_class, field.name)
        if is_dataclass(default):
            for name, value in stored_settings(default).items():
                defaults[f"{field.name}.{name}"] = value
        else:
            defaults[field.name] = _plain(default, Effects())
    return defaults


def repeatable_settings(options: RunOptions) -> dict[str, Any]:
    """Return the settings for config.yaml, with their secrets masked, and with a list of the flags that had any.

    Text that the model reads, such as a system prompt, keeps whatever merely looks like a secret. Otherwise a run from
    that config.yaml would train on other text.
    """
    given = stored_settings(options)
    masked = redact(given)
    masked_flags = []
    for flag, effects in declared_flags(options):
        value = setting(given, flag)
        if effects.prose:
            _group_of(flag, masked)[_last_part(flag)] = redact(value, guess=False)
        if setting(masked, flag) != value:
            masked_flags.append(flag)
    if MASK in str(masked):
        masked[MASKED_KEY] = masked_flags
    return masked


def read_config(folder: Path) -> dict[str, Any]:
    """Return the settings in a run's config.yaml, or none if the folder is not a run or the file cannot be read."""
    if not is_run(folder):
        return {}
    try:
        settings = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return settings if isinstance(settings, dict) else {}


def setting(settings: dict[str, Any], flag: str) -> Any:
    """Return the value that nested settings have for a flag with this dotted name."""
    return _group_of(flag, settings)[_last_part(flag)]


def has_setting(settings: dict[str, Any], flag: str) -> bool:
    """Return whether nested settings have this flag. Stored ones lack the flags that were added since."""
    return _last_part(flag) in _group_of(flag, settings)


def affects_updates(flag: str) -> bool:
    """Return whether the flag with this dotted name changes the updates of the weights, as the learning rate does."""
    return not flag.startswith(_IGNORED_FOR_UPDATES)


def updates_checksum(options: RunOptions, identity: dict[str, str]) -> str:
    """Return a checksum of all that decides a run's updates: its `identity`, and settings such as the rate."""
    settings = stored_settings(options)
    affecting = {}
    unset = set()
    for flag, default in default_settings(type(options)).items():
        value = setting(settings, flag)
        if affects_updates(flag):
            affecting[flag] = value
        if value == default:
            unset.add(flag)
    identity, affecting = counted_in_checksum(identity, affecting, unset=unset)
    text = json_text([identity, jsonl.flatten(affecting, ".")])
    return hashlib.sha256(text.encode()).hexdigest()


def changed_flags(before: dict[str, Any], now: dict[str, Any], options: RunOptions) -> dict[str, FlagChange]:
    """Compare two results of `stored_settings` for options of this class, and return each flag that has changed."""
    changes = {}
    for flag, effects in declared_flags(options):
        if effects.per_start or not has_setting(before, flag):
            continue
        old = setting(before, flag)
        new = setting(now, flag)
        is_same_choice = new is None and effects.none_stands_for(old)
        if old != new and not is_same_choice:
            changes[flag] = FlagChange(old=old, new=new)
    return changes


def describe_changes(changes: Mapping[str, FlagChange]) -> list[str]:
    """Return a sentence for each changed flag."""
    return [f"--{flag} was {change.old}, and is now {change.new}." for flag, change in changes.items()]


def _last_part(flag: str) -> str:
    return flag.rpartition(".")[2]


def _group_of(flag: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the dict that holds this flag: `settings["optim"]` for `optim.lr`, and `settings` itself for `seed`."""
    group, _, _ = flag.rpartition(".")
    if not group:
        return settings
    return settings.get(group, {})


def _plain(value: Any, effects: Effects) -> Any:
    """Return an option's value as data that JSON and YAML can hold. `effects` says whether it may name local files."""
    if isinstance(value, str | Path):
        may_be_path = effects.holds and value not in effects.names
        return _absolute_if_local(str(value)) if may_be_path else str(value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if is_dataclass(value) and not callable(value):
        return stored_settings(value)
    if isinstance(value, list | tuple) and not _is_list_of_rows(value, effects):
        return [_plain(item, effects) for item in value]
    if isinstance(value, Mapping):
        return _plain_mapping(value, effects)
    if isinstance(value, type):
        return f"<class {value.__name__} from Python>"
    if inspect.isfunction(value):
        return f"{value.__code__.co_filename}:{value.__name__}"
    return f"<{type(value).__name__} from Python>"


def _is_list_of_rows(items: list[Any] | tuple[Any, ...], effects: Effects) -> bool:
    """Return whether the items are data that was passed from Python, and not the names of data sources."""
    return effects.holds == "data" and not all(isinstance(item, str | Path) for item in items)


def _plain_mapping(mapping: Mapping[Any, Any], effects: Effects) -> dict[Any, Any]:
    is_source_weights = effects.holds == "data" and all(isinstance(value, int | float) for value in mapping.values())
    if is_source_weights:
        return {_plain(source, effects): weight for source, weight in mapping.items()}
    # A mapping in place of a path is a model's config, and none of its values is a path.
    value_effects = Effects() if effects.holds == "path" else effects
    return {_plain(key, Effects()): _plain(value, value_effects) for key, value in mapping.items()}


def _with_absolute_judges(reward: Any) -> Any:
    """Return the plain value of `--reward`, with an absolute path in each judge:FOLDER."""
    if isinstance(reward, list):
        return [_with_absolute_judges(item) for item in reward]
    if isinstance(reward, dict):
        return {key: _with_absolute_judges(value) for key, value in reward.items()}
    prefix = f"{JUDGE}:"
    if isinstance(reward, str) and reward.startswith(prefix):
        return prefix + _absolute_if_local(reward.removeprefix(prefix))
    return reward


def _absolute_if_local(text: str) -> str:
    """Return the text as an absolute path if it is a local path, a glob or FILE.py:NAME, and otherwise unchanged."""
    file = text
    if ".py:" in text:
        stem, _, _ = text.rpartition(".py:")
        file = f"{stem}.py"
    if text and _exists_locally(file):
        return str(Path(text).absolute())
    return text


def _exists_locally(path_or_glob: str) -> bool:
    try:
        path = Path(path_or_glob)
        if path.exists():
            return True
        is_relative_glob = "*" in path_or_glob and not path.is_absolute()
        return is_relative_glob and any(Path().glob(path_or_glob))
    except (OSError, ValueError):  # The text cannot be a path at all. It may be a whole chat template.
        return False
