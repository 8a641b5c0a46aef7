# @package _global_
# The RETRO paper's 7.5B model, with rotary positions. The paper's chunks have 64 tokens.
model:
  hidden_size: 4096
  num_layers: 32
  num_heads: 32
  head_size: 128
  norm: rmsnorm
  cross_attention_layers: [8, 11, 14, 17, 20, 23, 26, 29]
  num_neighbors: 2
  encoder_num_layers: 2
  encoder_hidden_size: 896
  encoder_num_heads: 14

data:
  micro_batch_size: 1
