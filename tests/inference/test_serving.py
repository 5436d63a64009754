"""A worker, without Ray around it."""

import asyncio
import threading

import cloudpickle
import pytest
import torch
from safetensors.torch import save_file

from treadle.inference.native import paged
from treadle.inference.native.sampler import NativeSampler
from treadle.inference.ray.transport import buckets
from treadle.inference.ray.worker import Worker, WorkerSetup
from treadle.inference.sampler import Completion, Request, Sampling
from treadle.model.loading.copies import weightless_copy

import tiny

REQUESTS = [Request([1, 2, 3, seed % 2], seed, limit=4 + seed) for seed in range(6)]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_requests_that_join_late_get_the_same_samples(kind):
    sampler, found = NativeSampler(tiny.model(kind), tiny.tokenizer()), {}
    arrivals = iter([REQUESTS[:2], REQUESTS[2:3], REQUESTS[3:]])
    sampler.serve(lambda: next(arrivals, []), Sampling(8), lambda *_: None, found.__setitem__)
    assert [found[index].tokens for index in range(6)] == [
        each.tokens for each in sampler.sample(REQUESTS, Sampling(8))
    ]
    assert [len(found[index].tokens) for index in range(6)] == [4, 5, 6, 7, 8, 8]


def test_weights_change_in_the_middle_of_a_generation_and_each_token_keeps_its_version(tmp_path, monkeypatch):
    # With one layer whose keys and values stay as they are, each token is exactly one version's.
    old, new = (tiny.model("qwen2", num_hidden_layers=1) for _ in range(2))
    new.lm_head.weight.data.normal_(std=0.3)
    new.model.layers[0].mlp.down_proj.weight.data.normal_(std=0.3)
    worker = Worker(
        WorkerSetup(cloudpickle.dumps((weightless_copy(old), tiny.tokenizer())), "cpu", torch.float32, 1, 10**6)
    )
    decode, steps, reached, holding = paged._decode, iter(range(1, 99)), threading.Event(), threading.Event()

    def slowed(*args):
        if next(steps) == 4:
            reached.set()
            holding.wait(60)
        decode(*args)

    async def sync(model, version):
        save_file(dict(model.named_parameters()), tmp_path / f"{version}")
        await worker.hold(None)
        await worker.read([tmp_path / f"{version}"], dry=False)
        await worker.release(version, [], None)

    async def run():
        await sync(old, 3)
        generating = asyncio.ensure_future(anext(worker.generate([Request([5, 6, 7], 0)], Sampling(12))))
        await asyncio.to_thread(reached.wait, 60)
        syncing = asyncio.ensure_future(sync(new, 7))
        while not worker._held:
            await asyncio.sleep(0.01)
        holding.set()
        await syncing
        return (await generating)[1]

    monkeypatch.setattr(paged, "_decode", slowed)
    completion = asyncio.run(run())
    assert (completion.versions, completion.oldest) == ([3] * 5 + [7] * 7, 3)
    tokens = torch.tensor([[5, 6, 7, *completion.tokens]])
    tables = {3: old(tokens).logits[0].log_softmax(-1), 7: new(tokens).logits[0].log_softmax(-1)}
    expected = [
        tables[v][2 + n, t].item() for n, (t, v) in enumerate(zip(completion.tokens, completion.versions, strict=True))
    ]
    assert completion.logprobs == pytest.approx(expected, abs=1e-4)


def test_buckets_keep_to_their_size_and_lose_nothing():
    weights = [(str(number), torch.zeros(size)) for number, size in enumerate([2, 2, 9, 1, 3, 1])]
    assert [list(bucket) for bucket in buckets(weights, 16)] == [["0", "1"], ["2"], ["3", "4"], ["5"]]


def test_a_worker_tells_its_sampler_of_new_weights_only_after_a_sync(tmp_path, monkeypatch):
    def serve(sampler, more, sampling, on_token, on_done, version):
        more()
        versions.extend([version(), version()])
        on_done(0, Completion([], [], "length"))

    async def run():
        for _ in range(2):
            await worker.hold(None)
            await worker.release(0, [], None)
            await anext(worker.generate([Request([5], 0)], Sampling(1)))

    monkeypatch.setattr(NativeSampler, "serve", serve)
    model = cloudpickle.dumps((weightless_copy(tiny.model()), tiny.tokenizer()))
    worker, versions = Worker(WorkerSetup(model, "cpu", torch.float32, 1, 10**6)), []
    asyncio.run(run())
    assert versions[0] == versions[1] != versions[2] == versions[3]
