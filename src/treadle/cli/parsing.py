"""Flags and YAML into an options dataclass, through jsonargparse."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter, Namespace, set_parsing_settings

from treadle.cli.help import described, requested_topic, task_help
from treadle.cli.trl_flags import ANSWERS
from treadle.errors import InputError, require
from treadle.flags import declared_flags
from treadle.internals.jsonargparse import actions_of, type_of
from treadle.tasks.options import LanguageOptions

Options = TypeVar("Options", bound=LanguageOptions)
_TRUTH = ("true", "false", "yes", "no", "null")

set_parsing_settings(docstring_parse_attribute_docstrings=True)


class Parser(ArgumentParser):
    """A parser whose errors are one line, with advice, and not the whole usage."""

    def __init__(self, command: str = "", description: str | None = None, **settings: Any) -> None:
        ours: dict[str, Any] = {"prog": f"treadle {command}", "usage": "%(prog)s [flags]", "formatter_class": _Help}
        super().__init__(description=description, allow_abbrev=False, print_config=None, **ours | settings)

    def parse(self, arguments: Sequence[str]) -> Namespace:
        """As `parse_args`, where a boolean flag with no value means true."""
        booleans = {
            flag
            for action in actions_of(self)
            if type_of(action) in (bool, bool | None)
            for flag in action.option_strings
        }
        has_positional = any(not action.option_strings for action in actions_of(self))
        whole = []
        for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
            alone = following.startswith("--") or (has_positional and following.lower() not in _TRUTH)
            whole += [argument, "true"] if argument in booleans and alone else [argument]
        return self.parse_args(whole)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = " ".join(message.split())
        if flag := re.search(r"[Uu]nrecognized arguments: (--[\w.-]+)", message):
            message = f"{flag[1]} is not a flag of {self.prog}. {self._advice(flag[1])}"
        elif key := re.search(r"(?:Group '(\w+)' does not accept o|O)ption '([\w.-]+)'", message):
            name = ".".join(filter(None, key.groups()))
            message = f"{name} is not a setting of {self.prog}. {self._advice(f'--{name}').replace('mean --', 'mean ')}"
        elif group := re.match(r"""(?:Parser key "|--)(\w+)"?: Unable to load config""", message):
            message = f"--{group[1]} is a group of flags. {self._advice(f'--{group[1]}')}"
        elif wrong := re.search(r'Parser key "([\w.]+)": (.*?)(?:Given|Got) value: (.*)', message):
            message = f"--{wrong[1]} takes {_expected(wrong[2])}, not {wrong[3].rpartition('value: ')[2]!r}."
        raise InputError(re.sub(r'Parser key "([\w.]+)":', r"--\1:", message))

    def _advice(self, name: str) -> str:
        if answer := ANSWERS.get(name[2:].replace("-", "_")):
            return f"{answer} See docs/from-trl.md."
        flags = [flag for action in actions_of(self) for flag in action.option_strings]
        # A flag typed without its group, such as --lr, is nearest to the one that ends that way.
        near = [flag for flag in flags if flag.endswith(f".{name[2:]}")] or difflib.get_close_matches(name, flags, 1)
        return f"Did you mean {near[0]}?" if near else f"See {self.prog} --help."


def _expected(complaint: str) -> str:
    """What a flag takes, in words, from a complaint of jsonargparse that names Python types."""
    complaint = complaint.partition("Errors:")[0].partition("Given value type")[0]
    if choices := re.search(r"Literal\[(.*?)\]", complaint):
        return f"one of {choices[1]}".replace("'", "")
    words = {
        "dict": "a mapping such as {key: value}",
        "list|tuple": "a list such as [a, b]",
        "bool": "true or false",
        "float": "a number",
        "int": "a whole number",
        "str": "text",
    }
    return next((text for kind, text in words.items() if re.search(rf"\b({kind})\b", complaint, re.I)), "another value")


class _Help(DefaultHelpFormatter):
    def _get_help_string(self, action: Any) -> str:
        return described(action)


def parse_options(kind: type[Options], parser: Parser, arguments: Sequence[str]) -> tuple[Options, Namespace]:
    """The dataclass, and the values of any other arguments that `parser` has."""
    parser.add_argument("--config", action="config", help="A YAML file with any of these flags as keys.")
    parser.add_class_arguments(kind)
    if (topic := requested_topic(arguments)) is not None:
        print(task_help(kind, parser.prog, actions_of(parser), topic))
        raise SystemExit(0)
    # jsonargparse applies arguments from left to right, and flags must win wherever --config stands.
    files, flags, rest = [], [], iter(arguments)
    for argument in rest:
        if argument.partition("=")[0] == "--config":
            files += [argument] if "=" in argument else [argument, next(rest, "")]
        else:
            flags.append(argument)
    for file in files:
        _check_config(file.removeprefix("--config").removeprefix("="))
    parsed = parser.parse([*files, *flags])
    words = [word for flag in flags for word in (flag.split("=", 1) if flag.startswith("--") else [flag])]
    # As YAML, a folder called 2025 would be a number, and a pattern with a colon a mapping.
    sources = {f"--{name}" for name, effects in declared_flags(kind) if effects.holds in ("sources", "data")}
    for flag, value in pairwise(words):
        if flag in sources and not value.startswith(("[", "{")) and value != "null":
            parsed[flag[2:]] = value
    given = {flag.partition("=")[0] for flag in flags}
    for flag, other in (("steps", "epochs"), ("epochs", "steps")):
        if f"--{flag}" in given and f"--{other}" not in given:
            parsed[other] = None
    return _build(kind, parsed), parsed


def _check_config(name: str) -> None:
    """jsonargparse's own messages name neither the file nor the cause."""
    try:
        if not Path(name).is_file():  # such as a pipe, which can be read only once
            return
        with Path(name).open(encoding="utf-8") as file:
            settings = yaml.compose(file)
    except UnicodeDecodeError:
        raise InputError(f"The --config file {name} is not UTF-8 text. Save it again as that.") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"--config {name} cannot be read as YAML: {' '.join(str(error).split())}") from None
    require(settings is not None, f"--config {name} is empty.")
    require(isinstance(settings, yaml.MappingNode), f"--config {name} does not hold settings, as in `steps: 100`.")


def _build(kind: Any, parsed: Namespace, name: str = "") -> Any:
    require(isinstance(parsed, Namespace), f"In the --config file, {name} takes indented keys, or can be left out.")
    values = {field.name: parsed[field.name] for field in fields(kind)}
    nested = {
        field.name: _build(field.type, values[field.name], field.name)
        for field in fields(kind)
        if is_dataclass(field.type)
    }
    return kind(**values | nested)
