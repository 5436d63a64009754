"""Units, which the planner never splits: the paths that one term of the loss couples, such as a preference pair."""

from collections.abc import Sequence

from treadle.batching.forest import Path, shared_tokens, sort_key

Unit = list[Path]


def sorted_units(units: Sequence[Sequence[Path]]) -> list[Unit]:
    """Return the units sorted by their tokens, without the paths that have no token in the loss."""
    scored_units = []
    for unit in units:
        scored_paths = [path for path in unit if len(path.logits_indices)]
        if scored_paths:
            scored_units.append(sorted(scored_paths, key=sort_key))
    return sorted(scored_units, key=lambda unit: sort_key(unit[0]))


def unit_size(unit: Unit, prefix_block_size: int = 1) -> int:
    """Return the number of tokens in a forest that holds only this unit, whose paths must be sorted."""
    return sum(len(path.tokens) for path in unit) - sum(shared_tokens(unit, prefix_block_size))
