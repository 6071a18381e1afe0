"""Per-query retrieval metrics, as trec_eval computes them."""

import numpy as np
import pytrec_eval
from scipy.sparse import csr_array

from st_hardneg.corpus.adjacency import contains_pairs, get_csr_neighbors
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.retrieval.base import Retriever, score_positives
from st_hardneg.retrieval.depth import group_by_depth
from st_hardneg.retrieval.hits import Hits

SEARCH_DEPTH = 100  # the largest cutoff of any metric
MAX_INTEGER_GRADE = 10_000  # trec_eval takes integers, and allocates an array as long as the highest
TREC_NAMES = {"top1": "P_1", "ndcg@10": "ndcg_cut_10", "recall@100": "recall_100"}
RANKING_METRICS = tuple(TREC_NAMES)

QueryMetrics = dict[str, np.ndarray]  # by metric name, [queries]


def build_grade_matrix(relevance: RelevanceIndex, row_grades: np.ndarray) -> csr_array:
    """Return the integer gain of each of `relevance.positives`: the highest of its rows' `row_grades`, and at least 1.

    Fractional or very large grades are scaled for each query, which does not change its nDCG.
    """
    queries, grades = relevance.row_queries, np.where(np.isfinite(row_grades) & (row_grades > 0), row_grades, 0.0)
    if (grades % 1).any() or grades.max() > MAX_INTEGER_GRADE:
        max_grades = np.full(relevance.num_queries, np.finfo(float).tiny)
        np.maximum.at(max_grades, queries, grades)
        grades = grades / max_grades[queries] * MAX_INTEGER_GRADE
    order = np.argsort(-grades, kind="stable")
    rows = order[np.unique((queries * len(relevance.texts) + relevance.row_positives)[order], return_index=True)[1]]
    gains = grades[rows].round().clip(min=1).astype(int)
    return csr_array((gains, (queries[rows], relevance.row_positives[rows])), shape=relevance.positives.shape)


def compute_query_metrics(
    relevance: RelevanceIndex, retriever: Retriever, queries: np.ndarray, grades: csr_array | None = None
) -> QueryMetrics:
    """Return the `RANKING_METRICS` and `gap` of `retriever` for the query indices `queries`.

    `grades` is from `build_grade_matrix`; by default each positive has grade 1.
    `gap` is the best positive's score minus the best negative's, or NaN for a query without negatives.
    """
    metrics = {name: np.empty(relevance.num_queries) for name in (*RANKING_METRICS, "gap")}
    grades = relevance.positives.astype(int) if grades is None else grades
    for block, depth in group_by_depth(relevance, queries, np.full(len(queries), SEARCH_DEPTH)):
        hits = _search_with_all_positives(relevance, retriever, block, depth)
        is_positive = contains_pairs(get_csr_neighbors(relevance.positives, block), hits.ids)  # [queries, depth]
        # The query's text, if the corpus contains it, is neither a positive nor a negative.
        is_negative = (hits.ids >= 0) & ~contains_pairs(relevance.get_masked_pairs(block), hits.ids)

        # The score is the negated rank, so that trec_eval has no ties to reorder.
        run, qrels = {}, {}
        for query, ids, is_ranked in zip(block.tolist(), hits.ids, is_positive | is_negative, strict=True):
            ranking = ids[is_ranked][:SEARCH_DEPTH].tolist()
            run[str(query)] = {str(document): -float(rank) for rank, document in enumerate(ranking)}
            entries = slice(*grades.indptr[query : query + 2])
            document_ids = map(str, grades.indices[entries].tolist())
            qrels[str(query)] = dict(zip(document_ids, grades.data[entries].tolist(), strict=True))
        results = pytrec_eval.RelevanceEvaluator(qrels, set(TREC_NAMES.values())).evaluate(run)
        for name, trec_name in TREC_NAMES.items():
            metrics[name][block] = [results[query][trec_name] for query in run]

        best_positive = np.maximum.reduceat(*score_positives(relevance, retriever, block))
        best_negative = np.where(is_negative, hits.scores, -np.inf).max(1)
        metrics["gap"][block] = np.where(is_negative.any(1), best_positive - best_negative, np.nan)
    return {name: values[queries] for name, values in metrics.items()}


def _search_with_all_positives(relevance: RelevanceIndex, retriever: Retriever, block: np.ndarray, depth: int) -> Hits:
    """Search for the queries in `block`, and also rank each query's positives that are not in the corpus."""
    hits = retriever.search(block, depth)
    rows, positives = get_csr_neighbors(relevance.positives, block)
    is_missing = positives >= relevance.num_documents
    rows, positives = rows[is_missing], positives[is_missing]
    if not len(rows):
        return hits
    column_indices = np.arange(len(rows)) - np.searchsorted(rows, rows)
    missing_ids = np.full((len(block), column_indices.max() + 1), -1)
    missing_ids[rows, column_indices] = positives
    scores, ids = np.hstack([hits.scores, retriever.score(block, missing_ids)]), np.hstack([hits.ids, missing_ids])
    return Hits.from_scores(scores, ids, ids.shape[1])


def average_metrics(per_query: QueryMetrics) -> dict[str, float]:
    """Return the mean of each ranking metric in `per_query`, and the distribution of `gap`."""
    return {name: float(per_query[name].mean()) for name in RANKING_METRICS} | summarize_gaps(per_query["gap"])


def summarize_gaps(gaps: np.ndarray) -> dict[str, float]:
    """Return the mean, percentiles and negative fraction of `gaps`, ignoring NaN."""
    gaps = gaps[~np.isnan(gaps)]
    if not len(gaps):
        return {}
    percentiles = {f"gap_p{percent}": float(np.percentile(gaps, percent)) for percent in (10, 25, 50, 75, 90)}
    return {"gap_mean": float(gaps.mean()), **percentiles, "gap_negative_share": float((gaps < 0).mean())}
