"""Staleness of mined negatives: the top-k overlap between the model's current and previous rankings."""

import numpy as np

from st_hardneg.corpus.adjacency import contains_pairs
from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.judges.scorers import ScoreCache
from st_hardneg.retrieval.base import Embedder

OVERLAP_DEPTH = 10
STORED_NEIGHBOR_COUNT = 3 * OVERLAP_DEPTH  # neighbors stored per query
PROBE_QUERY_BOUNDS = (16, 128)  # between these, the probe encodes a twentieth of the corpus


def compute_overlap(before: np.ndarray, after: np.ndarray) -> float:
    """Return the fraction of the ids in `after` [queries, k] that are also in the same row of `before`."""
    rows, columns = np.nonzero(before >= 0)
    return float(contains_pairs((rows, before[rows, columns]), after)[after >= 0].mean())


def estimate_overlap(
    labels: RelevanceIndex, neighbors: np.ndarray, model: Embedder, context: ExecutionContext
) -> float:
    """Estimate the top-10 overlap by rescoring a few queries' `neighbors`. Documents outside them are not seen."""
    query_count = int(np.clip(labels.num_documents // (20 * STORED_NEIGHBOR_COUNT), *PROBE_QUERY_BOUNDS))
    queries = sample_indices(labels.num_queries, query_count)
    ids, scorer = neighbors[queries], ScoreCache(model.create_scorer(labels, context), context)
    scores = np.full(ids.shape, -np.inf)
    scores[ids >= 0] = scorer(queries[np.nonzero(ids >= 0)[0]], ids[ids >= 0])
    reranked = np.take_along_axis(ids, np.argsort(-scores, 1, kind="stable"), 1)
    return compute_overlap(ids[:, :OVERLAP_DEPTH], reranked[:, :OVERLAP_DEPTH])
