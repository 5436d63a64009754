# A byte-level model of 0.9M parameters from scratch, in about a minute on two cores:
#   treadle pretrain --config recipes/shakespeare.yaml --data.train input.txt --out runs/play
from_scratch: true
tokenizer: bytes
model:
  model_type: qwen3
  hidden_size: 128
  intermediate_size: 352
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 4
  head_dim: 32
  max_position_embeddings: 512
data:
  max_length: 64
  valid_share: 0.1
batch_size: 8
steps: 375 # 192,000 training tokens
optim:
  name: muon
  lr: 0.006
  schedule: wsd
  warmup_steps: 10
  wsd_share: 0.7
  betas: [0.9, 0.95]
