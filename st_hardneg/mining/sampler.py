"""Selection of each query's negatives: filter the ranking, sample, and search deeper if too few remain."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from st_hardneg.config.settings import compute_margin_threshold
from st_hardneg.corpus.adjacency import IndexPairs, concatenate_pairs, contains_pairs, gather_csr_values
from st_hardneg.corpus.grades import is_unconfirmed
from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.judges.base import Candidates, Judge, query_judge
from st_hardneg.mining.staleness import STORED_NEIGHBOR_COUNT
from st_hardneg.mining.window import RankWindow
from st_hardneg.retrieval.base import Retriever, score_lowest_positives
from st_hardneg.retrieval.depth import group_by_depth, is_unlabeled
from st_hardneg.retrieval.hits import Hits

EXTRA_DEPTHS = (0, 128, 1024)  # ranks past the window's end, searched in turn for queries with too few negatives
FALLBACK_DOCUMENT_COUNT = 512  # sampled from the whole corpus for a query with no negative at any depth
JUDGE_BATCH_SIZE = 2**14


class Selection(NamedTuple):
    """The sampler's output for all queries."""

    negatives: np.ndarray  # [queries, num_negatives], in rank order; padded with -1
    neighbors: np.ndarray  # [queries, STORED_NEIGHBOR_COUNT]: the top of each ranking
    past_window: np.ndarray  # [queries]: whether a negative came from past the window's end
    vetoed: IndexPairs  # (query, document)
    labeled: int  # hits skipped because of the labels
    seen: Counter[str]  # candidates, by filter
    rejected: Counter[str]


class _FilterCounts(NamedTuple):
    """The candidates that one filter saw and rejected, per query of a block."""

    name: str
    seen: np.ndarray
    rejected: np.ndarray


class _Attempt(NamedTuple):
    """The selection for one block of queries at one search depth. A deeper attempt replaces it."""

    queries: np.ndarray
    hits: Hits
    negatives: np.ndarray
    past_window: np.ndarray
    labeled: np.ndarray
    filter_counts: list[_FilterCounts]
    vetoed: IndexPairs


@dataclass(frozen=True)
class NegativeSampler:
    """Selects one round's negatives."""

    labels: RelevanceIndex
    retriever: Retriever
    suspects: csr_array  # [queries, texts]
    window: RankWindow
    judges: Sequence[Judge]
    context: ExecutionContext

    def select_negatives(self) -> Selection:
        query_count = self.labels.num_queries
        negatives = np.full((query_count, self.window.settings.num_negatives), -1)
        neighbors = np.full((query_count, STORED_NEIGHBOR_COUNT), -1, np.int32)
        past_window = np.zeros(query_count, bool)
        vetoed, labeled, seen, rejected = [], 0, Counter[str](), Counter[str]()
        with self.context.create_progress_bar(query_count, "Mining") as progress_bar:
            for attempt, is_final in self._iter_attempts():
                queries, top_ids = attempt.queries, attempt.hits.ids[:, :STORED_NEIGHBOR_COUNT]
                negatives[queries], past_window[queries] = attempt.negatives, attempt.past_window
                neighbors[queries, : top_ids.shape[1]] = top_ids
                vetoed.append(attempt.vetoed)
                labeled += int(attempt.labeled[is_final].sum())
                for counts in attempt.filter_counts:
                    seen[counts.name] += int(counts.seen[is_final].sum())
                    rejected[counts.name] += int(counts.rejected[is_final].sum())
                progress_bar.update(int(is_final.sum()))
        return Selection(negatives, neighbors, past_window, concatenate_pairs(*vetoed), labeled, seen, rejected)

    def _iter_attempts(self) -> Iterator[tuple[_Attempt, np.ndarray]]:
        """Yield each attempt, with a mask of the queries for which it is final."""
        pending = np.arange(self.labels.num_queries)
        for extra_depth in EXTRA_DEPTHS:
            depths = np.maximum(self.window.get_end_ranks(pending) + extra_depth, STORED_NEIGHBOR_COUNT)
            incomplete = [pending[:0]]
            for queries, depth in group_by_depth(self.labels, pending, depths):
                self.context.check_canceled()
                attempt = self.select_from_hits(queries, self.retriever.search(queries, depth))
                is_full, is_empty = attempt.negatives[:, -1] >= 0, attempt.negatives[:, 0] < 0
                if depth >= self.labels.num_documents:
                    yield attempt, np.ones(len(queries), bool)
                elif extra_depth < EXTRA_DEPTHS[-1]:
                    yield attempt, is_full
                    incomplete.append(queries[~is_full])
                else:
                    yield attempt, ~is_empty
                    if is_empty.any():
                        yield self._retry_with_random_documents(attempt, is_empty), np.ones(is_empty.sum(), bool)
            pending = np.concatenate(incomplete)

    def _retry_with_random_documents(self, attempt: _Attempt, rows: np.ndarray) -> _Attempt:
        """Select again for the mask `rows` of `attempt`, with random documents appended to their hits."""
        queries, scores, ids = attempt.queries[rows], attempt.hits.scores[rows], attempt.hits.ids[rows]
        random_ids = np.tile(sample_indices(self.labels.num_documents, FALLBACK_DOCUMENT_COUNT), (len(queries), 1))
        random_ids[contains_pairs((np.nonzero(ids >= 0)[0], ids[ids >= 0]), random_ids)] = -1
        fallback = Hits.from_scores(self.retriever.score(queries, random_ids), random_ids, random_ids.shape[1])
        hits = Hits(np.hstack([scores, fallback.scores]), np.hstack([ids, fallback.ids]))
        return self.select_from_hits(queries, hits)

    def select_from_hits(self, queries: np.ndarray, hits: Hits) -> _Attempt:
        """Filter and sample the `hits` of one block of `queries`. Every mask is [queries, k]."""
        labels, window = self.labels, self.window
        unlabeled, is_judged_only = is_unlabeled(labels, queries, hits), np.isin(hits.ids, labels.judged_only)
        is_labeled, unlabeled = (hits.ids >= 0) & ~unlabeled, unlabeled & ~is_judged_only
        grades = gather_csr_values(self.suspects, queries, hits.ids)
        in_window = window.is_before_end(queries, unlabeled, grades > 0)
        sort_keys = window.compute_sort_keys(labels.texts.keys[labels.anchors[queries]], labels.texts.keys[hits.ids])
        is_sampled_suspect = window.sample_unconfirmed_suspects(unlabeled & is_unconfirmed(grades), sort_keys)
        is_suspect = (grades > 0) & ~is_sampled_suspect

        allowed, filter_counts = window.is_past_start(unlabeled), []
        for name, is_rejected in self._apply_filters(queries, hits, is_suspect).items():
            seen = allowed & in_window
            filter_counts.append(_FilterCounts(name, seen.sum(1), (seen & is_rejected).sum(1)))
            allowed &= ~is_rejected

        order = window.order_candidates(in_window, is_sampled_suspect, sort_keys)
        selected, vetoed, judge_counts = self._judge_in_order(queries, hits, order, allowed)

        negatives = np.full((len(queries), window.settings.num_negatives), -1)
        rows, columns = np.nonzero(selected)
        negatives[rows, selected.cumsum(1)[selected] - 1] = hits.ids[rows, columns]
        past_window, labeled = (selected & ~in_window).any(1), (is_labeled & in_window).sum(1)
        vetoed_pairs = queries[np.nonzero(vetoed)[0]], hits.ids[vetoed]
        return _Attempt(queries, hits, negatives, past_window, labeled, filter_counts + judge_counts, vetoed_pairs)

    def _apply_filters(self, queries: np.ndarray, hits: Hits, is_suspect: np.ndarray) -> dict[str, np.ndarray]:
        """Return the mask of rejected hits for each active filter that needs no judge."""
        settings = self.window.settings
        filters = {"suspects": is_suspect} if settings.rank_window == "auto" or self.suspects.nnz else {}
        if settings.match_column:
            filters["match_column"] = ~self.labels.has_matching_value(queries, hits.ids)
        if settings.alpha is not None:
            thresholds = compute_margin_threshold(self._positive_scores[queries, None], settings.alpha)
            filters["alpha"] = hits.scores > thresholds
        if settings.absolute_margin is not None:
            filters["absolute_margin"] = hits.scores + settings.absolute_margin > self._positive_scores[queries, None]
        if settings.max_score is not None:
            filters["max_score"] = hits.scores > settings.max_score
        if settings.min_score is not None:
            filters["min_score"] = hits.scores < settings.min_score
        return filters

    def _judge_in_order(
        self, queries: np.ndarray, hits: Hits, order: np.ndarray, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[_FilterCounts]]:
        """Return the selected and vetoed masks. Judges are expensive, so they see only as many hits as needed."""
        allowed_first = np.argsort(~np.take_along_axis(allowed, order, 1), axis=1, kind="stable")
        queue = np.take_along_axis(order, allowed_first, 1)  # [queries, k]: columns of `hits`
        allowed_counts, judged_counts = allowed.sum(1), np.zeros(len(queries), int)
        missing_counts = np.full(len(queries), self.window.settings.num_negatives)
        selected, vetoed = np.zeros((2, *order.shape), bool)
        filter_counts = [_FilterCounts(judge.name, *np.zeros((2, len(queries)), int)) for judge in self.judges]

        while (next_counts := np.minimum(missing_counts, allowed_counts - judged_counts)).any():
            self.context.check_canceled()
            rows, offsets = np.nonzero(np.arange(next_counts.max()) < next_counts[:, None])
            columns = queue[rows, judged_counts[rows] + offsets]
            for judge, counts in zip(self.judges, filter_counts, strict=True):
                vetoes = self._get_vetoes(judge, queries[rows], hits.ids[rows, columns], hits.scores[rows, columns])
                np.add.at(counts.seen, rows, 1)
                np.add.at(counts.rejected, rows[vetoes], 1)
                vetoed[rows[vetoes], columns[vetoes]] = True
                rows, columns = rows[~vetoes], columns[~vetoes]
            selected[rows, columns] = True
            judged_counts += next_counts
            missing_counts -= np.bincount(rows, minlength=len(queries))
        return selected, vetoed, filter_counts

    def _get_vetoes(self, judge: Judge, queries: np.ndarray, documents: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return whether `judge` vetoes each pair of `queries` and `documents`."""
        vetoes = np.zeros(len(queries), bool)
        for start in range(0, len(queries), JUDGE_BATCH_SIZE):
            batch = slice(start, start + JUDGE_BATCH_SIZE)
            arrays = queries[batch], documents[batch], scores[batch], self._positive_scores[queries[batch]]
            vetoes[batch] = query_judge(judge, Candidates(self.labels, *arrays))
        return vetoes

    @cached_property
    def _positive_scores(self) -> np.ndarray:
        """The score of each query's lowest-scoring positive."""
        return score_lowest_positives(self.labels, self.retriever, np.arange(self.labels.num_queries))
