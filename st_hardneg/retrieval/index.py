"""Dense search over all processes' shards, with the engine that suits the job."""

import torch
from torch import Tensor

from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.retrieval.exact import ExactIndex
from st_hardneg.retrieval.faiss_index import MIN_DOCUMENTS, FaissIndex
from st_hardneg.retrieval.hits import Hits

# Below these sizes faiss saves too little time to justify approximate results.
MIN_FAISS_QUERIES = 20_000
MIN_FAISS_DOCUMENTS = 200_000


class DenseIndex:
    """Each process searches its shard of `vectors`, and the hits are merged."""

    def __init__(self, vectors: VectorStore, num_queries: int, engine: str, device: torch.device) -> None:
        self.processes, size = vectors.processes, len(vectors.shard)
        exact = ExactIndex(vectors, device)
        is_large = num_queries >= MIN_FAISS_QUERIES and size >= MIN_FAISS_DOCUMENTS
        if engine == "auto" and device.type == "cpu" and is_large:
            engine = "faiss"
        self.engine = FaissIndex(vectors, exact) if engine == "faiss" and size >= MIN_DOCUMENTS else exact

    def search(self, queries: Tensor, k: int) -> Hits:
        return self.engine.search(queries, k).merge_shards(self.processes)

    def get_recall(self) -> float:
        """Return the lowest recall of any shard. Every process must call this."""
        return min(self.processes.gather(self.engine.recall))
