"""Converts between a `Rollout` and its row, the JSON object that docs/reinforcement.md describes."""

from dataclasses import fields

from treadle.report.jsonl import JsonObject
from treadle.rollout.rollout import Rollout


def from_row(row: JsonObject) -> Rollout:
    """Return the rollout that a row of a rollout file describes."""
    return Rollout(**{field.name: row[field.name] for field in fields(Rollout) if field.name in row})
