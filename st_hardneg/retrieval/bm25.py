"""Lexical retrieval with BM25."""

import sys
from collections.abc import Iterable
from functools import cache, cached_property
from types import ModuleType

import numpy as np
import torch
from scipy.sparse import csc_array, csr_array
from sentence_transformers.util import get_device_name
from torch import Tensor

from st_hardneg.corpus.adjacency import find_sorted
from st_hardneg.corpus.groups import GroupMask
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import BLOCK_SIZE, split_into_batches
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.retrieval.base import Embedder, PairScorer
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.retrieval.embeddings import Embeddings
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.sketch import compute_sketch
from st_hardneg.retrieval.sparse import score_sparse_pairs
from st_hardneg.retrieval.terms import split_terms


def import_bm25s() -> ModuleType:
    """Import bm25s with JAX hidden. bm25s would initialize JAX, which reserves three quarters of the GPU's memory."""
    jax_module = sys.modules.get("jax.lax")
    sys.modules["jax.lax"] = None  # type: ignore[assignment]
    try:
        import bm25s
    finally:
        del sys.modules["jax.lax"]
        if jax_module is not None:
            sys.modules["jax.lax"] = jax_module
    return bm25s


class BM25Index:
    """An index of lowercased terms with English stemming, which leaves most terms of other languages unchanged."""

    def __init__(self, documents: Iterable[str], searchable_count: int | None = None) -> None:
        """Index `documents`. Only the first `searchable_count` can be returned by a search."""
        import Stemmer

        bm25s = import_bm25s()
        self._tokenizer = bm25s.tokenization.Tokenizer(
            lower=False, splitter=split_terms, stemmer=Stemmer.Stemmer("english"), stopwords=None
        )
        terms = list(self._tokenizer.streaming_tokenize(documents, update_vocab=True))
        self._size = len(terms) if searchable_count is None else searchable_count
        self._index = bm25s.BM25()
        self._index.index(self._tokenizer.to_tokenized_tuple(terms), show_progress=False)

    @cached_property
    def weights(self) -> csr_array:
        """The [documents, terms] weights. A query's score is the sum of the weights of its terms."""
        index = self._index.scores
        shape = index["num_docs"], len(index["indptr"]) - 1
        return csc_array((index["data"], index["indices"], index["indptr"]), shape).tocsr()

    def count_terms(self, queries: Iterable[str]) -> csr_array:
        """Return the [queries, terms] counts of `queries`."""
        terms = list(self._tokenizer.streaming_tokenize(queries, update_vocab=False))
        rows, columns = np.arange(len(terms)).repeat(list(map(len, terms))), np.concatenate(terms).astype(int)
        return csr_array((np.ones(len(rows), np.float32), (rows, columns)), (len(terms), self.weights.shape[1]))

    def search(self, queries: list[str], k: int, mask: GroupMask | None = None) -> Hits:
        """Return the top `k` documents of each of `queries`, without those in its row of `mask`."""
        scores = np.empty((len(queries), min(k, self._size)), np.float32)
        ids = np.empty(scores.shape, np.int64)
        # A tiny slope breaks the ties among unmatched documents, which would slow down `argpartition`.
        slope = np.arange(self._size, dtype=np.float32) * np.float32(1e-30)
        masks = mask.select_texts(slice(self._size)).iter_rows() if mask and mask.has_group.any() else None
        for row, terms in enumerate(self._tokenizer.streaming_tokenize(queries, update_vocab=False)):
            all_scores = self._index.get_scores_from_ids(terms)[: self._size]
            sort_keys = slope - all_scores
            if masks is not None:
                masked = np.flatnonzero(next(masks))
                all_scores[masked], sort_keys[masked] = -np.inf, masked + 1
            ids[row] = np.argpartition(sort_keys, ids.shape[1] - 1)[: ids.shape[1]]
            scores[row] = all_scores[ids[row]]
        return Hits.from_scores(scores, ids, k)


class BM25Retriever:
    """Term weights depend on the whole corpus, so each process indexes all of it and searches a shard of queries."""

    def __init__(self, labels: RelevanceIndex, processes: ProcessGroup, engine: str) -> None:
        self._labels, self._processes, self._engine = labels, processes, engine
        # Dataset documents outside the corpus come last. They can be scored, but are never retrieved.
        self._ids = np.unique(np.r_[: labels.num_documents, labels.outside_positives, labels.dataset_negatives.indices])
        texts = (text for block in split_into_batches(self._ids, BLOCK_SIZE) for text in labels.texts[block])
        self._index = BM25Index(texts, searchable_count=labels.num_documents)

    def search(self, queries: np.ndarray, k: int) -> Hits:
        shard = self._processes.get_shard_range(len(queries))
        queries = queries[shard.start : shard.stop]
        hits = self._index.search(self._labels.get_query_texts(queries), k, self._labels.get_group_mask(queries))
        return Hits.concatenate(self._processes.gather(hits))

    @cached_property
    def _query_terms(self) -> csr_array:
        blocks = split_into_batches(np.arange(self._labels.num_queries), BLOCK_SIZE)
        return self._index.count_terms(text for block in blocks for text in self._labels.get_query_texts(block))

    def score(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        indices, scores = find_sorted(self._ids, documents), np.full(documents.shape, -np.inf, np.float32)
        rows = queries[np.nonzero(indices >= 0)[0]]
        scores[indices >= 0] = score_sparse_pairs(self._query_terms, self._index.weights, rows, indices[indices >= 0])
        return scores

    def get_recall(self) -> float:
        return 1.0

    @cached_property
    def dense(self) -> DenseRetriever:
        """A retriever of sketches. Both roles are weighted by the root of the IDF, so queries are comparable too."""
        labels, weights = self._labels, self._index.weights
        document_frequencies = np.bincount(weights.indices, minlength=weights.shape[1]).clip(1)
        sqrt_idf = np.sqrt(np.log1p(weights.shape[0] / document_frequencies))

        def sketch_documents(ids: np.ndarray) -> Tensor:
            return compute_sketch(weights[find_sorted(self._ids, ids)] / sqrt_idf)

        def sketch_queries(counts: csr_array) -> Tensor:
            return compute_sketch(counts * sqrt_idf)

        documents = VectorStore(self._processes.get_shard_range(labels.num_documents), self._processes)
        documents.extend(map(sketch_documents, split_into_batches(np.array(documents.shard, int), BLOCK_SIZE)))
        vectors = sketch_queries(self._query_terms), documents, sketch_documents(labels.outside_positives)
        embeddings = Embeddings(labels, *vectors, torch.device(get_device_name()))
        return DenseRetriever(embeddings, lambda texts: sketch_queries(self._index.count_terms(texts)), self._engine)


class BM25Embedder(Embedder):
    """The embedder for the model name "bm25"."""

    def create_retriever(self, labels: RelevanceIndex, context: ExecutionContext, engine: str) -> BM25Retriever:
        return BM25Retriever(labels, context.processes, engine)

    def create_scorer(self, labels: RelevanceIndex, context: ExecutionContext) -> PairScorer:
        retriever = cache(lambda: self.create_retriever(labels, context, "exact"))
        # The empty text matches no term.
        return lambda queries, texts: retriever().score(queries, texts[:, None])[:, 0].clip(min=0)
