# @package _global_
# What `--data` with prompts and completions chooses: `tiny`, made to look answers up.
defaults:
  - tiny
  - _self_

model:
  match_attention: false  # which only continues text
  # These two give way to a user's model.match_attention=true.
  match_bias: ${not:${model.match_attention}}
  shifted_keys: ${not:${model.match_attention}}

data:
  neighbor_dropout: 0.0  # or some answers would lack their passages
