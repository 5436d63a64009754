"""Splits `--reward` into its items. This module imports nothing heavy, since the command's parser uses it."""

import math
from collections.abc import Mapping
from numbers import Real

from treadle.errors import require

JUDGE = "judge"
TESTS = "tests"


def reward_items(spec: object) -> list[object]:
    """Return the items of `spec`, which is None, one item, or a list of them."""
    if spec is None:
        return []
    if isinstance(spec, list | tuple):
        return list(spec)
    return [spec]


def sources_and_weights(spec: object) -> list[tuple[object, float]]:
    """Return what each item of `spec` names, with its weight."""
    return [_source_and_weight(item) for item in reward_items(spec)]


def judge_models(spec: object) -> list[str]:
    """Return the MODEL of each judge:MODEL that `spec` names."""
    models = []
    for source, _weight in sources_and_weights(spec):
        name, _, model = str(source).partition(":")
        if name == JUDGE:
            models.append(model)
    return models


def runs_tests(spec: object) -> bool:
    """Return whether `spec` names the reward tests or tests:COLUMN."""
    return any(str(source).partition(":")[0] == TESTS for source, _weight in sources_and_weights(spec))


def _source_and_weight(item: object) -> tuple[object, float]:
    """Split an item of the form {name: REWARD, weight: 0.5}. Any other item has the weight 1."""
    if not isinstance(item, Mapping):
        return item, 1.0
    require(
        "name" in item and item.keys() <= {"name", "weight"},
        f"--reward has the item {dict(item)}. Write a reward with a weight as {{name: REWARD, weight: 0.5}}.",
    )
    weight = item.get("weight", 1.0)
    is_number = isinstance(weight, Real) and not isinstance(weight, bool)
    require(
        is_number and math.isfinite(weight),
        f"The weight of the reward {item['name']} is {weight!r}. It must be a finite number.",
    )
    return item["name"], float(weight)
