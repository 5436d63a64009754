"""The CUDA sampler on a CPU, with its kernels under Triton's interpreter. Only real graphs need tests/gpu."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from treadle import fallbacks, notices
from treadle.errors import TreadleError
from treadle.inference.native import cuda
from treadle.inference.native.cuda import plan
from treadle.inference.native.draw import _cut
from treadle.inference.native.sampler import NativeSampler
from treadle.inference.native.scheduler import Scheduler
from treadle.inference.native.sequences import Decoding, TokenWriter
from treadle.inference.sampler import Request, Sampling
from treadle.inference.sampling.runners.cuda.weights import SamplingCopy
from treadle.inference.text import Decoder

import decoding
import tiny

TOKENIZER = tiny.tokenizer()
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter runs each program in turn


@pytest.fixture
def interpreted(monkeypatch):
    """With sizes so small that a few tokens make tiles, pieces and several bursts. No fillers, which only cost time."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs the real kernels")
    monkeypatch.setattr(cuda, "DEVICES", ("cpu",))
    monkeypatch.setattr(plan, "LEAST_SHARED", 3)
    monkeypatch.setattr(plan, "_LEAST_PIECE", 1)
    monkeypatch.setattr(plan, "bucket", lambda rows: max(rows, 2))
    monkeypatch.setattr("treadle.inference.native.cuda.generation._BURST", 2)
    monkeypatch.setattr("treadle.inference.native.cuda.generation._WARM_UP_TOKENS", 9)
    with notices.scope(), fallbacks.afresh():
        yield


@pytest.fixture
def unprobed(interpreted, monkeypatch):
    monkeypatch.setattr("treadle.inference.native.cuda.probe.attention_agrees", lambda *_: True)


def fell_back():
    return {notice.name: notice.message for notice in notices.given() if "C++" not in notice.name}


def test_logprobs_are_the_stock_models_with_windows_caps_and_shared_prefixes(interpreted):
    model, requests = tiny.model("gemma2", **SMALL), decoding.tree_of_requests(5, 3, limits=[2, 4, 1])
    completions = NativeSampler(model, TOKENIZER, compile=False).sample(requests, Sampling(4, 0.8))
    assert [len(each.tokens) for each in completions] == [request.limit for request in requests]
    assert decoding.gaps(model, requests, completions, 0.8).max() < 1e-4
    assert cuda.PATH in fallbacks.paths_run() and list(fell_back()) == ["CUDA graph replay"]


def test_a_sample_depends_on_neither_its_neighbours_nor_evictions(unprobed):
    model, requests = tiny.model("qwen2", num_hidden_layers=1, **SMALL), [Request([1, 2, 3], seed) for seed in range(2)]
    sampler = NativeSampler(model, TOKENIZER, compile=False)
    together = sampler.sample(requests, Sampling(5))
    assert together[0].tokens != together[1].tokens
    sampler._cache_bytes = 8 * sampler._generation().page_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.inference.native.scheduler._HEADROOM", 0)
        decoding.assert_same(sampler.sample(requests[::-1], Sampling(5))[::-1], together)
    (stopped,) = sampler.sample(requests[1:], Sampling(5, stop_tokens=(together[1].tokens[1],)))
    assert (stopped.tokens, stopped.truncated) == (together[1].tokens[:2], False)


def test_all_layers_and_lengths_share_one_compiled_graph(unprobed, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(
        "treadle.model.compiler._compile", lambda f: torch.compile(f, backend=counter, dynamic=True, fullgraph=True)
    )
    model, requests = decoding.with_lora(tiny.model("qwen2", **SMALL)), [Request([7], 0)]
    completions = NativeSampler(model, TOKENIZER).sample(requests, Sampling(3))
    assert decoding.gaps(model, requests, completions).max() < 1e-4
    assert {"compiled decoding", "merged LoRA"} <= fallbacks.paths_run() and counter.frame_count == 1
    assert sum(node.target is torch.nn.functional.linear for node in counter.graphs[0].graph.nodes) == 4


def test_weights_that_change_while_it_serves_are_used_from_the_next_burst_on(unprobed):
    (model, new), found, versions = decoding.one_layer_pair(), {}, []
    old, request = copy.deepcopy(model), Request([5, 6, 7], 0)

    def more():
        if len(versions) == 3:
            model.load_state_dict(new.state_dict())
        return [] if versions else [request]

    def on_token(*_):
        versions.append(version())

    def version():
        return torch.equal(model.lm_head.weight, new.lm_head.weight)

    NativeSampler(model, TOKENIZER, compile=False).serve(more, Sampling(4), on_token, found.__setitem__, version)
    assert versions == [False, False, False, True]
    assert decoding.gaps(old, [request], [found[0]])[:3].max() < 1e-4
    assert decoding.gaps(new, [request], [found[0]])[3:].max() < 1e-4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, at NaN
def test_float16_copies_follow_the_weights_and_logits_that_are_not_finite_are_refused(unprobed):
    model, requests = tiny.model("gpt2", num_hidden_layers=1, num_attention_heads=1), [Request([1, 2], 0)]
    sampler = NativeSampler(model, TOKENIZER, compile=False)
    with torch.autocast("cpu", torch.float16):
        sampler.sample(requests, Sampling(1))
        model.transformer.h[0].mlp.c_fc.weight.data.neg_()
        completions = sampler.sample(requests, Sampling(2))
    assert decoding.gaps(model, requests, completions).max() < 0.02
    model.transformer.h[0].mlp.c_fc.weight.data.fill_(torch.nan)
    with pytest.raises(TreadleError, match="not finite"), torch.autocast("cpu", torch.float16):
        sampler.sample(requests, Sampling(2))
    assert [each.cache_bytes for each in sampler._chosen.values()] == [0]


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, None])
def test_a_wrong_kernel_is_announced_and_running_out_of_memory_is_not_taken_for_one(interpreted, monkeypatch, fault):
    def attend(self, call):
        if fault:
            raise fault
        return call.query.transpose(1, 2)

    monkeypatch.setattr("treadle.inference.native.cuda.attention.PagedAttention.__call__", attend)
    model, requests = tiny.model(), [Request([1, 2], 0)]
    sampler = NativeSampler(model, TOKENIZER, compile=False)
    if fault:
        with pytest.raises(fault):
            sampler.sample(requests, Sampling(3))
    else:
        assert decoding.gaps(model, requests, sampler.sample(requests, Sampling(3))).max() < 1e-4
        assert "other results than plain attention" in fell_back()[cuda.PATH]
    assert cuda.PATH not in fallbacks.paths_run()


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_k": 4, "top_p": 0.7}, {"temperature": 0}])
def test_the_draw_keeps_to_the_cpus_cuts(interpreted, monkeypatch, settings):
    monkeypatch.setattr("treadle.inference.native.cuda.draw._LANES", 8)
    logits = torch.tensor([-0.3, 0.1, -0.1, -9, 0.2, -0.5, -9, -9, -0.2, 0.2, -torch.inf]).half()
    sampling = Sampling(1, **{"temperature": 0.5} | settings)
    tokens, logprobs = decoding.drawn(logits, sampling, torch.arange(10), torch.tensor(0))
    probs = (logits.float() / (sampling.temperature or 1)).softmax(-1)
    kept = _cut(probs[None], sampling)[0].nonzero()[:, 0].tolist() if sampling.temperature else [4]
    assert set(tokens.tolist()) == set(kept)
    assert logprobs.tolist() == pytest.approx(probs[tokens].log().tolist(), abs=1e-5)


@given(
    prompts=st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=14), min_size=1, max_size=9),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 40), st.integers(1, 5)),
)
def test_a_steps_plan_shows_each_row_each_of_its_pages_once(prompts, sizes):
    least_shared, tile, programs, parts = sizes
    scheduler = Scheduler([Decoding(n, prompt, n, limit=9) for n, prompt in enumerate(prompts)], 1000, 7)
    for row, _ in scheduler.admit():
        row.decoding.tokens.append(0)
    scheduler.grow(3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "LEAST_SHARED", least_shared)
        patch.setattr(plan, "_LEAST_PIECE", 1)
        patch.setattr(plan, "most_parts", lambda rows: parts)
        step = plan.of_step(scheduler.running, plan.Tiling(tile, programs), scratch=1000)
        planned = step.of_fillers(200, scratch=1000)
        planned.fill(step)
    table, tiles = planned.table.numpy(), [plan.Tile(*each) for each in planned.tiles[: planned.tile_count].tolist()]
    for number, (offset, start, used) in enumerate(planned.tails.tolist()):
        own = [each for each in tiles if each.first <= number < each.first + each.tokens]
        assert [each.part for each in own] == list(range(used)) and used <= parts
        expected = scheduler.running[number].pages if number < len(scheduler.running) else [1000]
        runs = [(each.offset, each.start, each.stop) for each in own] + [(offset, start, len(expected))]
        assert [page for at, low, high in runs for page in table[at + low : at + high]] == list(expected)
    assert all(each.tokens <= tile for each in tiles)


def test_a_step_reads_a_groups_prompt_once():
    prompts = [[group] * 4096 for group in range(32) for _ in range(8)]
    scheduler = Scheduler([Decoding(n, prompt, n, limit=9) for n, prompt in enumerate(prompts)], 10**6, 256)
    for row, _ in scheduler.admit():
        row.decoding.tokens.append(0)
    scheduler.grow()
    planned = plan.of_step(scheduler.running, plan.Tiling(10, 132), scratch=0)
    read = (planned.tiles[:, 4] - planned.tiles[:, 3]).sum() + (planned.inputs[1] + 1 - planned.tails[:, 1]).sum()
    assert read == 32 * 4096 + 256


def test_few_sizes_of_step_serve_all_batches():
    sizes = Counter(plan.bucket(rows) for rows in range(1, 1025))
    assert list(sizes) == [8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert np.cumsum(list(sizes.values())).tolist() == list(sizes)


def test_weights_that_are_right_already_are_shared_where_no_copy_fits():
    model = decoding.with_lora(tiny.model("qwen2")).bfloat16()
    with notices.scope():
        copied = SamplingCopy(model, torch.bfloat16, room=0)
        copied.refresh()
        assert "would not fit" in fell_back()["merged LoRA"]
    assert list(map(id, copied.model.parameters())) == list(map(id, model.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_merging_in_16_bits_keeps_an_adapter_that_is_smaller_than_the_rounding(dtype):
    model = decoding.with_lora(tiny.model(hidden_size=128).to(dtype), ["o_proj"])
    layer, step = model.model.layers[0].self_attn.o_proj, torch.finfo(dtype).eps
    layer.base_layer.weight.data.fill_(1.5)
    copied = SamplingCopy(model, dtype, room=10**9)
    layer.lora_B["default"].weight.data *= 6.4 * step
    delta = layer.get_delta_weight("default").float()
    assert delta.abs().max() < step / 2
    copied.refresh()
    moved = copied.model.model.layers[0].self_attn.o_proj.weight.float() - 1.5
    assert ((moved * delta).sum() / delta.square().sum()).item() == pytest.approx(1, abs=0.1)


@given(text=st.text("ab é€", max_size=12), stop=st.text("ab é€", min_size=1, max_size=3), burst=st.integers(2, 6))
def test_a_burst_stops_where_single_tokens_would(text, stop, burst):
    tokens, writer = TOKENIZER.encode(text), TokenWriter(Sampling(99, stop_strings=(stop,)), Decoder(TOKENIZER))
    singly, together = Decoding(0, [1], 0, 99), Decoding(0, [1], 0, 99)
    for sample, size in ((singly, 1), (together, burst)):
        for start in range(0, len(tokens), size):
            if not sample.stopped:
                writer.add(sample, tokens[start : start + size], tokens[start : start + size])
    assert together.completion() == singly.completion() and singly.stopped == (stop in text)
