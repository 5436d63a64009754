"""Runs with Ray workers. test_workers.py starts this file where only loopback can be reached."""

import asyncio
import json
import os
import signal
import threading
from collections import Counter
from dataclasses import replace
from functools import partial

import jsonschema
import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file

import treadle
from treadle import GRPO, TreadleError
from treadle.inference.ray import pool, transport
from treadle.inference.ray.cluster import connected
from treadle.inference.ray.transport import Channel

import ranks
import runs
import tiny


def workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "ray::Worker" in "".join(child.cmdline())]


def assert_same_update(ours, theirs):
    for row, expected in zip(runs.rollouts(ours), runs.rollouts(theirs), strict=True):
        assert row | {"logprobs": None} == expected | {"logprobs": None}
        assert row["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
    torch.testing.assert_close(runs.weights(ours), runs.weights(theirs), atol=1e-5, rtol=0)
    assert runs.column(ours, "eval/reward") == runs.column(theirs, "eval/reward")


def with_workers(options, out, sync=None, **rollout):
    rollout = replace(options.rollout, **{"workers": 1} | rollout)
    return replace(options, out=out, rollout=rollout, sync=treadle.SyncOptions(**sync or {}))


def test_at_staleness_0_workers_give_the_in_process_run_and_ray_stays_at_home(llama, tmp_path, monkeypatch):
    settings = {
        "steps": 3,
        "optim": {"name": "sgd", "lr": 0.1},
        "data": {"valid": runs.prompts(2)},
        "lora": {"rank": 2},
    }
    options, sent, started = runs.options(GRPO, llama, tmp_path / "here", **settings), [], []
    treadle.train(options)
    send = Channel.send
    monkeypatch.setattr(Channel, "send", lambda self, bucket: sent.extend(bucket) or send(self, bucket))

    class Watch(treadle.Callback):
        def after_step(self, state, result):
            if state.step == 1:
                assert any("embed_tokens" in name for name in sent)
                sent.clear()
                started.extend(psutil.Process().children(recursive=True))
                assert not any("dashboard.py" in " ".join(child.cmdline()) for child in started)
                for process in (psutil.Process(), *started):
                    listening = [port.laddr.ip for port in process.net_connections() if port.status == "LISTEN"]
                    assert all(ip.endswith("127.0.0.1") for ip in listening), (process.cmdline(), listening)

    remote = with_workers(options, tmp_path / "ray", {"bucket_mb": 0.01, "dump": True}, workers=2)
    treadle.train(remote, callbacks=[Watch()])
    assert_same_update(remote.out, options.out)
    assert sent and all("lora_" in name for name in sent)
    dumps = {file.stem: load_file(file) for file in (remote.out / "sync" / "step-00000001").iterdir()}
    torch.testing.assert_close(dumps["worker-1-after"], dumps["trainer-before"], rtol=0, atol=0)
    assert any(not torch.equal(t, dumps["trainer-after"][name]) for name, t in dumps["worker-1-before"].items())
    assert len(started) > 3 and not psutil.wait_procs(started, 30)[1]


@pytest.mark.wide
def test_workers_follow_dora_whole_modules_and_new_tokens(tmp_path, llama):
    lora = {"rank": 2, "variant": "dora", "also_train": ["lm_head", "layers.1.mlp"]}
    optim = {"name": "sgd", "lr": 0.1}
    options = runs.options(GRPO, llama, tmp_path / "here", steps=2, optim=optim, lora=lora, new_tokens=["<new>"])
    treadle.train(options)
    treadle.train(with_workers(options, tmp_path / "ray"))
    assert_same_update(tmp_path / "ray", options.out)


def test_workers_serve_a_sharded_pipeline_through_files_under_a_schema(tmp_path, llama):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 2}
    settings = {"steps": 2, "optim": {"name": "sgd", "lr": 0.1}, "rollout": {"schema": schema, "max_new_tokens": 9}}
    options = runs.options(GRPO, llama, tmp_path / "here", **settings)
    treadle.train(options)
    treadle.train(ranks.with_layout(with_workers(options, None, {"method": "files"}), tmp_path / "ray", dp=2, pp=2))
    assert_same_update(tmp_path / "ray", options.out)
    assert not list((tmp_path / "ray" / "sync").iterdir())
    for row in runs.rollouts(tmp_path / "ray"):
        jsonschema.validate(json.loads(row["text"]), schema)


def test_a_tensor_that_arrives_wrong_is_named_on_a_cluster_that_is_running(llama, tmp_path, monkeypatch):
    send, name = Channel.send, "model.layers.1.mlp.up_proj.weight"
    monkeypatch.setattr(
        Channel, "send", lambda self, all: send(self, {k: t * (1 + (k == name)) for k, t in all.items()})
    )
    monkeypatch.setattr(transport, "LOOPBACK", ())  # so that they meet as they would between machines
    with connected(None) as (ray, _):
        address = ray.get_runtime_context().gcs_address
        options = with_workers(runs.options(GRPO, llama, None), tmp_path / "wrong", ray_address=address)
        with pytest.raises(TreadleError, match=f"worker 0 has another {name} than the trainer .1 of"):
            treadle.train(options)
        assert ray.is_initialized()


class Killing(treadle.Callback):
    """A worker in step 2, and the trainer in step 5."""

    def after_step(self, state, result):
        if state.step == 2:
            workers()[0].kill()
        if state.step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


class Freezing(treadle.Callback):
    def after_step(self, state, result):
        if state.step == 6:
            workers()[0].suspend()


def some_equal(completion_ids, prompts, **columns):
    return [
        0.0 if prompt.endswith(("2:", "7:")) else ids[0] + len(ids)
        for ids, prompt in zip(completion_ids, prompts, strict=True)
    ]


def test_through_deaths_every_prompt_is_trained_on_once_an_epoch_and_never_too_late(llama, tmp_path):
    options = runs.options(GRPO, llama, None, runs.prompts(11), epochs=2, reward=some_equal, save={"every_steps": 2})
    options = with_workers(options, tmp_path, {"every": 2}, max_staleness=2, redraws=1, max_new_tokens=24)
    assert runs.in_process(treadle.train, options, callbacks=[Killing()]) == -signal.SIGKILL
    assert "Rollout worker 0 has died" in (tmp_path / "run.log").read_text()
    impatient = replace(options.rollout, server_timeout=10)
    assert treadle.train(replace(options, batch_size=3, rollout=impatient), callbacks=[Freezing()]).finished
    assert (tmp_path / "run.log").read_text().count("has died or hung") >= 2
    trained = runs.rollouts(tmp_path)
    filtered = [row for file in tmp_path.glob("filtered/*") for row in tiny.read_jsonl(file)]
    ends = next(row["step"] for row in runs.rows(tmp_path) if row["epoch"] == 1)
    for epoch in (lambda step: step <= ends, lambda step: step > ends):
        assert Counter(row["prompt_id"] for row in trained + filtered if epoch(row["step"])) == dict.fromkeys(
            range(11), 3
        )
    assert {row["prompt_id"] for row in filtered} == {2, 7}
    ages = [row["step"] - 1 - min(row["version"], *row["versions"]) for row in trained]
    assert min(ages) == 0 and max(ages) == max(runs.column(tmp_path, "age_max")) == 2
    assert {"speed/queue", "speed/trainer_idle", "speed/sampler_idle"} <= runs.rows(tmp_path)[-1].keys()


def test_on_a_worker_an_abandoned_request_is_aborted_and_a_failure_counts(llama, tmp_path, monkeypatch):
    outcomes = []
    sent = threading.Event()
    resolve = pool._PendingRequest.resolve
    send_requests = pool.WorkerPool._send_requests

    async def send_while_paused(self, worker, batch, sampling):
        """Keep the worker from sampling the first request until it has been told to abort it."""
        if sent.is_set():
            return await send_requests(self, worker, batch, sampling)
        await worker.actor.hold.remote(None)
        sending = asyncio.create_task(send_requests(self, worker, batch, sampling))
        await asyncio.sleep(0)
        await worker.actor.ready.remote()
        sent.set()
        await asyncio.wait([batch[0].answer])
        await asyncio.sleep(0)
        await worker.actor.ready.remote()
        await worker.actor.release.remote(0, [], None)
        return await sending

    async def agent(base_url, api_key, prompt):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0)
        ask = partial(client.chat.completions.create, model="any", messages=[{"role": "user", "content": prompt}])
        first_try = asyncio.create_task(ask())
        await asyncio.to_thread(sent.wait, 60)
        first_try.cancel()
        await ask()
        assert prompt == "good"
        return -2

    monkeypatch.setattr(pool.WorkerPool, "_send_requests", send_while_paused)
    monkeypatch.setattr(
        pool._PendingRequest, "resolve", lambda self, outcome: outcomes.append(outcome) or resolve(self, outcome)
    )
    rollout = {"agent": agent, "workers": 1, "group_size": 1, "only": True}
    rows = [{"prompt": "good"}, {"prompt": "bad"}]
    treadle.train(runs.options(GRPO, llama, tmp_path, rows, steps=1, reward=None, rollout=rollout))
    assert [(row["reward"], len(row["calls"])) for row in runs.rollouts(tmp_path)] == [(-2, 1), (-2, 1)]
    assert any("aborted" in str(outcome) for outcome in outcomes)
