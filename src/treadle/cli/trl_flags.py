"""Says what to type in treadle for a setting of TRL or transformers. docs/reference/from-trl.md has the full table."""

# This gives treadle's flag for each setting that has a counterpart.
_COUNTERPARTS = {
    "model_name_or_path": "--model",
    "model_revision": "--revision",
    "output_dir": "--out",
    "max_steps": "--steps",
    "num_train_epochs": "--epochs",
    "bf16": "--precision",
    "fp16": "--precision",
    "dtype": "--precision",
    "torch_dtype": "--precision",
    "use_cpu": "--device",
    "full_determinism": "--deterministic",
    "torch_compile": "--compile",
    "gradient_checkpointing": "--activation_checkpointing",
    "router_aux_loss_coef": "--aux_loss_weight",
    "dataset_name": "--data.train",
    "train_dataset": "--data.train",
    "eval_dataset": "--data.valid",
    "dataset_text_field": "--data.text_field",
    "resize_token_embeddings": "--new_tokens",
    "max_length": "--data.max_length",
    "max_seq_length": "--data.max_length",
    "chat_template_path": "--data.template",
    "chat_template_kwargs": "--data.template_kwargs",
    "optim": "--optim.name",
    "learning_rate": "--optim.lr",
    "lr_scheduler_type": "--optim.schedule",
    "warmup_steps": "--optim.warmup_steps",
    "warmup_ratio": "--optim.warmup_steps, which takes a number below 1 as a share of the run",
    "weight_decay": "--optim.weight_decay",
    "max_grad_norm": "--optim.clip_norm",
    "adam_beta1": "--optim.betas",
    "adam_beta2": "--optim.betas",
    "adam_epsilon": "--optim.eps",
    "use_peft": "--lora.rank",
    "lora_r": "--lora.rank",
    "lora_alpha": "--lora.alpha",
    "lora_dropout": "--lora.dropout",
    "lora_target_modules": "--lora.targets",
    "lora_modules_to_save": "--lora.also_train",
    "use_dora": "--lora.variant dora",
    "use_rslora": "--lora.variant rslora",
    "eval_steps": "--eval.every_steps",
    "eval_strategy": "--eval.every_steps or --eval.every_epochs",
    "eval_on_start": "--eval.before_training",
    "save_steps": "--save.every_steps",
    "save_strategy": "--save.every_steps or --save.every_epochs",
    "save_total_limit": "--save.keep",
    "metric_for_best_model": "--save.best",
    "fsdp": "--parallel.dp",
    "deepspeed": "--parallel.dp",
    "early_stopping_patience": "--eval.patience",
    "load_best_model_at_end": "--export.best",
    "report_to": "--wandb.project",
    "run_name": "--wandb.name",
    "beta": "--dpo.beta or --kto.beta or --grpo.kl or --ppo.kl",
    "kl_coef": "--dpo.beta or --grpo.kl or --ppo.kl",
    "desirable_weight": "--kto.good_weight",
    "undesirable_weight": "--kto.bad_weight",
    "teacher_model_name_or_path": "--distill.teacher",
    "entropy_coef": "--grpo.entropy",
    "ref_model": "--dpo.reference",
    "reward_funcs": "--reward",
    "reward_weights": "--reward",
    "num_generations": "--rollout.group_size",
    "max_completion_length": "--rollout.max_new_tokens",
    "steps_per_generation": "--rollout.steps_per_episode",
    "environment_factory": "--rollout.environment",
    "load_in_4bit": "--quantize",
    "load_in_8bit": "--quantize",
    "vllm_importance_sampling_clip_max": "--rollout.correction_cap",
    "vllm_server_base_url": "--rollout.url",
    "num_iterations": "--rollout.passes",
    "mask_truncated_completions": "--rollout.mask_truncated",
    "use_vllm": "--rollout.backend",
    "epsilon": "--grpo.clip",
    "epsilon_high": "--grpo.clip_high",
    "scale_rewards": "--grpo.scale_advantages",
    "loss_type": "--grpo.average",
    "importance_sampling_level": "--grpo.ratio",
}

BATCH_SIZE = (
    "--batch_size is the whole step's, over all devices, and treadle splits it by itself. "
    "To use less memory, lower --micro_batch_tokens."
)
PACKING = "Samples are always packed. --batch_size counts examples."
LOSS_MASK = "Only the replies are trained on, without a flag."
RESUME = "The same command with the same --out resumes the run."
_LOGGING = "Every step is logged."
KERNELS = "treadle chooses its own attention and loss kernels."

# This explains each setting that treadle has no need of, or counts in another way.
_EXPLANATIONS = {
    "per_device_train_batch_size": BATCH_SIZE,
    "per_device_eval_batch_size": BATCH_SIZE,
    "gradient_accumulation_steps": BATCH_SIZE,
    "packing": PACKING,
    "padding_free": PACKING,
    "assistant_only_loss": LOSS_MASK,
    "completion_only_loss": LOSS_MASK,
    "resume_from_checkpoint": RESUME,
    "log_completions": "Rollouts are always kept, in the run's rollouts/.",
    "max_tool_calling_iterations": "Pass --rollout.max_turns with one more, as it counts the first reply too.",
    "logging_steps": _LOGGING,
    "logging_strategy": _LOGGING,
    "attn_implementation": KERNELS,
    "use_liger_kernel": KERNELS,
}


def answers(counterparts: dict[str, str], explanations: dict[str, str]) -> dict[str, str]:
    """Return the sentence that the user gets on typing each of these settings."""
    sentences = {setting: f"In treadle, that is {flag}." for setting, flag in counterparts.items()}
    return sentences | explanations


ANSWERS = answers(_COUNTERPARTS, _EXPLANATIONS)
