# GRPO on GSM8K, sized for one GPU of 40 GB or more. The settings are a starting point; see docs/reference/hardware.md.
#   treadle grpo --config recipes/gsm8k-gpu.yaml --data.train train.jsonl --data.valid test.jsonl --out runs/gsm8k-gpu
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  system: "Solve the problem step by step. End with: The answer is NUMBER."
reward: number
epochs: 1
batch_size: 32
rollout:
  group_size: 8
  max_new_tokens: 512
  mask_truncated: true
  correction_cap: 2 # in bfloat16, sampler and trainer differ a little
optim:
  lr: 1.0e-6
  schedule: constant
  warmup_steps: 10
eval:
  before_training: true
  every_steps: 25
save:
  best: eval/reward
export:
  dtype: auto
