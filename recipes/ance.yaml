format_version: 1
description: >-
  ANCE. The model in training mines from its own top 200, and refreshes in the background when its negatives have gone
  stale. No rank is skipped, so it suits data with few unlabeled positives. Measured gain in nDCG@10 over in-batch
  negatives: +1.4 on clinc150, which has many false negatives, and +2.0 on medquad, which has few.
miner:
  rank_window: [0, 200]
loss:
  alpha: null
refresh:
  every: auto
  asynchronous: true
