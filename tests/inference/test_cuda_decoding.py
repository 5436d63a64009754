"""The CUDA runner on a CPU, with its kernels under Triton's interpreter. Only real graphs need tests/gpu."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from treadle import fallbacks, notices
from treadle.commands.loaded_model import LoadedModel
from treadle.errors import TreadleError
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.active_request import ActiveRequest
from treadle.inference.sampling.picking import cut_unlikely
from treadle.inference.sampling.prefix_cache import PrefixCache
from treadle.inference.sampling.runners import cuda
from treadle.inference.sampling.runners.cuda import pass_plan
from treadle.inference.sampling.runners.cuda.form import CudaForm, report_merging
from treadle.inference.sampling.runners.weights import SamplingCopy
from treadle.inference.sampling.sampler import Sampler
from treadle.inference.sampling.scheduler import Scheduler
from treadle.inference.text import Decoder

import decoding
import tiny
import tiny_vision

CUDA = cuda.__name__
TOKENIZER = tiny.tokenizer()
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter runs each program in turn


@pytest.fixture
def interpreted(monkeypatch):
    """With sizes so small that a few tokens make tiles, pieces and several bursts. No fillers, which only cost time."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs the real kernels")
    monkeypatch.setattr(cuda, "DEVICES", ("cpu",))
    monkeypatch.setattr(pass_plan, "MIN_SHARED", 3)
    monkeypatch.setattr(pass_plan, "_MIN_PIECE", 1)
    monkeypatch.setattr(pass_plan, "padded_rows", lambda rows: max(rows, 2))
    monkeypatch.setattr(f"{CUDA}.runner._BURST_STEPS", 2)
    monkeypatch.setattr(f"{CUDA}.runner._WARM_UP_TOKENS", 9)
    with notices.scope(), fallbacks.recording_paths():
        yield


@pytest.fixture
def unprobed(interpreted, monkeypatch):
    monkeypatch.setattr(f"{CUDA}.probe.attention_agrees", lambda *_: True)


def fell_back():
    return {notice.name: notice.message for notice in notices.given() if "C++" not in notice.name}


def first_step(prompts, pages, max_running, steps):
    """Return the rows of the first decoding step for these prompts."""
    cache = PrefixCache()
    cache.pool.grow_to(pages)
    scheduler = Scheduler(cache, max_running)
    scheduler.add([ActiveRequest(number, prompt, number, Sampling(9)) for number, prompt in enumerate(prompts)])
    scheduler.admit()
    for row in scheduler.running:
        row.request.tokens.append(0)
    scheduler.prefilling.clear()
    return scheduler.next_decoding(steps)


def test_logprobs_are_the_stock_models_with_windows_caps_and_shared_prefixes(interpreted):
    model, requests = tiny.model("gemma2", **SMALL), decoding.tree_of_requests(5, 3, limits=[2, 4, 1])
    completions = Sampler(model, TOKENIZER, compile=False).sample(requests, Sampling(4, 0.8))
    assert [len(reply.tokens) for reply in completions] == [request.limit for request in requests]
    assert decoding.gaps(model, requests, completions, 0.8).max() < 1e-4
    assert cuda.PATH in fallbacks.paths_run() and list(fell_back()) == ["CUDA graph replay"]


def test_a_sample_depends_on_neither_its_neighbours_nor_evictions(unprobed):
    model, requests = tiny.model("qwen2", num_hidden_layers=1, **SMALL), [Request([1, 2, 3], seed) for seed in range(2)]
    sampler = Sampler(model, TOKENIZER, compile=False)
    together = sampler.sample(requests, Sampling(5))
    assert together[0].tokens != together[1].tokens
    sampler._cache_bytes = 8 * sampler.page_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.inference.sampling.scheduler._HEADROOM", 0)
        decoding.assert_same(sampler.sample(requests[::-1], Sampling(5))[::-1], together)
    (stopped,) = sampler.sample(requests[1:], Sampling(5, stop_tokens=(together[1].tokens[1],)))
    assert (stopped.tokens, stopped.truncated) == (together[1].tokens[:2], False)


def test_all_layers_and_lengths_share_one_compiled_graph(unprobed, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(
        "treadle.model.compiler._compile", lambda f: torch.compile(f, backend=counter, dynamic=True, fullgraph=True)
    )
    model, requests = decoding.with_lora(tiny.model("qwen2", **SMALL)), [Request([7], 0)]
    completions = Sampler(model, TOKENIZER).sample(requests, Sampling(3))
    assert decoding.gaps(model, requests, completions).max() < 1e-4
    assert {"compiled decoding", "merged LoRA"} <= fallbacks.paths_run() and counter.frame_count == 1
    assert sum(node.target is torch.nn.functional.linear for node in counter.graphs[0].graph.nodes) == 4


def test_weights_that_change_while_it_serves_are_used_from_the_next_burst_on(unprobed):
    model, new = decoding.one_layer_pair()
    old = copy.deepcopy(model)
    request = Request([5, 6, 7], 0)
    with Sampler(model, TOKENIZER, cache_bytes=10**5, compile=False).open_engine(serving=True) as engine:
        engine.add_request(request, Sampling(4))
        assert [len(engine.step()[0].new_tokens) for _ in range(2)] == [1, 2]
        model.load_state_dict(new.state_dict())
        engine.weights_changed()
        (last,) = engine.step()
    assert decoding.gaps(old, [request], [last.completion])[:3].max() < 1e-4
    assert decoding.gaps(new, [request], [last.completion])[3:].max() < 1e-4


def test_requests_with_different_settings_share_a_burst(unprobed):
    model = tiny.model("qwen2", num_hidden_layers=1, **SMALL)
    decoding.assert_settings_share_a_batch(Sampler(model, TOKENIZER, compile=False), max_new_tokens=4)
    assert cuda.PATH in fallbacks.paths_run()


def test_grammars_and_penalties_share_a_batch_with_rows_that_the_kernel_picks_for(unprobed):
    model = tiny.model("qwen2", num_hidden_layers=1, **SMALL)
    decoding.assert_grammars_share_a_batch(Sampler(model, TOKENIZER, compile=False), model, max_new_tokens=7)
    assert cuda.PATH in fallbacks.paths_run()


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"], ids=["sinks", "chunked attention"])
def test_logprobs_are_the_stock_models_with(interpreted, kind):
    model = tiny.of_family(kind, SMALL)
    requests = [Request([*range(9), last], last) for last in (20, 21)]
    completions = Sampler(model, TOKENIZER, compile=False).sample(requests, Sampling(4))
    assert decoding.gaps(model, requests, completions).max() < 1e-4
    assert cuda.PATH in fallbacks.paths_run()


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text", "mamba"])
def test_later_turns_and_recurrent_layers_run_on_the_retained_cache(unprobed, monkeypatch, kind):
    from treadle.inference.sampling.runners.cuda.runner import CudaRunner

    model = tiny.model(kind, **SMALL) if kind in tiny.FAST else tiny.of_family(kind, SMALL)
    sampler = Sampler(model, TOKENIZER, compile=False)
    prefilled = decoding.count_prefills(monkeypatch, CudaRunner)
    # The first request ends in the middle of its second burst, and the other at the end of it.
    requests = [Request([1, 2, 3, 4, limit], limit, limit) for limit in (4, 5)]
    for gaps in decoding.turns(sampler, model, requests, Sampling(5), count=2):
        assert gaps.max() < 1e-4
    assert prefilled == [5, 1, 1 + 3, 3]  # A later turn has three new tokens. Of a burst that overran, one is lost.


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"], ids=["positions with three axes", "bidirectional images"])
def test_images_give_the_plain_runners_logprobs_with(unprobed, monkeypatch, tmp_path, family):
    loaded = LoadedModel(tiny_vision.save(tmp_path / "model", family, **SMALL), "cpu", "float32")
    model = loaded.sampler._model
    requests = decoding.requests_with_images(loaded.tokenizer, tmp_path)
    greedy = Sampling(3, temperature=0)
    completions = Sampler(model, loaded.tokenizer, compile=False).sample(requests, greedy)
    assert cuda.PATH in fallbacks.paths_run()
    monkeypatch.setattr(cuda, "DEVICES", ())
    decoding.assert_same(completions, loaded.sampler.sample(requests, greedy))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, at NaN
def test_float16_copies_follow_the_weights_and_logits_that_are_not_finite_are_refused(unprobed):
    model, requests = tiny.model("gpt2", num_hidden_layers=1, num_attention_heads=1), [Request([1, 2], 0)]
    sampler = Sampler(model, TOKENIZER, compile=False)
    with torch.autocast("cpu", torch.float16):
        sampler.sample(requests, Sampling(1))
        model.transformer.h[0].mlp.c_fc.weight.data.neg_()
        completions = sampler.sample(requests, Sampling(2))
    assert decoding.gaps(model, requests, completions).max() < 0.02
    model.transformer.h[0].mlp.c_fc.weight.data.fill_(torch.nan)
    with pytest.raises(TreadleError, match="not finite"), torch.autocast("cpu", torch.float16):
        sampler.sample(requests, Sampling(2))
    assert [runner.cache_bytes for runner in sampler._choice._runners.values()] == [0]


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, None])
def test_a_wrong_kernel_is_announced_and_running_out_of_memory_is_not_taken_for_one(interpreted, monkeypatch, fault):
    def attend(self, call):
        if fault:
            raise fault
        return call.query.transpose(1, 2)

    monkeypatch.setattr(f"{CUDA}.attention.TritonOperations.__call__", attend)
    model, requests = tiny.model(), [Request([1, 2], 0)]
    sampler = Sampler(model, TOKENIZER, compile=False)
    if fault:
        with pytest.raises(fault):
            sampler.sample(requests, Sampling(3))
    else:
        assert decoding.gaps(model, requests, sampler.sample(requests, Sampling(3))).max() < 1e-4
        assert "other results than plain attention" in fell_back()[cuda.PATH]
    assert cuda.PATH not in fallbacks.paths_run()


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_k": 4, "top_p": 0.7}, {"temperature": 0}])
def test_the_kernel_that_picks_keeps_to_the_cpus_cuts(interpreted, monkeypatch, settings):
    monkeypatch.setattr(f"{CUDA}.picking._LANES", 8)
    logits = torch.tensor([-0.3, 0.1, -0.1, -9, 0.2, -0.5, -9, -9, -0.2, 0.2, -torch.inf]).half()
    sampling = Sampling(1, **{"temperature": 0.5} | settings)
    tokens, logprobs = decoding.picked_by_triton(logits, sampling, torch.arange(10), torch.tensor(0))
    probs = (logits.float() / (sampling.temperature or 1)).softmax(-1)
    kept = cut_unlikely(probs[None], sampling)[0].nonzero()[:, 0].tolist() if sampling.temperature else [4]
    assert set(tokens.tolist()) == set(kept)
    assert logprobs.tolist() == pytest.approx(probs[tokens].log().tolist(), abs=1e-5)


@given(
    prompts=st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=14), min_size=1, max_size=9),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 40), st.integers(1, 5)),
)
def test_a_steps_plan_shows_each_row_each_of_its_pages_once(prompts, sizes):
    least_shared, tile_tokens, programs, parts = sizes
    rows = first_step(prompts, pages=1000, max_running=7, steps=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pass_plan, "MIN_SHARED", least_shared)
        patch.setattr(pass_plan, "_MIN_PIECE", 1)
        patch.setattr(pass_plan, "max_parts", lambda rows: parts)
        step = pass_plan.plan_step(rows, pass_plan.Tiling(tile_tokens, programs), scratch_page=1000)
        planned = step.of_fillers(200, scratch_page=1000)
        planned.fill(step)
    table = planned.table.numpy()
    tiles = [pass_plan.KernelTile(*numbers) for numbers in planned.tiles[: planned.tile_count].tolist()]
    for number, (offset, start, used) in enumerate(planned.tails.tolist()):
        own = [tile for tile in tiles if tile.first_token <= number < tile.first_token + tile.tokens]
        assert [tile.part for tile in own] == list(range(used)) and used <= parts
        expected = rows[number].pages if number < len(rows) else [1000]
        runs = [(tile.offset, tile.start, tile.stop) for tile in own] + [(offset, start, len(expected))]
        assert list(np.concatenate([table[at + low : at + high] for at, low, high in runs])) == list(expected)
    assert all(tile.tokens <= tile_tokens for tile in tiles)


def test_a_step_reads_a_groups_prompt_once():
    prompts = [[group] * 4096 for group in range(32) for _ in range(8)]
    rows = first_step(prompts, pages=10**6, max_running=256, steps=1)
    planned = pass_plan.plan_step(rows, pass_plan.Tiling(10, 132), scratch_page=0)
    read = (planned.tiles[:, 4] - planned.tiles[:, 3]).sum() + (planned.inputs[1] + 1 - planned.tails[:, 1]).sum()
    assert read == 32 * 4096 + 256


def test_few_sizes_of_step_serve_all_batches():
    sizes = Counter(pass_plan.padded_rows(rows) for rows in range(1, 1025))
    assert list(sizes) == [8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024]
    assert np.cumsum(list(sizes.values())).tolist() == list(sizes)


def test_weights_that_are_right_already_are_shared_where_no_copy_fits():
    model = decoding.with_lora(tiny.model("qwen2")).bfloat16()
    with notices.scope():
        copied = SamplingCopy(model, CudaForm(torch.bfloat16), room=0)
        copied.refresh()
        report_merging(model, copied)
        assert "would not fit" in fell_back()["merged LoRA"]
    assert list(map(id, copied.model.parameters())) == list(map(id, model.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_merging_in_16_bits_keeps_an_adapter_that_is_smaller_than_the_rounding(dtype):
    model = decoding.with_lora(tiny.model(hidden_size=128).to(dtype), ["o_proj"])
    layer, step = model.model.layers[0].self_attn.o_proj, torch.finfo(dtype).eps
    layer.base_layer.weight.data.fill_(1.5)
    copied = SamplingCopy(model, CudaForm(dtype), room=10**9)
    layer.lora_B["default"].weight.data *= 6.4 * step
    delta = layer.get_delta_weight("default").float()
    assert delta.abs().max() < step / 2
    copied.refresh()
    moved = copied.model.model.layers[0].self_attn.o_proj.weight.float() - 1.5
    assert ((moved * delta).sum() / delta.square().sum()).item() == pytest.approx(1, abs=0.1)


@given(text=st.text("ab é€", max_size=12), stop=st.text("ab é€", min_size=1, max_size=3), burst=st.integers(2, 6))
def test_a_burst_stops_where_single_tokens_would(text, stop, burst):
    tokens = TOKENIZER.encode(text)
    decode = Decoder(TOKENIZER)

    def request_after(size):
        request = ActiveRequest(0, [1], 0, Sampling(99, stop_strings=(stop,)))
        for start in range(0, len(tokens), size):
            if not request.stopped:
                request.extend(tokens[start : start + size], tokens[start : start + size], decode)
        return request

    singly = request_after(1)
    assert request_after(burst).completion() == singly.completion() and singly.stopped == (stop in text)
