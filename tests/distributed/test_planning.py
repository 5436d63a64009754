"""Tests that need no second process: ranks' shares of a batch, fillers, pipeline orders and refused layouts."""

from itertools import chain, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.batching.balance import Cost, add_fillers, largest_first, split_among_ranks
from treadle.batching.planner import paths_of, plan
from treadle.distributed import launch
from treadle.engine.pipeline import actions

import runs
import tiny
from reference import sample

TOKENS = Cost(body=1, head=0, attention=0)
token_lists = st.lists(st.integers(0, 2), min_size=1, max_size=20)
batches = st.lists(st.builds(sample, token_lists, token_lists), max_size=14)


def units_of(batch):
    return [[path] for path in paths_of(batch)]


def shares_of(batch, ranks, cost=TOKENS):
    """Return each rank's paths."""
    shares = []
    for units in split_among_ranks(units_of(batch), ranks, cost):
        shares.append([path for [path] in units])
    return shares


@given(batches, st.integers(1, 5))
def test_every_sample_is_in_one_share_and_none_has_more_than_its_part_and_one_sample(batch, ranks):
    shares = shares_of(batch, ranks)
    assert len(shares) == ranks
    assert sorted(path.sample for path in chain(*shares)) == list(range(len(batch)))
    lengths = [len(one.tokens) for one in batch]
    assert max(TOKENS.of(share) for share in shares) <= sum(lengths) / ranks + max(lengths, default=0)


def test_samples_with_a_common_prefix_stay_on_one_rank():
    batch = [sample([group] * 100, [reply] * 5) for reply, group in product(range(10, 14), range(4))]
    groups_per_rank = [len({path.tokens[0] for path in share}) for share in shares_of(batch, 2)]
    assert groups_per_rank == [2, 2]


@pytest.mark.parametrize(
    ("lengths", "cost", "expected"),
    [([10, 10, 40, 10, 10], TOKENS, [1, 4]), ([60, *[20] * 9], Cost(body=0, head=0, attention=1), [1, 9])],
    ids=["tokens", "attention"],
)
def test_shares_follow_the_cost(lengths, cost, expected):
    batch = [sample([number], [9] * length) for number, length in enumerate(lengths)]
    assert sorted(len(share) for share in shares_of(batch, 2, cost)) == expected


def prefill_flags(chunks):
    return tuple(chunk.prefill for chunk in chunks)


@given(st.lists(batches, min_size=1, max_size=4), st.integers(4, 50))
def test_with_fillers_all_ranks_run_the_same_kinds_of_pass(parts, budget):
    plans = [largest_first(plan(units_of(batch), budget)) for batch in parts]
    all_flags = [prefill_flags(chunks) for chunks in plans]
    filled_plans = [add_fillers(chunks, all_flags) for chunks in plans]
    assert len({prefill_flags(filled) for filled in filled_plans}) == 1
    for chunks, filled in zip(plans, filled_plans, strict=True):
        assert [chunk for chunk in filled if not chunk.filler] == chunks
    assert prefill_flags(filled_plans[0]).count(False) == max(flags.count(False) for flags in all_flags)


@pytest.mark.parametrize(("min_micro_batches", "sizes"), [(1, [60]), (3, [20, 20, 20])])
def test_a_plan_spreads_over_the_passes_that_other_ranks_need_anyway(min_micro_batches, sizes):
    units = units_of([sample([number], [9] * 10) for number in range(6)])
    assert [chunk.size for chunk in plan(units, 100, min_micro_batches=min_micro_batches)] == sizes


def prerequisites(action, stages):
    """Return the passes that must have ended before this one can begin."""
    if not action.backward:
        return [action._replace(stage=action.stage - 1)] if action.stage > 0 else []
    needed = [action._replace(backward=False)]
    if action.stage < stages - 1:
        needed.append(action._replace(stage=action.stage + 1))
    return needed


def simulate(ranks, stages, count, gradients):
    """Return the time that the schedule takes, if a forward pass takes 1 and a backward pass 2."""
    orders = [actions(rank, ranks, stages, count, gradients=gradients) for rank in range(ranks)]
    end_times = {}
    clocks = [0] * ranks
    while any(orders):
        done_before = len(end_times)
        for rank, order in enumerate(orders):
            while order and all(needed in end_times for needed in prerequisites(order[0], stages)):
                action = order.pop(0)
                ready_times = [end_times[needed] for needed in prerequisites(action, stages)]
                duration = 2 if action.backward else 1
                clocks[rank] = max([clocks[rank], *ready_times]) + duration
                end_times[action] = clocks[rank]
        assert len(end_times) > done_before, f"a deadlock with {count} micro-batches on {ranks} ranks"
    passes_per_stage = 2 if gradients else 1
    assert len(end_times) == count * stages * passes_per_stage
    return max(clocks)


@pytest.mark.parametrize("stages_per_rank", [1, 2])
@pytest.mark.parametrize("ranks", range(2, 7))
def test_any_number_of_micro_batches_goes_through_with_the_bubble_of_the_paper(ranks, stages_per_rank):
    for count in range(26):
        simulate(ranks, ranks * stages_per_rank, count, gradients=False)
        time = simulate(ranks, ranks * stages_per_rank, count, gradients=True)
        if count and (stages_per_rank == 1 or count % ranks == 0):
            assert time == 3 * (count * stages_per_rank + ranks - 1), count


@pytest.mark.parametrize("rank", range(4))
def test_1f1b_keeps_no_more_micro_batches_alive_than_there_are_later_stages(rank):
    changes = [-1 if action.backward else 1 for action in actions(rank, ranks=4, stages=4, micro_batches=20)]
    assert np.cumsum(changes).max() == 4 - rank


@pytest.mark.parametrize(
    ("kind", "parallel", "message"),
    [
        (
            "llama",
            {"tp": 4},
            "2 key-value heads do not divide among 4 ranks. These would: .*--parallel.dp 2 --parallel.tp 2",
        ),
        ("llama", {"pp": 3}, "3 pipeline stages, and the model only 2 layers. These would: --parallel.dp 3"),
        ("llama", {"pp": 2, "schedule": "interleaved"}, "4 pipeline stages.*These would: --parallel.pp 2;"),
        ("llama", {"pp": 2, "dp": 2, "tp": 2, "replicas": 2}, "have not been tested"),
        ("gpt2", {"tp": 2}, "no tensor-parallel plan for gpt2"),
        ("bloom", {"pp": 2}, "stock path.*These would: --parallel.dp 2; --parallel.replicas 2.$"),
    ],
)
def test_an_impossible_layout_is_refused_before_launch_with_ones_that_work(
    tmp_path, monkeypatch, kind, parallel, message
):
    monkeypatch.setattr(launch, "launch", lambda *args: pytest.fail("it launched"))
    with pytest.raises(treadle.InputError, match=message):
        treadle.train(runs.options(treadle.SFT, tiny.save(tmp_path / kind, kind), tmp_path / "run", parallel=parallel))
    assert not (tmp_path / "run").exists()


def test_under_torchrun_the_layout_must_have_its_ranks(llama, tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(treadle.InputError, match=r"has 3 ranks, and 4 were started. These would: --parallel.dp 4"):
        treadle.train(runs.options(treadle.SFT, llama, tmp_path, parallel={"dp": 3}))
