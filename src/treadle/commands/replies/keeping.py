"""Implements `--keep best` and `--keep pairs`, which choose among the rows of one prompt's replies."""

import math
from collections.abc import Iterable, Iterator, Sequence

from treadle.commands.replies.options import ReplyOptions
from treadle.report.jsonl import JsonObject
from treadle.rollout.rewards.built_in import BUILT_IN
from treadle.rollout.rewards.items import TESTS, sources_and_weights

_OF_ONE_REPLY = ("text", "truncated", "turns", "sample_index", "reward", "label", "extras")  # A pair has none of these.


def least_kept_reward(options: ReplyOptions, rewards: Iterable[float]) -> float:
    """Return the least reward that a prompt's best reply needs in order to be kept, given all the rewards.

    The best of several wrong answers is still wrong. But a reward with a scale of its own, as a reward model has,
    calls no answer wrong, and a pair only says that one reply is the better.
    """
    if options.min_reward is not None:
        return options.min_reward
    names = {str(source).partition(":")[0] for source, _ in sources_and_weights(options.reward)}
    has_built_in = not names.isdisjoint([*BUILT_IN, TESTS])
    is_right_or_wrong = has_built_in or set(rewards) <= {0, 1}
    if options.keep == "best" and is_right_or_wrong:
        return options.pass_reward
    return -math.inf


def kept_rows(groups: Iterable[Sequence[JsonObject]], *, as_pairs: bool, min_reward: float) -> Iterator[JsonObject]:
    """Yield the best reply of each group whose best reaches `min_reward`, or a pair of that and the group's worst."""
    for group in groups:
        scored = [row for row in group if row["reward"] is not None]
        # Among equal rewards the first is taken, so replies that have ended come before those that were cut off.
        scored.sort(key=lambda row: row["truncated"])
        best = max(scored, key=_reward_of, default=None)
        if best is None or best["reward"] < min_reward:
            continue
        if not as_pairs:
            yield {name: cell for name, cell in best.items() if name != "label"}
            continue
        worse = [row for row in scored if row["reward"] < best["reward"] and _reply_of(row) != _reply_of(best)]
        if worse:
            yield _pair(chosen=best, rejected=min(worse, key=_reward_of))


def _reward_of(row: JsonObject) -> float:
    return row["reward"]


def _reply_of(row: JsonObject) -> object:
    """Return the reply as a message if it calls a tool, and otherwise as text."""
    return row.get("turns", row["text"])


def _pair(*, chosen: JsonObject, rejected: JsonObject) -> JsonObject:
    pair = {"prompt_id": chosen["prompt_id"], "prompt": chosen["prompt"]}
    for side, row in (("chosen", chosen), ("rejected", rejected)):
        pair[side] = _reply_of(row)
        pair[f"{side}_reward"] = row["reward"]
        pair[f"{side}_index"] = row["sample_index"]
    return pair | {name: cell for name, cell in chosen.items() if name not in _OF_ONE_REPLY}
