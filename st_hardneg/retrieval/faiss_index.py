"""Approximate search with faiss, widened until its measured recall reaches a target."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.vector_store import VectorStore, assemble_vectors
from st_hardneg.retrieval.exact import ExactIndex
from st_hardneg.retrieval.hits import Hits

TARGET_RECALL = 0.95
RECALL_SAMPLE_SIZE = 256
MIN_DOCUMENTS = 2048  # fewer cannot train the quantizers


class FaissIndex:
    """An IVF index of 4-bit product codes, whose candidates are rescored with the stored `vectors`."""

    def __init__(self, vectors: VectorStore, exact: ExactIndex) -> None:
        import faiss  # it crashes beside torch on some Macs, so only a job that needs it loads it

        self.vectors, self.exact = vectors, exact
        self.recall = 1.0  # as last measured
        self._parameters_by_k: dict[int, tuple[int, int] | None] = {}
        size = len(vectors.shard)
        self._list_count = math.isqrt(size)
        ids = vectors.shard.start + sample_indices(size, max(24 * self._list_count, 4096))
        sample = assemble_vectors(vectors.take_local(ids), len(ids)).numpy()
        self._centroid = sample.mean(0)  # centering preserves each query's ranking, and reduces quantization error
        dim = sample.shape[1]
        description = f"IVF{self._list_count},PQ{dim if dim % 2 else dim // 2}x4fs"
        index: Any = faiss.index_factory(dim, description, faiss.METRIC_INNER_PRODUCT)
        self._index = index
        index.cp.niter, index.cp.min_points_per_centroid = 6, 1
        index.pq.cp.niter, index.pq.cp.max_points_per_centroid = 5, 64
        self._index.train(sample - self._centroid)
        pending: list[np.ndarray] = []
        for start, block in vectors.iter_blocks():  # each `add` repacks the lists' tails, so large calls are faster
            pending.append(block.cpu().numpy() - self._centroid)
            if len(pending) == 8 or start + len(block) == vectors.shard.stop:
                self._index.add(np.concatenate(pending))
                pending.clear()

    def search(self, queries: Tensor, k: int) -> Hits:
        if k not in self._parameters_by_k:
            if len(queries) <= RECALL_SAMPLE_SIZE:  # calibration would search all of them exactly
                return self.exact.search(queries, k)
            sample = queries[sample_indices(len(queries), RECALL_SAMPLE_SIZE)]
            self._parameters_by_k[k] = self._tune_parameters(sample, k)
        if (parameters := self._parameters_by_k[k]) is None:
            return self.exact.search(queries, k)
        batches = queries.split(max(1, 2**21 // parameters[1]))
        return Hits.concatenate([self._search(batch, k, *parameters) for batch in batches])

    def _find_candidates(self, queries: Tensor, nprobe: int, count: int) -> np.ndarray:
        self._index.nprobe = nprobe
        ids = self._index.search(queries.numpy(), count)[1]
        return np.where(ids < 0, -1, ids + self.vectors.shard.start)

    def _search(self, queries: Tensor, k: int, nprobe: int, count: int) -> Hits:
        ids = self._find_candidates(queries, nprobe, count)
        return Hits.from_scores(self.vectors.score_local(queries, ids), ids, k)

    def _tune_parameters(self, queries: Tensor, k: int) -> tuple[int, int] | None:
        """Return (nprobe, candidate count) that reach `TARGET_RECALL` on `queries`, or None if exact is as fast."""
        expected = self.exact.search(queries, k).ids

        def measure_recall(nprobe: int, count: int) -> tuple[float, float]:
            actual = self._find_candidates(queries, nprobe, count)
            recalls = [np.isin(ids[ids >= 0], row).mean() for ids, row in zip(expected, actual, strict=True)]
            return float(np.mean(recalls)), float(np.std(recalls) / math.sqrt(len(recalls)))

        parameters = (4, k + k // 2 + 8)
        recall, error = measure_recall(*parameters)
        while recall - 2 * error < TARGET_RECALL:  # two standard errors, since `queries` is a sample
            wider = [(parameters[0] * 3 // 2, parameters[1]), (parameters[0], parameters[1] * 3 // 2)]
            (recall, error), parameters = max(((measure_recall(*p), p) for p in wider), key=lambda result: result[0][0])
            if parameters[0] > self._list_count // 2 or parameters[1] > 16 * k + 128:
                self.recall = 1.0
                return None
        self.recall = recall
        return parameters
