"""Each form of attention, on random forests and paged caches, against a dense mask that is built token by token."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.batching.planner import paths_of, plan
from treadle.data.images.keys import following_image_tokens
from treadle.data.sample import Sample
from treadle.model.attention import cpu_kernel, flex, reference
from treadle.model.attention.dispatch import RangeAttention
from treadle.model.attention.forest import ranges_of
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import KeyRanges, Window
from treadle.model.cpu.kernels import probe

CPU = torch.device("cpu")


@dataclass
class Case:
    """A mask, and the same mask spelt out: for each query, the places of its keys and their positions."""

    ranges: KeyRanges
    seen: list[dict[int, int]]
    lengths: list[int]  # of the tensors that hold the keys

    def dense(self, window):
        mask = torch.zeros(len(self.seen), sum(self.lengths), dtype=torch.bool)
        for query, keys in enumerate(self.seen):
            position = self.ranges.query_positions[query]
            if window is None:
                places = list(keys)
            elif window.grid == 1:
                places = [place for place in keys if position - keys[place] < window.size]
            else:
                places = [place for place in keys if keys[place] // window.size >= position // window.size]
            mask[query, places] = True
        return mask


@st.composite
def forests(draw):
    """A chunk of a forest whose samples are made of a few pieces, of which one may be an image."""
    has_images = draw(st.booleans())
    pieces = [[1] * 3, [2] * 40, [3] * 150, [*range(-1, -21, -1), 4] if has_images else [4]]
    choices = st.lists(st.sampled_from(pieces), min_size=1, max_size=3)
    rows = [np.concatenate(parts) for parts in draw(st.lists(choices, min_size=1, max_size=4))]
    paths = paths_of([Sample(row, np.ones(len(row), bool)) for row in rows], shift=0)
    chunk = draw(st.sampled_from(plan([paths], draw(st.integers(20, 400)), cut=not has_images)))

    forest = chunk.forest
    seen = []
    ancestors = []
    for token in range(chunk.stop):
        ancestors = [*ancestors[: forest.positions[token]], token]
        last = token
        while forest.tokens[last] < 0 and forest.tokens[last + 1] < 0:
            last += 1
        seen.append({key: forest.positions[key] for key in [*ancestors, *range(token, last + 1)]})
    ranges = ranges_of(chunk, following_image_tokens(forest.tokens) if has_images else None)
    return Case(ranges, seen[chunk.start :], lengths=np.diff(chunk.cuts)[: chunk.number + 1].tolist())


@st.composite
def decoding_steps(draw):
    """The newest tokens of groups of samples. Each group shares a prompt, and all pages are scattered."""
    groups = draw(
        st.lists(st.tuples(st.integers(0, 60), st.lists(st.integers(1, 30), min_size=1)), min_size=1, max_size=3)
    )
    free = iter(np.random.default_rng(0).permutation(3000).tolist())
    keys = []  # each has a page, a position, its first query and the end of its queries
    seen = []
    for prompt_length, own_lengths in groups:
        prompt = {next(free): position for position in range(prompt_length)}
        keys += [(*key, len(seen), len(seen) + len(own_lengths[:20])) for key in prompt.items()]
        for length in own_lengths[:20]:
            own = {next(free): prompt_length + offset for offset in range(length)}
            keys += [(*key, len(seen), len(seen) + 1) for key in own.items()]
            seen.append(prompt | own)
    pages, positions, first, until = np.array(keys).T
    queries = np.array([len(visible) - 1 for visible in seen])
    ranges = KeyRanges(
        query_positions=queries, key_positions=positions, first=first, until=until, pages=pages, decoding=True
    )
    return Case(ranges, seen, lengths=[3000])


sizes = st.integers(1, 200)
windows = st.none() | sizes.map(Window) | sizes.map(lambda size: Window(size, grid=size))
softcaps = st.sampled_from([None, 2.0])
heads = st.tuples(st.integers(1, 2), st.integers(1, 3))  # the key-value heads, and the query heads for each


def random_call(case, window, heads, *, softcap=None, sinks=False, value_width=8, dtype=torch.float32):
    """A call that holds all the case's keys. It takes gradients unless they are in a cache."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(dtype).requires_grad_(case.ranges.pages is None)

    kv_heads, group = heads
    return AttentionCall(
        layer=0,
        query=noise(1, kv_heads * group, len(case.seen), 8),
        key=noise(1, kv_heads, sum(case.lengths), 8),
        value=noise(1, kv_heads, sum(case.lengths), value_width),
        scale=0.3,
        window=window and window.size,
        grid=window.grid if window else 1,
        softcap=softcap,
        dropout=0.0,
        sinks=noise(kv_heads * group) if sinks else None,
    )


def by_hand(call, mask):
    group = call.query.shape[1] // call.key.shape[1]
    scores = call.query.double() @ call.key.double().repeat_interleave(group, 1).mT * call.scale
    if call.softcap:
        scores = call.softcap * (scores / call.softcap).tanh()
    masses = scores.exp() * mask
    total = masses.sum(-1, keepdim=True)
    if call.sinks is not None:
        total = total + call.sinks.double().exp()[:, None, None]
    return (masses / total @ call.value.double().repeat_interleave(group, 1)).transpose(1, 2)


def by_reference(call, case, window):
    tiles = reference.plan_tiles(case.ranges, window, CPU, call.key.dtype)
    if case.ranges.pages is None:
        return reference.attend(call, call.key, call.value, tiles)
    cache = torch.cat([call.key, call.value], dim=3)[0].transpose(0, 1)
    return reference.attend_to_cache(call, cache, tiles)


def with_gradients(call, output):
    if not output.requires_grad:
        return [output]
    inputs = [tensor for tensor in (call.query, call.key, call.value, call.sinks) if tensor is not None]
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def assert_near(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * max(theirs.abs().max(), 1)


@given(forests() | decoding_steps(), windows, heads, softcaps, st.booleans(), st.sampled_from([8, 12]), sizes)
def test_the_reference_is_attention_under_a_dense_mask(case, window, heads, softcap, sinks, value_width, tile):
    call = random_call(case, window, heads, softcap=softcap, sinks=sinks, value_width=value_width)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "CPU_TILE", 7 + tile)
        found = with_gradients(call, by_reference(call, case, window))
        again = with_gradients(call, by_reference(call, case, window))
    assert_near(found, with_gradients(call, by_hand(call, case.dense(window))))
    assert all(map(torch.equal, found, again))


@settings(max_examples=15)
@given(forests(), windows, heads)
def test_so_is_the_reference_with_a_gpus_layout_of_heads(case, window, heads):
    call = random_call(case, window, heads)
    tiles = [replace(tile, stacks_heads=True) for tile in reference.plan_tiles(case.ranges, window, CPU, torch.float32)]
    found = with_gradients(call, reference.attend(call, call.key, call.value, tiles))
    assert_near(found, with_gradients(call, by_hand(call, case.dense(window))))


@settings(max_examples=15)
@given(forests() | decoding_steps(), windows, softcaps)
def test_the_reference_keeps_bfloat16_and_errs_only_by_its_rounding(case, window, softcap):
    call = random_call(case, window, (2, 2), softcap=softcap, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        output = by_reference(call, case, window)
    assert output.dtype == torch.bfloat16
    assert_near(with_gradients(call, output), with_gradients(call, by_hand(call, case.dense(window))), tolerance=2e-2)


@settings(max_examples=10)
@given(forests() | decoding_steps(), softcaps)
def test_the_reference_loses_no_precision_of_float64(case, softcap):
    call = random_call(case, None, (2, 2), softcap=softcap, dtype=torch.float64)
    assert_near([by_reference(call, case, None)], [by_hand(call, case.dense(None))], tolerance=1e-12)


@given(forests() | decoding_steps(), windows)
def test_a_tile_reads_only_keys_that_one_of_its_queries_sees(case, window):
    """So a page that was never written, and may hold NaN, is never read."""
    for tile in reference.plan_tiles(case.ranges, window, CPU, torch.float32):
        assert (tile.bias == 0).any(0).all()


@given(forests() | decoding_steps(), windows, heads, st.booleans(), st.sampled_from([8, 16]))
def test_the_cpu_kernel_is_the_reference(case, window, heads, sinks, value_width):
    if not probe.kernels_work():
        pytest.skip("needs x86 Linux and g++")
    call = random_call(case, window, heads, sinks=sinks, value_width=value_width)
    table = cpu_kernel.key_table(case.ranges, window, case.lengths)
    output = cpu_kernel.attend(call, call.key.split(case.lengths, 2), call.value.split(case.lengths, 2), table)
    assert_near(with_gradients(call, output), with_gradients(call, by_reference(call, case, window)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@settings(max_examples=25)
@given(forests(), windows, softcaps, st.booleans())
def test_flex_attention_is_the_reference(case, window, softcap, sinks):
    """A CPU runs only its forward pass, uncompiled, and that ignores the lists of blocks. They are checked apart."""
    call = random_call(case, window, (2, 2), softcap=softcap, sinks=sinks)
    mask = flex.block_mask(case.ranges, window, CPU)
    inputs = [tensor.detach() for tensor in (call.query, call.key, call.value)]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        output = flex.attend(*inputs, mask, call.scale, call.softcap, call.sinks, tiles=flex.Verdict().tiles)
        assert_near([output], [by_reference(call, case, window)])

    for row, queries in enumerate(case.dense(window).split(flex.BLOCK)):
        masked = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        for column, block in enumerate(queries.split(flex.BLOCK, dim=1)):
            if column in full:
                assert block.all() and column not in masked
            else:
                assert column in masked or not block.any()


@settings(max_examples=10)
@given(forests(), softcaps)
def test_dropout_repeats_in_a_second_run_and_in_the_backward_pass(case, softcap):
    call = replace(random_call(case, None, (1, 2), softcap=softcap), dropout=0.5)

    def run():
        torch.manual_seed(0)
        return RangeAttention(case.ranges).attend(call, [call.key], [call.value])

    with torch.no_grad():
        first = run()
    second = run()
    assert torch.equal(first, second)
    assert not torch.allclose(second.double(), by_hand(call, case.dense(None)))
    # The output is linear in the values, so this holds only if the backward pass drops the same weights.
    (gradient,) = torch.autograd.grad(second.square().sum() / 2, call.value)
    torch.testing.assert_close((gradient * call.value).sum(), second.square().sum(), rtol=1e-4, atol=1e-4)
