# @package _global_
# The RETRO paper's 425M model, with rotary positions. The paper's chunks have 64 tokens.
model:
  hidden_size: 1536
  num_layers: 12
  num_heads: 12
  head_size: 128
  norm: rmsnorm
  cross_attention_layers: [5, 8, 11]
  num_neighbors: 2
  encoder_num_layers: 2
  encoder_hidden_size: 896
  encoder_num_heads: 14

data:
  micro_batch_size: 4
