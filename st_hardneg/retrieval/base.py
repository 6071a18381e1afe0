"""The `Retriever` and `Embedder` contracts between a mining job and the model that ranks the corpus."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from st_hardneg.corpus.adjacency import get_csr_neighbors
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import split_into_batches
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.encoding.model_encoder import ModelEncoder
from st_hardneg.retrieval.hits import Hits

if TYPE_CHECKING:
    from st_hardneg.retrieval.dense import DenseRetriever

PairScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]  # scores aligned query ids and text ids


class Retriever(Protocol):
    """Ranks the corpus and scores pairs, by their ids in a `RelevanceIndex`. All processes must make the same calls."""

    def search(self, queries: np.ndarray, k: int) -> Hits:
        """Return the top `k` documents of each of `queries` [queries], padded if the corpus has fewer.

        The documents in a query's `RelevanceIndex.get_group_mask` are left out.
        """

    def score(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Score each of `queries` against its row of `documents` [queries, k], which may include outside positives."""

    @property
    def dense(self) -> "DenseRetriever":
        """The single-vector retriever in which suspects are estimated. Other model types approximate their scores."""

    def get_recall(self) -> float:
        """Return the measured recall of `search`, which is 1 for exact search."""


class Embedder(ABC):
    """A model of any type that can rank a corpus."""

    @abstractmethod
    def create_retriever(self, labels: RelevanceIndex, context: ExecutionContext, engine: str) -> Retriever:
        """Encode all texts of `labels` in `context`, and return a retriever with `engine`: auto, exact or faiss."""

    @abstractmethod
    def create_scorer(self, labels: RelevanceIndex, context: ExecutionContext) -> PairScorer:
        """Return a scorer that encodes only the requested texts of `labels`, in `context` but in this process alone."""

    @property
    def model_encoders(self) -> tuple[ModelEncoder, ModelEncoder] | None:
        """The query and document encoders of a sentence-transformers model, or None for any other."""
        return None


def score_positives(labels: RelevanceIndex, retriever: Retriever, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated scores of the positives of `queries`, and the start offset of each query."""
    rows, positives = get_csr_neighbors(labels.positives, queries)
    batches = split_into_batches(np.arange(len(rows)), 2**16)
    scores = [retriever.score(queries[rows[batch]], positives[batch, None])[:, 0] for batch in batches]
    return np.concatenate(scores), np.searchsorted(rows, np.arange(len(queries)))


def score_lowest_positives(labels: RelevanceIndex, retriever: Retriever, queries: np.ndarray) -> np.ndarray:
    """Return the lowest score among the positives of each of `queries`."""
    return np.minimum.reduceat(*score_positives(labels, retriever, queries))
