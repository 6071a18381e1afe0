"""A smoothed embedding space, in which false negatives outrank true hard negatives more often than in the model's.

Queries and documents move most of the way to their nearest pair centroids, which contracts each topic's cluster.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from st_hardneg.corpus.adjacency import get_csr_neighbors
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.retrieval.embeddings import Embeddings
from st_hardneg.retrieval.index import DenseIndex

MAX_PARTITION_SIZE = 4096  # centroids search only their partition, so that time is linear in the number of queries
NEIGHBOR_COUNT_BOUNDS = (2, 10)


def compute_pair_centroids(embeddings: Embeddings, queries: np.ndarray) -> Tensor:
    """Return [queries, embedding_dim]: the unit vector halfway between each of `queries` and its positives."""
    rows, positives = get_csr_neighbors(embeddings.labels.positives, queries)
    sums = torch.zeros(len(queries), embeddings.queries.shape[1])
    for start in range(0, len(rows), 2**16):
        chunk = slice(start, start + 2**16)
        sums.index_add_(0, torch.from_numpy(rows[chunk]), normalize(embeddings.get_document_vectors(positives[chunk])))
    return compute_centroids(embeddings.queries[queries], sums)


def compute_centroids(queries: Tensor, positives: Tensor) -> Tensor:
    return normalize(normalize(queries) + normalize(positives))


def partition_by_similarity(vectors: Tensor, rows: Tensor) -> list[Tensor]:
    """Bisect `rows` along the first principal component of their `vectors`, down to `MAX_PARTITION_SIZE`."""
    if len(rows) <= MAX_PARTITION_SIZE:
        return [rows]
    sample = vectors[rows[:: -(-len(rows) // 512)]]
    sample = sample - sample.mean(0)
    direction = sample[0]
    for _ in range(8):  # power iteration
        direction = normalize(sample.T @ (sample @ direction), dim=0)
    halves = rows[(vectors[rows] @ direction).argsort(stable=True)].chunk(2)
    return [partition for half in halves for partition in partition_by_similarity(vectors, half)]


class SmoothedSpace:
    """The smoothed vectors of the centroids (`queries`) and of the `documents`, with an `index` of the documents."""

    def __init__(
        self, centroids: Tensor, documents: VectorStore, queries_per_document: float, engine: str, device: torch.device
    ) -> None:
        """`queries_per_document` estimates the number of `centroids` to which a document is relevant."""
        self._centroids = centroids
        # Half the pairs of an average topic, so that the neighbors stay within the topic.
        self._neighbor_count = min(int(np.clip(queries_per_document / 2, *NEIGHBOR_COUNT_BOUNDS)), len(centroids))
        self._centroid_index = DenseIndex(VectorStore.from_tensor(centroids), len(documents.shard), engine, device)
        self.documents = documents.map(self.smooth_vectors)
        self.index = DenseIndex(self.documents, len(centroids), engine, device)
        self.queries = torch.empty_like(centroids)
        for rows in partition_by_similarity(centroids, torch.arange(len(centroids))):
            partition = centroids[rows]
            index = DenseIndex(VectorStore.from_tensor(partition), 0, "exact", device)
            self.queries[rows] = self._blend_neighbors(partition, partition, index)

    def smooth_vectors(self, vectors: Tensor) -> Tensor:
        return self._blend_neighbors(normalize(vectors), self._centroids, self._centroid_index)

    def _blend_neighbors(self, vectors: Tensor, centroids: Tensor, index: DenseIndex) -> Tensor:
        nearest = torch.from_numpy(index.search(vectors, self._neighbor_count).ids)
        return normalize(vectors / 3 + embedding_bag(nearest.clamp(min=0), centroids))
