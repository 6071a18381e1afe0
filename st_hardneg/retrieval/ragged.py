"""Exact blockwise search for sparse and multi-vector models."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from st_hardneg.corpus.ragged import RAGGED_BLOCK_SIZE, RaggedArray
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import split_into_batches
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.encoding.model_encoder import ModelEncoder, create_non_finite_error
from st_hardneg.retrieval.base import Embedder, PairScorer
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.retrieval.embeddings import Embeddings
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.top_k import RunningTopK

QUERY_BATCH_SIZE = 4096


@dataclass(frozen=True)
class RaggedEmbedder(Embedder):
    """A model that encodes each text as several entries. Subclasses define the entries and their similarity."""

    encoders: tuple[ModelEncoder, ModelEncoder]

    @abstractmethod
    def encode(self, encoder: ModelEncoder, texts: list[str]) -> RaggedArray:
        """Return the entries that `encoder` computes for `texts`."""

    @abstractmethod
    def score_all(self, queries: RaggedArray, documents: RaggedArray) -> Tensor:
        """Return the score matrix of all `queries` against all `documents`."""

    @abstractmethod
    def score_pairs(
        self, queries: RaggedArray, documents: RaggedArray, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Return the elements [`rows`, `columns`] of `score_all(queries, documents)`."""

    @abstractmethod
    def pool_vectors(self, texts: RaggedArray) -> Tensor:
        """Return one CPU vector for each of `texts`, such that inner products approximate the model's ranking."""

    @property
    def model_encoders(self) -> tuple[ModelEncoder, ModelEncoder]:
        return self.encoders

    def encode_finite(self, encoder: ModelEncoder, texts: list[str]) -> RaggedArray:
        encoded = self.encode(encoder, texts)
        if (is_non_finite := ~encoded.values.sum(1).isfinite()).any():
            raise create_non_finite_error(texts[int(encoded.segment_ids[is_non_finite][0])])
        return encoded

    def create_retriever(self, labels: RelevanceIndex, context: ExecutionContext, engine: str) -> "RaggedRetriever":
        return RaggedRetriever(self, labels, context, engine)

    def create_scorer(self, labels: RelevanceIndex, context: ExecutionContext) -> PairScorer:
        def score_texts(queries: np.ndarray, texts: np.ndarray) -> np.ndarray:
            scores = np.empty(len(queries), np.float32)
            for batch in split_into_batches(np.arange(len(queries)), RAGGED_BLOCK_SIZE):
                anchors, rows = np.unique(labels.anchors[queries[batch]], return_inverse=True)
                ids, columns = np.unique(texts[batch], return_inverse=True)
                left, right = map(self.encode_finite, self.encoders, (labels.texts[anchors], labels.texts[ids]))
                scores[batch] = self.score_pairs(left, right, rows, columns)
            return scores

        return score_texts


class RaggedRetriever:
    """Each process holds all the queries, and searches its shard of the corpus."""

    def __init__(
        self, embedder: RaggedEmbedder, labels: RelevanceIndex, context: ExecutionContext, engine: str
    ) -> None:
        self.embedder, self.labels, self.context, self.engine = embedder, labels, context, engine
        query_encoder, document_encoder = embedder.encoders
        self.device, encode, texts = query_encoder.device, embedder.encode_finite, labels.texts
        self.queries = context.encode_ragged(query_encoder, encode, texts, labels.anchors)
        documents = np.arange(labels.num_documents)
        self.documents = context.encode_ragged(document_encoder, encode, texts, documents, is_sharded=True)
        self.outside_positives = context.encode_ragged(document_encoder, encode, texts, labels.outside_positives)

    def search(self, queries: np.ndarray, k: int) -> Hits:
        hits = []
        for batch in np.array_split(queries, -(-len(queries) // QUERY_BATCH_SIZE)):
            vectors = self.queries.take(batch).to(self.device)
            hits.append(self.search_blocks(partial(self.embedder.score_all, vectors), batch, k))
        return Hits.concatenate(hits)

    def search_blocks(self, score: Callable[[RaggedArray], Tensor], queries: np.ndarray, k: int) -> Hits:
        """Return the top `k` of the corpus, where `score` maps a block of it to [`queries`, documents] scores."""
        top, mask = RunningTopK(len(queries), k, self.device), self.labels.get_group_mask(queries)
        for start, block in self.documents.iter_blocks():
            self.context.check_canceled()
            with torch.autocast(self.device.type, enabled=False):
                top.merge_block(mask.apply(score(block.to(self.device)), start), start)
        return top.to_hits().merge_shards(self.context.processes)

    def score(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        labels, scores = self.labels, np.full(documents.shape, -np.inf, np.float32)
        is_outside = documents >= labels.num_documents
        outside_ids = np.where(is_outside, np.searchsorted(labels.outside_positives, documents), -1)
        ids_by_store = (self.documents, np.where(is_outside, -1, documents)), (self.outside_positives, outside_ids)
        for start in range(0, len(queries), QUERY_BATCH_SIZE):
            batch = slice(start, start + QUERY_BATCH_SIZE)
            vectors = self.queries.take(queries[batch]).to(self.device)
            for store, ids in ids_by_store:
                for positions, columns, block in store.group_by_block(ids[batch].ravel()):
                    rows, block = positions // ids.shape[1], block.to(self.device)
                    scores[batch].flat[positions] = self.embedder.score_pairs(vectors, block, rows, columns)
        return np.max(self.context.processes.gather(scores), axis=0)

    def get_recall(self) -> float:
        return 1.0

    @cached_property
    def dense(self) -> DenseRetriever:
        pool, processes = self.embedder.pool_vectors, self.context.processes
        queries = torch.cat([pool(block) for _, block in self.queries.iter_blocks()])
        outside = torch.cat([queries[:0], *(pool(block) for _, block in self.outside_positives.iter_blocks())])
        documents = VectorStore(processes.get_shard_range(self.labels.num_documents), processes)
        documents.extend(pool(block) for _, block in self.documents.iter_blocks())
        embeddings = Embeddings(self.labels, queries, documents, outside, self.device)
        encode = partial(self.embedder.encode_finite, self.embedder.encoders[0])
        return DenseRetriever(embeddings, lambda texts: pool(encode(texts)), self.engine)
