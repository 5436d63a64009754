"""The sampler on a GPU, against the stock model. Each test asserts that the paths that it names have run."""

import copy
import warnings

import pytest
import torch

from tests.gpu.cards import skip_unless_experts_are_grouped
from treadle import fallbacks, notices
from treadle.commands.loaded_model import LoadedModel
from treadle.errors import TreadleError
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.picking import cut_unlikely
from treadle.inference.sampling.sampler import Sampler
from treadle.model.memory import formula

import decoding
import tiny
import tiny_vision

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")

TRITON, GRAPHS, COMPILED, MERGED = "Triton decoding", "CUDA graph replay", "compiled decoding", "merged LoRA"
WIDE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.08, "max_position_embeddings": 4096}
REQUESTS = decoding.tree_of_requests(70, 66, limits=[40, 7, 1, 23])


@pytest.fixture(autouse=True)
def paths():
    with notices.scope(), fallbacks.recording_paths() as ran:
        yield ran


def fell_back():
    return {notice.name: notice.message for notice in notices.given()}


def built(kind="llama", **overrides):
    return tiny.model(kind, **WIDE | overrides).cuda()


def sampler_of(model, **settings):
    return Sampler(model, tiny.tokenizer(), **{"compile": False} | settings)


def graphs_of(sampler):
    (runner,) = sampler._choice._runners.values()
    return list(runner._graphs._graphs)


def assert_within_rounding(model, requests, completions, dtype):
    """The bound is the error of the stock model itself in that precision."""
    exact, own = copy.deepcopy(model).float(), []
    for request, reply in zip(requests, completions, strict=True):
        with torch.autocast("cuda", dtype):
            rounded = decoding.stock_logprobs(model, request, reply.tokens)
        error = rounded - decoding.stock_logprobs(exact, request, reply.tokens)
        own.append(error[range(len(reply.tokens)), reply.tokens].abs())
    assert decoding.gaps(exact, requests, completions).mean() < 2 * torch.cat(own).mean()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2"])
def test_logprobs_in_float32_are_the_stock_models(kind, paths):
    model = built(kind)
    completions = sampler_of(model).sample(REQUESTS, Sampling(40, 0.8))
    assert [len(reply.tokens) for reply in completions] == [request.limit for request in REQUESTS]
    assert decoding.gaps(model, REQUESTS, completions, 0.8).max() < 1e-4
    assert {TRITON, GRAPHS} <= paths and not fell_back()


@pytest.mark.parametrize(
    ("kind", "dtype", "lora"),
    [("qwen2", torch.bfloat16, True), ("gemma2", torch.float16, False), ("mixtral", torch.bfloat16, False)],
    ids=str,
)
def test_compiled_layers_in_16_bits_follow_the_weights_and_keep_their_graphs(kind, dtype, lora, paths):
    if kind == "mixtral":
        skip_unless_experts_are_grouped()
    model = decoding.with_lora(built(kind)) if lora else built(kind)
    sampler, graphs = sampler_of(model, compile=True), []
    for _ in range(2):
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.03 * torch.randn_like(weight) * weight.requires_grad
        with torch.autocast("cuda", dtype), torch._dynamo.config.patch(error_on_recompile=bool(graphs)):
            completions = sampler.sample(REQUESTS, Sampling(40))
        assert_within_rounding(model, REQUESTS, completions, dtype)
        graphs.append(graphs_of(sampler))
    assert graphs[0] == graphs[1]
    assert {TRITON, GRAPHS, COMPILED, *[MERGED] * lora} <= paths and not fell_back()


def test_a_sample_depends_on_neither_the_batch_nor_the_cache(paths):
    model = built()
    requests = [*REQUESTS, *(Request([5, 6, seed % 9], seed + 2**63, 20) for seed in range(1100))]
    together = sampler_of(model).sample(requests, Sampling(40))
    cramped = sampler_of(model, cache_bytes=200 * 2 * 2 * 2 * 32 * 4, max_running=5)
    decoding.assert_same(cramped.sample(requests[11::-1], Sampling(40))[::-1], together[:12])
    decoding.assert_same(cramped.sample(requests[-2:], Sampling(40)), together[-2:])
    assert len({tuple(reply.tokens) for reply in together}) == len(requests)
    assert {TRITON, GRAPHS} <= paths and not fell_back()


@pytest.mark.parametrize("window", [None, 1000])
def test_long_rows_are_split_and_replayed(window, paths):
    model = built("gemma3_text", sliding_window=window) if window else built()
    prompts = [[n * step % 251 for n in range(3000)] for step in (1, 1, 7)]
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    assert decoding.gaps(model, requests, sampler_of(model).sample(requests, Sampling(20))).max() < 1e-4
    assert {TRITON, GRAPHS} <= paths and not fell_back()


def test_the_host_waits_once_in_a_burst(paths):
    sampler = sampler_of(built())
    requests = [Request([1, 2, 3], seed) for seed in range(30)]
    sampler.sample(requests, Sampling(65, top_p=0.9))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            sampler.sample(requests, Sampling(65, top_p=0.9))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (
        sum("called a synchronizing" in str(warning.message) for warning in caught) == 1 + 4
    )  # the prefill, and 64 steps
    assert GRAPHS in paths


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(torch.bfloat16, {}), (torch.bfloat16, {"top_k": 9, "top_p": 0.8}), (torch.float32, {"top_p": 0.5})],
    ids=str,
)
@pytest.mark.parametrize("varying", ["seeds", "positions"])
def test_draws_follow_the_distribution(dtype, settings, varying):
    torch.manual_seed(0)
    logits, count = torch.randn(20_000), 20_000
    logits[torch.tensor([0, 5, 8197, 16389, 19_999, 77, 8191, 8192])] = torch.linspace(4.5, 6, 8)  # three share a lane
    logits, sampling = logits.to(dtype), Sampling(1, 0.7, **settings)
    keys = {"seeds": torch.tensor(3), "positions": torch.tensor(3), varying: torch.arange(count)}
    tokens, logprobs = decoding.picked_by_triton(logits.cuda(), sampling, **keys)
    probs = (logits.float() / 0.7).softmax(-1)
    assert (logprobs - probs[tokens].log()).abs().max() < 1e-4
    expected = cut_unlikely(probs[None], sampling)[0]
    expected /= expected.sum()
    assert (expected[tokens] > 0).all()
    likely = expected.topk(8).indices
    found = tokens.bincount(minlength=len(logits))[likely]
    assert ((found - count * expected[likely]).abs() <= 4 * (count * expected[likely]).sqrt()).all()


def test_greedy_tokens_and_stops_are_the_cpus(paths):
    model = tiny.model("qwen2", **WIDE)
    sampling = Sampling(40, 0, stop_tokens=tuple(range(0, 259, 20)), stop_strings=("a", "B"))
    expected = sampler_of(model).sample(REQUESTS, sampling)
    decoding.assert_same(sampler_of(model.cuda()).sample(REQUESTS, sampling), expected)
    assert {TRITON, GRAPHS} <= paths and not fell_back()


def test_the_probes_pass_under_tf32(monkeypatch, paths):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    sampler_of(built()).sample(REQUESTS, Sampling(3))
    assert {TRITON, GRAPHS} <= paths and not fell_back() and torch.backends.cuda.matmul.allow_tf32


def test_a_step_that_waits_for_the_device_is_announced_and_runs_without_a_graph(paths):
    model = built()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + 0 * output.sum().item())
    assert decoding.gaps(model, REQUESTS, sampler_of(model).sample(REQUESTS, Sampling(5))).max() < 1e-4
    assert "waits for the device" in fell_back()[GRAPHS] and TRITON in paths and GRAPHS not in paths


def test_experts_in_float32_sample_rightly_with_graphs_or_say_why_not(paths):
    model = built("mixtral")
    assert decoding.gaps(model, REQUESTS, sampler_of(model).sample(REQUESTS, Sampling(9))).max() < 1e-4
    assert TRITON in paths and (GRAPHS in paths) != (GRAPHS in fell_back())


@pytest.mark.parametrize("fault", ["memory", "other"])
def test_a_failed_capture_is_announced_unless_memory_ran_out(fault, paths):
    def fail(module, inputs):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**40, device="cuda") if fault == "memory" else 1 / 0

    model = built()
    hook, sampler = model.model.norm.register_forward_pre_hook(fail), sampler_of(model)
    if fault == "memory":
        with pytest.raises(torch.OutOfMemoryError):
            sampler.sample(REQUESTS, Sampling(5))
        hook.remove()
    assert decoding.gaps(model, REQUESTS, sampler.sample(REQUESTS, Sampling(5))).max() < 1e-4
    assert (GRAPHS in paths, GRAPHS in fell_back()) == (fault == "memory", fault == "other")
    assert torch.rand(9, device="cuda").std() > 0  # the generator is out of the capture


def test_graphs_survive_a_cleared_autocast_cache_and_weights_that_move(paths):
    model = built()
    sampler = sampler_of(model)
    clearing = sampler_of(model, check_stop=torch.clear_autocast_cache)
    with torch.autocast("cuda", torch.bfloat16):
        first = sampler.sample(REQUESTS, Sampling(20))
        assert clearing.sample(REQUESTS, Sampling(20)) == first
        old = [weight.data for weight in model.parameters()]
        model.cpu().cuda()
        for weight in old:
            weight.fill_(torch.nan)
        assert sampler.sample(REQUESTS, Sampling(20)) == first
    assert {TRITON, GRAPHS} <= paths and not fell_back()


def test_the_budget_ignores_free_memory_and_a_large_workspace_is_given_back(monkeypatch, paths):
    model = built()
    sampler = sampler_of(model)
    runner = sampler._choice.runner()
    budget = sampler._budget_bytes(runner, serving=False)
    ballast = torch.empty(2**28, device="cuda")
    assert sampler._budget_bytes(runner, serving=False) == budget
    del ballast, runner
    monkeypatch.setattr(formula, "SAMPLER_KEPT_SHARE", 0)
    sampler, held = sampler_of(model), []
    for requests in (REQUESTS, [Request([seed], seed) for seed in range(200)]):
        with torch.autocast("cuda", torch.bfloat16):
            sampler.sample(requests, Sampling(40))
        held.append(torch.cuda.memory_allocated())
    assert held[0] == held[1] and not graphs_of(sampler) and GRAPHS in paths


def test_a_cache_that_does_not_fit_names_its_flag():
    sampler = sampler_of(built(max_position_embeddings=2**31, num_hidden_layers=1, head_dim=128), cache_bytes=2**42)
    with pytest.raises(TreadleError, match=r"does not fit on the GPU.*--rollout\.cache_gb"):
        sampler.sample([Request([1], 0)], Sampling(10**8))


def test_requests_join_and_weights_change_while_it_serves(paths):
    model, new = (version.cuda() for version in decoding.one_layer_pair())
    old = copy.deepcopy(model)
    requests = [Request([5, 6, 7], seed) for seed in range(2)]
    old_tokens = [0, 0]
    with sampler_of(model, cache_bytes=10**6).open_engine(serving=True) as engine:
        for request in requests:
            engine.add_request(request, Sampling(50))
            for output in [*engine.step(), *engine.step()]:
                old_tokens[output.request_id] += len(output.new_tokens)
        model.load_state_dict(new.state_dict())
        engine.weights_changed()
        found = decoding.completions_of(engine)
    assert old_tokens == [33, 17]
    for index, request in enumerate(requests):
        assert decoding.gaps(old, [request], [found[index]])[: old_tokens[index]].max() < 1e-4
        assert decoding.gaps(new, [request], [found[index]])[old_tokens[index] :].max() < 1e-4
    assert {TRITON, GRAPHS} <= paths and not fell_back()


def test_requests_with_different_settings_share_a_burst(paths):
    decoding.assert_settings_share_a_batch(sampler_of(built()), max_new_tokens=40)
    assert {TRITON, GRAPHS} <= paths and not fell_back()


def test_grammars_and_penalties_share_a_batch_with_rows_that_the_kernel_picks_for(paths):
    model = built()
    decoding.assert_grammars_share_a_batch(sampler_of(model), model, max_new_tokens=40)
    assert {TRITON, GRAPHS} <= paths and not fell_back()


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "gpt_oss", "llama4_text"])
def test_later_turns_recurrent_layers_sinks_and_chunks_give_the_stock_logprobs(kind, paths):
    model = built() if kind == "llama" else tiny.of_family(kind).cuda()
    for gaps in decoding.turns(sampler_of(model), model, REQUESTS, Sampling(40), count=3):
        assert gaps.max() < 1e-4
    # Experts in float32 may wait for the device, and then run without a graph.
    assert TRITON in paths and (GRAPHS in paths or kind in ("gpt_oss", "llama4_text"))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_give_the_cpus_greedy_tokens_and_logprobs(family, tmp_path, paths):
    loaded = LoadedModel(tiny_vision.save(tmp_path / "model", family), "cpu", "float32")
    requests = decoding.requests_with_images(loaded.tokenizer, tmp_path)
    expected = loaded.sampler.sample(requests, Sampling(20, temperature=0))
    on_gpu = Sampler(loaded.sampler._model.cuda(), loaded.tokenizer, compile=False)
    decoding.assert_same(on_gpu.sample(requests, Sampling(20, temperature=0)), expected)
    assert {TRITON, GRAPHS} <= paths
