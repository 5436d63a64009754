"""Writes a task's help: an example and the main flags on one screen, and all other flags on request."""

import argparse
import textwrap
from argparse import Action
from collections.abc import Sequence

from treadle.choices import choices_of
from treadle.errors import require
from treadle.flags import declared_flags
from treadle.internals.jsonargparse import type_of
from treadle.tasks.options import LanguageOptions

_WIDTH = 120
_INDENT = 30  # the column at which each flag's description begins


def requested_topic(arguments: Sequence[str]) -> str | None:
    """Return the word after --help, an empty string if there is none, or None if no help is asked for."""
    for index, argument in enumerate(arguments):
        flag, _, attached = argument.partition("=")
        if flag not in ("-h", "--help"):
            continue
        if attached:
            return attached
        following = arguments[index + 1 :]
        if following and not following[0].startswith("-"):
            return following[0]
        return ""
    return None


def task_help(options_class: type[LanguageOptions], *, command: str, actions: Sequence[Action], topic: str) -> str:
    """Return the help of a command that takes a task's flags, whose parser has these `actions`.

    `topic` is "all", the name of a group of flags such as "lora", or empty for the first screen.
    """
    flags = {_name_of(action): action for action in actions if action.help}
    groups = list(dict.fromkeys(_group_of(name) for name in flags if "." in name))
    for name in (*groups, "help"):  # jsonargparse adds a flag for each whole group
        flags.pop(name, None)
    require(topic in ("", "all", *groups), f"--help takes all, or one of {', '.join(groups)}.")
    if topic == "all":
        return _list_flags(flags)
    if topic:
        return _list_flags({name: action for name, action in flags.items() if _group_of(name) == topic})

    task_flags = dict(declared_flags(options_class))
    command_flags = [name for name in flags if name not in task_flags]  # such as --config and --json
    main_flags = {name: flags[name] for name in (*options_class.main_flags, *command_flags)}
    paragraphs = [
        f"usage: {command} [flags]",
        options_class.__doc__ or "",
        f"  {command} {options_class.example}",
        _list_flags(main_flags),
        f"--help all lists every flag, and --help GROUP lists the flags of one of these groups:\n{', '.join(groups)}",
    ]
    return "\n\n".join(paragraphs)


def describe_flag(action: Action) -> str:
    """Return a flag's help, followed by its default in brackets if it has one."""
    description = action.help or ""
    default = default_text(action)
    if default is None:
        return description
    return f"{description} [{default}]"


def default_text(action: Action) -> str | None:
    """Return a flag's default as a user would type it, or None if it has none."""
    if not action.option_strings or action.default in (None, [], {}, argparse.SUPPRESS):
        return None
    if isinstance(action.default, bool):
        return str(action.default).lower()
    return str(action.default)


def _name_of(action: Action) -> str:
    """Return a flag's name without its dashes, and without the + with which jsonargparse appends to a list."""
    longest_spelling = max(action.option_strings, key=len)
    return longest_spelling.removeprefix("--").rstrip("+")


def _group_of(name: str) -> str:
    return name.partition(".")[0]


def _list_flags(flags: dict[str, Action]) -> str:
    """Return two columns: each flag with its choices, and its description."""
    lines = []
    for name, action in flags.items():
        choices = action.choices or choices_of(type_of(action))
        heading = f"  --{name} {'|'.join(choices)}".rstrip()
        if len(heading) > _INDENT - 2:  # it is too long for its column, so it gets a line of its own
            lines.append(heading)
            heading = ""
        description = describe_flag(action).replace("%%", "%")  # argparse's help doubles each percent sign
        lines += textwrap.wrap(
            description,
            width=_WIDTH,
            initial_indent=heading.ljust(_INDENT),
            subsequent_indent=" " * _INDENT,
            break_on_hyphens=False,
        )
    return "\n".join(lines)
