"""Writes strict JSON Lines from values that JSON has no type for, and reads files that a kill has cut short."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from treadle.report.secrets import redact

# An object whose keys are not fixed, such as a row of metrics, a saved rollout or a run's settings.
JsonObject = dict[str, Any]


def plain(value: object) -> Any:
    """Return `value` in JSON's own types, with secrets masked. A number that is not finite becomes None."""
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):  # NumPy and torch
        return plain(value.tolist())
    return redact(str(value))


def encode(row: Mapping[str, object]) -> bytes:
    """Return a row as one line of JSON, with its newline."""
    text = json.dumps(plain(row), allow_nan=False)
    return text.encode() + b"\n"


def decode(line: bytes) -> JsonObject | None:
    """Return the row on a line, or None if the line is cut short or holds no JSON object."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not isinstance(row, dict):
        return None
    return row


def read(path: Path) -> Iterator[JsonObject]:
    """Yield the complete rows of a file that may be missing, cut short or still growing."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            row = decode(line)
            if row:
                yield row


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is a finite number."""
    return isinstance(value, int | float) and math.isfinite(value)


def flatten(nested: Mapping[str, object], separator: str, prefix: str = "") -> JsonObject:
    """Return nested dicts as one dict, with the keys of each level joined by `separator`."""
    flat: JsonObject = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and value:
            flat.update(flatten(value, separator, prefix=name + separator))
        else:
            flat[name] = value
    return flat


def scalars(row: Mapping[str, object]) -> dict[str, float]:
    """Return the finite numbers in a row of metrics.jsonl, with nested names joined by slashes."""
    flat = flatten(row, separator="/")
    return {name: value for name, value in flat.items() if is_number(value)}
