"""Prints lines that may hold the user's data, which must neither steer the terminal nor be read as rich's markup."""

from rich.console import Console
from rich.text import Text

from treadle.terminal import printable


def escape(text: str) -> str:
    """Return the text with its control characters spelled out. That includes the carriage return of a line end."""
    return printable(text).replace("\r", "\\r")


def print_line(console: Console, text: str, style: str = "") -> None:
    console.print(Text(escape(text), style), soft_wrap=True)


def print_heading(console: Console, text: str) -> None:
    console.print()
    print_line(console, text, style="bold")
