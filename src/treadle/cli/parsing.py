"""Defines `Parser`, which is jsonargparse's parser with treadle's errors, help and boolean flags."""

from argparse import Action
from collections.abc import Sequence
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, DefaultHelpFormatter, Namespace, set_parsing_settings

from treadle.cli.help import describe_flag
from treadle.cli.parse_errors import explain_parse_error
from treadle.errors import InputError
from treadle.internals.jsonargparse import actions_of, type_of

_BOOLEAN_VALUES = ("true", "false", "yes", "no", "null")

set_parsing_settings(docstring_parse_attribute_docstrings=True)  # a field's docstring is its flag's help


class Parser(ArgumentParser):
    """The parser of one subcommand. Its errors are one line with advice, and not the whole usage."""

    def __init__(self, command: str = "", description: str | None = None, **settings: Any) -> None:
        settings.setdefault("prog", f"treadle {command}")
        settings.setdefault("usage", "%(prog)s [flags]")
        settings.setdefault("formatter_class", _HelpFormatter)
        super().__init__(description=description, allow_abbrev=False, print_config=None, **settings)

    def parse(self, arguments: Sequence[str]) -> Namespace:
        """Parse the arguments as `parse_args` does, but take a boolean flag that has no value as true."""
        boolean_flags: set[str] = set()
        for action in actions_of(self):
            if type_of(action) in (bool, bool | None):
                boolean_flags.update(action.option_strings)
        completed = []
        for index, argument in enumerate(arguments):
            completed.append(argument)
            if argument in boolean_flags and not self._begins_with_value(arguments[index + 1 :]):
                completed.append("true")
        return self.parse_args(completed)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise `InputError` where jsonargparse would print its usage and exit."""
        flags: list[str] = []
        for action in actions_of(self):
            flags.extend(action.option_strings)
        raise InputError(explain_parse_error(message, command=self.prog, flags=flags))

    def _begins_with_value(self, following: Sequence[str]) -> bool:
        """Return whether the first of the arguments after a boolean flag is that flag's value."""
        if not following or following[0].startswith("--"):
            return False
        has_positional = any(not action.option_strings for action in actions_of(self))
        if has_positional:  # as in `treadle export --best runs/a`
            return following[0].lower() in _BOOLEAN_VALUES
        return True


class _HelpFormatter(DefaultHelpFormatter):
    """Shows each flag's default as a task's help does."""

    def _get_help_string(self, action: Action) -> str:
        return describe_flag(action)
