"""Every layout gives the gradient of one process, which test_gradients.py and test_formulas.py tie to the formulas."""

import pytest
import torch

import treadle
from treadle import DPO, GRPO, PPO, SFT, Pretrain, RewardModel

import ranks
import runs

# With this update, the weights move by exactly the gradient.
PLAIN = {"name": "sgd", "lr": 1.0, "clip_norm": 0, "schedule": "constant"}
CLIPPED = {"clip_norm": 0.5}
LONG = [{"prompt": "a long prompt that nothing is read from " * 2, "completion": "yes"}, *runs.chats(4)]
TEXTS = [{"text": f"{row['prompt']} {row['completion']}"} for row in runs.chats(30)]
CASES = {
    "tied": (SFT, "llama", {"rows": LONG, "batch_size": 5, "optim": CLIPPED, "data": {"valid": runs.chats(2, seed=1)}}),
    "untied with q and k norms": (SFT, "qwen3", {"activation_checkpointing": True}),
    "fewer samples than ranks": (SFT, "llama", {"batch_size": 1, "data": {"valid": runs.chats(1)}}),
    "stored in bfloat16": (SFT, "gemma", {}),
    "new adapter": (SFT, "gemma", {"lora": {"rank": 2}}),
    "learnt positions": (SFT, "gpt2", {}),
    "experts": (Pretrain, "mixtral", {"rows": TEXTS, "steps": 2, "data": {"max_length": 24}, "aux_loss_weight": 2.0}),
    "patterns": (SFT, "qwen3", {"optim": {"freeze": ["layers.[01]", "embed_tokens"], "lr_scale": {"layers.3": 2}}}),
    "adamw": (SFT, "llama", {"optim": {"name": "adamw", "lr": 0.01, "eps": 1e-2}, "batch_size": 4}),
    "muon": (SFT, "qwen3", {"optim": {"name": "muon", "lr": 0.1, "eps": 1e-2}, "steps": 2}),
    "dpo in chunks": (DPO, "llama", {"micro_batch_tokens": 40}),
    "dpo": (DPO, "llama", {"data": {"valid": runs.pairs(1, seed=1)}}),
    "dpo on an adapter": (DPO, "adapter", {"lora": {"rank": 3}, "batch_size": 2}),
    "reward": (RewardModel, "qwen3", {"steps": 2}),
    "grpo": (GRPO, "qwen3", {"grpo": {"kl": 0.1}, "data": {"valid": runs.prompts(3)}}),
    "grpo with nothing to learn": (GRPO, "llama", {"reward": "regex:.*"}),
    "ppo": (PPO, "adapter", {"lora": {"rank": 3}}),
}
TWO = ["tied", "grpo"]
FEW = [*TWO, "experts", "muon", "dpo on an adapter"]
INTERLEAVED = {"pp": 2, "schedule": "interleaved"}
LAYOUTS = [
    (2, {"replicas": 2}, [*FEW, "fewer samples than ranks", "grpo with nothing to learn", "ppo"]),
    (3, {"dp": 3}, CASES),
    (2, {"tp": 2}, CASES),
    (2, {"pp": 2}, CASES),
    (2, INTERLEAVED, [*FEW, "fewer samples than ranks", "learnt positions", "ppo"]),
    (4, {"pp": 4}, TWO),
    (1, {"offload": True}, ["muon", "dpo on an adapter"]),
    (4, {"dp": 2, "replicas": 2}, [*FEW, "fewer samples than ranks"]),
    (4, {"dp": 2, "tp": 2}, FEW),
    (4, {"dp": 2, "pp": 2}, [*FEW, "fewer samples than ranks", "ppo"]),
    (4, {"dp": 2, "offload": True, **INTERLEAVED}, TWO),
    (4, {"tp": 2, "pp": 2}, FEW),
    (4, {"replicas": 2, "tp": 2}, FEW),
    (4, {"replicas": 2, "pp": 2}, FEW),
    (8, {"dp": 2, "tp": 2, "pp": 2}, ["tied", "grpo"]),
    (8, {"replicas": 2, "dp": 2, "tp": 2}, ["muon"]),
    (8, {"replicas": 2, "dp": 2, "pp": 2}, ["tied"]),
    (8, {"replicas": 2, "tp": 2, "pp": 2}, ["tied"]),
]


@pytest.fixture(scope="session")
def alone(deep, tmp_path_factory):
    root, found = tmp_path_factory.mktemp("alone"), {}

    def options_of(case):
        if case not in found:
            kind, model, settings = CASES[case]
            settings = {"steps": 1, "micro_batch_tokens": 64} | settings
            settings["optim"] = PLAIN | ({"lr": 0.1} if settings["steps"] > 1 else {}) | settings.get("optim", {})
            found[case] = runs.options(kind, deep[model], root / case, **settings)
            treadle.train(found[case])
        return found[case]

    return options_of


def parameter(size, layout, cases):
    """Left to `make test-wide`: replicas with tp or pp, which only adds a sum, and a pair that the triple covers."""
    wide = ("replicas" in layout and layout.keys() & {"tp", "pp"}) or layout.keys() == {"tp", "pp"}
    return pytest.param(size, layout, cases, id=str(layout), marks=[pytest.mark.wide] if wide else [])


@pytest.mark.parametrize(("size", "layout", "cases"), [parameter(*each) for each in LAYOUTS])
def test_a_step_moves_the_weights_as_it_does_in_one_process(alone, tmp_path, size, layout, cases):
    left_out = {"adamw", "learnt positions" if "tp" in layout else "", "" if "dp" in layout else "dpo in chunks"}
    cases = [case for case in cases if case not in left_out]  # GPT-2 has no tensor-parallel plan
    spread = [(case, ranks.with_layout(alone(case), tmp_path / case, **layout)) for case in cases]
    if not layout.keys() & {"offload", "schedule"}:
        others = {"offload": True} | (INTERLEAVED if layout.get("pp") == 2 else {})
        spread.append(("adamw", ranks.with_layout(alone("adamw"), tmp_path / "adamw", **layout | others)))
    ranks.train_all(size, [options for _, options in spread])
    for case, options in spread:
        ours, theirs, optim = options.out, alone(case).out, alone(case).optim
        for name, expected in ranks.flat(theirs).items():
            norm = runs.column(theirs, "grad_norm" if name == "policy" else f"{name}/grad_norm")[-1]
            moved = optim.lr * min(norm, optim.clip_norm or norm)
            assert (ranks.flat(ours)[name] - expected).norm() <= 1e-4 * moved, (case, name)
        torch.testing.assert_close(runs.weights(ours), runs.weights(theirs), atol=1e-4, rtol=0)
        for row, expected in zip(runs.curve(ours), runs.curve(theirs), strict=True):
            same = {key: value for key, value in expected.items() if not key.endswith(("_tokens", "flops"))}
            assert {key: row[key] for key in same} == pytest.approx(same, rel=1e-4, abs=1e-5), case
        assert [row["tokens"] for row in runs.rollouts(ours)] == [row["tokens"] for row in runs.rollouts(theirs)]
    if "pp" in layout:
        assert "Under a pipeline, a sample is never cut" in (tmp_path / "tied" / "run.log").read_text()
    if layout == {"dp": 3}:
        assert runs.column(tmp_path / "fewer samples than ranks", "filler_tokens")[0] >= 2


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_on_shards_stays_near_the_single_process(deep, tmp_path, precision):
    settings = {"steps": 6 if precision == "float16" else 1, "precision": precision, "optim": PLAIN | {"lr": 1e-3}}
    cases = {"mixtral": {}, "gpt2": {}, "gemma": {"lora": {"rank": 2}}}
    options = [runs.options(SFT, deep[kind], tmp_path / kind, **settings, **more) for kind, more in cases.items()]
    layouts = [{"dp": 2, "pp": 2}, {"dp": 4}, {"dp": 2, "tp": 2}]
    spread = [ranks.with_layout(o, f"{o.out} spread", **layout) for o, layout in zip(options, layouts, strict=True)]
    ranks.train_all(4, spread)
    for one, many in zip(options, spread, strict=True):
        expected, found = treadle.train(one).metrics, runs.rows(many.out)[-1]
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.05)
        assert found["loss"] == pytest.approx(expected["loss"], rel=0.01)
