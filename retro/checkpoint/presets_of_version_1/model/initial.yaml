# @package _global_
# What `--init MODEL` chooses: that model's architecture, and a gentle rate.
model: {}

data:
  sequence_length: null  # the model's own
  global_batch_size: 8

optimizer:
  lr: 1e-4
  warmup_steps: 20

trainer:
  max_steps: 1000
  val_check_interval: 100
