"""docs/reference/from-trl.md lists every default that differs from that of the installed TRL, with both values."""

import re
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

import treadle
from treadle.cli.trl_flags import ANSWERS
from treadle.run.inputs import task_class

trl = pytest.importorskip("trl")

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "from-trl.md").read_text()
TABLE = PAGE.partition("## Defaults that differ")[2].partition("\n## ")[0]
ROWS = [line.strip("| ").split(" | ") for line in TABLE.splitlines() if line.startswith("| `")]
TASKS = {
    "SFTConfig": treadle.SFT(model="m"),
    "DPOConfig": treadle.DPO(model="m"),
    "KTOConfig": treadle.KTO(model="m"),
    "RewardConfig": treadle.RewardModel(model="m"),
    "GRPOConfig": treadle.GRPO(model="m"),
    "DistillationConfig": treadle.Distill(model="m", distill=treadle.DistillOptions(teacher="t", on_policy=True)),
}
# These have no default to compare: they name an input or a place, or turn on something that is off in both.
UNSET_IN_BOTH = """model_name_or_path model_revision output_dir max_steps fp16 use_cpu chat_template_path use_peft
chat_template_kwargs eval_steps eval_strategy metric_for_best_model fsdp deepspeed load_best_model_at_end report_to
run_name reward_weights steps_per_generation load_in_4bit load_in_8bit vllm_server_base_url use_vllm attn_implementation
lora_r use_liger_kernel completion_only_loss teacher_model_name_or_path lora_modules_to_save use_dora use_rslora"""
# TRL's trainers set these by default, but they act only with a setting that is off, or change no result.
DORMANT = r"""(vllm_(?!importance|mode$|server_timeout)|sapo_|vespo_|entropy_|ref_model_|f_|discopop_|ds3_
|log_multimodal|pad_to_multiple_of|packing_strategy|bnb_|lora_task_type)"""


def our_defaults(options):
    """Return the task's defaults under TRL's names, as TRL would write them."""
    optim = options.optim
    ours = {
        "num_train_epochs": options.epochs or 1,
        "learning_rate": task_class(options).default_lr,
        "lr_scheduler_type": optim.schedule,
        "optim": {"adamw": "adamw_torch_fused"}[optim.name],
        "warmup_steps": optim.warmup_steps,
        "weight_decay": optim.weight_decay,
        "max_grad_norm": optim.clip_norm,
        "adam_beta1": optim.betas[0],
        "adam_beta2": optim.betas[1],
        "adam_epsilon": optim.eps,
        "seed": options.seed,
        "per_device_train_batch_size": f"{options.batch_size} over all devices",
        "per_device_eval_batch_size": options.batch_size,
        "gradient_accumulation_steps": 1,
        "dtype": options.export.dtype,
        "bf16": options.precision,
        "gradient_checkpointing": options.activation_checkpointing,
        "torch_compile": options.compile,
        "full_determinism": options.deterministic,
        "router_aux_loss_coef": options.aux_loss_weight or "0",
        "dataset_text_field": options.data.text_field or "text",
        "max_length": options.data.max_length,
        "truncation_mode": "keep_start",
        "train_sampling_strategy": "random" if options.data.shuffle else "sequential",
        "disable_dropout": not task_class(options).dropout,
        "lora_alpha": options.lora.alpha,
        "lora_dropout": options.lora.dropout,
        "lora_target_modules": options.lora.targets,
        "eval_on_start": options.eval.before_training,
        "save_strategy": "steps",
        "save_steps": options.save.every_steps,
        "save_total_limit": options.save.keep,
        "logging_strategy": "steps",
        "logging_steps": 1,
        **dict.fromkeys(["packing", "padding_free", "assistant_only_loss", "resume_from_checkpoint"], True),
    }
    if options.task == "sft":
        ours["loss_type"] = "nll"
    if options.task == "dpo":
        ours |= {"beta": options.dpo.beta, "loss_type": [options.dpo.loss]}
    if options.task == "kto":
        kto = options.kto
        ours |= {"beta": kto.beta, "desirable_weight": kto.good_weight, "undesirable_weight": kto.bad_weight}
        ours["loss_type"] = "kto"
    if options.task == "distill":
        ours["beta"] = {"reverse": 1.0}[options.distill.divergence or "reverse"]
    if options.trains_on_rollouts:
        ours |= rollout_defaults(options.rollout) | {"shuffle_dataset": options.data.shuffle}
    if options.task == "grpo":
        ours |= grpo_defaults(options.grpo)
    return ours


def rollout_defaults(rollout):
    return {
        "num_generations": rollout.group_size,
        "max_completion_length": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "top_p": rollout.top_p,
        "repetition_penalty": 1.0,
        "num_iterations": rollout.passes,
        "mask_truncated_completions": rollout.mask_truncated,
        "max_tool_calling_iterations": rollout.max_turns - 1,
        "vllm_mode": "server",
        "vllm_server_timeout": rollout.server_timeout,
        "vllm_importance_sampling_correction": rollout.correction_cap is not None,
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_max": rollout.correction_cap,
        "log_completions": True,
    }


def grpo_defaults(grpo):
    return {
        "beta": grpo.kl,
        "epsilon": grpo.clip,
        "epsilon_high": grpo.clip_high,
        "entropy_coef": grpo.entropy,
        "scale_rewards": "group" if grpo.scale_advantages else "none",
        "loss_type": {"tokens": "dapo"}[grpo.average or "tokens"],
        "importance_sampling_level": grpo.ratio,
        "multi_objective_aggregation": "sum_then_normalize",
        "top_entropy_quantile": 1.0,
        "use_bias_correction_kl": False,
    }


def declared_defaults(config_class):
    defaults = {}
    for field in fields(config_class):
        defaults[field.name] = field.default if field.default_factory is MISSING else field.default_factory()
    return defaults


@pytest.fixture(scope="module")
def their_defaults():
    """Return the defaults of each of TRL's config classes, with those of its command line's `ModelConfig`."""
    with pytest.MonkeyPatch.context() as patch:  # This would look for devices, and set accelerate's global state.
        patch.setattr("transformers.TrainingArguments.__post_init__", lambda self: None)
        made = trl.SFTConfig()
    checkpointing = made.gradient_checkpointing or made.activation_checkpointing
    shared = declared_defaults(trl.ModelConfig) | {"bf16": made.bf16, "gradient_checkpointing": checkpointing}
    return {name: declared_defaults(getattr(trl, name)) | shared for name in TASKS}


def numbers_in(cell):
    return {float(number) for number in re.findall(r"\d+(?:\.\d+)?(?:e-\d+)?", cell)}


def test_the_page_lists_the_defaults_that_differ_and_no_others(their_defaults):
    differing = set()
    for name, options in TASKS.items():
        theirs = their_defaults[name]
        for setting, ours in our_defaults(options).items():
            if setting not in theirs or theirs[setting] == ours:
                continue
            differing.add(setting)
            rows = [row for row in ROWS if f"`{setting}`" in row[0]]
            for column, value in ((1, theirs[setting]), (2, ours)):
                if type(value) in (int, float) and setting != "logging_steps":
                    assert any(value in numbers_in(row[column]) for row in rows), (name, setting, value)
    assert differing == set(re.findall(r"`(\w+)`", " ".join(row[0] for row in ROWS)))


@pytest.mark.parametrize("name", TASKS)
def test_every_default_that_matters_is_compared(their_defaults, name):
    """Those are the settings that treadle has an answer for, and those that TRL's trainer turns on by itself."""
    from transformers import TrainingArguments

    theirs = their_defaults[name]
    inherited = declared_defaults(TrainingArguments)
    turned_on = {setting for setting, value in theirs.items() if value and value != inherited.get(setting)}
    matter = {setting for setting in turned_on if not re.match(DORMANT, setting, re.VERBOSE)}
    matter |= theirs.keys() & ANSWERS.keys()
    assert matter - our_defaults(TASKS[name]).keys() - set(UNSET_IN_BOTH.split()) == set()
