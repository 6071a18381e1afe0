"""Estimators with a fixed number of suspects per query."""

from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.retrieval.base import Retriever
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.suspects.base import SuspectCounts, SuspectEstimate
from st_hardneg.suspects.ranks import RankEstimator


class NullEstimator:
    """Returns no suspects. It is the default for an explicit `rank_window` without calibration."""

    def find_suspects(self, labels: RelevanceIndex, retriever: Retriever, previous: SuspectEstimate) -> SuspectEstimate:
        return SuspectEstimate.create_empty(labels)


class FixedCountEstimator(RankEstimator):
    """Marks the top `count` documents of every query's smoothed ranking as confirmed suspects."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def estimate_counts(self, retriever: DenseRetriever) -> SuspectCounts:
        return SuspectCounts.create_constant(retriever.embeddings.labels.num_queries, self.count)
