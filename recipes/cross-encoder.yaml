format_version: 1
description: >-
  An English cross-encoder vetoes each candidate that it rates above the positive. Slower to mine; use it where a
  cross-encoder knows the domain better than the model in training does. Its effect on a model's quality was not
  measured.
miner:
  cross_encoder: cross-encoder/ms-marco-MiniLM-L6-v2
