"""The sample of queries that an audit analyzes, with their nearest documents."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from datasets import Dataset
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import normalize

from st_hardneg.corpus.adjacency import build_adjacency_matrix, contains_pairs, gather_csr_values, get_csr_neighbors
from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.keys import hash_texts, sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import TextColumn
from st_hardneg.io.review_sheet import ReviewPair
from st_hardneg.judges.overlap import compute_jaccard
from st_hardneg.retrieval.base import Retriever
from st_hardneg.retrieval.depth import group_by_depth, is_unlabeled
from st_hardneg.suspects.smoothing import compute_pair_centroids

MAX_QUERIES, SEARCH_DEPTH = 1000, 100  # bound the analysis, whatever the dataset's size
MAX_EXAMPLES_PER_QUERY = 4  # so that a few queries cannot fill the list
MAX_REVIEW_POSITIVES = 20  # bounds the size of a review sheet's key
MIN_DUPLICATE_JACCARD = 0.8  # templates that differ in their subject fall below it


def build_relevance_matrix(labels: RelevanceIndex, full_labels: Dataset, columns: Columns) -> csr_array:
    """Return `full_labels` as an adjacency matrix [queries, texts] over the ids of `labels`."""
    anchors, positives = (
        np.concatenate([hash_texts(block) for block in TextColumn(name, full_labels).iter_blocks()])
        for name in columns.names[:2]
    )
    query_ids, text_ids = labels.find_queries(anchors), labels.texts.find_ids(positives)
    relevance = build_adjacency_matrix(query_ids, text_ids, labels.positives.shape)
    if not relevance.nnz:
        raise ValueError(
            f"No row of full_labels ({columns.anchor!r}, {columns.positive!r}) has a query of the pairs and a document "
            "of the corpus. Pass every positive of the audited queries, as texts."
        )
    return relevance


class SuspectExample(NamedTuple):
    """A possible false negative, with the model's scores."""

    pair: ReviewPair
    is_suspect: bool  # if False, the document only outscores the positive
    score: float
    positive_score: float
    is_confirmed: bool | None  # by the full labels


@dataclass(frozen=True)
class QuerySample:
    """A sample of the queries. If full labels are provided as `truth`, it is drawn from the queries that they cover."""

    retriever: Retriever
    suspects: csr_array  # [queries, texts], with the grades as values
    true_relevance: csr_array | None  # [queries, texts]

    @property
    def labels(self) -> RelevanceIndex:
        return self.retriever.dense.embeddings.labels

    @cached_property
    def queries(self) -> np.ndarray:
        relevance = self.labels.positives if self.true_relevance is None else self.true_relevance
        covered_ids = np.flatnonzero(np.diff(relevance.indptr))
        return covered_ids[sample_indices(len(covered_ids), MAX_QUERIES)]

    @cached_property
    def positives(self) -> np.ndarray:
        """Return the id of one labeled positive per query."""
        return self.labels.get_first_positives(self.queries)

    @cached_property
    def nearest_ids(self) -> np.ndarray:
        """Return the ids [queries, depth] of each query's top unlabeled documents, padded with -1."""
        ids = np.full((len(self.queries), SEARCH_DEPTH), -1)
        for block, depth in group_by_depth(self.labels, self.queries, np.full(len(self.queries), SEARCH_DEPTH)):
            hits = self.retriever.search(block, depth)
            is_candidate = is_unlabeled(self.labels, block, hits)
            ranks = is_candidate.cumsum(1) - 1
            rows, columns = np.nonzero(is_candidate & (ranks < SEARCH_DEPTH))
            ids[np.searchsorted(self.queries, block[rows]), ranks[rows, columns]] = hits.ids[rows, columns]
        return ids[:, : max(1, (ids >= 0).sum(1).max())]

    def is_member(self, relevance: csr_array, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the `ids` [queries, k] that are in their query's row of `relevance`."""
        return contains_pairs(get_csr_neighbors(relevance, self.queries), ids) & (ids >= 0)

    def mask_labeled(self, ids: np.ndarray) -> np.ndarray:
        """Return `ids` [queries, k] with -1 for each document that the labels exclude from mining."""
        return np.where(self.labels.is_skipped(self.queries, ids), -1, ids)

    def count_unlabeled_per_query(self, relevance: csr_array) -> float:
        """Return the mean number of corpus documents per query that are in `relevance` but not in the labels."""
        labels, queries = self.labels, self.queries
        masked = build_adjacency_matrix(*labels.get_masked_pairs(queries), (len(queries), len(labels.texts)))
        rows, ids = (relevance[queries].astype(bool) > masked)[:, : labels.num_documents].nonzero()
        return int((~labels.get_group_mask(queries).contains_pairs(rows, ids)).sum()) / len(queries)

    def compute_cosines(self, ids: np.ndarray, vectors: Tensor | None = None) -> Tensor:
        """Return the cosines (as in the loss) of `vectors`, or the queries, with `ids` [queries, k]; -inf for -1."""
        unique_ids, inverse = np.unique(ids.clip(min=0), return_inverse=True)
        queries = normalize(self.retriever.dense.embeddings.queries[self.queries] if vectors is None else vectors)
        documents = normalize(self.retriever.dense.embeddings.get_document_vectors(unique_ids))
        batches = zip(queries.split(64), torch.from_numpy(inverse).split(64), strict=True)
        cosines = torch.cat([(batch @ documents.T).gather(1, indices) for batch, indices in batches])
        return cosines.double().masked_fill(torch.from_numpy(ids < 0), -torch.inf)

    def compute_near_duplicate_fraction(self) -> float:
        """Return the fraction of queries whose top unlabeled document is a near-duplicate of their positive."""
        texts, top_ids = self.labels.texts, self.nearest_ids[:, 0]
        pairs = zip(texts[self.positives], texts[top_ids.clip(min=0)], strict=True)
        similarities = np.array([compute_jaccard(positive[:4000], document[:4000]) for positive, document in pairs])
        return float(np.mean((top_ids >= 0) & (similarities >= MIN_DUPLICATE_JACCARD)))

    def get_top_suspects(self, count: int) -> list[SuspectExample]:
        """Return up to `count` examples: suspects by descending grade, then documents that outscore the positive."""
        ids = self.nearest_ids
        grades = gather_csr_values(self.suspects, self.queries, ids)
        outscores_positive = (self.compute_cosines(ids) > self.compute_cosines(self.positives[:, None])).numpy()
        # Within a grade, the documents most similar to both the query and its positive come first.
        cosines = self.compute_cosines(ids, compute_pair_centroids(self.retriever.dense.embeddings, self.queries))
        priorities = np.where((grades > 0) | outscores_positive, 2 * grades + cosines.numpy(), -np.inf)
        top_indices = np.argsort(-priorities, axis=1, kind="stable")[:, :MAX_EXAMPLES_PER_QUERY]
        priorities, ids, grades = (np.take_along_axis(array, top_indices, 1) for array in (priorities, ids, grades))
        order = np.argsort(-priorities, axis=None, kind="stable")[: min(count, np.isfinite(priorities).sum())]
        is_relevant = None if self.true_relevance is None else self.is_member(self.true_relevance, ids)
        scores = self.retriever.score(self.queries, np.column_stack([ids, self.positives])).tolist()
        examples = []
        for row, column in zip(*np.unravel_index(order, ids.shape), strict=True):
            pair, is_suspect = self.to_review_pair(self.queries[row], ids[row, column]), bool(grades[row, column])
            is_confirmed = None if is_relevant is None else bool(is_relevant[row, column])
            examples.append(SuspectExample(pair, is_suspect, scores[row][column], scores[row][-1], is_confirmed))
        return examples

    def to_review_pair(self, query_id: int, document_id: int) -> ReviewPair:
        labels, indptr = self.labels, self.labels.positives.indptr
        positive_ids = labels.positives.indices[indptr[query_id] : indptr[query_id + 1]][:MAX_REVIEW_POSITIVES]
        query, document, *positives = labels.texts[np.r_[labels.anchors[query_id], document_id, positive_ids]]
        return ReviewPair(query, document, tuple(positives))
