"""Judges veto candidates that may be false negatives. The `Judge` contract is in `base`."""
