"""The CUDA runner on each kind of model and request: it must replay graphs, and wait only to read tokens back."""

import pytest
import torch

from tests.null_gpu import blind, card
from tests.null_gpu.watch import compiled_graphs, recording_syncs
from tests.null_gpu.workloads import CORE, SAMPLER_PATHS, SAMPLER_SYNCS, TOY
from treadle import fallbacks, notices
from treadle.commands.loaded_model import LoadedModel
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.runners.cuda.runner import COMPILED, CudaRunner
from treadle.inference.sampling.sampler import Sampler
from treadle.model.images.vision import Vision

import decoding
import tiny
import tiny_vision

REQUESTS = decoding.tree_of_requests(70, 66, limits=[20, 7, 1, 18])


def assert_replays_and_waits_only_for_tokens(work, paths=SAMPLER_PATHS):
    """The first call may compile, check and capture. The second must do none of that."""
    syncs = set()
    with torch.autocast("cuda", torch.bfloat16), notices.scope():
        work()
        graphs = compiled_graphs()
        with recording_syncs(syncs):
            work()
        fell_back = {notice.name: notice.message for notice in notices.given() if notice.name in paths}
    assert not fell_back
    assert paths <= fallbacks.paths_run()
    assert syncs == SAMPLER_SYNCS
    assert compiled_graphs() == graphs


@CORE
def test_later_turns_prefill_only_their_new_tokens_and_replay_the_same_graphs(monkeypatch):
    blind.begin()
    sampler = Sampler(tiny.model(**TOY).cuda(), tiny.tokenizer(), compile=False)
    prefilled = decoding.count_prefills(monkeypatch, CudaRunner)

    def two_turns():
        with sampler.keeping_cache():
            pairs = zip(REQUESTS, sampler.sample(REQUESTS, Sampling(20)), strict=True)
            prefilled.clear()
            sampler.sample([Request([*old.prompt, *reply.tokens, 7], 0) for old, reply in pairs], Sampling(20))

    assert_replays_and_waits_only_for_tokens(two_turns, SAMPLER_PATHS - {COMPILED})
    assert len(prefilled) == len(REQUESTS) and max(prefilled) <= 2 + 16  # A reply's last burst may be computed again.


def test_a_mixture_of_settings_takes_no_more_launches_than_one_setting():
    blind.begin()
    sampler = Sampler(tiny.model(**TOY).cuda(), tiny.tokenizer(), compile=False)

    def launches(samplings):
        before = card.launches()
        with sampler.open_engine() as engine:
            for seed, sampling in enumerate(samplings):
                engine.add_request(Request([1, 2, 3], seed), sampling)
            decoding.completions_of(engine)
        return card.launches() - before

    alike = [Sampling(20)] * 4
    launches(alike)  # The first call also checks and captures.
    mixed = [Sampling(20), Sampling(20, temperature=0), Sampling(20, top_k=5), Sampling(20, 0.5, top_p=0.9)]
    assert launches(mixed) == launches(alike)


@pytest.mark.card("rtx-3090")
def test_recurrent_layers_decode_in_graphs():
    blind.begin()
    sampler = Sampler(tiny.of_family("qwen3_5_text").cuda(), tiny.tokenizer())
    assert_replays_and_waits_only_for_tokens(lambda: sampler.sample(REQUESTS, Sampling(20)), SAMPLER_PATHS - {COMPILED})


@pytest.mark.parametrize(
    ("kind", "paths"),
    [("gpt_oss", SAMPLER_PATHS), ("llama4_text", SAMPLER_PATHS - {COMPILED})],  # Llama 4's layers do not compile.
    ids=["sinks", "chunked attention"],
)
def test_steps_are_graphs_with(kind, paths):
    blind.begin()
    sampler = Sampler(tiny.of_family(kind).cuda(), tiny.tokenizer(), compile=COMPILED in paths)
    assert_replays_and_waits_only_for_tokens(lambda: sampler.sample(REQUESTS, Sampling(20)), paths)


def test_replies_to_images_are_decoded_by_the_graphs_of_text(tmp_path):
    blind.begin()
    Vision._features = blind.with_values()(Vision._features)  # The tower finds its tokens by a mask on the device.
    loaded = LoadedModel(tiny_vision.save(tmp_path / "model", "llava"), "cuda", "bfloat16")
    requests = decoding.requests_with_images(loaded.tokenizer, tmp_path)
    loaded.sampler.sample(requests[2:], Sampling(20))
    graphs_of_text = compiled_graphs()
    with notices.scope():
        completions = loaded.sampler.sample(requests, Sampling(20))
        assert not notices.given()
    assert [len(completion.tokens) for completion in completions] == [20] * 3
    assert fallbacks.paths_run() >= SAMPLER_PATHS and compiled_graphs() == graphs_of_text
