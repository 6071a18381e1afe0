"""Confidence intervals for the difference between two systems."""

from collections import namedtuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import t as student_t

# The probability beyond each bound. It is below 2.5% so that the coverage stays above 95% for skewed and discrete
# differences, and after the choice of a checkpoint.
TAIL_PROBABILITY = 0.015
DEFAULT_TAILS = (TAIL_PROBABILITY, TAIL_PROBABILITY)
MIN_SAMPLE_SIZE = 6  # five differences have the same sign by chance in 6% of all samples

Interval = namedtuple("Interval", ["mean", "low", "high"])


def compute_paired_interval(
    scores: ArrayLike,
    baseline_scores: ArrayLike,
    clusters: ArrayLike | None = None,
    tails: tuple[float, float] = DEFAULT_TAILS,
) -> Interval:
    """Return the mean of `scores - baseline_scores` and its t interval, which is infinite if the sample is too small.

    Args:
        scores, baseline_scores: One value per query.
        clusters: A label per query. Queries with equal labels may be correlated, so the standard error is that of a
            jackknife which leaves out one cluster at a time. Default: independent queries.
        tails: The probabilities below the lower bound and above the upper bound.
    """
    scores, baseline = np.asarray(scores, float), np.asarray(baseline_scores, float)
    if scores.shape != baseline.shape or scores.ndim != 1 or not len(scores):
        raise ValueError(f"The scores have shapes {scores.shape} and {baseline.shape}. Pass one score per query each.")
    differences = (scores - baseline).round(12)  # a rounding error has no variance, and would be significant
    mean, query_count = float(differences.mean()), len(differences)
    cluster_ids = np.arange(query_count) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    sizes = np.bincount(cluster_ids)
    if query_count < MIN_SAMPLE_SIZE or len(sizes) < 2:
        return Interval(mean, -np.inf, np.inf)
    deviations = np.bincount(cluster_ids, differences - mean) / (query_count - sizes)  # of each leave-one-out mean
    standard_error = float(np.sqrt((deviations**2).sum() * (1 - 1 / len(sizes))))
    if len(sizes) < MIN_SAMPLE_SIZE and standard_error < 1e-9:  # a few discrete values are often equal by chance
        return Interval(mean, -np.inf, np.inf)
    effective_count = query_count**2 / (sizes**2).sum()  # Kish's: a few large clusters determine the variance
    lower_margin, upper_margin = (standard_error * student_t.isf(tails, max(1, effective_count - 1))).tolist()
    return Interval(mean, mean - lower_margin, mean + upper_margin)
