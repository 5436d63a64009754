"""Reads a plain text file as rows, for the commands that take a prompt or a text on each line."""

from treadle.data.options import DataOptions
from treadle.data.readers.rows import PlainText
from treadle.data.readers.sources import find_shards
from treadle.errors import require


def lines_as_rows(options: DataOptions, *, column: str) -> list[dict[str, str]]:
    """Return a row for each line that is not blank, if `options.train` is plain text. Otherwise return no rows."""
    rows = []
    for shard in find_shards(options.train, "train", options):
        for row in shard.rows():
            if not isinstance(row.value, PlainText):
                return []
            lines = "".join(row.value.blocks).split("\n")
            rows += [{column: line.removesuffix("\r")} for line in lines if line.strip()]
    for name in ("prompt_field", "text_field", "response_field", "context_field", "image_field"):
        require(
            not (rows and getattr(options, name)),
            f"--data is plain text with a {column} on each line, so it has no columns for --data.{name} to name.",
        )
    return rows
