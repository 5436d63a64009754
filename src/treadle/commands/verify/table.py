"""Defines `Check`, which is the result of one check, and prints the table of `treadle verify`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from rich.console import Console
from rich.table import Table
from rich.text import Text

Verdict = Literal["pass", "fail", "skip"]

_STYLES = {"pass": "green", "fail": "bold red", "skip": "dim"}
_WIDTH_IN_A_FILE = 500  # this is enough to give each check a single line


@dataclass(frozen=True)
class Check:
    """The result of one check, which is one line of the table."""

    check: str  # its name
    result: Verdict
    remark: str  # what the figure is, or why there is none
    figure: float | None = None
    bound: float | None = None
    fast_paths: list[str] = field(default_factory=list)  # the names of the fast paths that ran
    fallbacks: list[str] = field(default_factory=list)  # a sentence for each fast path that could not run

    @property
    def detail(self) -> str:
        """Return all but the name and the result, as one line."""
        measurement = self.remark.rstrip(".")
        if self.figure is not None:
            measurement = f"{self.figure:.2g} (bound {self.bound:.2g}): {measurement}"
        sentences = [f"{measurement}."]
        if self.fast_paths:
            sentences.append(f"Fast paths: {', '.join(self.fast_paths)}.")
        sentences.extend(self.fallbacks)
        return " ".join(sentences)


def print_table(checks: Sequence[Check], hardware: str) -> None:
    """Print the checks, then the fast paths that ran in all of them, the fallbacks, and whatever did not pass."""
    common_paths = _paths_in_every_check(checks)
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    console.print(_table(checks, common_paths))

    notes = [f"Fast paths in every check: {', '.join(sorted(common_paths)) or 'none'}."]
    for check in checks:
        for sentence in check.fallbacks:
            if sentence not in notes:
                notes.append(sentence)
    for check in checks:
        if check.result != "pass":
            notes.append(f"{check.result}: {check.check}: {check.remark}")
    results: list[str] = [check.result for check in checks]
    counts = ", ".join(f"{results.count(result)} {result}" for result in _STYLES)
    notes.append(f"On {hardware}: {counts}.")
    console.print("", *notes, sep="\n", soft_wrap=True)


def _paths_in_every_check(checks: Sequence[Check]) -> set[str]:
    """Return the fast paths that ran in every check that has a figure."""
    paths_by_check = [set(check.fast_paths) for check in checks if check.figure is not None]
    if not paths_by_check:
        return set()
    return set.intersection(*paths_by_check)


def _table(checks: Sequence[Check], common_paths: set[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("check", "result", "figure", "bound"):
        table.add_column(heading, no_wrap=True)
    table.add_column("further fast paths")
    for check in checks:
        result = Text(check.result, style=_STYLES[check.result])
        further_paths = ", ".join(path for path in check.fast_paths if path not in common_paths)
        table.add_row(check.check, result, _format(check.figure), _format(check.bound), further_paths)
    return table


def _format(number: float | None) -> str:
    return "" if number is None else f"{number:.2g}"
