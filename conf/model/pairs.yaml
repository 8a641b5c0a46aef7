# @package _global_
# What `--data` with prompts and completions chooses: `tiny`, made to look answers up.
defaults:
  - tiny
  - _self_

model:
  match_attention: false  # which only continues text
  suffix_head: false  # likewise
  key_offset: false
  match_bias: true
  shifted_keys: true
  copy_head: true
  neighbor_ranks: 10

data:
  neighbor_dropout: 0.0  # or some answers would lack their passages
