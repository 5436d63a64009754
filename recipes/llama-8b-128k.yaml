# Full fine-tuning at 128,000 tokens, on 8 GPUs with 80 GB each. docs/reference/parallel.md has the estimates.
#   treadle sft --config recipes/llama-8b-128k.yaml --data.train books.jsonl --out runs/long
model: meta-llama/Llama-3.1-8B-Instruct
batch_size: 8
micro_batch_tokens: 128000
activation_checkpointing: true
parallel:
  dp: 1
  cp: 8
data:
  max_length: 128000
optim:
  lr: 1.0e-5
  warmup_steps: 20
export:
  dtype: auto
