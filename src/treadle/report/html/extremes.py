"""Finds the best and the worst rollouts of a run, in one pass over files of any size."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from treadle.report.jsonl import JsonObject, is_number

SHOWN = 5

Rank = tuple[float, int]  # of a rollout in a list, where the highest comes first


@dataclass
class Extremes:
    """The rollouts with the highest and the lowest rewards. If all rewards are the same, `worst` is empty."""

    best: list[JsonObject]
    worst: list[JsonObject]
    total: int
    unscored: int  # how many rollouts have no reward


def find_extremes(rollouts: Iterable[JsonObject]) -> Extremes:
    """Return the best and the worst rollouts, with at most one for each prompt in each list.

    Rewards often tie. The later step then wins, since it says more about the model.
    """
    best: list[JsonObject] = []
    worst: list[JsonObject] = []
    total = 0
    unscored = 0
    for rollout in rollouts:
        total += 1
        if is_number(rollout.get("reward")):
            best = _keep_top(best, rollout, rank=_rank_among_best)
            worst = _keep_top(worst, rollout, rank=_rank_among_worst)
        else:
            unscored += 1

    if best and best[0]["reward"] > worst[0]["reward"]:
        # With few prompts, or few successes, the two lists would otherwise run into each other.
        middle = (best[0]["reward"] + worst[0]["reward"]) / 2
        threshold = min(middle, worst[-1]["reward"])
        best = [rollout for rollout in best if rollout["reward"] > threshold]
        worst = [rollout for rollout in worst if rollout["reward"] < best[-1]["reward"]]
    else:
        worst = []
    return Extremes(best=best, worst=worst, total=total, unscored=unscored)


def _rank_among_best(rollout: JsonObject) -> Rank:
    return rollout["reward"], rollout.get("step", 0)


def _rank_among_worst(rollout: JsonObject) -> Rank:
    return -rollout["reward"], rollout.get("step", 0)


def _keep_top(kept: list[JsonObject], rollout: JsonObject, *, rank: Callable[[JsonObject], Rank]) -> list[JsonObject]:
    """Return the `SHOWN` highest-ranking of `kept` and `rollout`, in order, with one for each prompt."""
    if len(kept) == SHOWN and rank(rollout) <= rank(kept[-1]):
        return kept
    top_by_prompt: dict[object, JsonObject] = {}
    for candidate in sorted([*kept, rollout], key=rank, reverse=True):
        prompt = candidate.get("prompt_id", id(candidate))
        top_by_prompt.setdefault(prompt, candidate)
    return list(top_by_prompt.values())[:SHOWN]
