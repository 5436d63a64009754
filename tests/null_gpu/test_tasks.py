"""Every task and every way to hold weights, blind, on one card."""

import pytest

from tests.null_gpu import blind
from tests.null_gpu.watch import watched
from tests.null_gpu.workloads import SAMPLER_PATHS, SAMPLER_SYNCS, TRAINING_PATHS, graphs, options
from treadle import DPO, GRPO, KTO, PPO, SFT, Distill, Pretrain, RewardModel
from treadle.model.forward.half import EXPERTS
from treadle.model.forward.softmax import PATH as SOFTMAX

LORA = {"rank": 4}
H100, RTX_3090, T4 = (pytest.mark.card(name) for name in ("h100", "rtx-3090", "t4"))
CORE = pytest.mark.core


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
        (KTO, graphs(2, softmaxes=2)),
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
        pytest.param(GRPO, {"offload": True, "grpo": {"kl": 0.1}}, graphs(3, 2), marks=RTX_3090, id="offload"),
        pytest.param(PPO, {}, graphs(3, 2), id="ppo"),
    ],
)
def test_rl_samples_by_cuda_graphs_and_trains_compiled(tmp_path, kind, settings, expected):
    blind.begin()
    watch = watched(options(kind, tmp_path, **settings))
    watch.expect(paths=TRAINING_PATHS | SAMPLER_PATHS, graphs=expected, syncs=SAMPLER_SYNCS)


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


def test_experts_on_an_h100_run_as_grouped_matmuls(tmp_path):
    blind.begin()
    watch = watched(options(SFT, tmp_path, "mixtral", aux_loss_weight=0.01))
    watch.expect(paths=TRAINING_PATHS | {EXPERTS}, graphs=graphs(1))
