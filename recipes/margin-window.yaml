format_version: 1
description: >-
  A fixed rule. Another model mines once from ranks 10 to 60, whatever scores above 95% of the positive is dropped, and
  the temperature is 0.02. Change the proposer to a model that suits your language and domain. Measured only with a
  linear head on banking77, which has many false negatives: nDCG@10 was 1 point below that of in-batch negatives.
miner:
  rank_window: [10, 60]
  alpha: 0.95
  proposers:
    - model: intfloat/e5-small-v2
      query_prompt: "query: "
      corpus_prompt: "passage: "
loss:
  alpha: 0.95
  scale: 50.0
refresh: null
