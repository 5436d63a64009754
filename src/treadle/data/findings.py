"""What was noticed while reading a source, kept with its tokens so that every start reports it."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    """Counts of rows, by shape and by what happened to them."""

    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # keyed by words that follow "3 rows"
    first: dict[str, str] = field(default_factory=dict)

    def note(self, what: str, where: str) -> None:
        self.counts[what] = self.counts.get(what, 0) + 1
        self.first.setdefault(what, where)

    def warnings(self) -> dict[str, str]:
        """One line for each thing that happened."""
        return {
            what: f"{count:,} of {self.rows:,} rows {what}. The first: {self.first[what]}."
            for what, count in self.counts.items()
        }
