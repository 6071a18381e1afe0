"""The estimator that selects pairs to be judged, and fits a relevance model to the verdicts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from st_hardneg.corpus.adjacency import find_sorted
from st_hardneg.corpus.grades import encode_grades
from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.retrieval.base import Retriever
from st_hardneg.retrieval.depth import group_by_depth
from st_hardneg.suspects.base import SuspectEstimate, Verdicts
from st_hardneg.suspects.candidates import FEATURE_COUNT, CandidateRanking, GradedBlock, QueryBatch, build_grade_matrix
from st_hardneg.suspects.counts import MAX_SUSPECTS
from st_hardneg.suspects.ranks import RankEstimator
from st_hardneg.suspects.relevance_model import RelevanceModel
from st_hardneg.suspects.verdict_sources import VerdictSource

BUDGET_FRACTIONS = (0.4, 0.2, 0.2, 0.2)  # per batch of pairs; each is selected with the verdicts of the earlier ones
TOP_RANK_COUNT, TOP_RANK_INTERVAL = 4, 4  # every fourth pair of the first batch is from the model's top four
# A false negative among the negatives costs about three times as much as a true negative among the suspects.
MIN_SUSPECT_PROBABILITY, MIN_PSEUDO_POSITIVE_PROBABILITY = 0.25, 0.65


@dataclass(frozen=True)
class VerdictEstimator:
    """Collects up to `budget` verdicts from `source` once, and refits them to every round's embeddings."""

    source: VerdictSource
    budget: int
    prior: RankEstimator  # provides the suspect counts that hold where verdicts are few

    def find_suspects(self, labels: RelevanceIndex, retriever: Retriever, previous: SuspectEstimate) -> SuspectEstimate:
        counts = previous.counts or self.prior.estimate_counts(retriever.dense)
        ranking = CandidateRanking(retriever.dense, counts)
        verdicts = previous.verdicts if len(previous.verdicts.keys) else self._collect_verdicts(ranking)
        _, matched, features = self._compute_judged_features(ranking, verdicts)
        blocks = _grade_by_probability(ranking, RelevanceModel.fit(features, matched.answers))
        return SuspectEstimate(build_grade_matrix(labels, blocks, verdicts), counts, verdicts)

    def _collect_verdicts(self, ranking: CandidateRanking) -> Verdicts:
        """Sample the first batch over all ranks, and later batches by the relevance model's uncertainty."""
        if self.source.fixed_verdicts is not None:
            return self.source.fixed_verdicts
        queries = self.source.get_queries(ranking, None)
        hits = ranking.search(queries, MAX_SUSPECTS)
        features, is_unjudged = ranking.compute_features(queries, hits), hits.ids >= 0
        verdicts, rng = Verdicts.create_empty(), np.random.default_rng(0)
        for batch_size in np.diff(np.round(self.budget * np.cumsum([0, *BUDGET_FRACTIONS]))).astype(int).tolist():
            if not len(verdicts.keys):
                rows, documents, _ = sample_review_pairs(ranking, queries, batch_size)
            else:
                _, matched, judged_features = self._compute_judged_features(ranking, verdicts, queries)
                probabilities = RelevanceModel.fit(judged_features, matched.answers).predict_probabilities(features)
                # Deep ranks are numerous and matter less, so the weights are uniform in the log of the rank.
                weights = is_unjudged * (probabilities * (1 - probabilities)) ** 2 / np.arange(1, MAX_SUSPECTS + 1)
                rows, columns = _sample_by_weight(weights, batch_size, rng)
                documents = hits.ids[rows, columns]
            np.logical_and.at(is_unjudged, rows, hits.ids[rows] != documents[:, None])
            if len(rows):
                answers = self.source.judge_pairs(ranking, queries.keys[rows], documents)
                has_verdict = ~np.ma.getmaskarray(answers)  # a judge masks the pairs on which it gave no verdict
                batch = queries.keys[rows], documents, np.asarray(answers)
                verdicts = verdicts.concatenate(Verdicts(*(array[has_verdict] for array in batch)))
        return verdicts

    def estimate_top_rate(
        self, ranking: CandidateRanking, verdicts: Verdicts, queries: QueryBatch, depth: int
    ) -> tuple[float, float, float]:
        """Return the false negative rate in the model's top `depth` for `queries`, and its 95% interval."""
        judged_queries, verdicts, judged_features = self._compute_judged_features(ranking, verdicts)
        is_top = (ranking.search(judged_queries, depth, smoothed=False).ids == verdicts.documents[:, None]).any(1)
        top_ids = ranking.search(queries, depth, smoothed=False).ids
        features = ranking.compute_features(queries, ranking.search(queries, MAX_SUSPECTS), top_ids)[top_ids >= 0]
        model = RelevanceModel.fit(judged_features, verdicts.answers)
        return model.estimate_group_rate(features, judged_features[is_top], verdicts.answers[is_top])

    def _compute_judged_features(
        self, ranking: CandidateRanking, verdicts: Verdicts, queries: QueryBatch | None = None
    ) -> tuple[QueryBatch, Verdicts, np.ndarray]:
        """Return the query, verdict and features of each pair whose query is in `queries`, or else in the source."""
        queries = queries or self.source.get_queries(ranking, verdicts.keys)
        order = np.argsort(queries.keys)
        indices = find_sorted(queries.keys[order], verdicts.keys)
        is_present = indices >= 0
        queries, verdicts = queries[order[indices[is_present]]], Verdicts(*(array[is_present] for array in verdicts))
        if not len(queries):
            return queries, verdicts, np.empty((0, FEATURE_COUNT))
        hits = ranking.search(queries, MAX_SUSPECTS)
        return queries, verdicts, ranking.compute_features(queries, hits, verdicts.documents[:, None])[:, 0]


def sample_review_pairs(ranking: CandidateRanking, queries: QueryBatch, count: int) -> tuple[np.ndarray, ...]:
    """Return up to `count` distinct pairs as (row of `queries`, document id, whether it is from the model's top ranks).

    The other ranks are log-uniform from 1 to well past the estimated count. Every prefix has the same distribution.
    """
    rng = np.random.default_rng(0)
    size = 4 * count  # some samples are duplicates, or lie past the end of a small corpus
    rows = np.resize(rng.permutation(len(queries)), size)
    max_ranks = np.clip(6 * queries.prior_counts[rows], 32, MAX_SUSPECTS)
    quantiles = (rng.random() + np.arange(size) * (5**0.5 - 1) / 2) % 1  # a low-discrepancy sequence
    documents = ranking.search(queries, MAX_SUSPECTS).ids[rows, ((max_ranks + 1) ** quantiles).astype(int) - 1]
    top_ids = ranking.search(queries, TOP_RANK_COUNT, smoothed=False).ids[rows, rng.integers(TOP_RANK_COUNT, size=size)]
    documents[::TOP_RANK_INTERVAL] = top_ids[::TOP_RANK_INTERVAL]
    distinct = np.sort(np.unique(np.stack([rows, documents]), axis=1, return_index=True)[1])
    selected = distinct[documents[distinct] >= 0][:count]
    return rows[selected], documents[selected], selected % TOP_RANK_INTERVAL == 0


def _sample_by_weight(weights: np.ndarray, size: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the indices of up to `size` elements, sampled without replacement in proportion to `weights`."""
    nonzero = np.flatnonzero(weights)
    sort_keys = rng.exponential(size=len(nonzero)) / weights.flat[nonzero]
    return np.unravel_index(nonzero[np.argsort(sort_keys)[:size]], weights.shape)


def _grade_by_probability(ranking: CandidateRanking, model: RelevanceModel) -> Iterator[GradedBlock]:
    def grade_block(block: np.ndarray, depth: int) -> GradedBlock:
        queries = ranking.get_queries(block)
        hits = ranking.search(queries, depth)
        probabilities = model.predict_probabilities(ranking.compute_features(queries, hits)) * (hits.ids >= 0)
        grades = encode_grades(probabilities >= MIN_PSEUDO_POSITIVE_PROBABILITY, False)
        return block, hits.ids, grades * (probabilities >= MIN_SUSPECT_PROBABILITY)

    # The deepest suspect in a sample of queries bounds the search depth of all queries.
    query_count = ranking.labels.num_queries
    sample_grades = grade_block(sample_indices(query_count, 256), MAX_SUSPECTS)[2]
    depth = int(np.clip(np.flatnonzero(sample_grades.any(0)).max(initial=0) + 1, 8, MAX_SUSPECTS))
    depth = min(depth, max(1, ranking.labels.num_documents // 2))  # a few positive verdicts must leave some negatives
    for block, _ in group_by_depth(ranking.labels, np.arange(query_count), np.full(query_count, depth)):
        yield grade_block(block, depth)
