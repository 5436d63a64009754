"""The budgets for a GPU, held by counting the real code at real sizes on the meta device."""

import importlib
from pathlib import Path

import pytest
import torch

from treadle.model.counting import passes
from treadle.model.counting.operations import Counter

import tiny


@pytest.fixture
def counts(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return vars(importlib.import_module("counts"))


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@pytest.mark.parametrize(("case", "least"), [("1B SFT", 0.75), ("8B LoRA", 0.75), ("30B experts", 0.41)])
def test_a_micro_batch_never_waits_for_the_device_and_is_mostly_matmuls(counts, case, least):
    """The experts miss the target of 0.75, and must lose no ground. See docs/performance.md."""
    count, _, matmul_share = counts["training"](case)
    assert count.syncs == 0 and matmul_share >= least


@pytest.mark.parametrize("length", [256, 4096])
def test_decoding_moves_little_more_than_the_weights_and_the_cache(counts, length):
    count, over_the_least = counts["decoding"](length)
    assert count.syncs == 1 and 1 <= over_the_least <= 1.3


def test_the_counter_sees_operations_bytes_memory_and_syncs():
    left, right = torch.empty(8, 16, device="meta"), torch.empty(16, 4, device="meta")
    with Counter() as counter:
        (left @ right).relu().sum().item()
    count = counter.count
    assert [kernel.kind for kernel in count.kernels] == ["matmul", "other", "other"] and count.syncs == 1
    assert count.flops == 2 * 8 * 16 * 4 and count.kernels[0].bytes == 4 * (128 + 64 + 32) and count.peak == 2 * 128


def test_a_count_from_four_layers_is_that_of_all():
    with torch.device("meta"):
        model = tiny.model(num_hidden_layers=8)
    setup, shape = passes.Setup(), passes.Shape(512, 128)
    short, whole = passes.count_pass(model, setup, shape), passes._count(model, setup, shape, 8)
    assert (short.flops, short.bytes, short.peak) == pytest.approx((whole.flops, whole.bytes, whole.peak), rel=0.01)
