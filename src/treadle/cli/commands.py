"""Finds the function of each subcommand.

Each of those parses its flags and then calls the Python API. Nothing heavy is imported until the flags are accepted.
"""

from collections.abc import Callable, Sequence

from treadle.cli import generate, other_commands, predict, sweep, task_commands
from treadle.report.run_log import console_log
from treadle.tasks.registry import TASKS

_FUNCTIONS: dict[str, Callable[[Sequence[str]], None]] = {
    "sweep": sweep.sweep,
    "verify": task_commands.verify,
    "plan": task_commands.plan,
    "inspect": task_commands.inspect,
    "eval": task_commands.evaluate,
    "generate": generate.generate,
    "predict": predict.predict,
    "demo": other_commands.demo,
    "serve": other_commands.serve,
    "export": other_commands.export,
    "report": other_commands.report,
}


def run(command: str, arguments: Sequence[str]) -> None:
    """Run a subcommand, which is either a task to train or one of `_FUNCTIONS`."""
    with console_log():
        if command in TASKS:
            task_commands.train(command, arguments)
        else:
            _FUNCTIONS[command](arguments)
