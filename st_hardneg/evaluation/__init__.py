"""The evaluator, retrieval metrics and comparisons of models."""
