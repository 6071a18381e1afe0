format_version: 1
description: >-
  For millions of documents. Refreshes only when the negatives have gone stale, encodes a quarter of the texts at each
  refresh, and trains large batches in little memory. Its effect on quality was not measured.
miner:
  batch_size: 128
loss:
  mini_batch_size: 32
refresh:
  every: auto
  reencode: 0.25
training:
  per_device_train_batch_size: 256
