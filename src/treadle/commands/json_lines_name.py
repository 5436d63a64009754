"""Checks the name of the JSON Lines file that `treadle generate` or `treadle predict` writes."""

from pathlib import Path

from treadle.errors import require

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".parquet")


def refuse_table_name(path: Path) -> None:
    """Refuse a `--to` whose suffix promises a table."""
    require(
        path.suffix.lower() not in _TABLE_SUFFIXES,
        f"--to {path} names a table, but the rows are written as JSON Lines. Name a file such as {path.stem}.jsonl.",
    )
