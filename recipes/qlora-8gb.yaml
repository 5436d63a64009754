# QLoRA of an 8B model on one GPU with 8 GB. docs/reference/small-machines.md goes on from here to llama.cpp.
#   treadle sft --config recipes/qlora-8gb.yaml --data.train chats.jsonl --out runs/qlora
model: meta-llama/Llama-3.1-8B-Instruct
quantize: nf4
lora:
  rank: 8
micro_batch_tokens: 512
activation_checkpointing: true
data:
  max_length: 2048
export:
  dtype: auto
