"""What a CPU can check of the GPU's attention: its masks, its forward pass, and the probe that guards it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import fallbacks, notices
from treadle.batching.planner import paths_of, plan
from treadle.engine.engine import Engine
from treadle.model import compiler
from treadle.model.attention import flex, flex_probe
from treadle.model.attention.forest import ranges_of
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import Window
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch, read_scores
from treadle.model.objective import TokenBatch
from treadle.tasks.sft import CrossEntropy

import reference
import tiny
from prepared import logprob_model

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def dense(counts, places):
    return (torch.arange(places.shape[-1]) < counts[0, 0, :, None]).gather(1, places[0, 0].long().argsort(1))


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 400)), min_size=1, max_size=4),
    st.integers(100, 700),
    st.sampled_from([None, 7, 200]),
)
def test_the_block_mask_skips_nothing_visible_and_calls_full_only_what_is(lengths, budget, window):
    batch = [reference.sample([root] * 150, [2 + number] * size) for number, (root, size) in enumerate(lengths)]
    for chunk in plan([[path] for path in paths_of(batch)], budget):
        forest, mask = chunk.forest, flex.block_mask(ranges_of(chunk), window and Window(window), CPU)
        queries, keys = np.arange(chunk.start, chunk.stop)[:, None], np.arange(chunk.stop)
        back = forest.positions[queries] - forest.positions[keys]
        seen = torch.from_numpy((keys <= queries) & (queries < forest.subtree_end[keys]) & (back < (window or 10**6)))
        assert torch.equal(mask.mask_mod(0, 0, torch.arange(len(queries))[:, None], torch.arange(len(keys))), seen)
        some, full = dense(mask.kv_num_blocks, mask.kv_indices), dense(mask.full_kv_num_blocks, mask.full_kv_indices)
        for (row, column), is_full in np.ndenumerate(full):
            block = seen[row * 128 : (row + 1) * 128, column * 128 : (column + 1) * 128]
            assert (block.all() and not some[row, column]) if is_full else (some[row, column] or not block.any())


def test_packed_samples_cost_only_their_own_blocks():
    [chunk] = plan([[path] for path in paths_of([reference.sample([n], [n] * 128) for n in range(8)])], 2000)
    assert torch.equal(flex.block_mask(ranges_of(chunk), None, CPU).to_dense()[0, 0], torch.eye(8, dtype=torch.int32))


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiler, "_compile", lambda function: function)
    monkeypatch.setattr(flex, "FEWEST_QUERIES", 2)
    flex_probe._probe.cache_clear()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_its_forward_pass_gives_the_stock_log_probs_across_chunks(kind, uncompiled, monkeypatch):
    # The probe needs a backward pass, and so a GPU.
    monkeypatch.setattr(flex_probe, "_probe", lambda variant: flex.Verdict())
    model, examples = tiny.model(kind), reference.chats()
    models = {"policy": logprob_model(model, flex=True)}
    scoring = MicroBatcher(models, 30)
    engine = Engine(models, scoring.forward, split=scoring.split, device="cpu", precision="float32")
    with fallbacks.recording_paths() as paths:
        ours = read_scores(engine, "policy", examples)
    expected = torch.cat([reference.logprobs(model, one) for one in TokenBatch.of(examples).samples])
    torch.testing.assert_close(ours, expected.detach(), atol=1e-4, rtol=0)
    assert flex.PATH in paths


@pytest.mark.parametrize(
    ("fault", "verdict"), [("none", None), ("gradient", "other results"), ("real", "does not compile")]
)
def test_the_probe_trusts_a_kernel_only_if_its_gradients_are_right_too(uncompiled, monkeypatch, fault, verdict):
    def stand_in(query, key, value, mask, scale, softcap, sinks, tiles):
        seen = mask.mask_mod(0, 0, torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2]))
        key = key + (key.detach() - key) * (0.01 if fault == "gradient" else 0)
        return F.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True).transpose(1, 2)

    if fault != "real":  # which has no backward pass on a CPU
        monkeypatch.setattr(flex, "attend", stand_in)
    query, key = torch.zeros(1, 4, 3, 8), torch.zeros(1, 2, 3, 8)
    found = flex_probe.probe_flex(AttentionCall(0, query, key, key, 0.3, None, None, 0.0)).why_not
    assert found is None if verdict is None else verdict in found


def test_a_kernel_that_fails_in_the_middle_of_a_run_is_given_up_aloud(uncompiled, monkeypatch):
    # The kernel is trusted without its probe, and then refuses to take gradients on a CPU.
    monkeypatch.setattr(flex_probe, "_probe", lambda variant: flex.Verdict())
    model, job = tiny.model(), ObjectiveBatch(TokenBatch.of(reference.chats()), {"policy": CrossEntropy()})
    gradients = []
    with notices.scope():
        for trusted in (False, True):
            models = {"policy": logprob_model(model, flex=trusted)}
            scoring = MicroBatcher(models, 1000)
            Engine(models, scoring.forward, split=scoring.split, device="cpu", precision="float32").run(job)
            gradients.append(reference.gradient(model))
        assert [notice.name for notice in notices.given()] == [flex.PATH]
    assert torch.equal(*gradients)
