"""The record of a rollout: its calls as training samples, and as a row of a file."""

import json
from dataclasses import replace

import pytest

from treadle.inference.requests import Completion
from treadle.rollout.rollout import Rollout
from treadle.rollout.rows import from_row, to_row

PLAIN = [([1, 2], [3, 4])]
WITH_TOOLS = [([1, 2], [3]), ([1, 2, 3, 7, 8], [4, 5]), ([1, 2, 3, 7, 8, 4, 5, 9], [6])]
BRANCHING = [([1, 2], [3]), ([1, 2, 3, 7], [4]), ([1, 9], [5, 6])]


def rollout_of(calls, **fields):
    rollout = Rollout(episode=1, group=0, prompt_id=5, prompt_tokens=[1, 2], version=3, **fields)
    for prompt, tokens in calls:
        logprobs = [-token / 10 for token in tokens]
        rollout = rollout.with_call(prompt, Completion(tokens, logprobs, truncated=False))
    return rollout


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([], []),
        (PLAIN, [([1, 2, 3, 4], [3, 4])]),
        (WITH_TOOLS, [([1, 2, 3, 7, 8, 4, 5, 9, 6], [3, 4, 5, 6])]),
        (BRANCHING, [([1, 2, 3, 7, 4], [3, 4]), ([1, 9, 5, 6], [5, 6])]),
    ],
)
def test_calls_that_continue_each_other_train_as_one_sample_in_which_only_sampled_tokens_are_scored(calls, expected):
    rollout = rollout_of(calls)
    samples = rollout.example().samples
    assert [(sample.tokens.tolist(), sample.tokens[sample.scored].tolist()) for sample in samples] == expected
    assert rollout.length == sum(len(tokens) for tokens, _ in expected)


@pytest.mark.parametrize(("calls", "by_agent"), [([], False), (PLAIN, False), (WITH_TOOLS, False), (BRANCHING, True)])
def test_a_row_gives_its_rollout_back(calls, by_agent):
    rollout = replace(rollout_of(calls, by_agent=by_agent), reward=0.5, extras={"turns/count": len(calls)})
    assert from_row(json.loads(json.dumps(to_row(rollout)))) == rollout


def test_a_row_holds_each_token_of_a_rollout_with_tools_once():
    row = to_row(rollout_of(WITH_TOOLS))
    assert (row["prompt_tokens"], row["tokens"], row["calls"]) == ([1, 2], [3, 4, 5, 6], [])
    assert row["observations"] == [[1, [7, 8]], [3, [9]]]


def test_a_rollouts_version_is_that_of_the_oldest_weights_that_sampled_it_and_not_of_its_start():
    rollout = rollout_of([])
    rollout = rollout.with_call([1, 2], Completion([3], [-1.0], truncated=False, versions=[5], oldest=4))
    rollout = rollout.with_call([1, 2, 3, 7], Completion([4], [-1.0], truncated=False, versions=[6], oldest=6))
    assert (rollout.version, rollout.versions) == (4, [5, 6])
