# docs/configuration.md describes every key. A model preset may set keys of any group.
defaults:
  - _self_
  - model: tiny
  - logger: csv

db: null
out: null
init: null
seed: 0
minutes: null
compile: auto
apex_norms: false

data:
  blend: null
  sequence_length: 2048
  global_batch_size: 256
  micro_batch_size: null
  neighbor_dropout: 0.0
  num_workers: null

optimizer:
  lr: 2e-4
  base_lr: null
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1
  warmup_steps: 750
  decay: linear
  final_lr_ratio: 0.02
  apex: false

parallel:
  tensor: 1
  pipeline: 1
  context: 1
  sequence: false
  shard_weights: false
  interleave: 1
  stage_layers: null

checkpoint:
  every_n_steps: 250
  keep: 2
  background: true

trainer:
  accelerator: auto
  # One, unless torchrun has started more.
  devices: ${oc.decode:${oc.env:LOCAL_WORLD_SIZE,'1'}}
  num_nodes: ${oc.decode:${oc.env:GROUP_WORLD_SIZE,'1'}}
  precision: auto
  max_steps: 100000
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  val_check_interval: 250
  check_val_every_n_epoch: null
  limit_val_batches: 16
  num_sanity_val_steps: 0
  enable_model_summary: false
