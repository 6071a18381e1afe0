"""Retrieval by the inner product of embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from st_hardneg.corpus.adjacency import find_sorted
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.vector_store import score_pairs
from st_hardneg.encoding.context import Encoders, ExecutionContext
from st_hardneg.encoding.model_encoder import ModelEncoder
from st_hardneg.retrieval.base import Embedder, PairScorer
from st_hardneg.retrieval.embeddings import Embeddings
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.index import DenseIndex
from st_hardneg.retrieval.masked import search_with_mask

MAX_CACHED_HITS = 2**19  # about 6 MiB of scores and ids


class DenseRetriever:
    """Searches `embeddings`, and caches its first hits so that a sample of queries is searched only once."""

    def __init__(self, embeddings: Embeddings, embed_queries: Callable[[list[str]], Tensor], engine: str) -> None:
        """Search with `engine`. `embed_queries` encodes query texts that are not in `embeddings`."""
        self.embeddings, self.embed_queries, self.engine = embeddings, embed_queries, engine
        self._cached_hits: list[tuple[np.ndarray, Hits]] = []  # sorted queries, and their hits

    @property
    def dense(self) -> "DenseRetriever":
        return self

    @cached_property
    def index(self) -> DenseIndex:
        return DenseIndex(self.embeddings.documents, len(self.embeddings.queries), self.engine, self.embeddings.device)

    def get_recall(self) -> float:
        return self.index.get_recall()

    def search(self, queries: np.ndarray, k: int) -> Hits:
        scores, ids = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
        missing = np.ones(len(queries), bool)
        for cached_queries, hits in self._cached_hits:
            if hits.ids.shape[1] >= k:
                is_cached = (rows := find_sorted(cached_queries, queries)) >= 0
                scores[is_cached], ids[is_cached] = hits.scores[rows[is_cached], :k], hits.ids[rows[is_cached], :k]
                missing &= ~is_cached
        if missing.any():
            embeddings, mask = self.embeddings, self.embeddings.labels.get_group_mask(queries[missing])
            vectors = embeddings.queries[queries[missing]]
            scores[missing], ids[missing] = search_with_mask(self.index, vectors, k, mask, embeddings.device)
            if ids.size + sum(hits.ids.size for _, hits in self._cached_hits) <= MAX_CACHED_HITS:
                order = np.argsort(queries)
                self._cached_hits.append((queries[order], Hits(scores[order], ids[order])))
        return Hits(scores, ids)

    def score(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        embeddings, labels = self.embeddings, self.embeddings.labels
        vectors = embeddings.queries[queries]
        scores = embeddings.documents.score(vectors, documents)
        rows, columns = np.nonzero(documents >= labels.num_documents)
        if len(rows):
            outside = torch.from_numpy(np.searchsorted(labels.outside_positives, documents[rows, columns]))
            scores[rows, columns] = score_pairs(vectors, embeddings.outside_positives, torch.from_numpy(rows), outside)
        return scores


@dataclass(frozen=True)
class DenseEmbedder(Embedder):
    """The embedder for a `SentenceTransformer`, a function, or stored vectors."""

    encoders: Encoders

    @property
    def model_encoders(self) -> tuple[ModelEncoder, ModelEncoder] | None:
        query, document = self.encoders
        return (query, document) if isinstance(query, ModelEncoder) and isinstance(document, ModelEncoder) else None

    def create_retriever(self, labels: RelevanceIndex, context: ExecutionContext, engine: str) -> DenseRetriever:
        return DenseRetriever(Embeddings.encode(labels, self.encoders, context), self.encoders[0], engine)

    def create_scorer(self, labels: RelevanceIndex, context: ExecutionContext) -> PairScorer:
        cache: tuple[dict[int, np.ndarray], ...] = ({}, {})

        def get_vectors(role: int, ids: np.ndarray) -> list[np.ndarray]:
            if new_ids := sorted(set(ids.tolist()) - cache[role].keys()):
                encoded = self.encoders[role](labels.texts[np.array(new_ids)]).cpu().numpy()
                cache[role].update(zip(new_ids, encoded, strict=True))
            return [cache[role][text] for text in ids.tolist()]

        def score_texts(queries: np.ndarray, texts: np.ndarray) -> np.ndarray:
            pairs = zip(get_vectors(0, labels.anchors[queries]), get_vectors(1, texts), strict=True)
            return np.array([(query * text).sum() for query, text in pairs])

        return score_texts
