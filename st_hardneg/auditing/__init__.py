"""The audit of a dataset's false negatives, and its HTML page."""
