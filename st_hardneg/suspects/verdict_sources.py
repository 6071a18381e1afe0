"""Sources of verdicts: a judge, a marked review sheet, or fully labeled pairs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from datasets import Dataset
from torch.nn.functional import normalize

from st_hardneg.corpus.adjacency import build_adjacency_matrix, find_sorted, get_csr_neighbors
from st_hardneg.corpus.columns import ColumnRule, Columns
from st_hardneg.corpus.datasets import choose_columns, sample_columns
from st_hardneg.corpus.keys import hash_texts, sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import TextColumn
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.io.readers import read_pairs
from st_hardneg.io.review_sheet import ReviewPair, is_sheet, read_sheet
from st_hardneg.judges.base import Candidates, Judge, JudgeLike, query_judge
from st_hardneg.judges.factory import UserJudges, is_judge
from st_hardneg.retrieval.base import score_lowest_positives
from st_hardneg.suspects.base import Verdicts
from st_hardneg.suspects.candidates import CandidateRanking, QueryBatch
from st_hardneg.suspects.smoothing import compute_centroids

MAX_JUDGED_QUERIES = 1024  # the pairs to judge are sampled from this many queries


@runtime_checkable
class HasMarks(Protocol):
    """The return type of `read_review`."""

    marks: Mapping[ReviewPair, bool]


type CalibrationLike = JudgeLike | HasMarks | Dataset | str | Path
type LoadedCalibration = JudgeLike | Mapping[ReviewPair, bool] | Dataset


class NoOverlapError(ValueError):
    """The verdicts refer to none of the mined data."""


class VerdictSource:
    """Provides `fixed_verdicts`, such as those of a review sheet. Subclasses judge pairs on demand instead."""

    def __init__(self, fixed_verdicts: Verdicts | None = None) -> None:
        self.fixed_verdicts = fixed_verdicts

    def get_queries(self, ranking: CandidateRanking, keys: np.ndarray | None) -> QueryBatch:
        """Return the queries with these `keys` that the source has, or for None those that it can judge."""
        labels = ranking.labels
        ids = sample_indices(labels.num_queries, MAX_JUDGED_QUERIES) if keys is None else labels.find_queries(keys)
        return ranking.get_queries(np.unique(ids[ids >= 0]))

    def judge_pairs(self, ranking: CandidateRanking, keys: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Return whether each of `documents` is relevant to the query with the corresponding key in `keys`."""
        raise TypeError("A source with fixed_verdicts cannot judge further pairs.")


class JudgeSource(VerdictSource):
    """Queries a judge, which sees each query with one of its positives."""

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self._judge = judge

    def judge_pairs(self, ranking: CandidateRanking, keys: np.ndarray, documents: np.ndarray) -> np.ndarray:
        labels, retriever = ranking.labels, ranking.retriever
        queries = labels.find_queries(keys)
        scores = retriever.score(queries, documents[:, None])[:, 0]
        positive_scores = score_lowest_positives(labels, retriever, queries)
        verdicts = query_judge(self._judge, Candidates(labels, queries, documents, scores, positive_scores))
        return retriever.embeddings.documents.processes.gather(verdicts)[0]  # the processes must agree


class FullLabelSource(VerdictSource):
    """Looks up verdicts in pairs that list every positive of their queries, which need not be training queries."""

    def __init__(self, pairs: Dataset, labels: RelevanceIndex) -> None:
        super().__init__()
        self._anchors, positives = _get_text_columns(pairs, labels.columns)
        anchor_keys, documents = _hash_column(self._anchors), labels.texts.find_ids(_hash_column(positives))
        rows = np.flatnonzero((documents >= 0) & (documents < labels.num_documents))
        if not len(rows):
            raise NoOverlapError(
                f"No text in column {positives.name!r} of the calibration pairs is in the mined corpus. "
                "Set calibration to pairs that were labeled against this corpus, or to a judge."
            )
        self._keys, first_indices, queries = np.unique(anchor_keys[rows], return_index=True, return_inverse=True)
        self._first_rows = rows[first_indices]
        self._relevance = build_adjacency_matrix(queries, documents[rows], (len(self._keys), len(labels.texts)))

    def get_queries(self, ranking: CandidateRanking, keys: np.ndarray | None) -> QueryBatch:
        query_count = min(len(self._keys), MAX_JUDGED_QUERIES)
        rows = np.arange(query_count) if keys is None else find_sorted(self._keys, np.unique(keys))
        rows, training_ids = rows[rows >= 0], ranking.labels.find_queries(self._keys)
        if 2 * (training_ids >= 0).sum() < len(training_ids) and len(rows):
            return self._embed_new_queries(ranking, rows)
        rows = rows[training_ids[rows] >= 0]
        return replace(ranking.get_queries(training_ids[rows]), keys=self._keys[rows])

    def _embed_new_queries(self, ranking: CandidateRanking, rows: np.ndarray) -> QueryBatch:
        """Embed queries that are not training queries, and give each one label that imitates the training labels.

        That label is the positive whose score is closest to the nearest training query's score for its label.
        """
        embeddings, labels = ranking.embeddings, ranking.labels
        vectors = ranking.retriever.embed_queries(self._anchors.take(self._first_rows[rows])).cpu()
        references = sample_indices(labels.num_queries, 4096)
        nearest = references[(vectors @ normalize(embeddings.queries[references]).T).argmax(1).numpy()]
        targets = score_lowest_positives(labels, ranking.retriever, nearest)
        queries, positives = get_csr_neighbors(self._relevance, rows)
        distances = np.abs(embeddings.documents.score(vectors[queries], positives[:, None])[:, 0] - targets[queries])
        order = np.lexsort((distances, queries))
        selected = positives[order[np.searchsorted(queries[order], np.arange(len(rows)))]]

        centroids = compute_centroids(vectors, embeddings.get_document_vectors(selected))
        skipped_ids = np.r_[selected, labels.texts.find_ids(self._keys[rows])]  # the label, and the query's text
        skipped = build_adjacency_matrix(np.tile(np.arange(len(rows)), 2), skipped_ids, (len(rows), len(labels.texts)))
        smoothed, prior_counts = ranking.space.smooth_vectors(centroids), ranking.get_queries(nearest).prior_counts
        no_groups = labels.get_group_mask(np.full(len(rows), -1))
        return QueryBatch(self._keys[rows], vectors, centroids, smoothed, skipped, prior_counts, no_groups)

    def judge_pairs(self, ranking: CandidateRanking, keys: np.ndarray, documents: np.ndarray) -> np.ndarray:
        return np.asarray(self._relevance[find_sorted(self._keys, keys), documents]).ravel()


def _get_text_columns(pairs: Dataset, training_columns: Columns) -> list[TextColumn]:
    """Return the anchors and the positives of `pairs`, under the names of `training_columns` if it has them."""
    rule = ColumnRule(training_columns.anchor, training_columns.positive).restrict_to(sample_columns(pairs))
    return [TextColumn(name, pairs) for name in choose_columns(pairs, rule).names[:2]]


def _hash_column(column: TextColumn) -> np.ndarray:
    return np.concatenate(list(map(hash_texts, column.iter_blocks())))


def get_judged_keys(calibration: LoadedCalibration | None, training_columns: Columns) -> np.ndarray:
    """Return the keys of the documents that `calibration` needs: those marked, or one positive per labeled query."""
    if isinstance(calibration, Dataset):
        anchor_keys, positive_keys = map(_hash_column, _get_text_columns(calibration, training_columns))
        return positive_keys[np.unique(anchor_keys, return_index=True)[1]]
    return hash_texts([pair.document for pair in calibration] if isinstance(calibration, Mapping) else [])


def load_calibration(calibration: CalibrationLike | None) -> LoadedCalibration | None:
    """Return `calibration` as a judge, marks or pairs. An invalid value fails here, before any encoding."""
    if isinstance(calibration, str | Path):
        return read_sheet(calibration)[0] if is_sheet(calibration) else read_pairs(calibration).pairs
    if calibration is None or isinstance(calibration, Dataset):
        return calibration
    if isinstance(calibration, HasMarks):
        return calibration.marks
    if is_judge(calibration):
        return calibration
    raise TypeError(
        f"calibration is a {type(calibration).__name__}. Pass a function (query, positive, document) -> bool, "
        "a marked review sheet, or a Dataset or file of fully labeled pairs."
    )


def create_verdict_source(
    calibration: LoadedCalibration, labels: RelevanceIndex, judges: UserJudges, context: ExecutionContext
) -> VerdictSource:
    if isinstance(calibration, Dataset):
        return FullLabelSource(calibration, labels)
    if not isinstance(calibration, Mapping):
        return JudgeSource(judges.create_calibration_judge(calibration, context))
    queries = labels.find_queries(hash_texts(pair.query for pair in calibration))
    documents = labels.texts.find_ids(hash_texts(pair.document for pair in calibration))
    is_present = (queries >= 0) & (documents >= 0) & (documents < labels.num_documents)
    if not is_present.any():
        raise NoOverlapError(
            "No marked row of the sheet has a query of the pairs and a document of the corpus. "
            "Set calibration to the sheet that was exported for this data."
        )
    keys, answers = labels.texts.keys[labels.anchors[queries[is_present]]], np.array(list(calibration.values()), bool)
    return VerdictSource(Verdicts(keys, documents[is_present], answers[is_present]))
