"""Runs the subcommands that take a task's flags: the training itself, `verify`, `plan`, `inspect` and `eval`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import treadle
from treadle.cli.libraries import quieten_libraries
from treadle.cli.parsing import Parser
from treadle.cli.shared_flags import add_device, add_precision
from treadle.cli.task_options import parse_options
from treadle.cli.typed_flags import typed_flags
from treadle.errors import TreadleError, require
from treadle.run.flag_effects import describe_unused, unused_flags
from treadle.run.settings import read_config, stored_settings
from treadle.tasks.needs import eval_command_needs
from treadle.tasks.options import LanguageOptions
from treadle.tasks.registry import TASKS

_TASK_CHOICES = "|".join(TASKS)


def train(task: str, arguments: Sequence[str]) -> None:
    """Run `treadle TASK`, such as `treadle sft`."""
    options_class = TASKS[task]
    parser = Parser(task, description=options_class.__doc__)
    options, _ = parse_options(options_class, parser, arguments, trains=True)
    quieten_libraries()
    treadle.train(options)


def verify(arguments: Sequence[str]) -> None:
    """Run `treadle verify`, on the user's own run if a task comes first, and otherwise on tiny models."""
    has_task = bool(arguments) and not arguments[0].startswith("-")
    if has_task:
        task, flags = split_off_task("verify", arguments)
        parser = Parser(f"verify {task}")
        _add_json_flag(parser, what="checks")
        options, parsed = parse_options(TASKS[task], parser, flags)
        quieten_libraries()
        checks = treadle.verify(options)
    else:
        description = "Check treadle on tiny models. To check a few steps of your own run, give its task and flags."
        parser = Parser("verify", description=description, usage=f"%(prog)s [{_TASK_CHOICES}] [flags]")
        add_device(parser)
        add_precision(parser)
        _add_json_flag(parser, what="checks")
        parsed = parser.parse(arguments)
        quieten_libraries()
        checks = treadle.verify(device=parsed.device, precision=parsed.precision)

    if parsed.json:
        print(json.dumps([{"check": check.check, "result": check.result, "detail": check.detail} for check in checks]))
    failed = [check.check for check in checks if check.result == "fail"]
    if failed:
        raise TreadleError(f"These checks failed: {'; '.join(failed)}.")


def plan(arguments: Sequence[str]) -> None:
    """Run `treadle plan TASK`."""
    task, flags = split_off_task("plan", arguments)
    parser = Parser(f"plan {task}")
    parser.add_argument("--hardware", help="Plan for a GPU that is not here, such as h100, a100 or rtx-4090.")
    _add_json_flag(parser, what="plan")
    options, parsed = parse_options(TASKS[task], parser, flags)
    quieten_libraries()
    result = treadle.plan(options, hardware=parsed.hardware)
    if parsed.json:
        print(json.dumps(vars(result)))


def inspect(arguments: Sequence[str]) -> None:
    """Run `treadle inspect TASK`."""
    task, flags = split_off_task("inspect", arguments)
    parser = Parser(f"inspect {task}")
    parser.add_argument("--samples", type=int, default=3, help="Show this many examples.")
    options, parsed = parse_options(TASKS[task], parser, flags)
    require(parsed.samples >= 0, f"--samples must be 0 or more, not {parsed.samples}.")
    quieten_libraries()
    treadle.inspect(options, samples=parsed.samples)


def evaluate(arguments: Sequence[str]) -> None:
    """Run `treadle eval TASK`, and print its metrics as JSON."""
    task, flags = split_off_task("eval", arguments)
    options, _ = parse_options(TASKS[task], Parser(f"eval {task}"), flags)
    # A --config file describes a whole run, but a flag that is typed here is meant for the evaluation.
    typed = {flag.name for flag in typed_flags(flags)}
    unused = {flag: what for flag, what in unused_flags(options, eval_command_needs(options)).items() if flag in typed}
    require(not unused, describe_unused(unused))
    require(
        "model" in typed or not _names_the_start_of_a_run(options),
        f"The config names the model that the run {options.out} began with. To evaluate what the run trained, pass "
        f"--model {options.out}. To evaluate the starting model, pass that as --model.",
    )
    quieten_libraries()
    metrics = {}
    for name, value in treadle.evaluate(options).items():
        metrics[name] = value if math.isfinite(value) else None  # JSON has no NaN or infinity
    print(json.dumps(metrics))


def _names_the_start_of_a_run(options: LanguageOptions) -> bool:
    """Return whether the options have a run's `out` and its starting model, as its own config.yaml does."""
    if options.out is None:
        return False
    run_settings = read_config(Path(options.out).expanduser())
    return run_settings.get("model") == stored_settings(options)["model"]


def split_off_task(command: str, arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """Return the task that the arguments must begin with, and the flags after it."""
    usage = f"treadle {command} {_TASK_CHOICES} [flags]"
    if arguments and arguments[0] in ("-h", "--help"):
        print(f"usage: {usage}\n\nThis command takes the task's own flags. See treadle {command} sft --help.")
        raise SystemExit(0)
    require(arguments and arguments[0] in TASKS, f"The task comes first. Usage: {usage}")
    return arguments[0], arguments[1:]


def _add_json_flag(parser: Parser, *, what: str) -> None:
    parser.add_argument("--json", type=bool, default=False, help=f"Also print the {what} as JSON, on the last line.")
