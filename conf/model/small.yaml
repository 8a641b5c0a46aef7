# @package _global_
# For one GPU and some hundreds of megabytes of text.
model:
  hidden_size: 512
  num_layers: 8
  num_heads: 8
  ffn_hidden_size: 1408
  norm: rmsnorm
  activation: swiglu
  bias: false
  suffix_head: auto  # wherever there is cross-attention
  cross_attention_layers: [2, 5]
  num_neighbors: 4
  encoder_num_layers: 1
  match_bias: true
  shifted_keys: true
  copy_init: true

data:
  sequence_length: 1024
  global_batch_size: 16

optimizer:
  lr: 1e-3
  warmup_steps: 200

trainer:
  max_steps: 20000
