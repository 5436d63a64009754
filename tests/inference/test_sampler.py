"""The in-process sampler against the stock model."""

import copy
import functools
import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model

from treadle import notices
from treadle.batching import routes
from treadle.errors import InputError, Stopped
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.runners import plain
from treadle.inference.sampling.sampler import Sampler
from treadle.model.experts import routing
from treadle.model.experts.grouped import is_expert_stack

import decoding
import tiny

KINDS = [*tiny.FAST, *tiny.PLAIN]
PAGE = 2 * 2 * 2 * 8 * 4  # tiny llama: layers, key and value, kv heads, head width, bytes
SHOTS = list(range(10, 22))
PROMPTS = [
    *[[*SHOTS, 50, 51, 52]] * 3,
    [99],
    *[[*SHOTS, 60, 61]] * 2,
    SHOTS,
    [*SHOTS, 50, 70, 71, 72, 73, 74, 75, 76, 77],
]
REQUESTS = [Request(prompt, seed) for seed, prompt in enumerate(PROMPTS)]
# A tenth of the vocabulary stops a sample, so they end at different steps.
UNEVEN = Sampling(10, temperature=0.8, stop_tokens=tuple(range(0, tiny.VOCABULARY, 10)))
tokenizer = functools.cache(tiny.tokenizer)


@functools.cache
def built(kind):
    model = tiny.model(kind).eval()
    return model, Sampler(model, tokenizer())


def limited(kind, cache_bytes=None, max_running=None):
    """Return the kind's sampler with other limits, without the cost of another probe."""
    sampler = copy.copy(built(kind)[1])
    sampler._cache_bytes = cache_bytes
    sampler._max_running = max_running or 64
    return sampler


def assert_stock_logprobs(model, requests, completions, temperature=1.0, tolerance=1e-4):
    for request, completion in zip(requests, completions, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([[*request.prompt, *completion.tokens[:-1]]])).logits[0].float()
        stock = (logits[len(request.prompt) - 1 :] / temperature).log_softmax(-1)
        expected = stock[range(len(completion.tokens)), completion.tokens].tolist()
        assert completion.logprobs == pytest.approx(expected, abs=tolerance)


def assert_same(completions, expected):
    assert [(c.tokens, c.truncated) for c in completions] == [(c.tokens, c.truncated) for c in expected]
    for completion, other in zip(completions, expected, strict=True):
        assert completion.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def assert_greedy_as_generate(model, sampler):
    prompts = PROMPTS[2:5]
    completions = sampler.sample([Request(prompt, 0) for prompt in prompts], Sampling(9, 0, stop_tokens=(258,)))
    for prompt, completion in zip(prompts, completions, strict=True):
        stock = model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False, pad_token_id=258)
        assert completion.tokens == stock[0, len(prompt) :].tolist()
    assert_stock_logprobs(model, [Request(prompt, 0) for prompt in prompts], completions)


def with_lora(kind):
    model = tiny.model(kind)
    targets = {"gpt2": ["c_attn"], "bloom": ["query_key_value"], "mamba": ["in_proj"]}.get(kind, ["q_proj", "v_proj"])
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    return inject_adapter_in_model(config, model).eval()


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each forward pass of the fast path."""
    return decoding.count_passes(monkeypatch)


@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_are_the_stock_models_at_the_sampling_temperature(kind):
    model, sampler = built(kind)
    assert sampler.is_paged == (kind in tiny.FAST)
    completions = sampler.sample(REQUESTS, UNEVEN)
    assert len({len(completion.tokens) for completion in completions}) > 1
    assert_stock_logprobs(model, REQUESTS, completions, UNEVEN.temperature)


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_those_of_generate(kind):
    assert_greedy_as_generate(*built(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_does_not_depend_on_the_batch_or_the_budget(kind):
    sampler = built(kind)[1]
    together = sampler.sample(REQUESTS, UNEVEN)
    assert together[0].tokens != together[1].tokens
    assert_same([sampler.sample([request], UNEVEN)[0] for request in REQUESTS[2::2]], together[2::2])
    one_sample = (max(map(len, PROMPTS)) + 9) * sampler.page_bytes
    assert_same(limited(kind, one_sample, 3).sample(REQUESTS[::-1], UNEVEN)[::-1], together)


@pytest.mark.parametrize("kind", KINDS)
def test_the_adapter_reaches_the_sampler_and_the_weights_stay_as_they_were(kind):
    model = with_lora(kind)
    before = copy.deepcopy(model.state_dict())
    sampler = Sampler(model, tokenizer())
    completions = sampler.sample(REQUESTS, UNEVEN)
    assert sampler.is_paged == (kind in tiny.FAST)
    assert completions != built(kind)[1].sample(REQUESTS, UNEVEN)
    assert_stock_logprobs(model, REQUESTS, completions, UNEVEN.temperature)
    assert_greedy_as_generate(model, sampler)
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


@settings(max_examples=50)
@given(
    prompts=st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=9), min_size=1, max_size=7),
    spare=st.integers(0, 25),
    max_running=st.integers(1, 7),
    chunk=st.integers(1, 12),
    kernels=st.booleans(),
)
def test_any_tree_of_prompts_under_any_limits_gives_the_same_samples(prompts, spare, max_running, chunk, kernels):
    model, sampler = built("gemma3_text")
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    expected = sampler.sample(requests, UNEVEN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.inference.sampling.scheduler._HEADROOM", 0)  # so that samples are evicted often
        if not kernels:
            patch.setattr("treadle.model.cpu.kernels.probe.kernels_work", lambda: False)
        patch.setattr(plain, "CPU_PREFILL_TOKENS", chunk)
        budget = (max(map(len, prompts)) + 9 + spare) * PAGE
        completions = limited("gemma3_text", budget, max_running).sample(requests, UNEVEN)
    assert_same(completions, expected)
    assert_stock_logprobs(model, requests, completions, UNEVEN.temperature)


@pytest.mark.parametrize("max_running", [1, 3, None])
def test_each_distinct_prefix_is_computed_once(passes, max_running):
    sampler = limited("llama", max_running=max_running)
    passes.clear()
    completions = sampler.sample(REQUESTS, UNEVEN)
    distinct = {tuple(prompt[:stop]) for prompt in PROMPTS for stop in range(1, len(prompt) + 1)}
    assert sum(passes) == len(distinct) + sum(len(completion.tokens) - 1 for completion in completions)


def test_a_waiting_sample_takes_the_place_of_a_finished_one(passes):
    sampler = limited("llama", max_running=2)
    passes.clear()
    completions = sampler.sample([Request(SHOTS, seed) for seed in range(8)], UNEVEN)
    assert passes[0] == len(SHOTS)
    # Only the last sample may run alone for long; every other one leaves a gap of one step.
    assert passes.count(1) <= len(completions) + UNEVEN.max_new_tokens
    assert max(passes[1:]) == 2


def test_a_long_prompt_is_prefilled_in_pieces(passes):
    model = tiny.model("gemma3_text", max_position_embeddings=2048).eval()
    sampler = Sampler(model, tokenizer())
    passes.clear()
    requests = [Request(np.arange(700) % 251, 0)]
    assert_stock_logprobs(model, requests, sampler.sample(requests, Sampling(2)))
    assert passes == [512, 188, 1]


@pytest.mark.parametrize(("pages", "expected"), [(None, 12 + 8 * 9), (40, 40)])
def test_the_cache_takes_what_is_needed_within_the_budget_and_is_freed(pages, expected):
    with limited("llama", pages and pages * PAGE).open_engine() as engine:
        for seed in range(8):
            engine.add_request(Request(SHOTS, seed), Sampling(10))
        held = [engine.runner.cache_bytes for _ in decoding.steps_of(engine)]
    assert max(held) == expected * PAGE
    assert engine.runner.cache_bytes == 0


def test_a_budget_too_small_for_one_sample_is_refused():
    with pytest.raises(InputError, match=r"12 tokens with 10 new ones needs .* --rollout\.cache_gb"):
        limited("llama", 21 * PAGE - 1).sample([Request(SHOTS, 0)], Sampling(10))


def test_top_k_and_top_p_do_not_change_the_logprobs():
    model, sampler = built("llama")
    completions = sampler.sample(REQUESTS, Sampling(6, temperature=1.3, top_k=5, top_p=0.7))
    assert_stock_logprobs(model, REQUESTS, completions, 1.3)


def test_both_paths_draw_the_same_samples(monkeypatch):
    model, fast = built("llama")
    monkeypatch.setattr("treadle.inference.sampling.probe.why_not_paged", lambda *_: "the test asks for it")
    assert_same(Sampler(model, tokenizer()).sample(REQUESTS, UNEVEN), fast.sample(REQUESTS, UNEVEN))


def test_a_model_whose_own_cache_is_wrong_in_a_batch_is_sampled_without_it(monkeypatch):
    monkeypatch.setitem(tiny.PLAIN, "rwkv", {"hidden_size": 32, "num_hidden_layers": 2})
    model = tiny.model("rwkv").eval()
    assert_stock_logprobs(model, REQUESTS[:3], Sampler(model, tokenizer()).sample(REQUESTS[:3], Sampling(4)))


def test_an_evicted_sample_goes_on_where_it_was(passes):
    requests, sampling = [Request(SHOTS, seed) for seed in range(2)], Sampling(60)
    expected = built("llama")[1].sample(requests, sampling)
    passes.clear()
    assert_same(limited("llama", (len(SHOTS) + 80) * PAGE).sample(requests, sampling), expected)
    assert passes == [len(SHOTS), *[2] * 40, *[1] * 19, 41, *[1] * 18]


def test_the_stock_runner_says_so_once_and_ignores_the_models_generation_config(caplog):
    model = tiny.model("hyperclovax").eval()
    model.generation_config.update(repetition_penalty=3.0, do_sample=True, top_k=2, suppress_tokens=[1, 2, 3])
    with notices.scope():
        completions = Sampler(model, tokenizer()).sample(REQUESTS, UNEVEN)
    assert sum("hyperclovax" in message and "is not used" in message for message in caplog.messages) == 1
    assert_stock_logprobs(model, REQUESTS, completions, UNEVEN.temperature)
    assert model.generation_config.repetition_penalty == 3.0


@pytest.mark.parametrize(
    "rope",
    [
        {
            "rope_type": "longrope",
            "original_max_position_embeddings": 16,
            "short_factor": [1] * 4,
            "long_factor": [8] * 4,
        },
        {"rope_type": "dynamic"},
    ],
)
def test_a_long_neighbour_does_not_change_a_rotation_that_follows_the_length(rope):
    model = tiny.model(max_position_embeddings=32, rope_parameters=rope | {"rope_theta": 1e4, "factor": 2.0}).eval()
    requests = [Request([5, 6, 7], 0), Request(list(range(30)), 1)]
    assert_stock_logprobs(model, requests, Sampler(model, tokenizer()).sample(requests, Sampling(5)))


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_sample_ends_with_its_stop_token_or_the_token_that_completes_a_stop_string(kind):
    sampler = built(kind)[1]
    free = sampler.sample(REQUESTS[:1], Sampling(40, temperature=5))[0]
    assert free.truncated and len(free.tokens) == 40
    end = next(i for i in range(3, 40) if max(free.tokens[i - 2 : i]) < 128)
    by_string = Sampling(40, temperature=5, stop_strings=("never", bytes(free.tokens[end - 2 : end]).decode()))
    by_token = Sampling(end, temperature=5, stop_tokens=(free.tokens[end - 1],))
    for sampling in (by_string, by_token):
        (stopped,) = sampler.sample(REQUESTS[:1], sampling)
        assert (stopped.tokens, stopped.truncated) == (free.tokens[:end], False)


@pytest.mark.parametrize("kind", ["gpt2", "hyperclovax"])
def test_generation_ends_at_the_context_length(kind):
    sampler = Sampler(tiny.model(kind, max_position_embeddings=20), tokenizer())
    completions = sampler.sample([Request([1] * length, 0) for length in (19, 15, 3)], Sampling(8))
    assert [(len(c.tokens), c.truncated) for c in completions] == [(1, True), (5, True), (8, True)]
    with pytest.raises(InputError, match="20 tokens leaves no room"):
        sampler.sample([Request([1] * 20, 0)], Sampling(8))
    with pytest.raises(InputError, match="no tokens"):
        sampler.sample([Request([], 0)], Sampling(8))
    assert sampler.sample([], Sampling(8)) == []


@pytest.mark.parametrize("kernels", [True, False])
def test_few_row_matmuls_give_stock_logprobs_and_new_weights_are_used_at_once(request, monkeypatch, kernels):
    if not kernels:
        request.getfixturevalue("no_kernels")
    monkeypatch.setattr("treadle.inference.sampling.runners.few_rows._MIN_WEIGHTS", 0)
    model = tiny.model("qwen2").eval()
    sampler = Sampler(model, tokenizer())
    for requests in (REQUESTS, REQUESTS[:3]):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.02 * torch.randn_like(parameter))
        assert_stock_logprobs(model, requests, sampler.sample(requests, Sampling(4)))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_under_autocast_it_samples_frozen_bfloat16_weights_and_training_goes_on(kind):
    model = with_lora(kind)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        sampler = Sampler(model, tokenizer())
        completions = sampler.sample(REQUESTS, Sampling(4))
        model(torch.tensor([SHOTS])).logits.sum().backward()
        assert_stock_logprobs(model, REQUESTS, completions, tolerance=0.1)  # bfloat16 has 8 bits
    assert sampler.is_paged
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("kind", ["llama", "hyperclovax"])
def test_it_samples_without_dropout_and_leaves_modes_and_random_state_alone_even_when_stopped(kind):
    model = tiny.model(kind, attention_dropout=0.5).train()
    model.lm_head.eval()
    modes = [module.training for module in model.modules()]
    steps = []

    def check_stop():
        steps.append(None)
        if len(steps) == 4:
            raise Stopped

    def random_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = random_state()
    sampler = Sampler(model, tokenizer(), check_stop=check_stop)
    with sampler.open_engine() as engine:
        for request in REQUESTS[:2]:
            engine.add_request(request, Sampling(2))
        outputs = list(decoding.steps_of(engine))
    completions = [output.completion for output in outputs[2:]]
    streamed = [(output.request_id, *output.new_tokens) for output in outputs]
    assert streamed == [(index, completions[index].tokens[step]) for step in range(2) for index in range(2)]
    with pytest.raises(Stopped):
        sampler.sample(REQUESTS[:1], Sampling(9))
    assert len(steps) == 4
    assert random_state() == before
    assert [module.training for module in model.modules()] == modes
    assert_stock_logprobs(model.eval(), REQUESTS[:2], completions)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_requests_with_different_settings_share_a_batch(kind):
    decoding.assert_settings_share_a_batch(built(kind)[1], max_new_tokens=6)


@pytest.mark.parametrize("kind", ["llama", "mamba", "bloom"])
def test_requests_that_join_late_get_the_same_samples(kind):
    sampler = built(kind)[1]
    requests = [Request([1, 2, 3, seed % 2], seed, limit=4 + seed) for seed in range(6)]
    with sampler.open_engine(serving=True) as engine:
        for arrivals in (requests[:2], requests[2:3], requests[3:]):
            for request in arrivals:
                engine.add_request(request, Sampling(8))
            engine.step()
        found = decoding.completions_of(engine)
    assert_same([found[index] for index in range(6)], sampler.sample(requests, Sampling(8)))
    assert [len(found[index].tokens) for index in range(6)] == [4, 5, 6, 7, 8, 8]


def test_a_late_request_shares_a_running_prompt_unless_the_weights_have_changed(monkeypatch):
    sampler = built("llama")[1]
    prefilled = decoding.count_prefills(monkeypatch, plain.PlainRunner)
    with sampler.open_engine() as engine:
        for seed in range(3):
            if seed == 2:
                engine.weights_changed()
            engine.add_request(Request(SHOTS, seed), Sampling(9))
            engine.step()
    assert prefilled == [len(SHOTS), len(SHOTS)]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_an_aborted_request_gives_no_more_tokens_and_its_place_goes_to_the_next(kind):
    sampler = limited(kind, max_running=2)
    expected = sampler.sample(REQUESTS[:3], Sampling(9))
    with sampler.open_engine() as engine:
        first, second, third = (engine.add_request(request, Sampling(9)) for request in REQUESTS[:3])
        engine.step()
        engine.abort(first)
        outputs = list(decoding.steps_of(engine))
    assert {output.request_id for output in outputs} == {second, third}
    assert_same([output.completion for output in outputs if output.completion], expected[1:])


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["gemma3_text", "mamba"]),
    actions=st.lists(
        st.one_of(st.lists(st.integers(1, 2), min_size=1, max_size=7), st.sampled_from(["step", "abort", "continue"])),
        max_size=16,
    ),
    spare=st.integers(0, 20),
    max_running=st.integers(1, 4),
    chunk=st.integers(1, 8),
    retains=st.booleans(),
)
def test_any_order_of_arrivals_later_turns_and_aborts_is_right_and_loses_no_page(
    kind, actions, spare, max_running, chunk, retains
):
    model, roomy = built(kind)
    sampler = limited(kind, (16 + spare) * roomy.page_bytes, max_running)
    requests = {}
    completions = {}
    aborted = set()

    def add(prompt):
        request = Request(prompt[:14], seed=len(requests))
        requests[engine.add_request(request, Sampling(3))] = request

    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr("treadle.inference.sampling.scheduler._HEADROOM", 0)
        patch.setattr(plain, "CPU_PREFILL_TOKENS", chunk)
        if retains:
            stack.enter_context(sampler.keeping_cache())
        engine = stack.enter_context(sampler.open_engine())
        for action in actions:
            unfinished = requests.keys() - completions.keys() - aborted
            if action == "step":
                completions |= {output.request_id: output.completion for output in engine.step() if output.completion}
            elif action == "abort" and unfinished:
                aborted.add(min(unfinished))
                engine.abort(min(unfinished))
            elif action == "continue" and unfinished:
                completions |= decoding.completions_of(engine)
                last = max(unfinished)
                add([*requests[last].prompt, *completions[last].tokens[:-1]])
                add([*requests[last].prompt, *completions[last].tokens, 1])
            elif isinstance(action, list):
                add(action)
        completions |= decoding.completions_of(engine)

    assert completions.keys() == requests.keys() - aborted
    assert_stock_logprobs(model, [requests[request_id] for request_id in completions], completions.values())
    assert engine._cache.available_pages() == engine._cache.pool.capacity
    assert retains or engine._cache.pool.used == 0


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_later_turn_runs_only_its_new_tokens(kind, monkeypatch):
    model = tiny.model(kind) if kind in tiny.FAST else tiny.of_family(kind)
    sampler = Sampler(model.eval(), tokenizer())
    prefilled = decoding.count_prefills(monkeypatch, plain.PlainRunner)
    requests = decoding.tree_of_requests(14, 6, limits=[5, 1, 3])
    with sampler.keeping_cache():
        for turn in range(3):
            prefilled.clear()
            replies = sampler.sample(requests, Sampling(5))
            assert decoding.gaps(model, requests, replies).max() < 1e-4
            assert turn == 0 or 0 < sum(prefilled) <= 3 * len(requests) + 14
            pairs = zip(requests, replies, strict=True)
            longer = [Request([*old.prompt, *reply.tokens, 7, 8], old.seed + 99, old.limit) for old, reply in pairs]
            requests = [*longer, longer[0], Request(longer[1].prompt[:9], 5)]


def stock_routing(model, tokens):
    """What the stock model hands to its experts."""
    seen = []
    stacks = filter(is_expert_stack, model.modules())
    hooks = [stack.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1])) for stack in stacks]
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, 1).numpy()


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_the_sampler_records_the_stock_routing_with_shared_evicted_and_retained_pages(kind):
    model = tiny.of_family(kind).eval()
    sampling = Sampling(9, routing=True)
    assert routing.why_not_replayable(model) is None
    requests = [Request([5, 6, 7, 8, *[9] * (seed % 3)], seed) for seed in range(5)]
    roomy = Sampler(model, tokenizer())
    cramped = Sampler(model, tokenizer(), cache_bytes=24 * roomy.page_bytes)
    with roomy.keeping_cache():
        first = roomy.sample(requests, sampling)
        later = [Request([*old.prompt, *reply.tokens, 3, 4], 0) for old, reply in zip(requests, first, strict=True)]
        found = [*first, *roomy.sample(later, sampling), *cramped.sample(requests, sampling)]
    for request, reply in zip([*requests, *later, *requests], found, strict=True):
        expected = stock_routing(model, [*request.prompt, *reply.tokens[:-1]])
        assert (np.sort(routes.table_of_turns([reply.routing])) == np.sort(expected)).all()
