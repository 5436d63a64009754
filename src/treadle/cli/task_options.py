"""Builds a task's options dataclass from flags and YAML files."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import yaml
from jsonargparse import Namespace

from treadle.cli.help import requested_topic, task_help
from treadle.cli.parsing import Parser
from treadle.errors import InputError, require
from treadle.flags import declared_flags
from treadle.internals.jsonargparse import actions_of
from treadle.tasks.options import LanguageOptions

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Options = TypeVar("Options", bound=LanguageOptions)
Dataclass = TypeVar("Dataclass", bound="DataclassInstance")


def parse_options(options_class: type[Options], parser: Parser, arguments: Sequence[str]) -> tuple[Options, Namespace]:
    """Add the task's flags to the parser, and parse the arguments. With --help, print the help and exit.

    Return the options, and a namespace that also has the values of the flags which the parser had before.
    """
    parser.add_argument("--config", action="config", help="Read any of these flags from this YAML file, as its keys.")
    parser.add_class_arguments(options_class)
    topic = requested_topic(arguments)
    if topic is not None:
        print(task_help(options_class, command=parser.prog, actions=actions_of(parser), topic=topic))
        raise SystemExit(0)

    config_files, flags = _split_off_config_files(arguments)
    config_flags = []
    for name in config_files:
        _check_config_file(name)
        config_flags.append(f"--config={name}")
    # jsonargparse applies arguments from left to right, and flags must win wherever --config stands.
    parsed = parser.parse([*config_flags, *flags])
    _keep_sources_as_typed(parsed, flags, options_class)
    _let_flag_decide_length(parsed, flags)
    return _build(options_class, parsed), parsed


def _split_off_config_files(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the file of each --config, and all other arguments."""
    config_files = []
    others = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--config":
            config_files.append(next(remaining, ""))
        elif argument.startswith("--config="):
            config_files.append(argument.removeprefix("--config="))
        else:
            others.append(argument)
    return config_files, others


def _check_config_file(name: str) -> None:
    """Refuse a file that holds no YAML mapping, since jsonargparse's own errors name neither the file nor the cause."""
    require(name, "--config needs the name of a YAML file after it.")
    path = Path(name)
    try:
        if not path.is_file():  # it may be a pipe, which can be read only once
            return
        with path.open(encoding="utf-8") as file:
            settings = yaml.compose(file)
    except UnicodeDecodeError:
        raise InputError(f"The --config file {name} is not UTF-8 text. Save it again as UTF-8.") from None
    except (OSError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"The --config file {name} cannot be read as YAML: {cause}") from None
    advice = "Write each setting on a line of its own, as in `steps: 100`."
    require(settings is not None, f"The --config file {name} is empty. {advice}")
    require(isinstance(settings, yaml.MappingNode), f"The --config file {name} does not hold settings. {advice}")


def _keep_sources_as_typed(parsed: Namespace, flags: list[str], options_class: type[LanguageOptions]) -> None:
    """Undo the parsing of a source's name as YAML, which makes a folder called 2025 a number, and `a: b` a mapping."""
    source_flags = set()
    for name, effects in declared_flags(options_class):
        if effects.holds in ("sources", "data"):
            source_flags.add(f"--{name}")
    words = []
    for argument in flags:
        if argument.startswith("--"):
            words.extend(argument.split("=", maxsplit=1))
        else:
            words.append(argument)
    for flag, value in pairwise(words):
        is_meant_as_yaml = value.startswith(("[", "{")) or value == "null"
        if flag in source_flags and not is_meant_as_yaml:
            parsed[flag.removeprefix("--")] = value


def _let_flag_decide_length(parsed: Namespace, flags: list[str]) -> None:
    """Let --steps override a file's `epochs`, and --epochs a file's `steps`, since a run takes only one of the two."""
    typed = {argument.partition("=")[0] for argument in flags}
    if "--steps" in typed and "--epochs" not in typed:
        parsed["epochs"] = None
    if "--epochs" in typed and "--steps" not in typed:
        parsed["steps"] = None


def _build(options_class: type[Dataclass], parsed: Namespace) -> Dataclass:
    """Return an options dataclass with the parsed values, in which each group of flags is a dataclass of its own."""
    values = {}
    for field in fields(options_class):
        value = parsed[field.name]
        if isinstance(field.type, type) and is_dataclass(field.type):
            require(
                isinstance(value, Namespace),
                f"In the --config file, {field.name} is a group of settings. Indent its keys below it, or remove it.",
            )
            value = _build(field.type, value)
        values[field.name] = value
    return options_class(**values)
