format_version: 1
description: >-
  For data in which every positive is labeled. Takes the hardest documents that are not positives, and suspects none of
  them. Measured gain in nDCG@10 over in-batch negatives: -1.9 on clinc150, which has many false negatives, and +5.7 on
  medquad, which has few.
miner:
  mine_from: pairs
  rank_window: [0, 30]
  sampling: top
loss:
  alpha: null
  suspect_weight: 0.0
