"""Recurrent layers level by level, as a GPU runs them: a few calls must give what one call for each segment gives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.batching.planner import paths_of, plan
from treadle.model.recurrent.forest import ForestScan
from treadle.model.recurrent.interface import RecurrentCall
from treadle.model.recurrent.packed import Packing

import reference


def running_sum(inputs, state):
    sums = inputs[0].cumsum(1) + (0 if state is None else state[:, None])
    return sums, sums[:, -1]


def packed_running_sum(inputs, states, packing):
    rows = inputs[0].split(packing.lengths.tolist())
    parts = [running_sum([row[None]], None if states is None else states[n, None]) for n, row in enumerate(rows)]
    return torch.cat([sums[0] for sums, _ in parts]), torch.cat([last for _, last in parts])


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(1, 2), min_size=2, max_size=12), min_size=1, max_size=8), st.integers(4, 60))
def test_each_token_gets_the_state_of_its_own_ancestors(rows, budget):
    paths = paths_of([reference.sample(row[:1], row[1:]) for row in rows])
    carried = {}
    for chunk in plan([[path] for path in paths], budget, gradients=False):
        forest = chunk.forest
        tokens = torch.from_numpy(forest.tokens[chunk.start : chunk.stop]).float()
        call = RecurrentCall(0, [tokens[:, None]], running_sum, packed_running_sum)
        found, states = ForestScan(chunk)(call, carried.setdefault(forest, []))
        carried[forest].append(states)
        places, keys = np.arange(chunk.start, chunk.stop)[:, None], np.arange(len(forest))
        expected = ((keys <= places) & (places < forest.subtree_end)) @ forest.tokens
        assert found[:, 0].tolist() == expected.tolist()


def test_a_group_of_replies_to_each_of_many_prompts_takes_one_call_for_each_level():
    def counted(*args):
        calls.append(len(args[2].lengths))
        return packed_running_sum(*args)

    samples = [reference.sample([9] * 5 + [p] * 7, [r] * (3 + r)) for p in range(6) for r in range(20, 28)]
    [chunk], calls = plan([paths_of(samples)], 10_000), []
    ForestScan(chunk)(RecurrentCall(0, [torch.ones(len(chunk.forest), 1)], running_sum, counted), [])
    assert calls == [1, 6, 48]


@pytest.mark.parametrize("context", [1, 3])
def test_a_spaced_row_has_each_segments_earlier_tokens_in_front_of_it(context):
    packing = Packing([4, 1, 2], torch.device("cpu"))
    earlier, own = -torch.arange(1, 3 * context + 1), torch.arange(7)
    spaced = packing.spaced(context)
    row = torch.cat([earlier, own])[spaced.order]
    whole = [torch.cat(pair) for pair in zip(earlier.split(context), own.split([4, 1, 2]), strict=True)]
    assert torch.equal(row, torch.cat(whole)) and torch.equal(row[spaced.own_places], own)
    assert torch.equal(row[spaced.last_places], torch.cat([segment[-context:] for segment in whole]))


def test_blocks_are_numbered_within_their_segment():
    assert Packing([5, 1, 4], torch.device("cpu")).blocks(4).tolist() == [[0, 0], [0, 1], [1, 0], [2, 0]]
