"""Ranking, features and grades of the candidates that may be false negatives."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import normalize

from st_hardneg.corpus.adjacency import build_adjacency_matrix, contains_pairs, find_sorted, get_csr_neighbors
from st_hardneg.corpus.grades import SuspectGrade, encode_grades, is_pseudo_positive, is_unconfirmed, set_grades
from st_hardneg.corpus.groups import GroupMask
from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.masked import search_with_mask
from st_hardneg.suspects.base import SuspectCounts, Verdicts
from st_hardneg.suspects.smoothing import SmoothedSpace, compute_pair_centroids

FEATURE_COUNT = 4  # the log relative rank and three similarities
type GradedBlock = tuple[np.ndarray, np.ndarray, np.ndarray]  # query ids, document ids [queries, k], their grades


@dataclass(frozen=True)
class QueryBatch:
    """Queries from the training pairs or from a fully labeled dataset."""

    keys: np.ndarray
    vectors: Tensor
    centroids: Tensor
    smoothed: Tensor
    skipped: csr_array  # [queries, texts]
    prior_counts: np.ndarray  # suspect counts, estimated without verdicts
    large_groups: GroupMask  # skipped too

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray) -> "QueryBatch":
        return QueryBatch(*(values[rows] for values in vars(self).values()))


class CandidateRanking:
    """One round's smoothed ranking of the corpus."""

    def __init__(self, retriever: DenseRetriever, counts: SuspectCounts | None) -> None:
        self.retriever, self.embeddings = retriever, retriever.embeddings
        self.labels = labels = self.embeddings.labels
        self._prior_counts = totals = (counts or SuspectCounts.create_constant(labels.num_queries)).total
        self._centroids = compute_pair_centroids(self.embeddings, np.arange(labels.num_queries))
        mean_count = float(totals[totals > 0].mean()) if totals.any() else 0.0
        queries_per_document = mean_count * labels.num_queries / labels.num_documents
        documents, device = self.embeddings.documents, self.embeddings.device
        self.space = SmoothedSpace(self._centroids, documents, queries_per_document, retriever.engine, device)

    def get_queries(self, ids: np.ndarray) -> QueryBatch:
        labels = self.labels
        vectors = self.embeddings.queries[ids], self._centroids[ids], self.space.queries[ids]
        skipped = build_adjacency_matrix(*labels.get_skipped_pairs(ids), (len(ids), len(labels.texts)))
        keys = labels.texts.keys[labels.anchors[ids]]
        return QueryBatch(keys, *vectors, skipped, self._prior_counts[ids], labels.get_group_mask(ids))

    def search(self, queries: QueryBatch, depth: int, smoothed: bool = True) -> Hits:
        """Return the top `depth` unlabeled documents, by the smoothed score or else by the model's score."""
        search_depth = min(depth + int(np.diff(queries.skipped.indptr).max()), self.labels.num_documents)
        index, vectors = (self.space.index, queries.smoothed) if smoothed else (self.retriever.index, queries.vectors)
        hits = search_with_mask(index, vectors, search_depth, queries.large_groups, self.embeddings.device)
        is_labeled = contains_pairs(get_csr_neighbors(queries.skipped, np.arange(len(queries))), hits.ids)
        return Hits.from_scores(np.where(is_labeled, -np.inf, hits.scores), hits.ids, depth)

    def compute_features(self, queries: QueryBatch, hits: Hits, ids: np.ndarray | None = None) -> np.ndarray:
        """Return [queries, k, features] for the documents `ids` [queries, k], by default for the smoothed `hits`."""
        if ids is None:
            ids, smoothed, ranks = hits.ids, hits.scores, np.arange(hits.ids.shape[1])
        else:
            smoothed = self.space.documents.score(queries.smoothed, ids)
            ranks = (hits.scores[:, None] > smoothed[..., None] + 1e-6).sum(2)
        log_rank = np.log((ranks + 1) / (queries.prior_counts[:, None] + 0.5))
        mean, std = self._similarity_moments
        similarities = (self._compute_similarities(queries, smoothed, ids) - mean) / std
        return np.nan_to_num(np.concatenate([log_rank[..., None], similarities], axis=2), neginf=0)

    def _compute_similarities(self, queries: QueryBatch, smoothed: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return [queries, k, 3]: the `smoothed` score, and the model's scores for the query and its centroid."""
        score = self.embeddings.documents.score
        return np.stack([smoothed, score(normalize(queries.vectors), ids), score(queries.centroids, ids)], axis=2)

    @cached_property
    def _similarity_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of each similarity among candidates, which differ between models."""
        queries = self.get_queries(sample_indices(self.labels.num_queries, 256))
        hits, ranks = self.search(queries, 128), np.geomspace(1, 128, 16).astype(int) - 1
        ids = hits.ids[:, ranks]
        similarities = self._compute_similarities(queries, hits.scores[:, ranks], ids)[ids >= 0]
        return (similarities.mean(0), similarities.std(0) + 1e-6) if len(similarities) else (np.zeros(3), np.ones(3))


def build_grade_matrix(labels: RelevanceIndex, blocks: Iterable[GradedBlock], verdicts: Verdicts) -> csr_array:
    """Return the grades of `blocks` as a [queries, texts] matrix. `verdicts` override the grades of their pairs."""
    # A text that occurs only as a negative may be hand-written, such as a negation, so it is never a pseudo-positive.
    negative_only = np.setdiff1d(labels.dataset_negatives.indices, labels.row_positives)
    entries = []
    for queries, ids, block_grades in blocks:
        rows, columns = np.nonzero((block_grades > 0) & (ids >= 0))
        documents, grades = ids[rows, columns], block_grades[rows, columns]
        is_trainable = is_pseudo_positive(grades) & (find_sorted(negative_only, documents) < 0)
        grades = encode_grades(is_trainable, is_unconfirmed(grades))
        entries.append((grades, queries[rows].astype(np.int32), documents.astype(np.int32)))
    grades, queries, documents = map(np.concatenate, zip(*entries, strict=True))
    matrix = csr_array((grades, (queries, documents)), shape=labels.positives.shape)

    queries = labels.find_queries(verdicts.keys)
    for answer, grade in ((True, SuspectGrade.PSEUDO_POSITIVE), (False, SuspectGrade.NONE)):
        is_judged = (queries >= 0) & (verdicts.answers == answer)
        matrix = set_grades(matrix, (queries[is_judged], verdicts.documents[is_judged]), grade)
    return matrix
