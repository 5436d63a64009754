import sys
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.batching import planner
from treadle.batching.forest import build_forest, sort_key
from treadle.batching.planner import paths_of, plan
from treadle.data.sample import Sample

from reference import sample


@st.composite
def samples(draw):
    """Draw a sample over an alphabet of three tokens, so that prefixes are often shared."""
    tokens = draw(st.lists(st.integers(0, 2), min_size=1, max_size=25))
    scored = draw(st.lists(st.booleans(), min_size=len(tokens) - 1, max_size=len(tokens) - 1))
    return Sample(np.array(tokens), np.array([False, *scored]))


batches = st.lists(samples(), max_size=12)


def context(forest, place):
    """Return the indices of the tokens that the token at `place` in the row attends to."""
    return [k for k in range(place + 1) if forest.subtree_end[k] > place]


@given(batches, st.integers(1, 60), st.integers(1, 3), st.sampled_from([0, 1, 3]))
def test_every_scored_token_is_read_once_with_exactly_its_own_context(batch, budget, size, prefix_block_size):
    paths = paths_of(batch)
    units = [paths[start : start + size] for start in range(0, len(paths), size)]
    chunks = plan(units, budget, prefix_block_size=prefix_block_size, cut=prefix_block_size == 1)
    found = {}
    forest_of_unit = {}
    for chunk in (chunk for chunk in chunks if not chunk.prefill):
        forest = chunk.forest
        outputs = chunk.outputs
        assert prefix_block_size != 1 or chunk.size <= budget
        assert prefix_block_size < 2 or all(
            segment.stop - segment.start > 1 for segment in forest.segments() if forest.positions[segment.start]
        )
        for place, target, owner, index in zip(
            forest.logits_indices[outputs],
            forest.targets[outputs],
            forest.samples[outputs],
            forest.index[outputs],
            strict=True,
        ):
            seen = context(forest, place)
            assert forest.positions[seen].tolist() == list(range(len(seen)))
            assert index not in found
            found[index] = (owner, [*forest.tokens[seen], target])
            assert forest_of_unit.setdefault(owner // size, forest) is forest
    expected = [(n, one.tokens[: at + 1].tolist()) for n, one in enumerate(batch) for at in np.flatnonzero(one.scored)]
    assert [found[index] for index in range(len(found))] == expected


@given(batches.filter(lambda batch: any(one.scored.any() for one in batch)))
def test_a_forest_holds_each_distinct_prefix_once(batch):
    paths = [path for path in paths_of(batch) if len(path.logits_indices)]
    assert len(build_forest(paths)) == len(
        {tuple(path.tokens[: n + 1]) for path in paths for n in range(len(path.tokens))}
    )


@given(batches, st.integers(1, 12))
def test_chunks_are_prefilled_in_order_and_trained_in_reverse(batch, budget):
    units = [[path] for path in paths_of(batch)]
    chunks = plan(units, budget)
    for forest, count in Counter(chunk.forest for chunk in chunks if not chunk.prefill).items():
        order = [(chunk.number, chunk.prefill) for chunk in chunks if chunk.forest is forest]
        assert order == [(n, True) for n in range(count - 1)] + [(n, False) for n in reversed(range(count))]
    forward_only = plan(units, budget, gradients=False)
    first_passes = [chunk for chunk in chunks if chunk.prefill or chunk.last]
    assert [chunk.number for chunk in forward_only] == [chunk.number for chunk in first_passes]


def computed(batch, budget):
    return [chunk.size for chunk in plan([[path] for path in paths_of(batch)], budget)]


def test_micro_batches_break_between_groups_and_come_out_even():
    batch = [sample([group] * 100, [reply] * 11) for reply in range(10, 14) for group in range(4)]
    assert computed(batch, 450) == [280, 280]


def test_a_long_shared_prompt_is_carried_rather_than_repeated():
    batch = [sample([0] * 900, [reply] * 101) for reply in range(1, 9)]
    assert computed(batch, 1000) == [700, 1000, 700]


def total_cost(forests, budget):
    return planner._costs(budget, np.array([len(forest) for forest in forests])).sum()


@given(st.lists(st.sampled_from([[1], [1, 1], [1, 2, 3], [2] * 5, [2] * 9, [3] * 30]), min_size=1, max_size=7))
def test_no_other_split_into_uncut_micro_batches_is_cheaper(replies):
    paths = sorted(paths_of([sample([0], reply) for reply in replies]), key=sort_key)
    costs = []
    for cuts in (cuts for count in range(len(paths)) for cuts in combinations(range(1, len(paths)), count)):
        groups = [paths[start:stop] for start, stop in pairwise([0, *cuts, len(paths)])]
        if all(len(group) == 1 or len(build_forest(group)) <= 10 for group in groups):
            costs.append(total_cost([build_forest(group) for group in groups], budget=10))
    chunks = plan([[path] for path in paths], 10, cut=False)
    assert total_cost([chunk.forest for chunk in chunks], budget=10) == pytest.approx(min(costs))


@pytest.mark.parametrize(("prefix", "kinds"), [(0, None), (8, None), (0, 3)], ids=["apart", "shared", "repeated"])
def test_planning_four_times_the_rows_takes_about_four_times_the_operations(monkeypatch, prefix, kinds):
    counts = Counter()
    costs = planner._costs

    def count_groups(budget, sizes):
        counts["groups priced"] += len(sizes)
        return costs(budget, sizes)

    def count_lines(frame, event, argument):
        counts["lines run"] += 1
        return count_lines if "batching" in frame.f_code.co_filename else None

    def operations(rows):
        numbers = [row % (kinds or rows) for row in range(rows)]
        batch = [sample([0] * prefix + [n], [1] * (70 + n * 7 % 90 if n % 8 == 0 else 2 + n * 7 % 30)) for n in numbers]
        units = [[path] for path in paths_of(batch)]
        tracer = sys.gettrace()
        counts.clear()
        sys.settrace(count_lines)
        try:
            plan(units, 64)
        finally:
            sys.settrace(tracer)
        return counts.copy()

    monkeypatch.setattr(planner, "_costs", count_groups)
    small = operations(200)
    large = operations(800)
    assert len(small) == 2 and all(large[name] < 5 * small[name] for name in small), (small, large)
