"""Runs the `treadle` command: picks a subcommand, and turns the way that it ends into an exit status."""

import difflib
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from treadle.errors import InputError, TreadleError
from treadle.report.secrets import redact
from treadle.tasks.registry import TASKS
from treadle.terminal import printable

_FAILED = 1
_INPUT_REFUSED = 2
_SIGNALLED = 128  # a shell reports an end by a signal as this plus the signal's number

# This has each command's line in `treadle --help`. A task's line is the first of its docstring.
COMMANDS = {
    **{name: (options.__doc__ or "").splitlines()[0] for name, options in TASKS.items()},
    "sweep": "Find the best settings of a task: train a grid of them, and stop the worse ones early.",
    "demo": "Train a small model with GRPO in a short run that needs no data.",
    "verify": "Check exact resume, gradients, the sampler and the export on this machine.",
    "plan": "Say what a run needs, and whether it fits, without loading any weights.",
    "inspect": "Show a task's data as the model will see it.",
    "eval": "Evaluate a model on a task.",
    "generate": "Reply to a prompt, chat, or sample and score replies to a file of prompts.",
    "predict": "Label a file with a classifier, or score it with a reward model.",
    "serve": "Answer requests in the APIs of OpenAI and Anthropic.",
    "export": "Write a model as a Hugging Face folder or a GGUF file.",
    "report": "Write one HTML page about some runs.",
}
_HELP = """usage: treadle COMMAND [flags]

treadle trains language models. The same command with the same --out continues a run exactly.

{commands}

treadle COMMAND --help gives an example, and the flags."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else with those of the process, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    if not argv or argv[0] in ("-h", "--help"):
        lines = [f"  {name:<10}{summary}" for name, summary in COMMANDS.items()]
        print(_HELP.format(commands="\n".join(lines)))
        return 0
    command, *arguments = argv
    if command == "--version":
        print(f"treadle {metadata.version('treadle')}")
        return 0

    # The training loop sets a handler of its own. Before and after it there is nothing to save.
    previous_handler = signal.signal(signal.SIGTERM, _exit_at_once)
    try:
        _check_command(command)
        from treadle.cli import commands  # this imports jsonargparse, which the help above does not need

        commands.run(command, arguments)
    except TreadleError as error:
        print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
        return _INPUT_REFUSED if isinstance(error, InputError) else _FAILED
    except MemoryError:
        print("error: The machine is out of memory. Try --lora.rank 16, or a smaller model.", file=sys.stderr)
        return _FAILED
    except BrokenPipeError:  # as in `treadle sft --help all | head`
        return _SIGNALLED + signal.SIGPIPE
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _check_command(command: str) -> None:
    if command in COMMANDS:
        return
    similar = difflib.get_close_matches(command, COMMANDS, n=1)
    advice = f"Did you mean {similar[0]}?" if similar else "See treadle --help."
    raise InputError(f"{command} is not a command. {advice}")


def _exit_at_once(signal_number: int, frame: object) -> NoReturn:
    sys.exit(_SIGNALLED + signal_number)
