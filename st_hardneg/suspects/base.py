"""The `SuspectEstimator` contract and its result types. A suspect is a probable false negative."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array

from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.retrieval.base import Retriever


class SuspectCounts(NamedTuple):
    """The number of suspects per query, and how many of the top-ranked ones are confirmed and pseudo-positives."""

    total: np.ndarray  # [queries]
    confirmed: np.ndarray  # [queries]
    pseudo_positive: np.ndarray  # [queries]

    @classmethod
    def create_constant(cls, query_count: int, count: int = 0) -> "SuspectCounts":
        return cls(np.full(query_count, count), np.full(query_count, count), np.full(query_count, count // 2))


class Verdicts(NamedTuple):
    """Relevance verdicts, one per (query, document) pair. Checkpoints store the field names."""

    keys: np.ndarray  # text key of the query
    documents: np.ndarray  # document id
    answers: np.ndarray  # whether the document is relevant to the query

    @classmethod
    def create_empty(cls) -> "Verdicts":
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, bool))

    def concatenate(self, other: "Verdicts") -> "Verdicts":
        return Verdicts(*map(np.concatenate, zip(self, other, strict=True)))


class SuspectEstimate(NamedTuple):
    """One round's suspects, and the state that later rounds reuse."""

    grades: csr_array  # [queries, texts], with `SuspectGrade` values
    counts: SuspectCounts | None  # estimated without verdicts; None while the model cannot retrieve
    verdicts: Verdicts

    @classmethod
    def create_empty(cls, labels: RelevanceIndex) -> "SuspectEstimate":
        return cls(csr_array(labels.positives.shape, dtype=np.int8), None, Verdicts.create_empty())


class SuspectEstimator(Protocol):
    """Estimates each query's false negatives. It keeps no state between rounds, so checkpoints can resume it."""

    def find_suspects(self, labels: RelevanceIndex, retriever: Retriever, previous: SuspectEstimate) -> SuspectEstimate:
        """Return the suspects of the queries in `labels`. Every process must return the same ones.

        Args:
            labels: The queries, their labeled positives and the corpus.
            retriever: This round's ranking of the corpus.
            previous: The previous round's estimate, which is empty in the first round.
        """
