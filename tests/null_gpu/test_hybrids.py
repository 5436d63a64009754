"""Models with recurrent layers, whose delta rule runs on flash-linear-attention's kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.null_gpu import blind, card
from tests.null_gpu.watch import watched
from tests.null_gpu.workloads import (
    CORE,
    LLAMA_1B,
    RTX_3090,
    T4,
    TRAINING_PATHS,
    empty_model,
    graphs,
    model_on_cuda,
    options,
    sft_pass,
)
from treadle import SFT, fallbacks, notices
from treadle.engine.determinism import deterministic
from treadle.model.forward.capabilities import ALL
from treadle.model.preparing.capability_probe import capabilities_of
from treadle.model.recurrent.fla import PATH as FLA

import tiny

QWEN_3_5 = LLAMA_1B | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


@pytest.mark.parametrize("name", ["h100", pytest.param("rtx-3090", marks=[RTX_3090, CORE])])
def test_two_recurrent_layers_take_a_full_micro_batch_in_few_launches(name):
    card.skip_large_copies()
    blind.begin()
    model = model_on_cuda(QWEN_3_5 | {"layer_types": ["linear_attention"] * 2})
    lengths = np.random.default_rng(0).integers(200, 1500, 18).tolist()
    with deterministic(None, torch.device("cuda")):
        run = sft_pass(model, replace(ALL, compiles=False))
        run(lengths)  # the first pass also checks the kernels
        before = card.launches()
        run(lengths)
    print(f"{card.launches() - before:,} launches for {sum(lengths):,} tokens.")
    assert FLA in fallbacks.paths_run()
    assert card.launches() - before <= 2000  # about four times what two compiled Llama layers and their head take


@pytest.mark.parametrize("name", ["h100", pytest.param("rtx-3090", marks=RTX_3090), pytest.param("t4", marks=T4)])
def test_sft_of_a_hybrid_takes_the_kernels_and_never_waits_in_a_pass(tmp_path, name):
    card.skip_large_copies()
    blind.begin()
    model = empty_model(tmp_path / "model", QWEN_3_5 | {"vocab_size": 259})
    watch = watched(options(SFT, tmp_path, model=model))
    watch.expect(
        paths=TRAINING_PATHS | {FLA},
        graphs=graphs(3, attentions=2),
        fallbacks={"Compiling whole layers"},
        cached_bytes=1024,  # flash-linear-attention keeps the bounds of the segments of its last four calls
    )


@CORE
def test_the_probe_on_the_cpu_keeps_every_capability_where_the_kernels_are_installed():
    blind.begin()
    assert capabilities_of(model_on_cuda(QWEN_3_5), torch.device("cpu")) == replace(ALL, compiles=False)


@RTX_3090
def test_kimis_delta_rule_takes_the_kernels_too():
    blind.begin()
    with torch.device("cuda"):
        model = tiny.of_family("kimi_linear", {"linear_head_dim": 64})
    with deterministic(None, torch.device("cuda")), notices.scope():
        sft_pass(model, replace(ALL, compiles=False))([200, 90, 300])
        assert FLA not in [notice.name for notice in notices.given()], notices.given()
    assert FLA in fallbacks.paths_run()
