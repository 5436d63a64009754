# Full fine-tuning on 1,024 GPUs with 80 GB each. docs/reference/parallel.md has the estimates.
#   sbatch --nodes 128 recipes/slurm.sh sft --config recipes/llama-70b-1024.yaml --data.train chats.jsonl --out /shared/70b
model: meta-llama/Llama-3.1-70B-Instruct
batch_size: 2048
micro_batch_tokens: 8192
activation_checkpointing: true
parallel:
  dp: 128
  replicas: 8
data:
  max_length: 8192
optim:
  lr: 5.0e-6
  warmup_steps: 20
save:
  every_seconds: 3600
export:
  dtype: auto
