"""The error rate and the power of the verdict, in seeded simulations."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from st_hardneg.evaluation.best_weights import get_selection_tails
from st_hardneg.evaluation.change import MetricChange
from st_hardneg.evaluation.intervals import compute_paired_interval

TRIAL_COUNT = 500


def simulate_metrics(rng, difficulties, clusters, gain=0.0, noise=1.0):
    """Return the metrics of a model whose errors are mostly shared among the queries of a cluster."""
    errors = 0.9 * rng.normal(size=clusters.max() + 1)[clusters] + 0.44 * rng.normal(size=len(clusters))
    ranks = np.ceil(np.exp(difficulties + noise * errors - gain))
    return {
        "top1": 1.0 * (ranks == 1),
        "ndcg@10": (ranks <= 10) / np.log2(ranks + 1),
        "recall@100": 1.0 * (ranks <= 100),
    }


def simulate_change(rng, clusters, checkpoint_count=1, gain=0.0, noise=1.0):
    difficulties = rng.normal(0.5, 1.5, clusters.max() + 1)[clusters]
    before = simulate_metrics(rng, difficulties, clusters, noise=noise)
    checkpoints = [simulate_metrics(rng, difficulties, clusters, gain, noise) for _ in range(checkpoint_count)]
    best = max(reversed(checkpoints), key=lambda metrics: metrics["ndcg@10"].mean())
    return MetricChange(before, best, clusters, get_selection_tails(checkpoint_count - 1, best is checkpoints[-1]))


@pytest.mark.parametrize("checkpoint_count", [1, 3, 10])
@pytest.mark.parametrize(
    "cluster_sizes",
    [[1] * 3, [1] * 8, [1] * 50, [1] * 600, [20] * 3, [5] * 10, [5] * 60, [100, 40, 20, *[1] * 60]],
    ids=lambda sizes: f"{sum(sizes)} queries in {len(sizes)} clusters",
)
def test_equally_good_models_rarely_get_a_clear_verdict(cluster_sizes, checkpoint_count):
    rng, clusters = np.random.default_rng(0), np.repeat(np.arange(len(cluster_sizes)), cluster_sizes)
    verdicts = [simulate_change(rng, clusters, checkpoint_count).verdict for _ in range(TRIAL_COUNT)]
    assert verdicts.count("unclear") >= 0.95 * TRIAL_COUNT


@pytest.mark.parametrize(("gain", "verdict"), [(0.2, "better"), (-0.25, "worse")])
def test_change_of_four_points_on_300_queries_is_detected(gain, verdict):
    rng = np.random.default_rng(0)
    changes = [simulate_change(rng, np.arange(300), 3, gain, noise=0.6) for _ in range(100)]
    assert 0.03 < abs(np.mean([change.intervals["ndcg@10"].mean for change in changes])) < 0.05
    assert sum(change.verdict == verdict for change in changes) >= 80


def make_change(top1, ndcg, recall, query_count=200, **options):
    noise = np.resize([0.2, -0.2], query_count)
    after = {"top1": top1 + noise, "ndcg@10": ndcg + noise, "recall@100": np.full(query_count, recall)}
    return MetricChange(dict.fromkeys(after, np.zeros(query_count)), after, **options)


@pytest.mark.parametrize(
    ("change", "verdict", "reason"),
    [
        (make_change(0, -0.01, 0.3), "unclear", "nDCG@10 changed by -1.0"),
        (make_change(-0.08, 0, 0.025), "unclear", "nDCG@10 changed by"),
        (make_change(-0.08, 0.05, 0), "unclear", "top-1 clearly fell, by 8.0 points"),
        (make_change(-0.01, 0.05, -0.3), "better", "+5.0"),
        (make_change(0.1, -0.05, 0.3), "worse", "-5.0"),
        (make_change(0.5, 0.5, 0, query_count=4), "unclear", "Too few queries"),
        (make_change(0.5, 0.5, 0, clusters=np.zeros(200)), "unclear", "Too few queries"),
        (make_change(0.5, 0.5, 0, is_after_trained=True), "unclear", "was trained on these queries"),
        (make_change(-0.5, -0.5, 0, is_before_trained=True), "unclear", "was trained on these queries"),
        (make_change(-0.5, -0.5, 0, is_after_trained=True), "worse", "-50.0"),
    ],
)
def test_only_ndcg_decides(change, verdict, reason):
    assert change.verdict == verdict and reason in change.format_verdict("B", "A")


def test_interval_matches_a_naive_jackknife_and_the_paired_t_test():
    rng = np.random.default_rng(0)
    scores, baseline, clusters = rng.random(60), rng.random(60), rng.permutation(np.arange(60) % 10 + 10)
    expected = ttest_rel(scores, baseline).confidence_interval(0.97)
    assert compute_paired_interval(scores, baseline)[1:] == pytest.approx(tuple(expected))
    differences = scores - baseline
    deviations = [differences[clusters != label].mean() - differences.mean() for label in range(10, 20)]
    mean, low, _ = compute_paired_interval(scores, baseline, clusters, (0.025, 0.025))
    assert mean - low == pytest.approx(2.2622 * np.sqrt(9 / 10 * np.square(deviations).sum()), rel=1e-4)
