"""Two-pass search for multi-vector models: approximate MaxSim selects candidates, and exact MaxSim scores them.

All queries are available in advance, and their tokens are redundant. So the tokens are clustered, and the first pass
computes each document's best match once per cluster instead of once per token.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.ragged import RaggedArray, RaggedStore
from st_hardneg.devices import to_device
from st_hardneg.retrieval.faiss_index import TARGET_RECALL
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.ragged import QUERY_BATCH_SIZE, RaggedRetriever

MAX_EXHAUSTIVE_CPU, MAX_EXHAUSTIVE_GPU = 2**32, 2**39  # query × document tokens that take seconds to score
TOKENS_PER_CLUSTER = 16
KMEANS_BATCH_SIZE = 2**15  # tokens
KMEANS_ITERATIONS = 3
RECALL_SAMPLE_SIZE = 64
PAIR_COST = 8  # a pair scored alone takes up to this many times as long as one in a full score matrix
MAX_DEPTH = 8192


class TwoPassRetriever(RaggedRetriever):
    """Uses a first pass in large jobs, with a candidate count that is calibrated on a sample of the queries."""

    _recall = 1.0

    def get_recall(self) -> float:
        return self._recall

    def search(self, queries: np.ndarray, k: int) -> Hits:
        if len(queries) <= 2 * RECALL_SAMPLE_SIZE or not self._has_first_pass or not (depth := self._find_depth(k)):
            return super().search(queries, k)
        hits = []
        for batch in np.array_split(queries, -(-len(queries) // min(QUERY_BATCH_SIZE, 2**22 // depth))):
            candidates = self._run_first_pass(batch, depth).ids
            hits.append(Hits.from_scores(self.score(batch, candidates), candidates, k))
        return Hits.concatenate(hits)

    @cached_property
    def _has_first_pass(self) -> bool:
        token_pairs = self.queries.num_entries * max(self.context.processes.gather(self.documents.num_entries))
        is_large = token_pairs > (MAX_EXHAUSTIVE_CPU if self.device.type == "cpu" else MAX_EXHAUSTIVE_GPU)
        return self.engine == "faiss" or (self.engine == "auto" and is_large)

    def _run_first_pass(self, queries: np.ndarray, k: int) -> Hits:
        all_centroids, all_weights = self._clusters
        rows = all_weights[queries]
        clusters, indices = np.unique(rows.indices, return_inverse=True)
        centroids = all_centroids.take(clusters).to(self.device)
        columns, starts = (to_device(array.astype(np.int64), self.device) for array in (indices, rows.indptr[:-1]))
        weights = to_device(rows.data, self.device)

        def score_approximately(documents: RaggedArray) -> Tensor:
            best_matches = self.embedder.score_all(centroids, documents)  # [centroids, documents]
            return embedding_bag(columns, best_matches, starts, mode="sum", per_sample_weights=weights)

        return self.search_blocks(score_approximately, queries, k)

    @cached_property
    def _clusters(self) -> tuple[RaggedStore, csr_array]:
        """The centroids as one-token queries, and their [queries, centroids] weights."""
        centroids, count, members, weights, lengths = RaggedStore(), 0, [], [], []
        for _, block in self.queries.iter_blocks():
            self.context.check_canceled()
            lengths.append(block.lengths)
            for tokens in block.values.to(self.device).split(KMEANS_BATCH_SIZE):
                vectors, nearest, products = _cluster_tokens(tokens)
                centroids.append(RaggedArray(vectors.cpu(), np.ones(len(vectors), int)))
                members.append(count + nearest.cpu().numpy())
                weights.append(products.cpu().numpy())
                count += len(vectors)
        entries = np.concatenate(weights), np.concatenate(members), np.append(0, np.concatenate(lengths).cumsum())
        return centroids, csr_array(entries, (self.labels.num_queries, count))

    def _find_depth(self, k: int) -> int | None:
        """Return the candidate count that reaches `TARGET_RECALL` at `k`, or None if exhaustive search is as fast."""
        if k >= self._max_depth:
            return None
        expected, actual = self._sample_rankings
        recalls = np.stack(list(map(np.isin, actual, expected[:, :k]))).cumsum(1) / k  # [queries, depths]
        # Two standard errors, since the queries are a sample.
        is_sufficient = recalls.mean(0) - 2 * recalls.std(0) / np.sqrt(len(recalls)) >= TARGET_RECALL
        if not is_sufficient.any():
            return None
        depth = max(k, int(is_sufficient.argmax()) + 1)
        self._recall = min(self._recall, float(recalls[:, depth - 1].mean()))
        return depth

    @property
    def _max_depth(self) -> int:
        return min(self.labels.num_documents // PAIR_COST, MAX_DEPTH)

    @cached_property
    def _sample_rankings(self) -> tuple[np.ndarray, np.ndarray]:
        """The exact ranking and the first-pass ranking of a sample of queries."""
        queries = sample_indices(self.labels.num_queries, RECALL_SAMPLE_SIZE)
        return super().search(queries, self._max_depth).ids, self._run_first_pass(queries, self._max_depth).ids


def _cluster_tokens(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Run spherical k-means on `tokens`. Return the centroids, each token's cluster, and its inner product with it."""

    def assign_clusters(centroids: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            return torch.cat([(batch @ centroids.T).argmax(1) for batch in tokens.split(1024)])

    seeds = sample_indices(len(tokens), -(-len(tokens) // TOKENS_PER_CLUSTER))
    centroids = normalize(tokens[to_device(seeds, tokens.device)])
    for _ in range(KMEANS_ITERATIONS):
        members = assign_clusters(centroids)
        centroids = normalize(torch.zeros_like(centroids).index_add_(0, members, tokens))
    return centroids, members, (tokens * centroids[members]).sum(1)
