"""Estimators of each query's false negatives. The `SuspectEstimator` contract is in `base`."""
