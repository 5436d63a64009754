"""Says what to type in treadle for a setting of TRL or transformers. docs/from-trl.md has the same table, in full."""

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
    "max_length": "--data.max_length",
    "max_seq_length": "--data.max_length",
    "chat_template_path": "--data.template",
    "chat_template_kwargs": "--data.template_kwargs",
    "optim": "--optim.name",
    "learning_rate": "--optim.lr",
    "lr_scheduler_type": "--optim.schedule",
    "warmup_steps": "--optim.warmup_steps",
    "warmup_ratio": "--optim.warmup_steps",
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
    "eval_steps": "--eval.every_steps",
    "eval_strategy": "--eval.every_steps",
    "eval_on_start": "--eval.before_training",
    "save_steps": "--save.every_steps",
    "save_strategy": "--save.every_steps",
    "save_total_limit": "--save.keep",
    "metric_for_best_model": "--save.best",
    "fsdp": "--parallel.dp",
    "deepspeed": "--parallel.dp",
    "early_stopping_patience": "--eval.patience",
    "load_best_model_at_end": "--export.best",
    "report_to": "--wandb.project",
    "run_name": "--wandb.name",
    "beta": "--dpo.beta or --grpo.kl or --ppo.kl",
    "kl_coef": "--dpo.beta or --grpo.kl or --ppo.kl",
    "ref_model": "--dpo.reference",
    "reward_funcs": "--reward",
    "reward_weights": "--reward",
    "num_generations": "--rollout.group_size",
    "max_completion_length": "--rollout.max_new_tokens",
    "steps_per_generation": "--rollout.steps_per_episode",
    "max_tool_calling_iterations": "--rollout.max_turns",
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

_BATCH_SIZE = (
    "--batch_size is the whole step's, over all devices, and treadle splits it by itself. "
    "To use less memory, lower --micro_batch_tokens."
)
_PACKING = "Samples are always packed. --batch_size counts examples."
_LOSS_MASK = "Only the replies are trained on, without a flag."
_LOGGING = "Every step is logged."
_KERNELS = "treadle chooses its own attention and loss kernels."

# This explains each setting that treadle has no need of.
_EXPLANATIONS = {
    "per_device_train_batch_size": _BATCH_SIZE,
    "per_device_eval_batch_size": _BATCH_SIZE,
    "gradient_accumulation_steps": _BATCH_SIZE,
    "packing": _PACKING,
    "padding_free": _PACKING,
    "assistant_only_loss": _LOSS_MASK,
    "completion_only_loss": _LOSS_MASK,
    "resume_from_checkpoint": "The same command with the same --out resumes the run.",
    "log_completions": "Rollouts are always kept, in the run's rollouts/.",
    "logging_steps": _LOGGING,
    "logging_strategy": _LOGGING,
    "attn_implementation": _KERNELS,
    "use_liger_kernel": _KERNELS,
}

# This is the sentence that the user gets on typing one of those settings.
ANSWERS = {setting: f"In treadle, that is {flag}." for setting, flag in _COUNTERPARTS.items()} | _EXPLANATIONS
