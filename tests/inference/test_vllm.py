"""The vLLM client against a stand-in. Expected values come from the stock model and the native sampler."""

import copy
import socket
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import treadle
from treadle.engine.narrowing import narrowed
from treadle.errors import InputError, TreadleError
from treadle.inference.options import ServerOptions, SyncOptions
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.sampler import Sampler
from treadle.inference.servers.vllm import VllmServer
from treadle.inference.service import WeightUpdate
from treadle.model.loading.lora import add_lora
from treadle.model.options import LoraOptions
from treadle.model.weights.weightless import weightless_copy
from treadle.rollout.background import BackgroundLoop

import runs
import tiny
from vllm_stand_in import Hangup, Refusal, SglangStandIn, StandIn

PROMPT = list(b"Once upon a time")
EIGHT = Sampling(8)
COMPLETIONS = "/v1/completions"


@pytest.fixture
def server(llama):
    with closing(StandIn(llama)) as stand_in:
        yield stand_in
    assert not stand_in.misuse


def served(server, url=None, server_timeout=20, server_sleeps=False, **sampling):
    return ServerOptions(url or server.url, server_timeout, server_sleeps, Sampling(256, **sampling))


class Client:
    """A `VllmServer` with its loop. The policy's weights are never those that the server starts with."""

    def __init__(self, server, scratch, policy, **settings):
        self.policy, self.scratch, self.history = policy, scratch, {}
        self.service = VllmServer(served(server, **settings), weightless_copy(policy), tiny.tokenizer(), scratch)
        self.background = BackgroundLoop(lambda: None)

    def sync(self, version, **how):
        """After something like a step of training."""
        torch.manual_seed(version)
        for weight in self.policy.parameters():
            weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
        self.history[version] = copy.deepcopy(self.policy)
        everything = self.service.lacks_weights()
        weights = ((name, w.detach()) for name, w in self.policy.named_parameters() if everything or w.requires_grad)
        return self.service.load(WeightUpdate(weights, version, everything, **how))

    def start(self, sampling=EIGHT, prompt=PROMPT, seed=0, limit=None):
        return self.background.start(self.service.generate(Request(prompt, seed, limit), sampling, 0))

    def sample(self, *args, **kwargs):
        return self.start(*args, **kwargs).result(20)

    def logprobs(self, reply, version, temperature=1.0):
        with torch.no_grad():
            logits = self.history[version](torch.tensor([PROMPT + reply.tokens])).logits[0, len(PROMPT) - 1 : -1]
        return (logits / temperature).log_softmax(-1)

    def assert_drawn_by(self, reply, versions, temperature=1.0):
        assert (reply.versions, reply.oldest) == (versions, versions[0])
        tables = {version: self.logprobs(reply, version, temperature) for version in set(versions)}
        expected = [
            tables[v][at, token].item() for at, (v, token) in enumerate(zip(versions, reply.tokens, strict=True))
        ]
        assert reply.logprobs == pytest.approx(expected, abs=1e-4)

    def close(self):
        self.background.close()
        self.service.close()


@pytest.fixture
def connect(server, tmp_path):
    with ExitStack() as stack:

        def connect(policy=None, synced=True, scratch="outbox", **settings):
            policy = tiny.model(seed=1) if policy is None else policy
            client = stack.enter_context(closing(Client(server, tmp_path / scratch, policy.eval(), **settings)))
            assert not synced or client.sync(0)
            return client

        yield connect


def with_lora(kind="llama", targets="all-linear", **overrides):
    model = tiny.model(kind, seed=1, **overrides)
    add_lora(model, LoraOptions(rank=4, targets=targets))
    return model


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def held(server, client, after, *args, **kwargs):
    """A sample that the server has drawn so many tokens of."""
    server.hold_after = after
    future = client.start(*args, **kwargs)
    assert server.held.acquire(timeout=20)
    server.hold_after = None
    return future


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("raw_logprobs", {}),
        ("raw_logprobs", {"top_k": 3}),
        ("raw_logprobs", {"top_p": 0.02}),
        ("processed_logprobs", {}),
        ("processed_logprobs", {"temperature": 0.6}),
    ],
)
def test_logprobs_are_the_full_softmax_at_the_temperature(server, connect, mode, settings):
    server.logprobs_mode = mode
    client, temperature = connect(**settings), settings.get("temperature", 1.0)
    reply = client.sample(Sampling(8, **settings))
    client.assert_drawn_by(reply, [0] * 8, temperature)
    better = (client.logprobs(reply, 0, temperature) > torch.tensor(reply.logprobs)[:, None] + 1e-4).sum(-1)
    assert (better.max() < 3) == ("top_k" in settings or "top_p" in settings)


def test_the_seed_decides_a_sample(connect):
    client = connect()
    first, again, other = (client.sample(seed=seed).tokens for seed in (2**64 - 1, 2**64 - 1, 5))
    assert first == again != other


def test_greedy_replies_end_where_the_native_samplers_do(connect):
    client = connect(tiny.model(seed=1, vocab_size=128, eos_token_id=None))  # so that every token is a character
    native, greedy = Sampler(client.policy, tiny.tokenizer()), Sampling(12, temperature=0)
    tokens = native.sample([Request(PROMPT, 0)], greedy)[0].tokens
    string = tiny.tokenizer().decode(tokens[3:6])
    cases = [
        (Request(PROMPT, 0), greedy),
        (Request(PROMPT, 0, limit=3), greedy),
        (Request([7] * 509, 0), greedy),
        (Request(PROMPT, 0), replace(greedy, stop_tokens=(tokens[4],))),
        (Request(PROMPT, 0, limit=6), replace(greedy, stop_strings=(string,))),
        (Request(PROMPT, 0), replace(greedy, stop_strings=("one", "two", "three", "four", string))),
    ]
    for request, sampling in cases:
        ours, [theirs] = client.sample(sampling, request.prompt, 0, request.limit), native.sample([request], sampling)
        assert (ours.tokens, ours.truncated) == (theirs.tokens, theirs.truncated)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        assert ours.truncated != bool(sampling.stop_tokens or sampling.stop_strings)


def test_a_stop_string_may_span_a_sync(server, connect):
    client = connect(tiny.model(seed=1, vocab_size=128, eos_token_id=None))
    tokens = client.sample(Sampling(8, temperature=0)).tokens
    future = held(server, client, 4, Sampling(8, temperature=0, stop_strings=(tiny.tokenizer().decode(tokens[:6]),)))
    assert client.service.load(WeightUpdate(iter(client.policy.named_parameters()), 1, False))
    reply = future.result(20)
    assert (reply.tokens, reply.truncated, reply.versions) == (tokens[:6], False, [0, 0, 0, 0, 1, 1])


def test_a_short_context_on_the_server_cuts_replies_and_refuses_longer_prompts(server, connect, caplog):
    server.max_model_len = len(PROMPT) + 2
    client = connect()
    reply = client.sample()
    assert (len(reply.tokens), reply.truncated) == (2, True)
    assert "--max-model-len of 18" in caplog.text
    with pytest.raises(InputError, match=r"18 tokens .* raise the --max-model-len"):
        client.sample(prompt=[*PROMPT, 1, 2])
    with pytest.raises(InputError, match="no tokens"):
        client.sample(prompt=[])


def test_nothing_is_drawn_before_the_first_real_sync(server, connect):
    client = connect(synced=False)
    future, cancelled = client.start(), client.start()
    assert client.sync(0, dry=True)
    cancelled.cancel()
    assert client.service.lacks_weights() and not server.paused
    assert not {COMPLETIONS, "/collective_rpc"} & set(server.calls)
    assert client.sync(3) and not client.service.lacks_weights()
    client.assert_drawn_by(future.result(20), [3] * 8)


@pytest.mark.parametrize("form", ["full", "merged", "adapter"])
def test_a_sample_goes_on_through_a_sync_with_a_version_for_each_token(server, connect, form):
    server.max_lora_rank = 8 * (form == "adapter")
    client = connect(None if form == "full" else with_lora())
    future = held(server, client, 3)
    assert client.sync(1)
    client.assert_drawn_by(future.result(20), [0] * 3 + [1] * 5)
    assert len(set(server.seeds)) == 2
    assert server.calls.count("/collective_rpc") == (1 if form == "adapter" else 2)
    assert len(list(client.scratch.glob("*"))) == (form == "adapter")
    client.service.close()
    assert not client.scratch.exists() and not server.adapters


def test_many_samples_survive_many_syncs(connect):
    client = connect()
    futures = [client.start(seed=seed) for seed in range(12)]  # more than are sent at once
    for version in range(1, 5):
        assert client.sync(version)
    for reply in (future.result(20) for future in futures):
        assert len(reply.tokens) == 8
        client.assert_drawn_by(reply, sorted(reply.versions))


@pytest.mark.parametrize(("targets", "most_rank"), [("all-linear", 1), ("q_proj,embed_tokens", 8), ("lm_head", 8)])
def test_an_adapter_that_the_server_cannot_apply_is_merged(server, connect, targets, most_rank):
    server.max_lora_rank = most_rank
    client = connect(with_lora("qwen2", targets))
    assert client.sync(1)
    client.assert_drawn_by(client.sample(), [1] * 8)
    assert not server.adapters


@pytest.mark.filterwarnings("ignore:.*tie")
def test_lora_on_tied_embeddings_is_refused(connect):
    with pytest.raises(InputError, match=r"Leave them out of --lora\.targets"):
        connect(with_lora(targets="lm_head"))


def test_files_have_a_checkpoints_names_and_the_servers_type(server, connect, tmp_path):
    server.dtype = torch.bfloat16
    connect(tiny.model("mixtral")).policy.save_pretrained(tmp_path / "stock")
    stock = load_file(tmp_path / "stock" / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in server.received  # stacked in the trainer
    expected = {name: narrowed(weight, torch.bfloat16) if weight.ndim > 1 else weight for name, weight in stock.items()}
    torch.testing.assert_close(server.received, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_merged_adapter_that_is_smaller_than_the_rounding_reaches_the_server(server, connect, dtype):
    server.dtype = dtype
    policy = with_lora(targets="o_proj", hidden_size=128)
    layer = policy.model.layers[0].self_attn.o_proj
    layer.base_layer.weight.data.fill_(1.5)
    layer.lora_B["default"].weight.data.normal_()
    layer.lora_B["default"].weight.data *= 0.4 * torch.finfo(dtype).eps / layer.get_delta_weight("default").abs().max()
    delta = layer.get_delta_weight("default")
    assert (1.5 + delta).to(dtype).eq(1.5).all()

    client = connect(policy, synced=False)
    assert client.service.load(WeightUpdate(iter(policy.named_parameters()), 0, everything=True))
    moved = server.received["model.layers.0.self_attn.o_proj.weight"].float() - 1.5
    assert ((moved * delta).sum() / delta.square().sum()).item() == pytest.approx(1, abs=0.1)
    assert server.received["model.embed_tokens.weight"].equal(narrowed(policy.model.embed_tokens.weight, dtype))


@pytest.mark.parametrize("lora", [False, True])
def test_a_restarted_servers_own_weights_give_no_token(server, connect, lora):
    server.max_lora_rank = 8
    client = connect(with_lora() if lora else None)
    future = held(server, client, 3)
    server.restart()
    until(client.service.lacks_weights)
    assert not future.done() and client.sync(1)
    client.assert_drawn_by(future.result(20), [1] * 8)


@pytest.mark.parametrize(
    "before", ["/is_sleeping", "/update_weight_version", "/is_paused", "/v1/load_lora_adapter", "/resume"]
)
def test_a_restart_at_any_point_of_a_sync_asks_for_everything_again(server, connect, before):
    server.max_lora_rank = 8
    client = connect(with_lora())
    server.faults[before].append(server.restart)
    assert not client.sync(1) and client.service.lacks_weights()
    future = client.start()
    assert client.sync(2)
    client.assert_drawn_by(future.result(20), [2] * 8)


def test_two_runs_on_one_server_are_told(connect):
    first, _ = connect(), connect(scratch="other")
    with pytest.raises(TreadleError, match="another run's weights"):
        first.sample()


def test_it_sleeps_until_the_next_sync_even_that_of_another_run(server, connect):
    server.sleep_mode = True
    client = connect(server_sleeps=True)
    client.service.sleep()
    assert server.asleep == {"weights", "kv_cache"}
    future = client.start()
    assert client.sync(1)
    client.assert_drawn_by(future.result(20), [1] * 8)
    client.service.sleep()
    later = connect(synced=False)
    assert later.sync(0, dry=True) and server.asleep
    assert later.sync(0) and not server.asleep
    later.service.sleep()
    later.assert_drawn_by(later.sample(), [0] * 8)


def test_a_server_left_paused_and_files_left_behind_are_taken_over(server, connect, tmp_path):
    server.post_pause()
    (tmp_path / "outbox" / "old").mkdir(parents=True)
    client = connect()
    client.assert_drawn_by(client.sample(), [0] * 8)
    assert not client.scratch.exists()


def test_idle_time_stands_still_while_a_request_is_out(server, connect):
    client = connect()
    held(server, client, 1)
    before = client.service.idle_seconds()
    time.sleep(0.01)
    assert client.service.idle_seconds() == before > 0


def test_passing_faults_are_retried(server, connect):
    server.faults["/collective_rpc"] += [Hangup(), Refusal(503)]
    server.faults[COMPLETIONS] += [Hangup(), Refusal(429), Refusal(500)]
    client = connect()
    client.assert_drawn_by(client.sample(), [0] * 8)
    assert (server.calls.count("/collective_rpc"), server.calls.count(COMPLETIONS)) == (3, 4)


@pytest.mark.parametrize(
    ("fault", "most_calls", "message"),
    [
        (Refusal(400, "a bad field"), 1, "status 400: a bad field"),
        (Refusal(500), 3, "status 500.*server's log"),
        (Refusal(503), 4, "status 503"),
        (Hangup(), 4, "cannot be reached.*Start it again"),
        (lambda: time.sleep(0.8), 1, r"within 0\.4 s.*raise --rollout\.server_timeout"),
    ],
)
def test_lasting_faults_end_in_an_error(server, connect, fault, most_calls, message):
    client = connect()
    client.service._http.timeout = 0.4  # too short for the sync
    server.faults[COMPLETIONS] += [fault] * 20
    with pytest.raises(TreadleError, match=message):
        client.sample()
    assert server.calls.count(COMPLETIONS) <= most_calls


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_versions": None}, "weight version for each token"),
        ({"logprobs": {"token_logprobs": [-1.0]}}, "a log-prob and"),
        ({"logprobs": {"token_logprobs": [-9999.0] * 8}}, "not finite"),
        ({"token_ids": [], "finish_reason": "abort"}, "no tokens .* 5 times in a row"),
    ],
)
def test_answers_that_cannot_be_trained_on_are_errors(server, connect, change, message):
    server.rewrite = lambda choice: choice.update(change)
    with pytest.raises(TreadleError, match=message):
        connect().sample()


def test_a_failed_reload_names_the_folder_and_leaves_no_files(server, connect):
    client = connect(synced=False)
    server.faults["/collective_rpc"].append(Refusal(500, "Cannot find any model weights"))
    with pytest.raises(TreadleError, match=f"Cannot find any model weights. Check that it can read {client.scratch}"):
        client.sync(0)
    assert client.service.lacks_weights() and not client.scratch.exists()


@pytest.mark.parametrize(
    ("flags", "settings", "remedy"),
    [
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"get_weight_info": None}, {}, r"vLLM 0\.33\.0 or later"),
        ({"get_server_info": lambda config_format: "<html>"}, {}, "does not describe itself"),
        ({"key": "key"}, {}, "Set VLLM_API_KEY"),
        ({}, {"server_sleeps": True}, "--enable-sleep-mode"),
        ({}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "processed_logprobs"}, {"top_p": 0.9}, "--logprobs-mode raw_logprobs"),
        ({"logprobs_mode": "raw_logits"}, {}, "--logprobs-mode raw_logprobs"),
        ({}, {"temperature": 0.7, "top_k": 5}, r"Use --rollout\.temperature 1"),
        ({"logprobs_mode": "processed_logprobs"}, {"temperature": 0.001}, r"between 0\.01 and 2"),
        ({}, {"url": "http://127.0.0.1:port"}, "not an address"),
    ],
)
def test_a_server_that_cannot_be_right_is_refused_with_the_remedy(server, flags, settings, remedy):
    vars(server).update(flags)
    with pytest.raises(InputError, match=remedy):
        VllmServer.check(served(server, **settings), SyncOptions())


def test_a_collective_and_a_server_that_is_down_are_refused(server):
    with pytest.raises(InputError, match=r"--sync\.method files"):
        VllmServer.check(served(server), SyncOptions(method="collective"))
    with (
        socket.socket() as deaf,
        pytest.raises(InputError, match=r"cannot be reached.*docs/reference/vllm\.md") as caught,
    ):
        deaf.bind(("127.0.0.1", 0))
        VllmServer.check(served(server, url=f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}"), SyncOptions())
    assert "hunter2" not in str(caught.value)


def test_the_key_is_sent_and_never_shown(server, connect, monkeypatch):
    server.key = "sesame"
    monkeypatch.setenv("VLLM_API_KEY", "sesame\n")
    client = connect(url=f"{server.url}/v1/")
    client.assert_drawn_by(client.sample(), [0] * 8)
    server.faults[COMPLETIONS].append(Refusal(400, "sesame is over its quota"))
    with pytest.raises(TreadleError, match=r"400: \*\*\* is over"):
        client.sample()


def grpo(server, out, rollout=None, **settings):
    rollout = {"backend": "vllm", "url": server.url, "server_timeout": 20, "max_gap": 1e-4} | (rollout or {})
    return runs.options(treadle.GRPO, server.folder, str(out), rollout=rollout, steps=3, **settings)


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("lora", [False, True])
def test_a_run_samples_from_the_weights_that_it_trains(server, tmp_path, lora, staleness):
    server.max_lora_rank = 8
    treadle.train(grpo(server, tmp_path, {"max_staleness": staleness}, lora={"rank": 4 * lora}))
    assert len(runs.rollouts(tmp_path)) == 3 * 2 * 3
    assert max(runs.column(tmp_path, "logprob_gap")) < 1e-4
    assert server.calls.count("/v1/load_lora_adapter" if lora else "/collective_rpc") >= 3
    assert server.calls.count("/collective_rpc") == 1 or not lora
    assert not list(Path(tmp_path).glob("sync/*"))


@pytest.mark.wide
@pytest.mark.parametrize("lora", [{"variant": "dora"}, {"variant": "rslora"}, {"also_train": ["lm_head", "mlp"]}])
def test_a_server_follows_every_kind_of_adapter(server, tmp_path, lora):
    server.max_lora_rank = 8
    treadle.train(grpo(server, tmp_path, lora={"rank": 4, **lora}))
    assert max(runs.column(tmp_path, "logprob_gap")) < 1e-4


def test_a_run_trains_only_while_the_server_sleeps(server, tmp_path):
    class Watch(treadle.Callback):
        def after_step(self, state, result):
            seen.append(len(server.asleep))

    server.sleep_mode, seen = True, []
    treadle.train(grpo(server, tmp_path, {"server_sleeps": True}), callbacks=[Watch()])
    assert seen == [2, 2, 2]
    assert max(runs.column(tmp_path, "logprob_gap")) < 1e-4


def test_a_run_outlives_a_restart_of_the_server(server, tmp_path):
    server.faults[COMPLETIONS] += [lambda: None] * 22 + [server.restart]  # in the third episode
    treadle.train(grpo(server, tmp_path))
    assert server.calls.count("/collective_rpc") == 4
    assert [gap < 1e-4 for gap in runs.column(tmp_path, "logprob_gap")] == [True] * 3


@pytest.mark.parametrize("fault", ["wrong log-probs", "ignores syncs"])
def test_a_server_that_disagrees_with_the_trainer_stops_the_run(server, tmp_path, fault):
    def skew(choice):
        choice["logprobs"]["token_logprobs"] = [score - 0.5 for score in choice["logprobs"]["token_logprobs"]]

    vars(server).update({"rewrite": skew} if fault == "wrong log-probs" else {"ignores_reloads": True})
    with pytest.raises(
        TreadleError, match=r"(log-probs differ from the trainer's by|checksums) .* docs/reference/vllm\.md"
    ):
        treadle.train(grpo(server, tmp_path, {"max_gap": 0.01}))
    assert server.calls.count("/collective_rpc") == (1 if fault == "wrong log-probs" else 2)


def test_a_weight_that_the_server_keeps_from_an_earlier_sync_is_found_by_its_checksum(server, tmp_path):
    client = Client(server, tmp_path, tiny.model(seed=1))
    with closing(client.background):
        assert client.sync(1, verify=True)
        assert server.received["lm_head.weight"].equal(server.received["model.embed_tokens.weight"])
        server.ignores_reloads = True
        with pytest.raises(TreadleError, match="checksums of the server show that it has not taken"):
            client.sync(2, verify=True)


def test_a_gap_that_grows_far_beyond_the_first_syncs_stops_the_run(server, llama, tmp_path):
    def drift(choice):
        if server.calls.count("/collective_rpc") > 1:
            choice["logprobs"]["token_logprobs"] = [score - 0.03 for score in choice["logprobs"]["token_logprobs"]]

    server.rewrite = drift
    with pytest.raises(TreadleError, match=r"after the first sync, and now by 0\.03"):
        treadle.train(
            runs.options(treadle.GRPO, llama, tmp_path / "run", steps=3, rollout={"backend": "vllm", "url": server.url})
        )


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_on_sglangs_routes_samples_from_the_policy(llama, tmp_path, rank):
    with closing(SglangStandIn(llama)) as server:
        rollout = {"backend": "sglang", "url": server.url, "temperature": 0.7}
        treadle.train(runs.options(treadle.GRPO, llama, tmp_path, steps=3, rollout=rollout, lora={"rank": rank}))
    assert not server.misuse and server.calls.count("/update_weights_from_disk") == 3
    assert max(runs.column(tmp_path, "logprob_gap")) < 1e-5 < min(runs.column(tmp_path, "grad_norm"))


def test_a_grammar_or_a_setting_that_the_server_is_not_sent_is_refused(connect):
    client = connect()
    constrained = client.service.generate(Request(PROMPT, 0, grammar='start: "a"'), EIGHT, 0)
    with pytest.raises(InputError, match=r"structured output.*leave out --rollout.backend"):
        client.background.start(constrained).result(20)
    with pytest.raises(InputError, match="not sent min_p, presence_penalty"):
        client.sample(replace(EIGHT, min_p=0.1, presence_penalty=1))
