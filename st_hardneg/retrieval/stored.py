"""Precomputed vectors, used instead of a model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from st_hardneg.corpus.adjacency import find_sorted
from st_hardneg.corpus.keys import hash_texts
from st_hardneg.corpus.text_table import BLOCK_SIZE
from st_hardneg.encoding.function_encoder import FunctionEncoder
from st_hardneg.retrieval.dense import DenseEmbedder


class _VectorTable:
    """Looks up `vectors` by their `texts`. `name` is the argument's name in error messages."""

    def __init__(self, texts: Iterable[str], vectors: Any, name: str) -> None:
        self._keys, self._rows = np.unique(keys := hash_texts(texts), return_index=True)
        self._vectors, self._name = vectors if hasattr(vectors, "shape") else np.array(list(vectors)), name
        if len(self._vectors.shape) != 2 or self._vectors.shape[0] != len(keys):
            raise ValueError(
                f"There are {len(keys):,} {name}, but their vectors have the shape {tuple(self._vectors.shape)}. "
                "Pass one vector for each, in the same order."
            )

    def __call__(self, texts: list[str]) -> Any:
        indices = find_sorted(self._keys, hash_texts(texts))
        if (indices < 0).any():
            raise ValueError(
                f"There is no stored vector for {texts[int(np.argmax(indices < 0))]!r:.80}: it is not among the "
                f"{self._name}. Every query, positive and document of the corpus needs one."
            )
        return self._vectors[self._rows[indices]]


class StoredVectors(DenseEmbedder):
    """Vectors that were computed elsewhere, used instead of a model. A memory-mapped array is read a block at a time.

    Args:
        texts: The documents and the positives, and the queries unless `queries` is passed.
        vectors: One row for each of `texts`.
        queries: The queries, if they were embedded separately.
        query_vectors: One row for each of `queries`.
        similarity: The similarity function of two vectors.

    Example::

        stored = StoredVectors(corpus, np.load("corpus.npy", mmap_mode="r"), queries, np.load("queries.npy"))
        miner = HardNegativeMiner(stored, pairs, corpus)
    """

    def __init__(
        self,
        texts: Iterable[str],
        vectors: Any,
        queries: Iterable[str] | None = None,
        query_vectors: Any = None,
        *,
        similarity: Literal["cosine", "dot"] = "cosine",
    ) -> None:
        if similarity not in ("cosine", "dot"):
            raise ValueError(f"similarity={similarity!r} must be 'cosine' or 'dot'.")
        if (queries is None) != (query_vectors is None):
            raise ValueError("Pass both queries and query_vectors, or neither.")
        document_table = _VectorTable(texts, vectors, "texts")
        query_table = document_table if queries is None else _VectorTable(queries, query_vectors, "queries")
        query_encoder = FunctionEncoder(query_table, "", BLOCK_SIZE, similarity == "cosine")
        super().__init__((query_encoder, replace(query_encoder, embed=document_table)))
