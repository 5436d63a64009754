"""Says what to type in treadle for a setting of Axolotl or Unsloth. trl_flags.py has those that they share with TRL.

docs/reference/from-axolotl-unsloth.md has the same as tables.
"""

from treadle.cli.trl_flags import BATCH_SIZE, KERNELS, LOSS_MASK, PACKING, RESUME, answers

_AXOLOTL_COUNTERPARTS = {
    "base_model": "--model",
    "revision_of_model": "--revision",
    "tokenizer_config": "--tokenizer",
    "lora_model_dir": "--model",
    "tokens": "--new_tokens",
    "datasets": "--data.train",
    "test_datasets": "--data.valid",
    "val_set_size": "--data.valid_share",
    "dataset_prepared_path": "--data.cache",
    "shuffle_merged_datasets": "--data.shuffle",
    "sequence_len": "--data.max_length",
    "chat_template_jinja": "--data.template",
    "default_system_message": "--data.system",
    "num_epochs": "--epochs",
    "optimizer": "--optim.name",
    "lr_scheduler": "--optim.schedule",
    "cosine_min_lr_ratio": "--optim.floor",
    "embedding_lr_scale": "--optim.lr_scale, as in {embed_tokens: 0.1}",
    "loraplus_lr_ratio": "--optim.lr_scale, as in {lora_B: 16}",
    "peft_use_dora": "--lora.variant dora",
    "peft_use_rslora": "--lora.variant rslora",
    "fix_untrained_tokens": "--lora.tokens, which is on by default",
    "eval_max_new_tokens": "--eval.max_new_tokens",
    "fsdp_config": "--parallel.dp",
    "context_parallel_size": "--parallel.cp",
    "sequence_parallel_degree": "--parallel.cp",
    "use_tensorboard": "--log.tensorboard",
    "wandb_project": "--wandb.project",
    "wandb_entity": "--wandb.entity",
    "wandb_name": "--wandb.name",
    "rl_beta": "--dpo.beta or --kto.beta",
    "orpo_alpha": "--dpo.beta",
    "simpo_gamma": "--dpo.margin",
    "kto_desirable_weight": "--kto.good_weight",
    "kto_undesirable_weight": "--kto.bad_weight",
}

_UNSLOTH_COUNTERPARTS = {
    "model_name": "--model",
    "r": "--lora.rank",
    "target_modules": "--lora.targets",
    "modules_to_save": "--lora.also_train",
    "use_gradient_checkpointing": "--activation_checkpointing",
    "random_state": "--seed",
    "add_new_tokens": "--new_tokens",
}

_CLASSES = "treadle reads the classes of the model and the tokenizer from their files."
_EMBEDDING_RATE = "Pass its ratio to the learning rate as --optim.lr_scale, as in {embed_tokens: 0.1}."
_SAMPLER = "treadle has its own fast sampler. To use vLLM, pass --rollout.backend vllm."

# This explains each setting that treadle has no need of, or counts in another way.
_EXPLANATIONS = {
    "model_type": _CLASSES,
    "tokenizer_type": _CLASSES,
    "adapter": "For LoRA, pass --lora.rank. For QLoRA, add --quantize nf4.",
    "lora_target_linear": "That is the default of --lora.targets.",
    "rl": "The command chooses the method, as in `treadle dpo` or `treadle grpo`. ORPO and SimPO are --dpo.loss.",
    "pretraining_dataset": "Pass it to `treadle pretrain` as --data.train, with --data.stream.",
    "chat_template": "The model's own template is used. --data.template takes another model's name, or a Jinja file.",
    "special_tokens": "No pad token is needed. --data.template brings a chat model's tokens, and --new_tokens others.",
    "micro_batch_size": BATCH_SIZE,
    "eval_batch_size": BATCH_SIZE,
    "sample_packing": PACKING,
    "eval_sample_packing": PACKING,
    "pad_to_sequence_len": PACKING,
    "group_by_length": PACKING,
    "train_on_inputs": LOSS_MASK,
    "train_on_responses_only": LOSS_MASK,
    "evals_per_epoch": "Pass its inverse as --eval.every_epochs, such as 0.25 for 4.",
    "saves_per_epoch": "Pass its inverse as --save.every_epochs, such as 0.25 for 4.",
    "unfrozen_parameters": "Name the other parameters, which do not train, in --optim.freeze.",
    "embedding_lr": _EMBEDDING_RATE,
    "embedding_learning_rate": _EMBEDDING_RATE,
    "auto_resume_from_checkpoints": RESUME,
    "flash_attention": KERNELS,
    "sdp_attention": KERNELS,
    "xformers_attention": KERNELS,
    "full_finetuning": "The whole model trains unless --lora.rank is given.",
    "fast_inference": _SAMPLER,
    "max_lora_rank": _SAMPLER,
}

ANSWERS = answers(_AXOLOTL_COUNTERPARTS | _UNSLOTH_COUNTERPARTS, _EXPLANATIONS)
