"""Refuses the flags that are set to something other than their default, and would have no effect on the run."""

from collections.abc import Container, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from treadle.errors import require
from treadle.flags import declared_flags, default_of, with_flags
from treadle.report.secrets import redact
from treadle.run.settings import default_settings, has_setting, read_config, setting, stored_settings
from treadle.tasks.needs import Need, needs_of
from treadle.tasks.options import ReinforcementOptions, RunOptions

Options = TypeVar("Options", bound=RunOptions)


def require_effects(
    options: RunOptions, needs: Iterable[Need] | None = None, *, earlier: Mapping[str, Any] | None = None
) -> None:
    """Refuse all flags whose needs are not met, in one message. By default the `needs` are those of `needs_of`.

    `earlier` are the settings of the run's last start. A resume is never refused for a value that it had then.
    """
    unused = unused_flags(options, needs)
    if earlier:
        unused = _without_values_in(earlier, unused, options)
    require(not unused, describe_unused(unused))


def unused_flags(options: RunOptions, needs: Iterable[Need] | None = None) -> dict[str, str]:
    """Return each flag that is set and would have no effect, with the words for what it needs."""
    if needs is None:
        needs = needs_of(options)
    unmet = [need for need in needs if not need.met]
    settings = stored_settings(options)
    defaults = default_settings(type(options))
    unused = {}
    for flag, effects in declared_flags(options):
        value = setting(settings, flag)
        if value == defaults[flag] or (defaults[flag] is None and effects.none_stands_for(value)):
            continue
        lacking = [need.what for need in unmet if _is_about(need, flag)]
        if lacking:
            unused[flag] = lacking[0]
    if isinstance(options, ReinforcementOptions) and options.rollout.saved:
        return _without_settings_of_saved_run(unused, options)
    return unused


def _is_about(need: Need, flag: str) -> bool:
    return any(fnmatchcase(flag, pattern) for pattern in need.flags)


def _without_settings_of_saved_run(unused: dict[str, str], options: ReinforcementOptions) -> dict[str, str]:
    """Leave out the flags with which the saved rollouts were sampled, since those have had their effect on them."""
    saved = Path(str(options.rollout.saved)).expanduser()
    settings = read_config(saved) or read_config(saved.parent)  # The flag may also name the run's rollouts/.
    return _without_values_in({"rollout": settings.get("rollout", {})}, unused, options)


def _without_values_in(stored: Mapping[str, Any], unused: dict[str, str], options: RunOptions) -> dict[str, str]:
    """Leave out the flags whose values are those of the `stored` settings, in which secrets are masked."""
    now = redact(stored_settings(options))
    before = redact(stored)
    remaining = {}
    for flag, what in unused.items():
        if not has_setting(before, flag) or setting(before, flag) != setting(now, flag):
            remaining[flag] = what
    return remaining


def describe_unused(unused: Mapping[str, str]) -> str:
    """Return the message that refuses these flags, which are a result of `unused_flags`. It is empty for none."""
    sentences = [f"--{flag} needs {what}." for flag, what in unused.items()]
    if len(unused) == 1:
        sentences.append("The flag has no effect without that. Add what it needs, or leave it out.")
    elif unused:
        sentences.append("These flags have no effect without that. Add what they need, or leave them out.")
    return " ".join(sentences)


def without_unused_flags(options: Options, *, among: Container[str] | None = None) -> Options:
    """Return the options with each flag that has no effect back at its default. `among` limits that to some flags."""
    unused = [flag for flag in unused_flags(options) if among is None or flag in among]
    if not unused:
        return options
    # Other flags may have needed these, as --eval.pass_reward needs --eval.samples.
    return without_unused_flags(_with_defaults(options, unused), among=among)


def _with_defaults(options: Options, flags: Iterable[str]) -> Options:
    """Return the options with these flags back at their defaults."""
    defaults = {}
    for flag in flags:
        group, _, name = flag.rpartition(".")
        owner = getattr(options, group) if group else options
        defaults[flag] = default_of(owner, name)
    return with_flags(options, defaults)
