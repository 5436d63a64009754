"""Memory at real sizes, by CUDA's own allocator."""

import string

import pytest
import torch

from tests.null_gpu import blind, card
from tests.null_gpu.watch import watched
from tests.null_gpu.workloads import (
    CAPTURE_SYNCS,
    CORE,
    LLAMA_1B,
    QWEN_1_5B,
    RTX_3090,
    SAMPLER_PATHS,
    SAMPLER_SYNCS,
    TRAINING_PATHS,
    empty_model,
    graphs,
    model_on_cuda,
    options,
    sft_pass,
)
from treadle import GRPO, SFT, Callback, fallbacks
from treadle.inference.requests import Request, Sampling
from treadle.inference.sampling.sampler import Sampler
from treadle.internals.torch import join_fake_ranks
from treadle.model.memory import formula

import runs
import tiny

MIB = 2**20


def chats(count, tokens):
    return [{"prompt": f"{number} ", "completion": "a" * (tokens - 64)} for number in range(count)]


def begin_at_real_size():
    card.skip_large_copies()
    blind.begin()


def bytes_in_pools():
    return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))


@RTX_3090
@CORE
def test_the_pools_of_dropped_cuda_graphs_do_not_pile_up():
    begin_at_real_size()
    sampler = Sampler(model_on_cuda(QWEN_1_5B), tiny.tokenizer(), compile=False)
    requests = [Request([1 + seed // 8] * 100, seed) for seed in range(256)]
    sampling = Sampling(512, stop_tokens=tuple(range(60)))  # the cache is for 512 tokens, but rows end early
    pools = []
    for _ in range(6):
        torch.manual_seed(0)  # every episode gets the same tokens, and so needs the same memory
        with torch.autocast("cuda", torch.bfloat16), sampler.keeping_cache():
            sampler.sample(requests, sampling)
            pools.append(bytes_in_pools())
        training = []
        while torch.cuda.memory_allocated() < 0.9 * torch.cuda.mem_get_info()[1]:
            training.append(torch.empty(128 * MIB, dtype=torch.uint8, device="cuda"))
        del training
        assert bytes_in_pools() == 0
    assert "CUDA graph replay" in fallbacks.paths_run()
    assert 0 < pools[-1] <= pools[1], pools


@RTX_3090
def test_200_grpo_episodes_reserve_no_more_than_20(tmp_path):
    """The sampler's copy and cache are too large to keep here, so each episode captures its graphs again."""

    class Peaks(Callback):
        def after_step(self, state, result):
            peaks.append(torch.cuda.max_memory_reserved())
            allocated.append(torch.cuda.memory_allocated())

    begin_at_real_size()
    peaks = []
    allocated = []
    model = empty_model(tmp_path / "model", QWEN_1_5B)
    rollout = {"group_size": 8, "max_new_tokens": 512, "stop": list(string.ascii_letters)}  # so that replies end soon
    settings = {"steps": 200, "batch_size": 32, "lora": {"rank": 16, "tokens": False}, "save": {"every_seconds": 0}}
    watch = watched(options(GRPO, tmp_path, model=model, rollout=rollout, **settings), Peaks())
    print(f"Reserved after 20 episodes: {peaks[19] / MIB:,.0f} MiB; after 200: {peaks[199] / MIB:,.0f} MiB.")
    assert watch.paths >= TRAINING_PATHS | SAMPLER_PATHS and not runs.events(tmp_path / "run", "retry")
    assert watch.syncs >= CAPTURE_SYNCS
    assert peaks[199] <= peaks[19]
    assert allocated[199] == allocated[19]


def test_a_compiled_layer_keeps_no_dequantised_weight(tmp_path):
    class Kept(Callback):
        def on_start(self, trainer):
            layer = trainer.engine.models["policy"].model.model.layers[0]
            layer.register_forward_pre_hook(lambda *_: before.append(torch.cuda.memory_allocated()))
            layer.register_forward_hook(lambda *_: after.append(torch.cuda.memory_allocated()))

    begin_at_real_size()
    before, after = [], []
    model = empty_model(tmp_path / "model", LLAMA_1B | {"vocab_size": 259})
    settings = {"data_rows": chats(4, 200), "batch_size": 1, "lora": {"rank": 4}, "quantize": "nf4"}
    watched(options(SFT, tmp_path, model=model, **settings), Kept()).expect(paths=TRAINING_PATHS, graphs=graphs(1))
    one_mlp_matrix = 2 * LLAMA_1B["hidden_size"] * LLAMA_1B["intermediate_size"]
    assert after[-1] - before[-1] < one_mlp_matrix / 2


def test_the_first_pass_with_its_checks_needs_little_more_memory_than_the_next():
    begin_at_real_size()
    run = sft_pass(model_on_cuda(LLAMA_1B))
    peaks = []
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        run([2000] * 8)
        peaks.append(torch.cuda.max_memory_allocated())
    print(f"The first pass peaks at {peaks[0] / MIB:,.0f} MiB, and the next at {peaks[1] / MIB:,.0f} MiB.")
    assert peaks[0] < 1.2 * peaks[1]


def test_sharded_rl_counts_only_its_own_shards_against_the_cache(tmp_path):
    def spy(**sizes):
        budgets.append(real(**sizes))
        return budgets[-1]

    begin_at_real_size()
    join_fake_ranks(0, 8)
    budgets = []
    real = formula.default_cache_bytes
    formula.default_cache_bytes = spy
    model = empty_model(tmp_path / "model", QWEN_1_5B)
    watch = watched(options(GRPO, tmp_path, model=model, parallel={"dp": 8}, batch_size=8))
    watch.expect(paths=TRAINING_PATHS | SAMPLER_PATHS, graphs=graphs(2), syncs=SAMPLER_SYNCS | CAPTURE_SYNCS)
    weights = 1.54e9
    by_hand = 16 * weights / 8 + 2 * 2 * weights  # its shards with AdamW's state, a gathered copy and the sampler's own
    assert budgets[-1] == pytest.approx((torch.cuda.mem_get_info()[1] - by_hand) / 2, rel=0.02)


@CORE
def test_a_run_takes_expandable_segments(tmp_path):
    blind.begin()
    watched(options(SFT, tmp_path, steps=1))
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
