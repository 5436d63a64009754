"""Counts of what happened to the rows of a source. They are cached with its tokens, so every start reports them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    """Counts of rows, by shape and by what happened to them."""

    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # keyed by words that follow "3 rows"
    first: dict[str, str] = field(default_factory=dict)  # for each key of `counts`, the first such row
    images: dict[str, list[Any]] = field(default_factory=dict)  # the fields of each `KnownImage`, by its mark
    image_files: dict[str, list[int] | None] = field(default_factory=dict)  # each one's stamp, by its path
    # These two are for resuming a run that began with other rows or tokens; see run/corrected_data.py.
    left_out: list[int] = field(default_factory=list)  # the rows that a column marks as unwanted
    corrected: bool = False  # whether it may have read any row as other tokens

    def note(self, what: str, where: str) -> None:
        """Count one row, and remember its place if it is the first of its kind."""
        self.counts[what] = self.counts.get(what, 0) + 1
        self.first.setdefault(what, where)

    def warnings(self) -> dict[str, str]:
        """One line for each thing that happened."""
        return {
            what: f"{count:,} of {self.rows:,} rows {what}. The first: {self.first[what]}."
            for what, count in self.counts.items()
        }
