"""The private names of jsonargparse, and of argparse below it, that treadle uses."""

from argparse import Action, ArgumentParser


def actions_of(parser: ArgumentParser) -> list[Action]:
    """Return the parser's flags and positional arguments."""
    return parser._actions


def type_of(action: Action) -> object:
    """Return the annotation from which jsonargparse made this flag, or None for a flag of plain argparse."""
    return getattr(action, "_typehint", None)
