db: db
logger: {}
model:
  vocab_size: 300
  pad_id: 0
  eos_id: 1
  eos_separates_documents: true
  sequence_length: 32
  hidden_size: 8
  num_layers: 2
  num_heads: 2
  num_kv_heads: null
  head_size: null
  ffn_hidden_size: 8
  norm: layernorm
  norm_epsilon: 1.0e-05
  activation: gelu
  bias: true
  output_bias: false
  rotary_size: null
  rotary_base: 10000.0
  cross_attention_layers:
  - 1
  chunk_size: 8
  num_neighbors: 4
  encoder_num_layers: 1
  encoder_cross_attention_layers: null
  encoder_hidden_size: null
  encoder_num_heads: null
  encoder_ffn_hidden_size: null
  match_bias: true
  shifted_keys: true
  copy_init: true
  copy_head: true
  align_continuation: true
  cross_attention_bias_everywhere: false
  dropout: 0.0
  init_std: 0.05
  activation_checkpointing: false
data:
  sequence_length: 32
  micro_batch_size: null
  global_batch_size: 4
optimizer:
  lr: 0.003
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.1
  warmup_steps: 2
  decay: linear
  final_lr_ratio: 0.02
parallel:
  tensor: 1
  pipeline: 1
  context: 1
  sequence: false
checkpoint:
  every_n_steps: 2
  keep: 2
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32
  max_steps: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  val_check_interval: 100
  check_val_every_n_epoch: null
  limit_val_batches: 2
  num_sanity_val_steps: 0
  enable_model_summary: false
seed: 0
compile: false
