format_version: 1
description: For millions of documents. Refreshes only when the negatives have gone
  stale, encodes a quarter of the texts at each refresh, and trains large batches
  in little memory.
miner:
  num_negatives: 4
  rank_window: auto
  alpha: null
  sampling: random
  seed: 0
  proposers:
  - model
  - bm25
  guide: some/guide
  cross_encoder: null
  veto_overlap: true
  near_duplicates: null
  group_column: null
  match_column: null
  engine: auto
  batch_size: 128
loss:
  alpha: auto
  in_batch: true
  debias: null
  beta: 0.0
  suspect_weight: 0.4
  scale: 20.0
  directions:
  - query_to_doc
  partition_mode: joint
  hardness_mode: null
  hardness_strength: 0.0
  gather_across_devices: false
  mini_batch_size: 32
refresh:
  every: auto
  start: 0
  existing: keep
  min_overlap: 0.8
  reencode: 0.25
  asynchronous: false
training:
  num_train_epochs: 1.0
  max_steps: null
  per_device_train_batch_size: 256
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
