# @package _global_
# Learns to use its neighbours in a few minutes on two CPU cores.
model:
  hidden_size: 128
  num_layers: 3
  num_heads: 4
  bias: false
  init_std: 0.05
  key_offset: true
  suffix_head: auto  # wherever there is cross-attention
  cross_attention_layers: [-1]
  num_neighbors: 10
  encoder_num_layers: 0
  match_attention: true
  copy_init: true

data:
  sequence_length: 128
  global_batch_size: 8
  neighbor_dropout: 0.1

optimizer:
  lr: 6e-3
  beta2: 0.99
  warmup_steps: 200

trainer:
  max_steps: 1000
  val_check_interval: 100
