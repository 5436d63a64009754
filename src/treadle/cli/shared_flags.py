"""Adds the flags that several subcommands have in common. A task's flags come from its options class instead."""

from collections.abc import Collection, Sequence
from typing import get_args

from treadle.cli.parsing import Parser
from treadle.data.options import DataOptions
from treadle.engine.options import Device, Precision
from treadle.internals.jsonargparse import actions_of, type_of


def add_device(parser: Parser) -> None:
    description = "Run on this device. With auto, that is a GPU if there is one."
    parser.add_argument("--device", choices=get_args(Device), default="auto", help=description)


def add_precision(parser: Parser) -> None:
    description = "Compute in this precision. With auto, treadle chooses it for the device."
    parser.add_argument("--precision", choices=get_args(Precision), default="auto", help=description)


def add_model(parser: Parser) -> None:
    """Add `--model`, for a command that uses a model without training it."""
    parser.add_argument(
        "--model", required=True, help="Load this hub id, or this folder of a model, adapter, run or checkpoint."
    )


def add_sampling_model(parser: Parser) -> None:
    """Add the flags that choose a model to sample from, and its hardware."""
    add_model(parser)
    parser.add_argument(
        "--template_kwargs",
        type=dict,
        help="Pass these variables to the chat template, as in {enable_thinking: false}.",
    )
    add_device(parser)
    add_precision(parser)
    parser.add_argument(
        "--quantize",
        choices=("int8",),
        help="Hold the weights in 8 bits on a CPU. That takes less memory, and is faster for one reply at a time.",
    )


def add_data_flags(parser: Parser, names: Collection[str]) -> None:
    """Add these `--data.*` flags to a command that has `--data`, with their types and their help from training."""
    training = Parser()
    training.add_class_arguments(DataOptions)
    for action in actions_of(training):
        name = action.dest
        if name in names:
            # `--data` is a flag itself, so these cannot be stored under it.
            parser.add_argument(
                f"--data.{name}", dest=name, type=type_of(action), default=action.default, help=action.help
            )


def refuse_unknown_data_flags(parser: Parser, arguments: Sequence[str], names: Collection[str]) -> None:
    """Refuse any `--data.X` but those with these names, which jsonargparse would take as a new value of `--data`."""
    known = [f"--data.{name}" for name in names]
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag.startswith("--data.") and flag not in known:
            parser.error(f"Unrecognized arguments: {flag}")
