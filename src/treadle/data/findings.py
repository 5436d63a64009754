"""Counts what happened to the rows of a source. The counts are cached with its tokens, so every start reports them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    """What reading a source revealed: how many rows had each shape or problem, and which images they hold."""

    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # each key is a predicate, such as "were cut to 64 tokens"
    first: dict[str, str] = field(default_factory=dict)  # for each key of `counts`, the first such row
    images: dict[str, list[Any]] = field(default_factory=dict)  # the fields of each `KnownImage`, by its mark
    image_files: dict[str, list[int] | None] = field(default_factory=dict)  # each file's `stamp_of`, by its path
    # These four describe a classifier's data.
    text_columns: list[str] = field(default_factory=list)  # the plain names of the columns that make its input
    labels: dict[str, int] = field(default_factory=dict)  # how many rows have each label
    declared_labels: list[str] = field(default_factory=list)  # all the labels in their order, if the source lists them
    has_label_lists: bool = False  # whether any row has a list of labels
    # run/corrected_data.py needs these two to resume a run whose rows an earlier release read differently.
    left_out: list[int] = field(default_factory=list)  # the rows that a column marks as unwanted
    corrected: bool = False  # whether an earlier release may have given any row other tokens

    def note(self, what: str, where: str) -> None:
        """Count one row to which `what` happened, and remember where it is if it is the first such row."""
        self.counts[what] = self.counts.get(what, 0) + 1
        self.first.setdefault(what, where)

    def warnings(self) -> dict[str, str]:
        """Return a warning for each key of `counts`."""
        return {
            what: f"{count:,} of {self.rows:,} rows {what}. The first is at {self.first[what]}."
            for what, count in self.counts.items()
        }
