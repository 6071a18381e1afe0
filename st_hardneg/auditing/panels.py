"""The data of the audit's panels, precomputed for every slider position. The page only draws it."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from st_hardneg.auditing.sample import QuerySample
from st_hardneg.corpus.keys import sample_indices
from st_hardneg.evaluation.metrics import summarize_gaps
from st_hardneg.losses.estimators import debias_log_mean

Panel = dict[str, Any]

TEMPERATURES = [0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0]
DEBIAS_TEMPERATURES = [0.02, 0.05, 0.1, 0.2]
PRIORS = [round(step * 10.0**power, 6) for power in range(-5, 0) for step in (1, 1.5, 2, 3, 5, 7)][:-1]
IN_BATCH_NEGATIVE_COUNT = 63  # the other rows of a batch of 64
CORPUS_SAMPLE_SIZE = 4096  # random documents that represent the corpus


def build_gradient_panel(sample: QuerySample, mined_ids: np.ndarray) -> Panel:
    """Return the softmax weights of `mined_ids` [queries, k] and of the raw top k, against in-batch negatives."""
    positives = sample.labels.row_positives
    rows = np.random.default_rng(0).integers(len(positives), size=(len(sample.queries), IN_BATCH_NEGATIVE_COUNT))
    in_batch_cosines = sample.compute_cosines(sample.mask_labeled(positives[rows])).sort(1, descending=True).values
    raw_ids = sample.nearest_ids[:, : mined_ids.shape[1]]

    def compute_weights(negative_ids: np.ndarray) -> Tensor:  # [temperatures, queries, k + in-batch negatives]
        cosines = torch.cat([sample.compute_cosines(negative_ids), in_batch_cosines], 1)
        return (cosines / torch.tensor(TEMPERATURES)[:, None, None]).softmax(2).nan_to_num()

    raw_weights, count = compute_weights(raw_ids), raw_ids.shape[1]
    is_suspect = torch.from_numpy(sample.is_member(sample.suspects, raw_ids))
    return {
        "temperatures": TEMPERATURES,
        "count": count,
        "count_fraction": count / (count + IN_BATCH_NEGATIVE_COUNT),
        "raw": raw_weights[..., :count].sum(2).mean(1).tolist(),
        "suspects": (raw_weights[..., :count] * is_suspect).sum(2).mean(1).tolist(),
        "denoised": compute_weights(mined_ids)[..., : mined_ids.shape[1]].sum(2).mean(1).tolist(),
        "weights": raw_weights.mean(1)[:, : count + 20].tolist(),
    }


def build_depth_panel(sample: QuerySample, mined_ids: np.ndarray) -> Panel:
    """Return the false-negative rate at each depth and in `mined_ids`, by the suspects and by the full labels."""
    candidate_counts = (sample.nearest_ids >= 0).sum(0).cumsum().clip(min=1)

    def compute_rates(relevance: csr_array) -> Panel:
        per_query = sample.count_unlabeled_per_query(relevance)
        return {
            "by_depth": (sample.is_member(relevance, sample.nearest_ids).sum(0).cumsum() / candidate_counts).tolist(),
            "per_query": per_query,
            "random": per_query / sample.labels.num_documents,
            "mined": float(sample.is_member(relevance, mined_ids).mean()),
        }

    true_rates = None if sample.true_relevance is None else compute_rates(sample.true_relevance)
    return {"estimated": compute_rates(sample.suspects), "true": true_rates}


def build_debias_panel(sample: QuerySample) -> Panel:
    """Return the median query's mean of exp(s/τ) over random documents, expressed as the similarity τ·log(mean)."""
    random_ids = sample_indices(sample.labels.num_documents, CORPUS_SAMPLE_SIZE)
    ids = sample.mask_labeled(np.tile(random_ids, (len(sample.queries), 1)))
    cosines, positive_cosines = sample.compute_cosines(ids), sample.compute_cosines(sample.positives[:, None])[:, 0]
    is_relevant = sample.is_member(sample.suspects if sample.true_relevance is None else sample.true_relevance, ids)
    negative_cosines = cosines.masked_fill(torch.from_numpy(is_relevant), -torch.inf)
    has_negative = negative_cosines.isfinite().any(1)

    def compute_log_mean(values: Tensor, temperature: float) -> Tensor:
        return (values[has_negative] / temperature).logsumexp(1) - values[has_negative].isfinite().sum(1).log()

    def compute_estimates(temperature: float) -> Panel:
        biased, positive_logits = compute_log_mean(cosines, temperature), positive_cosines[has_negative] / temperature
        results = [debias_log_mean(biased, positive_logits, prior, -1 / temperature) for prior in PRIORS]
        return {
            "biased": temperature * float(biased.median()),
            "target": temperature * float(compute_log_mean(negative_cosines, temperature).median()),
            "debiased": [temperature * float(estimate.median()) for estimate, _ in results],
            "floored": [float(is_floored.double().mean()) for _, is_floored in results],
        }

    estimates = list(map(compute_estimates, DEBIAS_TEMPERATURES)) if has_negative.any() else []
    return {"temperatures": DEBIAS_TEMPERATURES, "priors": PRIORS, "estimates": estimates}


def build_gap_panel(gaps: np.ndarray) -> Panel:
    """Return a histogram of the score `gaps` that has a bin edge at zero."""
    if not len(gaps := gaps[~np.isnan(gaps)]):
        return {}
    bin_width = max(float(gaps.max(initial=0) - gaps.min(initial=0)), 1e-3) / 40
    bins = np.floor(gaps / bin_width).astype(int)
    start, fractions = float(bins.min() * bin_width), np.bincount(bins - bins.min()) / len(gaps)
    return {"bin_width": bin_width, "start": start, "fractions": fractions.tolist(), **summarize_gaps(gaps)}
