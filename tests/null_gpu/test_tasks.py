"""Every task and every way to hold weights, blind, on one card."""

import pytest
import torch

from tests.null_gpu import blind
from tests.null_gpu.watch import BACKWARD, watched
from tests.null_gpu.workloads import (
    CAPTURE_SYNCS,
    CORE,
    H100,
    LLAMA_1B,
    RTX_3090,
    SAMPLER_PATHS,
    SAMPLER_SYNCS,
    T4,
    TOY,
    TRAINING_PATHS,
    empty_model,
    graphs,
    options,
    rows_with_images,
)
from treadle import DPO, GRPO, KTO, PPO, SFT, Callback, Distill, Pretrain, RewardModel
from treadle.model.experts.grouped import EXPERTS
from treadle.model.head.softmax import PATH as SOFTMAX
from treadle.model.images.vision import Vision

import tiny_vision

LORA = {"rank": 4}


@pytest.mark.parametrize(
    "card",
    [pytest.param("h100", marks=[H100, CORE]), pytest.param("rtx-3090", marks=RTX_3090), pytest.param("t4", marks=T4)],
)
def test_sft_with_default_settings_compiles_once_and_never_waits_in_a_pass(tmp_path, card):
    blind.begin()
    watched(options(SFT, tmp_path)).expect(paths=TRAINING_PATHS, graphs=graphs(1))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Pretrain, graphs(1)),
        (DPO, graphs(2, softmaxes=2)),
        (KTO, graphs(3, softmaxes=2)),
        (RewardModel, graphs(1, softmaxes=0)),
        (Distill, graphs(2, softmaxes=0)),
    ],
    ids=lambda value: getattr(value, "task", ""),
)
def test_every_task_on_data_takes_its_compiled_paths(tmp_path, kind, expected):
    blind.begin()
    paths = TRAINING_PATHS if expected["fusible_softmax"] else TRAINING_PATHS - {SOFTMAX}
    watched(options(kind, tmp_path)).expect(paths=paths, graphs=expected)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        pytest.param(GRPO, {}, graphs(2), marks=[H100, CORE], id="grpo"),
        pytest.param(GRPO, {"lora": LORA, "grpo": {"kl": 0.1}}, graphs(3, 2), marks=[T4, CORE], id="lora on a t4"),
        pytest.param(PPO, {}, graphs(4, 2), id="ppo"),
    ],
)
def test_rl_samples_by_cuda_graphs_and_trains_compiled(tmp_path, kind, settings, expected):
    blind.begin()
    watch = watched(options(kind, tmp_path, **settings))
    watch.expect(paths=TRAINING_PATHS | SAMPLER_PATHS, graphs=expected, syncs=SAMPLER_SYNCS)


@RTX_3090
def test_offloading_waits_only_to_move_models_and_to_capture_graphs_again(tmp_path):
    blind.begin()
    watch = watched(options(GRPO, tmp_path, offload=True, grpo={"kl": 0.1}))
    syncs = SAMPLER_SYNCS | CAPTURE_SYNCS | {"engine/offload.py:_move"}
    watch.expect(paths=TRAINING_PATHS | SAMPLER_PATHS, graphs=graphs(3, softmaxes=2), syncs=syncs)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"lora": LORA}, id="lora"),
        pytest.param({"lora": LORA, "quantize": "nf4"}, marks=CORE, id="nf4"),
        pytest.param({"lora": LORA, "quantize": "int8"}, marks=CORE, id="int8"),
        pytest.param({"lora": LORA, "quantize": "nf4", "activation_checkpointing": True}, marks=T4, id="nf4 on a t4"),
        pytest.param({"optim": {"name": "adamw8bit"}}, marks=RTX_3090, id="adamw8bit"),
        pytest.param({"optim": {"name": "muon"}}, id="muon"),
        pytest.param({"precision": "float32"}, id="float32"),
    ],
)
def test_adapters_quantised_weights_and_optimizers_keep_the_compiled_paths(tmp_path, settings):
    blind.begin()
    watched(options(SFT, tmp_path, **settings)).expect(paths=TRAINING_PATHS, graphs=graphs(1))


@pytest.mark.parametrize(("family", "layers"), [("qwen3", 1), ("gemma2", 2), ("gpt2", 1)])
def test_other_families_compile(tmp_path, family, layers):
    blind.begin()
    watched(options(SFT, tmp_path, family)).expect(paths=TRAINING_PATHS, graphs=graphs(layers))


@CORE
def test_experts_on_an_h100_run_as_grouped_matmuls(tmp_path):
    blind.begin()
    watch = watched(options(SFT, tmp_path, "mixtral", aux_loss_weight=0.01))
    watch.expect(paths=TRAINING_PATHS | {EXPERTS}, graphs=graphs(1), syncs={"run/expert_balance.py:after_step"})


@CORE
def test_experts_with_lora_compile_in_whole_layers(tmp_path):
    blind.begin()
    watch = watched(options(SFT, tmp_path, "mixtral", lora={"rank": 4}))
    watch.expect(paths=TRAINING_PATHS | {EXPERTS}, graphs=graphs(1))


@RTX_3090
def test_experts_on_an_rtx_3090_compile_and_say_that_they_loop(tmp_path):
    blind.begin()
    watch = watched(options(SFT, tmp_path, "mixtral"))
    loops = {"model/replacing.py:stock_forward", BACKWARD}  # torch reads each expert's count of tokens
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(1), fallbacks={EXPERTS}, syncs=loops)
    assert EXPERTS not in watch.paths


@T4
def test_experts_on_a_t4_loop_in_uncompiled_layers(tmp_path):
    blind.begin()
    watch = watched(options(SFT, tmp_path, "mixtral"))
    loops = {"model/experts/grouped.py:_experts", BACKWARD}
    not_used = {EXPERTS, "Compiling whole layers"}
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(1, attentions=2), fallbacks=not_used, syncs=loops)


def test_images_go_through_compiled_layers(tmp_path):
    blind.begin()
    Vision._features = blind.with_values()(Vision._features)  # the tower finds its tokens by a mask on the device
    model = tiny_vision.save(tmp_path / "model", "llava", head_dim=16)
    settings = {"data_rows": rows_with_images(tmp_path, SFT), "batch_size": 5, "lora": LORA | {"targets": "gate_proj"}}
    watch = watched(options(SFT, tmp_path, model=model, **settings))
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(1), syncs={"model/images/vision.py:_run_tower"})


def test_samples_that_are_cut_into_chunks_need_one_graph_for_each_kind_of_chunk(tmp_path):
    blind.begin()
    long_rows = [{"prompt": f"{number}", "completion": "abc" * 400} for number in range(12)]
    settings = {"data_rows": long_rows, "micro_batch_tokens": 448, "activation_checkpointing": True}
    watch = watched(options(SFT, tmp_path, sizes={"max_position_embeddings": 2048}, **settings))
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(4))  # the first chunk and later ones, ahead and with gradients


@T4
@CORE
def test_a_t4_takes_float16_and_holds_frozen_weights_in_it(tmp_path):
    class Types(Callback):
        def on_start(self, trainer):
            self.matmuls = trainer.engine.dtype
            self.weights = list(trainer.engine.models["policy"].parameters())

    blind.begin()
    model = empty_model(tmp_path / "model", LLAMA_1B | TOY | {"vocab_size": 259, "num_attention_heads": 8})
    watch = watched(options(SFT, tmp_path, model=model, lora=LORA | {"tokens": False}), types := Types())
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(1))
    assert types.matmuls == torch.float16
    assert {weight.dtype for weight in types.weights if weight.ndim > 1 and not weight.requires_grad} == {torch.float16}
    assert {weight.dtype for weight in types.weights if weight.requires_grad} == {torch.float32}
