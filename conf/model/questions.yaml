# @package _global_
# What `--init MODEL` chooses for questions with answers: that model's architecture.
model: {}

data:
  sequence_length: null  # the model's own
  global_batch_size: 4
  micro_batch_size: 1  # as conversations differ in length, and padding is computed too

optimizer:
  lr: 2e-4
  weight_decay: 0.0
  warmup_steps: 10

checkpoint:
  every_n_steps: 50

trainer:
  max_steps: 100
