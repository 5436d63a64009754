"""`treadle plan` beside CUDA's own allocator at real sizes, and the micro-batch size that a run measures.

The formula was fitted to the calibration runs. Whoever changes it because of a held-out run must move that run to
the calibration runs.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

import treadle
from tests.null_gpu.test_memory import begin_at_real_size, chats
from tests.null_gpu.test_values import assert_like_the_cpus, on_a_rank, short, values
from tests.null_gpu.watch import watched
from tests.null_gpu.workloads import (
    LLAMA_1B,
    LLAMA_8B,
    QWEN_1_5B,
    RTX_3090,
    T4,
    TRAINING_PATHS,
    empty_model,
    graphs,
    options,
)
from treadle import DPO, GRPO, SFT, Callback
from treadle.distributed.launch import launch
from treadle.internals.torch import join_fake_ranks
from treadle.model import compiler

import runs

RECIPES = Path(__file__).parents[2] / "recipes"
TOLERANCE = 0.15
LORA = {"rank": 16, "tokens": False}

WHOLE_LLAMA_1B = LLAMA_1B | {"num_hidden_layers": 16}
QWEN3_1_7B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
OLMOE_7B = {
    "model_type": "olmoe",
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "pad_token_id": None,
}


def pairs(count, tokens):
    return [{"prompt": f"{n} " + "q" * 200, "chosen": "a" * tokens, "rejected": "b" * tokens} for n in range(count)]


def prompts(count, tokens):
    return [{"prompt": f"{number} " + "q" * tokens} for number in range(count)]


def assert_peak_is_as_planned(run_options):
    """Plan the run, train it, and compare the two peaks. Returns the plan and the run's `Watch`."""
    plan = treadle.plan(run_options)
    if run_options.parallel.dp > 1:
        join_fake_ranks(0, run_options.parallel.dp)
    watch = watched(run_options)
    peak = torch.cuda.max_memory_allocated()
    tokens = micro_batch_tokens_of(run_options)
    print(f"The plan has micro-batches of {plan.micro_batch_tokens} tokens, and the run of {tokens}.")
    assert plan.micro_batch_tokens == pytest.approx(tokens, rel=TOLERANCE)
    if tokens != plan.micro_batch_tokens:
        # Even a slightly different size can cut a batch into one more micro-batch, and so into smaller ones.
        plan = treadle.plan(replace(run_options, micro_batch_tokens=tokens))
    print(f"Planned {plan.peak_bytes / 1e9:.2f} GB; ", end="")
    print(f"allocated {peak / 1e9:.2f} GB. The error is {plan.peak_bytes / peak - 1:+.1%}.", flush=True)
    assert not runs.events(run_options.out, "retry")
    assert plan.peak_bytes == pytest.approx(peak, rel=TOLERANCE)
    return plan, watch


def micro_batch_tokens_of(run_options):
    return yaml.safe_load((run_options.out / "config.yaml").read_text())["micro_batch_tokens"]


def assert_run_is_as_planned(folder, kind, sizes, settings):
    begin_at_real_size()
    run_options = options(kind, folder, model=empty_model(folder / "model", sizes), steps=2, **settings)
    plan, _ = assert_peak_is_as_planned(run_options)
    assert plan.fits


TWO_MICRO_BATCHES = {"data_rows": chats(32, 1000), "batch_size": 16, "micro_batch_tokens": 8192}


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        pytest.param(SFT, QWEN_1_5B, TWO_MICRO_BATCHES, id="1.5B full"),
        pytest.param(
            SFT,
            QWEN_1_5B,
            TWO_MICRO_BATCHES | {"lora": LORA, "activation_checkpointing": True},
            id="1.5B lora, with checkpointing",
        ),
        pytest.param(
            GRPO,
            QWEN3_1_7B,
            {
                "data_rows": prompts(16, 300),
                "batch_size": 16,
                "lora": LORA,
                "rollout": {"group_size": 8, "max_new_tokens": 96},
            },
            marks=RTX_3090,
            id="Qwen3 1.7B lora grpo",
        ),
    ],
)
def test_the_plan_has_the_peak_of_a_calibration_run(tmp_path, kind, sizes, settings):
    assert_run_is_as_planned(tmp_path, kind, sizes, settings)


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        pytest.param(
            SFT,
            WHOLE_LLAMA_1B,
            {"data_rows": chats(64, 600), "batch_size": 64},
            marks=pytest.mark.card("rtx-3090", mib=40000),
            id="1B full",
        ),
        pytest.param(
            SFT,
            WHOLE_LLAMA_1B,
            {"data_rows": chats(4, 6000), "batch_size": 2, "lora": LORA, "compile": False, "micro_batch_tokens": 2048},
            marks=T4,
            id="1B lora, uncompiled float16, in chunks",
        ),
        pytest.param(
            SFT,
            WHOLE_LLAMA_1B,
            {"data_rows": chats(4, 3000), "batch_size": 2, "micro_batch_tokens": 6144},
            marks=pytest.mark.card("rtx-3090", mib=40000),
            id="1B full, in one micro-batch",
        ),
        pytest.param(DPO, LLAMA_8B, {"data_rows": pairs(16, 900), "batch_size": 16, "lora": LORA}, id="8B lora dpo"),
        pytest.param(
            SFT,
            LLAMA_8B,
            {"data_rows": chats(64, 4000), "batch_size": 64, "activation_checkpointing": True, "parallel": {"dp": 8}},
            id="8B full on 8 GPUs, with checkpointing",
        ),
        pytest.param(
            GRPO,
            WHOLE_LLAMA_1B,
            {
                "data_rows": prompts(8, 500),
                "batch_size": 8,
                "grpo": {"kl": 0.1},
                "rollout": {"group_size": 16, "max_new_tokens": 64},
                "micro_batch_tokens": 4096,
            },
            marks=pytest.mark.card("rtx-3090", mib=48000),
            id="1B full grpo, with a reference model",
        ),
        pytest.param(
            SFT,
            OLMOE_7B,
            {
                "data_rows": chats(8, 1000),
                "batch_size": 8,
                "micro_batch_tokens": 4096,
                "optim": {"name": "adamw8bit"},
            },
            id="OLMoE 7B full, with adamw8bit",
        ),
    ],
)
def test_the_plan_has_the_peak_of_a_held_out_run(tmp_path, kind, sizes, settings):
    assert_run_is_as_planned(tmp_path, kind, sizes, settings)


@pytest.mark.card("rtx-3090", mib=7400)  # what the driver and a desktop leave of 8 GB
def test_the_qlora_recipe_fits_8_gb_as_planned(tmp_path):
    """This run is held out too."""
    import bitsandbytes.functional

    def quantize_at_once(weight, blocksize, quant_type):
        codes = torch.empty(weight.numel() // 2, dtype=torch.uint8)
        return codes, SimpleNamespace(absmax=torch.empty(weight.numel() // blocksize))

    bitsandbytes.functional.quantize_4bit = quantize_at_once  # it takes minutes for 8B on one core
    begin_at_real_size()
    recipe = yaml.safe_load((RECIPES / "qlora-8gb.yaml").read_text())
    recipe["model"] = empty_model(tmp_path / "model", LLAMA_8B)
    longest = chats(8, recipe["data"]["max_length"])
    _, watch = assert_peak_is_as_planned(options(SFT, tmp_path, data_rows=longest, batch_size=2, **recipe))
    watch.expect(paths=TRAINING_PATHS, graphs=graphs(4))


class LargestMicroBatches(Callback):
    """Keeps each step's largest micro-batch, in tokens."""

    def on_start(self, trainer):
        self.tokens = [0]
        trainer.engine.models["policy"].register_forward_pre_hook(self.note)

    def note(self, module, inputs):
        self.tokens[-1] = max(self.tokens[-1], inputs[0].chunk.size)

    def after_step(self, state, result):
        self.tokens.append(0)


def refuse_to_compile_layers():
    real = compiler._compile

    def compile_only_attention(function):
        if function.__name__ != "attend":
            raise RuntimeError("there is no compiler")
        return real(function)

    compiler._compile = compile_only_attention


class CompilerFailsAfterOneStep(Callback):
    def after_step(self, state, result):
        if state.step == 1:
            refuse_to_compile_layers()


@RTX_3090
@pytest.mark.parametrize("given_up", ["never", "in the trial", "in step 2"])
def test_the_default_micro_batch_fits_and_is_sized_again_where_compiling_is_given_up(tmp_path, given_up):
    begin_at_real_size()
    largest = LargestMicroBatches()
    callbacks = [largest]
    if given_up == "in the trial":
        refuse_to_compile_layers()
    elif given_up == "in step 2":
        callbacks.append(CompilerFailsAfterOneStep())
    model = empty_model(tmp_path / "model", QWEN_1_5B)
    run_options = options(SFT, tmp_path, model=model, data_rows=chats(96, 1000), batch_size=24, lora=LORA, steps=3)
    watch = watched(run_options, *callbacks)
    assert ("torch.compile" in watch.fallbacks) == (given_up != "never")
    retried_steps = {event["step"] for event in runs.events(tmp_path / "run", "retry")}
    assert retried_steps <= ({1} if given_up == "in step 2" else set())
    assert (largest.tokens[2] < 0.9 * largest.tokens[0]) == (given_up == "in step 2")
    if given_up == "never":
        assert torch.cuda.max_memory_allocated() > 0.7 * torch.cuda.mem_get_info()[1]


@pytest.mark.card("h100", mib=1080)  # so small that even a toy model needs trials
def test_the_trials_are_repeatable_and_leave_no_trace_in_the_run(tmp_path):
    settings = {"steps": 2, "compile": False, "precision": "bfloat16", "lora": {"rank": 4, "dropout": 0.1}}
    measured = options(SFT, tmp_path, **settings)
    again = replace(measured, out=tmp_path / "again")
    with values():
        treadle.train(measured)
        treadle.train(again)
        tokens = micro_batch_tokens_of(measured)
        treadle.train(replace(measured, out=tmp_path / "given", micro_batch_tokens=tokens))
    assert 256 < tokens < 16384 and tokens != treadle.plan(measured).micro_batch_tokens
    assert micro_batch_tokens_of(again) == tokens
    runs.assert_same_run(measured.out, tmp_path / "given")


@pytest.mark.card("h100", count=2, mib=1040)
@pytest.mark.parametrize("layout", ["dp", "pp"])
def test_two_real_ranks_run_their_trials_together_and_end_with_the_numbers_of_one_cpu(tmp_path, layout):
    on_cuda = short(SFT, tmp_path, parallel={"dp": 1, layout: 2}, precision="float32")
    assert_like_the_cpus(launch(2, "cpu", 120, partial(on_a_rank, on_cuda)), on_cuda)
    tokens = micro_batch_tokens_of(on_cuda)
    assert tokens < 16384 and tokens != treadle.plan(on_cuda).micro_batch_tokens
