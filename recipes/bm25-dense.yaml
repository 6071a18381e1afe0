format_version: 1
description: >-
  Fuses the model's ranking with BM25's, so that the negatives include documents that share the query's words but not
  its meaning. Measured gain in nDCG@10 over in-batch negatives: +3.3 on clinc150, which has many false negatives, and
  +4.3 on medquad, which has few. Queries of codes and rare words were not measured.
miner:
  proposers: [model, bm25]
