format_version: 1
description: ''
miner:
  num_negatives: 4
  rank_window:
  - 10
  - 60
  alpha: null
  sampling: random
  seed: 0
  proposers:
  - model
  guide: null
  cross_encoder: null
  veto_overlap: true
  near_duplicates: null
  group_column: null
  match_column: null
  engine: auto
  batch_size: 32
loss:
  alpha: auto
  in_batch: true
  debias: null
  beta: 0.0
  suspect_weight: 0.4
  scale: 50.0
  directions:
  - query_to_doc
  partition_mode: joint
  hardness_mode: null
  hardness_strength: 0.0
  gather_across_devices: false
  mini_batch_size: null
refresh:
  every: 100
  start: 0
  existing: keep
  min_overlap: 0.8
  reencode: 1.0
  asynchronous: false
training:
  num_train_epochs: 1.0
  max_steps: null
  per_device_train_batch_size: 64
  gradient_accumulation_steps: 1
  learning_rate: 2.0e-05
  warmup_steps: 0.1
  lr_scheduler_type: linear
  weight_decay: 0.0
  max_grad_norm: 1.0
  batch_sampler: batch_sampler
  bf16: false
  fp16: false
  seed: 42
results: {}
