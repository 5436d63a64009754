"""Builds a task's options dataclass from flags and YAML files."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from jsonargparse import Namespace

from treadle.cli.config_file import ConfigFile, read_config_file
from treadle.cli.help import requested_topic, task_help
from treadle.cli.parse_errors import explain_foreign_keys
from treadle.cli.parsing import Parser
from treadle.cli.typed_flags import TypedFlag, typed_flags
from treadle.errors import InputError, require
from treadle.internals.jsonargparse import actions_of
from treadle.report.secrets import MASK
from treadle.run.flag_effects import describe_unused, unused_flags, without_unused_flags
from treadle.run.settings import changed_flags, read_config, repeatable_settings
from treadle.tasks.options import LanguageOptions

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

logger = logging.getLogger(__name__)

Options = TypeVar("Options", bound=LanguageOptions)
Dataclass = TypeVar("Dataclass", bound="DataclassInstance")


def parse_options(
    options_class: type[Options],
    parser: Parser,
    arguments: Sequence[str],
    *,
    trains: bool = False,
    adjust: Callable[[Namespace], None] = lambda parsed: None,
) -> tuple[Options, Namespace]:
    """Add the task's flags to the parser, and parse the arguments. With --help, print the help and exit.

    Return the options, and a namespace that also has the values of the flags which the parser had before. `trains`
    says that the command begins or resumes the run in `--out`. `adjust` may change the parsed values before the
    options are made of them.
    """
    parser.add_argument("--config", action="config", help="Read any of these flags from this YAML file, as its keys.")
    parser.add_class_arguments(options_class)
    topic = requested_topic(arguments)
    if topic is not None:
        print(task_help(options_class, command=parser.prog, actions=actions_of(parser), topic=topic))
        raise SystemExit(0)

    names, flags = _split_off_config_files(arguments)
    files = [read_config_file(name, groups=parser.groups_of_flags, text_flags=parser.text_flags) for name in names]
    for file in files:
        _refuse_foreign_keys(file, parser)
    # jsonargparse applies arguments from left to right, and flags must win wherever --config stands.
    config_flags = [f"--config={file.yaml_text}" for file in files]
    parsed, mistakes = parser.parse_with_mistakes([*config_flags, *flags])
    for file in files:
        mistakes.extend(file.mistakes)
    typed = typed_flags(flags, parser.groups_of_flags)
    texts = texts_as_typed(files, typed, parser.text_flags)
    mistakes.extend(_none_as_text(typed, parser.text_flags))
    for name, text in texts.items():
        parsed[name] = text
    _let_flag_decide_length(parsed, typed)
    adjust(parsed)

    deciding = _last_files(files, typed)
    problems: list[str] = []
    options = build_options(options_class, parsed, problems)
    earlier = read_config(Path(options.out).expanduser()) if trains and options.out else {}
    problems.extend(_masked_values(deciding, resumes=bool(earlier)))
    if not _continues_unchanged(options, earlier):  # The command that began a run always resumes it.
        problems = mistakes + problems
    if earlier:  # A resume keeps every flag as it was, and the run itself says which of them it refuses.
        require(not problems, " ".join(problems))
        return options, parsed
    if problems:
        raise InputError(" ".join([*problems, describe_unused(unused_flags(options))]).strip())
    return _without_unused_records(options, deciding), parsed


def _refuse_foreign_keys(file: ConfigFile, parser: Parser) -> None:
    """Refuse a file that was written for another trainer with a hint for every key. The parser names only the first."""
    known = {action.dest for action in actions_of(parser)}
    unknown = [key for key in file.flags if "." not in key and key not in known | parser.groups_of_flags]
    message = explain_foreign_keys(unknown, file=file.name, command=parser.prog)
    if message:
        raise InputError(message)


def _continues_unchanged(options: LanguageOptions, earlier: dict[str, Any]) -> bool:
    """Return whether the options are those in `earlier`, which is the config.yaml of the run in `--out`, if any."""
    if not earlier:
        return False
    changes = changed_flags(earlier, repeatable_settings(options), options)
    # config.yaml has what a run's folder, a branch or a default of None came to, and not what was typed.
    return all(change.new is None or flag in ("model", "revision") for flag, change in changes.items())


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


def texts_as_typed(files: list[ConfigFile], typed: list[TypedFlag], text_flags: set[str]) -> dict[str, str]:
    """Return each value that is meant as text. As YAML, a folder called 2025 is a number, and `a: b` a mapping."""
    texts = {}
    for flag, file in _last_files(files, typed).items():
        if flag in file.texts:
            texts[flag] = file.texts[flag]
    last_typed = {flag.name: flag for flag in typed}
    for name, typed_flag in last_typed.items():
        is_whole_value = not typed_flag.appends and not typed_flag.is_in_mapping
        if name in text_flags and is_whole_value and typed_flag.value != "null":
            texts[name] = typed_flag.value
        else:
            texts.pop(name, None)
    return {name: text for name, text in texts.items() if not text.startswith(("[", "{"))}


def _none_as_text(typed: list[TypedFlag], text_flags: set[str]) -> list[str]:
    """Return a sentence for each flag that was given Python's None, which it would take as a word."""
    names = [flag.name for flag in typed if flag.name in text_flags and flag.value == "None"]
    return [f"--{name} would take None as text. For no value, pass null, or leave the flag out." for name in names]


def _last_files(files: list[ConfigFile], typed: list[TypedFlag]) -> dict[str, ConfigFile]:
    """Return the file that decides each flag, for those flags that the command line does not override."""
    deciding = {}
    for file in files:
        deciding.update(dict.fromkeys(file.flags, file))
    for flag in typed:
        if not flag.appends:
            deciding.pop(flag.name, None)
    return deciding


def _masked_values(deciding: dict[str, ConfigFile], *, resumes: bool) -> list[str]:
    """Return a sentence for each flag that would get the mask of a secret as its value."""
    sentences = []
    for flag, file in deciding.items():
        is_for_wandb = flag.startswith("wandb.")  # W&B is only ever given the masked text.
        if file.lacks_secret(flag, resumes=resumes) and not is_for_wandb:
            sentences.append(f"{file.name} has {MASK} in place of a secret in {flag}. Pass --{flag} with its value.")
    return sentences


def _without_unused_records(options: Options, deciding: dict[str, ConfigFile]) -> Options:
    """Return the options without the flags that have no effect now, and that only a run's own config.yaml has set."""
    recorded = {flag for flag, file in deciding.items() if file.belongs_to_a_run}
    # A copy of a run's config.yaml may have this line whatever its task, though the user never asked for it.
    if "data.chat_prompts" in deciding and options.data.chat_prompts is False:
        recorded.add("data.chat_prompts")
    listed = ", ".join(f"--{flag}" for flag in unused_flags(options) if flag in recorded)
    if listed:
        logger.info("These settings of the run's config.yaml would have no effect here, and are left out: %s.", listed)
    return without_unused_flags(options, among=recorded)


def _let_flag_decide_length(parsed: Namespace, typed: list[TypedFlag]) -> None:
    """Let --steps override a file's `epochs`, and --epochs a file's `steps`, since a run takes only one of the two."""
    names = {flag.name for flag in typed}
    if "steps" in names and "epochs" not in names:
        parsed["epochs"] = None
    if "epochs" in names and "steps" not in names:
        parsed["steps"] = None


def build_options(options_class: type[Dataclass], parsed: Namespace, problems: list[str]) -> Dataclass:
    """Return an options dataclass with the parsed values, in which each group of flags is a dataclass of its own.

    A class's refusal of its values is added to `problems`, so that one message can name those of every group.
    """
    values = {}
    for field in fields(options_class):
        value = parsed[field.name]
        if isinstance(field.type, type) and is_dataclass(field.type):
            require(
                isinstance(value, Namespace),
                f"In the --config file, {field.name} is a group of settings. Indent its keys below it, or remove it.",
            )
            value = build_options(field.type, value, problems)
        values[field.name] = value
    try:
        return options_class(**values)
    except InputError as error:
        problems.append(str(error))
    unchecked = object.__new__(options_class)
    vars(unchecked).update(values)
    return unchecked
