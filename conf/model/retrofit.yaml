# @package _global_
# What `retro retrofit` chooses: these layers are added to the model, and only they learn.
model:
  suffix_head: auto  # wherever there is cross-attention
  joint_gradient: true
  cross_attention_layers: [-1]  # the last
  cross_attention_gate: true
  num_neighbors: 10
  encoder_num_layers: 0
  match_bias: true
  shifted_keys: true
  copy_init: true
  copy_head: true
  neighbor_ranks: 10

data:
  sequence_length: null  # 512, or the model's own if that is shorter
  global_batch_size: 2

optimizer:
  lr: 3e-3
  base_lr: 0
  warmup_steps: 10

checkpoint:
  every_n_steps: 25

trainer:
  max_steps: 200
  val_check_interval: 100
  limit_val_batches: 8
