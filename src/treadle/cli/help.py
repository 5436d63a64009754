"""A task's help: an example and the flags that matter first, on one screen. The rest is on request."""

import textwrap
from argparse import Action
from collections.abc import Sequence

from treadle.choices import choices_of
from treadle.errors import require
from treadle.flags import declared_flags
from treadle.internals.jsonargparse import type_of
from treadle.tasks.options import LanguageOptions

_WIDTH, _INDENT = 120, 30


def requested_topic(arguments: Sequence[str]) -> str | None:
    """The word after --help, an empty string if it has none, or None if no help is asked for."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, _, attached = argument.partition("=")
        if flag in ("-h", "--help"):
            return attached or ("" if following.startswith("-") else following)
    return None


def task_help(kind: type[LanguageOptions], command: str, actions: Sequence[Action], topic: str) -> str:
    """The help of `command`, which takes the flags of `kind`. `actions` are its parser's."""
    flags = {max(action.option_strings, key=len)[2:].rstrip("+"): action for action in actions if action.help}
    groups = list(dict.fromkeys(name.partition(".")[0] for name in flags if "." in name))
    flags = {name: action for name, action in flags.items() if name not in (*groups, "help")}
    require(topic in ("", "all", *groups), f"--help takes all, or one of {', '.join(groups)}.")
    if topic:
        return _listing({name: each for name, each in flags.items() if topic in ("all", name.partition(".")[0])})
    own = [name for name in flags if name not in dict(declared_flags(kind))]  # --config, and such as --json
    first = _listing({name: flags[name] for name in (*kind.main_flags, *own)})
    more = f"--help all lists every flag, and --help GROUP those of one of these:\n{', '.join(groups)}"
    return f"usage: {command} [flags]\n\n{kind.__doc__}\n\n  {command} {kind.example}\n\n{first}\n\n{more}"


def _listing(flags: dict[str, Action]) -> str:
    lines = []
    for name, action in flags.items():
        choices = action.choices or choices_of(type_of(action))
        head = f"  --{name} {'|'.join(choices)}".rstrip()
        if len(head) > _INDENT - 2:
            lines.append(head)
            head = ""
        indents = {"initial_indent": head.ljust(_INDENT), "subsequent_indent": " " * _INDENT}
        lines += textwrap.wrap(described(action).replace("%%", "%"), _WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
    return "\n".join(lines)


def described(action: Action) -> str:
    """A flag's help, with its default in brackets."""
    shown = action.option_strings and action.default not in (None, [], {}, "==SUPPRESS==")
    default = str(action.default).lower() if isinstance(action.default, bool) else action.default
    return (action.help or "") + (f" [{default}]" if shown else "")
