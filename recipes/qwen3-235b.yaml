# Full fine-tuning of a mixture of experts, on 128 GPUs with 80 GB each. docs/reference/parallel.md has the estimates.
#   sbatch --nodes 16 recipes/slurm.sh sft --config recipes/qwen3-235b.yaml --data.train chats.jsonl --out /shared/235b
model: Qwen/Qwen3-235B-A22B
batch_size: 1024
micro_batch_tokens: 4096
activation_checkpointing: true
parallel:
  dp: 128
  ep: 32
data:
  max_length: 4096
optim:
  lr: 5.0e-6
  warmup_steps: 20
save:
  every_seconds: 3600
export:
  dtype: auto
