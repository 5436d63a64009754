import sys
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.batching import planner
from treadle.batching.forest import common_prefix, grow, sort_key
from treadle.batching.planner import paths_of, plan
from treadle.batching.units import UnitPool, sorted_units
from treadle.data.sample import Sample

from reference import sample


@st.composite
def samples(draw):
    """Over an alphabet of three, so that prefixes are often shared."""
    tokens = draw(st.lists(st.integers(0, 2), min_size=1, max_size=25))
    scored = draw(st.lists(st.booleans(), min_size=len(tokens) - 1, max_size=len(tokens) - 1))
    return Sample(np.array(tokens), np.array([False, *scored]))


batches = st.lists(samples(), max_size=12)


def context(forest, place):
    """What the token at that place of the row attends to."""
    return [k for k in range(place + 1) if forest.until[k] > place]


@given(batches, st.integers(1, 60), st.integers(1, 3), st.sampled_from([0, 1, 3]))
def test_every_scored_token_is_read_once_with_exactly_its_own_context(batch, budget, size, grain):
    paths = paths_of(batch)
    units = [paths[start : start + size] for start in range(0, len(paths), size)]
    chunks = plan(units, budget, grain=grain, cut=grain == 1)
    found, homes = {}, {}
    for chunk in (chunk for chunk in chunks if not chunk.ahead):
        forest, reads = chunk.forest, chunk.forest.reads_between(chunk.start, chunk.stop)
        assert grain != 1 or chunk.stop - chunk.start <= budget
        assert grain < 2 or all(
            each.stop - each.start > 1 for each in forest.segments() if forest.positions[each.start]
        )
        for place, target, owner, index in zip(
            forest.reads[reads], forest.targets[reads], forest.samples[reads], forest.index[reads], strict=True
        ):
            seen = context(forest, place)
            assert forest.positions[seen].tolist() == list(range(len(seen)))
            assert index not in found
            found[index] = (owner, [*forest.tokens[seen], target])
            assert homes.setdefault(owner // size, forest) is forest
    expected = [(n, one.tokens[: at + 1].tolist()) for n, one in enumerate(batch) for at in np.flatnonzero(one.scored)]
    assert [found[index] for index in range(len(found))] == expected


@given(batches.filter(lambda batch: any(one.scored.any() for one in batch)))
def test_a_forest_holds_each_distinct_prefix_once(batch):
    paths = [path for path in paths_of(batch) if len(path.reads)]
    assert len(grow(paths)) == len({tuple(path.tokens[: n + 1]) for path in paths for n in range(len(path.tokens))})


@given(batches, st.integers(1, 12))
def test_chunks_run_ahead_in_order_and_backward_in_reverse(batch, budget):
    units = [[path] for path in paths_of(batch)]
    chunks = plan(units, budget)
    for forest, count in Counter(chunk.forest for chunk in chunks if not chunk.ahead).items():
        order = [(chunk.number, chunk.ahead) for chunk in chunks if chunk.forest is forest]
        assert order == [(n, True) for n in range(count - 1)] + [(n, False) for n in reversed(range(count))]
    forward_only = plan(units, budget, gradients=False)
    assert [chunk.number for chunk in forward_only] == [
        p.number for p in plan(units, budget, mix=False) if p.ahead or p.last
    ]


def computed(batch, budget):
    return [chunk.stop - chunk.start for chunk in plan([[path] for path in paths_of(batch)], budget)]


def test_micro_batches_break_between_groups_and_come_out_even():
    batch = [sample([group] * 100, [reply] * 11) for reply in range(10, 14) for group in range(4)]
    assert computed(batch, 450) == [280, 280]


def test_short_samples_fill_up_a_long_ones_first_chunk_and_do_not_run_ahead():
    batch = [sample([0], [0] * 230), *(sample([number], [number] * 35) for number in range(1, 5))]
    chunks = plan([[path] for path in paths_of(batch)], 100)
    assert [chunk.stop - chunk.start for chunk in chunks if not chunk.ahead] == [100, 100, 100, 70]
    assert sum(chunk.stop - chunk.start for chunk in chunks if chunk.ahead) == 130


def test_a_long_shared_prompt_is_carried_rather_than_repeated():
    batch = [sample([0] * 900, [reply] * 101) for reply in range(1, 9)]
    assert computed(batch, 1000) == [700, 1000, 700]


@given(batches, st.integers(1, 2), st.lists(st.integers(0, 40), max_size=5))
def test_the_pool_gives_what_a_scan_of_all_units_from_the_end_would(batch, size, spaces):
    paths = paths_of(batch)
    left = sorted_units([paths[start : start + size] for start in range(0, len(paths), size)])
    pool = UnitPool(left)
    for space in spaces:
        taken, free = [], space
        for unit in reversed(left):
            added = len(grow(unit)) - (common_prefix(taken[-1][0], unit[0]) if taken else 0)
            if free and added <= free:
                taken, free = [*taken, unit], free - added
        left = [unit for unit in left if unit not in taken]
        assert (pool.take(space), pool.remaining()) == (taken, left)


@given(st.lists(st.sampled_from([[1], [1, 1], [1, 2, 3], [2] * 5, [2] * 9, [3] * 30]), min_size=1, max_size=7))
def test_no_other_split_into_uncut_micro_batches_is_cheaper(replies):
    paths = sorted(paths_of([sample([0], reply) for reply in replies]), key=sort_key)
    costs = []
    for cuts in (cuts for count in range(len(paths)) for cuts in combinations(range(1, len(paths)), count)):
        groups = [paths[start:stop] for start, stop in pairwise([0, *cuts, len(paths)])]
        if all(len(group) == 1 or len(grow(group)) <= 10 for group in groups):
            costs.append(planner._total(10, [(grow(group), 0) for group in groups]))
    chunks = plan([[path] for path in paths], 10, cut=False)
    assert planner._total(10, [(chunk.forest, 0) for chunk in chunks]) == pytest.approx(min(costs))


@pytest.mark.parametrize(("prefix", "kinds"), [(0, None), (8, None), (0, 3)], ids=["apart", "shared", "repeated"])
def test_planning_four_times_the_rows_takes_about_four_times_the_operations(monkeypatch, prefix, kinds):
    counts, costs = Counter(), planner._costs

    def count_groups(budget, sizes, *rest):
        counts["groups priced"] += len(sizes)
        return costs(budget, sizes, *rest)

    def count_lines(frame, event, argument):
        counts["lines run"] += 1
        return count_lines if "batching" in frame.f_code.co_filename else None

    def operations(rows):
        numbers = [row % (kinds or rows) for row in range(rows)]
        batch = [sample([0] * prefix + [n], [1] * (70 + n * 7 % 90 if n % 8 == 0 else 2 + n * 7 % 30)) for n in numbers]
        units, tracer = [[path] for path in paths_of(batch)], sys.gettrace()
        counts.clear()
        sys.settrace(count_lines)
        try:
            plan(units, 64)
        finally:
            sys.settrace(tracer)
        return counts.copy()

    monkeypatch.setattr(planner, "_costs", count_groups)
    small, large = operations(200), operations(800)
    assert len(small) == 2 and all(large[name] < 5 * small[name] for name in small), (small, large)
