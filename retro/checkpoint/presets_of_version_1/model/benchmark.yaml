# @package _global_
# The published architecture, at the shape on which benchmarks/ compares implementations.
# That shape includes the database's part: --vocab-size 8192 --chunk-size 64.
model:
  hidden_size: 256
  num_layers: 6
  num_heads: 4
  ffn_hidden_size: 1024
  rotary_size: 32
  cross_attention_layers: [2, 5]
  num_neighbors: 2
  encoder_num_layers: 2
  encoder_cross_attention_layers: [0]

data:
  sequence_length: 1024
  global_batch_size: 2

optimizer:
  lr: 1e-3
  warmup_steps: 10

trainer:
  max_steps: 50
