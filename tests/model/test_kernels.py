"""The compiled kernels against float64 formulas, for every instruction set that this processor has."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from treadle.model.attention import cpu_kernel
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import KeyRanges, Window
from treadle.model.cpu.kernels import library, ops, probe

pytestmark = pytest.mark.skipif(not (library.instructions() and shutil.which("g++")), reason="needs x86 Linux and g++")
seeds, threads = st.integers(0, 1000), st.integers(1, 4)


@pytest.fixture(scope="module", params=["AVX512", "AVX2"])
def build(request):
    if request.param == "AVX512" != library.instructions():
        pytest.skip("the processor has no AVX-512")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "instructions", lambda: request.param)
        library.library.cache_clear()
        library.library()
        yield
    library.library.cache_clear()


@contextmanager
def seeded_on(seed, count):
    before = torch.get_num_threads()
    torch.manual_seed(seed)
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def exact(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_near(ours, expected):
    for one, other in zip(ours, expected, strict=True):
        assert one.shape == other.shape
        assert (one - other).abs().max() <= 1e-5 * max(other.abs().max(), 1)


def attend(ranges, query, key, value, *, lengths, window=None):
    """Run the attention kernel with a scale of 0.3, on keys and values that are cut into parts of these lengths."""
    call = AttentionCall(0, query, key, value, scale=0.3, window=window, softcap=None, dropout=0.0)
    table = cpu_kernel.key_table(ranges, window and Window(window), lengths)
    return cpu_kernel.attend(call, key.split(lengths, dim=2), value.split(lengths, dim=2), table)


def test_the_kernels_are_in_use(build):
    assert probe.why_not.__wrapped__() is None
    assert cpu_kernel.why_not.__wrapped__() is None


@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 60), st.booleans(), seeds, threads)
def test_few_rows_is_a_linear_layer_whose_rows_do_not_depend_on_each_other(
    build, rows, out, fours, biased, seed, count
):
    with seeded_on(seed, count):
        x, weight, bias = torch.randn(1, 4 * fours, rows).mT, torch.randn(out, 4 * fours), torch.randn(out)
        ours = ops.few_rows(x, weight, bias if biased else None)
    assert_near([ours], [F.linear(*exact(x, weight, bias * biased))])
    assert torch.equal(ops.few_rows(x[:, -1], weight, bias if biased else None), ours[:, -1])


@given(
    sizes=st.tuples(st.integers(1, 130), st.integers(1, 450), st.integers(1, 1300)),
    layouts=st.tuples(*[st.sampled_from(["rows", "columns", "part", "gaps", "repeated"])] * 2),
    add=st.booleans(),
    seed=seeds,
    count=threads,
)
@example((97, 385, 10_000), ("columns", "columns"), False, 0, 2)
@example((97, 385, 1153), ("rows", "rows"), True, 0, 4)
def test_a_product_is_exact_on_integers_and_rounds_alike_on_any_threads(build, sizes, layouts, add, seed, count):
    def matrix(layout, rows, columns):
        values = torch.randint(-9, 10, (rows, 2 * columns)).float()
        part = values[:, columns:]
        views = {"rows": part.contiguous(), "columns": part.T.contiguous().T, "part": part, "gaps": values[:, ::2]}
        return views.get(layout, part[0].expand(rows, columns))

    with seeded_on(seed, count):
        left, right = matrix(layouts[0], *sizes[:2]), matrix(layouts[1], *sizes[1:])
        before = matrix("rows", *sizes[::2]) if add else torch.full(sizes[::2], torch.nan)
        whole, rounded = ops.matmul(left, right, before.clone(), add=add), ops.matmul(left / 7, right)
    assert torch.equal(whole.double(), left.double() @ right.double() + (before if add else 0))
    assert torch.equal(ops.matmul(left[-1:] / 7, right), rounded[-1:])


@given(st.integers(1, 150), st.integers(1, 400), st.sampled_from([1e-3, 1, 100]), seeds, threads)
def test_the_norm_and_the_gate_give_the_formulas_and_their_gradients(build, rows, width, size, seed, count):
    with seeded_on(seed, count):
        x, other, weight = size * torch.randn(rows, width), torch.randn(rows, width), torch.randn(width)
        upstream, scales = torch.randn(width).expand(rows, width), torch.empty(rows)
        normed = ops.rms_norm(x, weight, 0.01, scales), *ops.rms_norm_backward(upstream, x, weight, scales)
        gated = ops.gate(x, other), *ops.gate_backward(upstream, x, other, recompute_output=True)
    x, other, weight = exact(x, other, weight)
    expected = x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * weight
    assert_near(normed, [expected, *torch.autograd.grad(expected, (x, weight), upstream.double())])
    expected = x * x.sigmoid() * other
    assert_near(gated, [expected, *torch.autograd.grad(expected, (x, other), upstream.double()), expected])


@given(st.integers(1, 9), st.integers(1, 5000), st.sampled_from([0.01, 3, 100]), seeds, threads)
@example(2, 262_144, 3, 0, 2)
def test_the_softmax_gives_probabilities_logprobs_and_entropies(build, rows, width, size, seed, count):
    with seeded_on(seed, count):
        logits, targets = size * torch.randn(rows, width) - 50, torch.randint(width, (rows,))
        table = logits.double().log_softmax(-1)
        ours = ops.softmax_(logits, targets)
    assert_near([*ours, logits], [table[range(rows), targets], -(table.exp() * table).sum(-1), table.exp()])
    with pytest.raises(IndexError):
        ops.softmax_(logits, targets + width)


@given(
    parents=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 70)), min_size=1, max_size=6),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 7)),
    widths=st.tuples(*[st.sampled_from([8, 16, 24, 64, 80])] * 2),
    window=st.none() | st.integers(1, 90),
    carried=st.floats(0, 0.9),
    narrow=st.booleans(),
    seed=seeds,
    count=threads,
)
def test_attention_over_any_forest_is_that_of_a_dense_mask(
    build, parents, heads, widths, window, carried, narrow, seed, count
):
    paths, above = [], []  # each token's ancestors; and the segments that lead to the newest
    for depth, length in parents:
        above = [*above[:depth], range(len(paths), len(paths) + length)]
        line = [token for segment in above for token in segment]
        paths += [line[: len(line) - length + place + 1] for place in range(length)]
    size, cut = len(paths), int(carried * len(paths))
    mask, places = torch.zeros(size, size, dtype=torch.bool), np.arange(size)
    for token, path in enumerate(paths):
        mask[token, path[-window:] if window else path] = True
    positions = np.array([len(path) - 1 for path in paths])
    until = np.array([max(token for token, path in enumerate(paths) if key in path) + 1 for key in places])
    ranges = KeyRanges(
        query_positions=positions[cut:], key_positions=positions, first=places - cut, until=until - cut, decoding=narrow
    )
    with seeded_on(seed, count):
        query = torch.randn(1, size - cut, heads[0] * heads[1], widths[0]).transpose(1, 2).requires_grad_()
        key, value = (torch.randn(1, heads[0], size, width, requires_grad=True) for width in widths)
        ours = attend(ranges, query, key, value, lengths=[cut, size - cut], window=window).transpose(1, 2)
        upstream = torch.randn(ours.shape)
        grads, again = (torch.autograd.grad(ours, (query, key, value), upstream, retain_graph=True) for _ in range(2))
    inputs = exact(query, key, value)
    expected = F.scaled_dot_product_attention(*inputs, mask[cut:], scale=0.3, enable_gqa=True)
    assert_near([ours, *grads], [expected, *torch.autograd.grad(expected, inputs, upstream.double())])
    assert all(map(torch.equal, grads, again))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_never_hidden(build, bad):
    """The engine skips a step by its loss and its gradient norm."""
    x, ones, places = torch.ones(1, 1, 3, 24), torch.ones(1, 1, 3, 24), np.arange(3)
    x[0, 0, 1, 20] = bad
    ranges = KeyRanges(query_positions=places, key_positions=places, first=places, until=np.full(3, 3))
    results = [attend(ranges, x, ones, ones, lengths=[3]), attend(ranges, ones, x, ones, lengths=[3])]
    results += [ops.gate(x, ones), ops.rms_norm(x, torch.ones(24), 1e-6)]
    results += [ops.softmax_(x[0, 0].clone(), torch.zeros(3))[0], ops.matmul(x[0, 0], ones[0, 0].T)]
    assert [bool(result.isfinite().all()) for result in results] == [False] * 6
