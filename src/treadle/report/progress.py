"""Draws progress bars that update in place: one for a terminal, and one for a notebook's cell."""

import html
import sys
import time
from contextlib import suppress
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_REFRESHES_PER_SECOND = 4


class Bar(Protocol):
    """A progress bar with two texts: the run's position, such as `step 3/10`, and a line of status."""

    def show(self, step: int, position: str, status: str) -> None:
        """Fill the bar up to `step`, and replace its two texts."""

    def close(self) -> None:
        """Stop updating the bar."""


def open_bar(steps: int | None) -> Bar | None:
    """Return a bar for a run of that many steps, or None where stderr is a file or a pipe."""
    console = Console(stderr=True, soft_wrap=True)  # a path in a message must stay in one piece
    if console.is_jupyter:
        return NotebookBar(steps)
    if sys.stderr.isatty() and console.is_interactive:
        return TerminalBar(console, steps)
    return None


class TerminalBar:
    """A bar that stays below the log's messages on a terminal, and disappears when it is closed."""

    def __init__(self, console: Console, steps: int | None) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[status]}", markup=False, table_column=Column()),  # it wraps where narrow
            console=console,
            transient=True,
            refresh_per_second=_REFRESHES_PER_SECOND,
            redirect_stdout=sys.stdout.isatty(),  # output that goes to a file must stay there
        )
        self._task = self._progress.add_task("", total=steps, status="")
        self._progress.start()

    def show(self, step: int, position: str, status: str) -> None:
        self._progress.update(self._task, completed=step, description=position, status=status)

    def close(self) -> None:
        with suppress(OSError):  # the terminal has gone
            self._progress.stop()


class NotebookBar:
    """A bar of plain HTML in one updated display. It needs no widget extension, and stays in the saved notebook."""

    def __init__(self, steps: int | None) -> None:
        from IPython.display import display

        self._steps = steps
        self._last_sent = 0.0
        self._content = {"text/plain": ""}
        self._display = display(self._content, raw=True, display_id=True)

    def show(self, step: int, position: str, status: str) -> None:
        bar = "<progress></progress>"
        if self._steps:
            bar = f'<progress value="{step}" max="{self._steps}"></progress>'
        status_html = f'<span style="white-space: pre-wrap">{html.escape(status)}</span>'
        self._content = {
            "text/plain": f"{position}  {status}",
            "text/html": f"{bar} <b>{position}</b> {status_html}",
        }
        if time.monotonic() - self._last_sent >= 1 / _REFRESHES_PER_SECOND:  # Jupyter drops a flood of messages
            self._send()

    def close(self) -> None:
        self._send()

    def _send(self) -> None:
        self._last_sent = time.monotonic()
        self._display.update(self._content, raw=True)
