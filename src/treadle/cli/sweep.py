"""Runs `treadle sweep TASK`, which takes a task's flags and a grid of values for some of them."""

import itertools
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from jsonargparse import Namespace

import treadle
from treadle.cli.libraries import quieten_libraries
from treadle.cli.parse_errors import advice_on_foreign_setting
from treadle.cli.parsing import Parser
from treadle.cli.task_commands import split_off_task
from treadle.cli.task_options import parse_options
from treadle.commands.sweep.grid import EXAMPLE, combinations_of
from treadle.errors import InputError, require
from treadle.tasks.options import LanguageOptions
from treadle.tasks.registry import TASKS


def sweep(arguments: Sequence[str]) -> None:
    """Run `treadle sweep TASK`."""
    task, flags = split_off_task("sweep", arguments)
    parser = Parser(f"sweep {task}")
    parser.add_argument(
        "--grid",
        type=dict | list[dict] | None,
        help="Try every combination of these flags' values, as in '{optim.lr: [1e-4, 1e-3], lora.rank: [8, 32]}'. "
        "A list of such grids tries them all. The trials are ranked by the metric of --save.best.",
    )
    parser.add_argument(
        "--sweep.halving",
        type=bool,
        default=True,
        help="Stop the worse half of the trials after each round. With false, every trial trains to its end.",
    )
    options, parsed = parse_options(TASKS[task], parser, flags, adjust=partial(_read_grid, parser, TASKS[task]))
    quieten_libraries()
    treadle.sweep(options, parsed.grid, halving=parsed["sweep.halving"])


def _read_grid(parser: Parser, options_class: type[LanguageOptions], parsed: Namespace) -> None:
    """Replace the grid in `parsed` by a list of its settings, whose values are parsed as their flags' would be.

    The flags also get the first setting's values, since they may be invalid without any, as when the grid has `model`.
    """
    require(parsed.grid is not None, f"--grid is missing. Name the values to try, as in {EXAMPLE}.")
    combinations = combinations_of(parsed.grid, options_class, advise=advice_on_foreign_setting)
    shared = {flag: parsed[flag] for flag in itertools.chain.from_iterable(combinations)}
    settings = []
    for combination in combinations:
        settings.append(shared | {flag: _parse_value(parser, flag, value) for flag, value in combination.items()})
    parsed["grid"] = [{flag: [value] for flag, value in setting.items()} for setting in settings]
    for flag, value in settings[0].items():
        parsed[flag] = value


def _parse_value(parser: Parser, flag: str, value: object) -> Any:
    if isinstance(value, str) and flag in parser.text_flags:
        return value
    text = value if isinstance(value, str) else json.dumps(value)
    try:
        return parser.parse([f"--{flag}={text}"])[flag]
    except InputError as error:
        raise InputError(f"In --grid, {error}") from None
