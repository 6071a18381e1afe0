"""The default estimator, which uses the sizes of the queries' neighborhoods and the ranks of their positives."""

from collections.abc import Iterator

import numpy as np

from st_hardneg.config.settings import LossSettings
from st_hardneg.corpus.grades import encode_grades
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.retrieval.base import Retriever
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.retrieval.depth import group_by_depth
from st_hardneg.suspects.base import SuspectCounts, SuspectEstimate
from st_hardneg.suspects.candidates import CandidateRanking, GradedBlock, build_grade_matrix
from st_hardneg.suspects.counts import estimate_suspect_counts


class RankEstimator:
    """Estimates the counts once, before training memorizes the labels, and selects the documents in every round."""

    def __init__(self, loss_settings: LossSettings | None = None, is_reranker: bool = False) -> None:
        """Take the `loss_settings` of the loss that receives the suspects, if any, and whether it trains a reranker."""
        self.loss_settings, self.is_reranker = loss_settings, is_reranker

    def estimate_counts(self, retriever: DenseRetriever) -> SuspectCounts | None:
        """Return the number of suspects per query, or None if the model behind `retriever` cannot retrieve yet."""
        # A suspected paraphrase is safe as a negative only if the loss also trains on pseudo-positives.
        loss = self.loss_settings
        counts = estimate_suspect_counts(retriever, not (loss is not None and loss.suspect_weight and loss.in_batch))
        return counts._replace(confirmed=counts.total) if counts is not None and self.is_reranker else counts

    def find_suspects(self, labels: RelevanceIndex, retriever: Retriever, previous: SuspectEstimate) -> SuspectEstimate:
        counts = previous.counts or self.estimate_counts(retriever.dense)
        if counts is None or not counts.total.any():
            return SuspectEstimate.create_empty(labels)._replace(counts=counts, verdicts=previous.verdicts)
        blocks = _grade_by_rank(CandidateRanking(retriever.dense, counts), counts)
        return SuspectEstimate(build_grade_matrix(labels, blocks, previous.verdicts), counts, previous.verdicts)


def _grade_by_rank(ranking: CandidateRanking, counts: SuspectCounts) -> Iterator[GradedBlock]:
    """Grade each query's top documents in the smoothed `ranking` by its `counts`."""
    queries = np.flatnonzero(counts.total)
    for block, _ in group_by_depth(ranking.labels, queries, counts.total[queries]):
        total, confirmed, pseudo_positive = (values[block, None] for values in counts)
        ids = ranking.search(ranking.get_queries(block), int(total.max())).ids
        ranks = np.arange(1, ids.shape[1] + 1)
        yield block, ids, encode_grades(ranks <= pseudo_positive, ranks > confirmed) * (ranks <= total)
