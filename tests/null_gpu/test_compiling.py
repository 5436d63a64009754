"""Compiled layers at real widths: on small cards, at other lengths, after a resume, and when they are given up."""

import multiprocessing
import re

import pytest
import torch

from tests.null_gpu import blind, card
from tests.null_gpu.watch import compiled_graphs, show_compiler_messages, watched
from tests.null_gpu.workloads import (
    CORE,
    LLAMA_1B,
    RTX_3090,
    SAMPLER_PATHS,
    SAMPLER_SYNCS,
    T4,
    TRAINING_PATHS,
    graphs,
    model_on_cuda,
    options,
    sft_pass,
)
from treadle import GRPO, SFT, fallbacks, notices
from treadle.engine.determinism import deterministic
from treadle.model.attention.flex import PATH as FLEX

WIDE_HEADS = [
    pytest.param(256, "bfloat16", marks=[RTX_3090, CORE], id="rtx-3090, 256"),
    pytest.param(128, "float32", marks=T4, id="t4, 128, float32"),
    pytest.param(128, "float16", marks=T4, id="t4, 128"),
    pytest.param(256, "float16", marks=T4, id="t4, 256"),
]


@pytest.mark.parametrize(("head_size", "precision"), WIDE_HEADS)
def test_wide_heads_on_a_small_card_keep_compiled_layers_and_the_cuda_sampler(tmp_path, head_size, precision):
    blind.begin()
    watch = watched(options(GRPO, tmp_path, sizes={"head_dim": head_size}, precision=precision))
    watch.expect(paths=TRAINING_PATHS | SAMPLER_PATHS, graphs=graphs(2), syncs=SAMPLER_SYNCS)


@pytest.mark.parametrize(("head_size", "precision"), WIDE_HEADS[:2])
def test_wide_heads_on_a_small_card_keep_flex_attention_in_uncompiled_layers(tmp_path, head_size, precision):
    blind.begin()
    watch = watched(options(SFT, tmp_path, sizes={"head_dim": head_size}, precision=precision, compile=False))
    watch.expect(paths={FLEX}, graphs=graphs(0, softmaxes=0, attentions=2))  # the probe also tries it without gradients


def test_compile_false_reaches_the_sampler(tmp_path):
    blind.begin()
    watch = watched(options(GRPO, tmp_path, compile=False))
    paths = {FLEX} | SAMPLER_PATHS - {"compiled decoding"}
    watch.expect(paths=paths, graphs=graphs(0, softmaxes=0, attentions=2), syncs=SAMPLER_SYNCS)


@CORE
def test_one_compiled_layer_serves_long_and_short_micro_batches():
    card.skip_large_copies()
    blind.begin()
    show_compiler_messages()
    run = sft_pass(model_on_cuda(LLAMA_1B))
    for tokens in (8000, 4200, 4000, 16000, 2052, 140):
        run([tokens // 4] * 4)
        assert compiled_graphs() == {"stock_forward": 1, "fusible_softmax": 1}, tokens
    assert fallbacks.paths_run() >= TRAINING_PATHS and not notices.given()


def compile_for(tokens, cache):
    card.use_compiler_cache(cache)
    card.skip_large_copies()
    blind.begin()
    with deterministic(None, torch.device("cuda")):
        sft_pass(model_on_cuda(LLAMA_1B))([tokens // 2] * 2)
    assert fallbacks.paths_run() >= TRAINING_PATHS


def kernels_in(cache):
    """Return the source of every Triton kernel that Inductor wrote, which includes the sizes that it is tuned for."""
    sources = [file.read_text() for file in cache.glob("inductor/*/*.py")]
    return sorted(source for source in sources if "@triton.jit" in source and "def call(" not in source)


def test_the_kernels_do_not_depend_on_the_batch_that_a_start_begins_with(tmp_path):
    for tokens in (300, 12000):
        process = multiprocessing.get_context("fork").Process(target=compile_for, args=(tokens, tmp_path / str(tokens)))
        process.start()
        process.join()
        assert process.exitcode == 0
    kernels = kernels_in(tmp_path / "300")
    assert len(kernels) > 10 and kernels == kernels_in(tmp_path / "12000")
    assert all(re.search("'deterministic': True", source) for source in kernels)
    assert not any("tl.atomic_add" in source for source in kernels)
