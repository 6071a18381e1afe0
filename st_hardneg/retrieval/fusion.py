"""Reciprocal rank fusion."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from st_hardneg.retrieval.base import Retriever
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.retrieval.hits import Hits

RANK_OFFSET = 60  # Cormack, Clarke and Büttcher's constant
MIN_DEPTH = 100  # of each fused ranking, so that a document that ranks low in one still contributes


def fuse_rankings(rankings: list[Hits], k: int) -> Hits:
    """Return the top `k` documents by their sum of 1 / (60 + rank) over `rankings`, with ranks starting at 1."""
    ids = np.hstack([hits.ids for hits in rankings])
    weights = np.concatenate([1 / (RANK_OFFSET + 1 + np.arange(hits.ids.shape[1])) for hits in rankings])
    order = np.argsort(ids, axis=1)
    ids, weights = np.take_along_axis(ids, order, 1), weights[order]
    run_starts = np.flatnonzero(np.diff(ids, axis=1, prepend=-2))
    scores = np.full(ids.shape, -np.inf, np.float32)
    scores.flat[run_starts] = np.add.reduceat(weights.ravel(), run_starts)
    return Hits.from_scores(np.where(ids < 0, -np.inf, scores), ids, k)


@dataclass(frozen=True)
class FusedRetriever:
    """Ranks by the fusion of `rankers`. Fused ranks are not similarities, so `scorer` provides scores and suspects."""

    rankers: Sequence[Retriever]
    scorer: Retriever

    def search(self, queries: np.ndarray, k: int) -> Hits:
        ids = fuse_rankings([ranker.search(queries, max(k, MIN_DEPTH)) for ranker in self.rankers], k).ids
        return Hits(self.score(queries, ids), ids)

    def score(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        return self.scorer.score(queries, documents)

    @property
    def dense(self) -> DenseRetriever:
        return self.scorer.dense

    def get_recall(self) -> float:
        return min(ranker.get_recall() for ranker in self.rankers)
