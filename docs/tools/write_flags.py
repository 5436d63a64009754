"""Writes the manual's two pages of flags from the commands' own parsers.

python docs/tools/write_flags.py
"""

import argparse
import contextlib
import io
import re
from argparse import Action
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from treadle.choices import choices_of
from treadle.cli.help import default_text
from treadle.cli.main import COMMANDS, main
from treadle.cli.parsing import Parser
from treadle.internals.jsonargparse import actions_of, type_of
from treadle.tasks.registry import TASKS

REFERENCE = Path(__file__).parents[1] / "reference"
NOTICE = "<!-- docs/tools/write_flags.py writes this page. To change it, edit a flag's help, and run `make docs`. -->"
FLAGS_INTRODUCTION = """\
These are the flags of the tasks: {tasks}. The [other commands](commands.md) have a page of their own.

Each flag is also a key in the YAML file of `--config`, and a field of the task's class [in Python](python.md#tasks).
So `--optim.lr 1e-4` is `optim: {{lr: 1e-4}}` in a file, and `optim=treadle.OptimOptions(lr=1e-4)` in Python. A flag
that would have no effect on your run is refused. In a terminal, `treadle sft --help optim` lists one group."""
COMMANDS_INTRODUCTION = """\
This page has every command, with the flags that are its own. The flags that all tasks take are in
[Flags of the tasks](flags.md)."""
# These words of a help text are shown as code: flags, and anything that Markdown would otherwise take for its own.
CODE = re.compile(
    r"""
    `[^`]*`                                # code already
    | '?\{(?:[^{}]|\{[^{}]*\})*\}'?        # a mapping, with any mappings inside it
    | (?<!\S)\[[^]]*\]                     # a list
    | \b\w+\(\w[^)]*\)                     # a call
    | (?<![\w-])--[a-z][\w.]*[\w*]         # a flag
    | [^\s(']*[_*<\[]\S*(?<![.,;:)])       # any other word with one of Markdown's characters
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Flag:
    name: str
    default: str | None
    help: str
    choices: tuple[str, ...]

    @property
    def group(self) -> str:
        """The word before the dot, or an empty string if the name has none."""
        if "." not in self.name:
            return ""
        return self.name.removeprefix("--").partition(".")[0]


def pages() -> dict[Path, str]:
    """Return the text that each page should have."""
    task_flags = {task: flags_of(parser_of(task)) for task in TASKS}
    return {
        REFERENCE / "flags.md": flags_page(task_flags),
        REFERENCE / "commands.md": commands_page(task_flags["sft"]),
    }


def parser_of(*command: str) -> Parser | None:
    """Return the parser that a command builds when it is asked for help, or None if it first wants a task."""
    with (
        mock.patch.object(Parser, "__init__", autospec=True, side_effect=Parser.__init__) as constructor,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main([*command, "--help"])
    if not constructor.called:
        return None
    return constructor.call_args_list[0].args[0]


def flags_of(parser: Parser) -> list[Flag]:
    flags = []
    for action in actions_of(parser):
        is_whole_group = action.dest in parser.groups_of_flags
        if action.help in (None, argparse.SUPPRESS) or action.dest == "help" or is_whole_group:
            continue
        flags.append(
            Flag(
                name=name_of(action),
                default=default_text(action),
                help=" ".join(action.help.replace("%%", "%").split()),
                choices=tuple(action.choices or choices_of(type_of(action))),
            )
        )
    return flags


def name_of(action: Action) -> str:
    """Return a flag's first spelling, or a positional argument's name in capitals."""
    if action.option_strings:
        return action.option_strings[0].rstrip("+")
    return action.dest.upper()


def flags_page(task_flags: dict[str, list[Flag]]) -> str:
    groups: dict[str, dict[Flag, list[str]]] = defaultdict(lambda: defaultdict(list))
    for task, flags in task_flags.items():
        for flag in flags:
            groups[flag.group][flag].append(task)

    parts = [NOTICE, "# Flags of the tasks", FLAGS_INTRODUCTION.format(tasks=as_code(list(TASKS)))]
    for group, tasks_of_flag in sorted(groups.items()):
        parts.append(f"## {group or 'General'}")
        tasks_of_group = [task for task in TASKS if any(task in tasks for tasks in tasks_of_flag.values())]
        if len(tasks_of_group) < len(TASKS):
            parts.append(f"These flags are for {as_code(tasks_of_group)}.")
        rows = []
        for flag, tasks in tasks_of_flag.items():
            note = "" if tasks == tasks_of_group else f"Only for {as_code(tasks)}."
            rows.append(row(flag, note))
        parts.append(table(rows))
    return "\n\n".join(parts) + "\n"


def commands_page(sft_flags: list[Flag]) -> str:
    parts = [NOTICE, "# Commands", COMMANDS_INTRODUCTION, "## The tasks"]
    task_rows = [f"| `treadle {task}` | {as_markdown(COMMANDS[task])} |" for task in TASKS]
    parts.append("\n".join(["| Command | What it does |", "|---|---|", *task_rows]))
    for command, summary in COMMANDS.items():
        if command in TASKS:
            continue
        parts += [f"## treadle {command}", as_markdown(summary)]
        parser = parser_of(command)
        if parser:
            flags = flags_of(parser)
        else:
            parts.append(
                f"A task comes first, with [its flags](flags.md), as in `treadle {command} sft --model MODEL`."
            )
            flags = [flag for flag in flags_of(parser_of(command, "sft")) if flag not in sft_flags]
        if flags:
            parts.append(table([row(flag) for flag in flags]))
    return "\n\n".join(parts) + "\n"


def table(rows: list[str]) -> str:
    return "\n".join(["| Flag | Meaning |", "|---|---|", *rows])


def row(flag: Flag, note: str = "") -> str:
    sentences = [as_markdown(flag.help)]
    if flag.choices:
        sentences.append(f"Choices: {as_code(flag.choices)}.")
    if flag.default:
        sentences.append(f"Default: `{flag.default}`.")
    if note:
        sentences.append(note)
    meaning = " ".join(sentences).replace("|", r"\|")
    return f"| `{flag.name}` | {meaning} |"


def as_code(words: list[str] | tuple[str, ...]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def as_markdown(help_text: str) -> str:
    return CODE.sub(lambda found: f"`{found[0].strip('`')}`", help_text)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
