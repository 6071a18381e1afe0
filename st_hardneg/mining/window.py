"""Rank windows, and the order in which a query's candidates are tried."""

from dataclasses import dataclass

import numpy as np

from st_hardneg.config.settings import MinerSettings
from st_hardneg.corpus.keys import mix_splitmix64


@dataclass(frozen=True)
class RankWindow:
    """The ranks from which each query's negatives are sampled. Masks and sort keys are [queries, k]."""

    settings: MinerSettings
    suspect_counts: np.ndarray  # [queries]
    round_index: int

    def _get_auto_sizes(self, queries: np.ndarray) -> np.ndarray:
        return np.maximum(self.settings.num_negatives + 2, self.suspect_counts[queries] // 3)

    def get_end_ranks(self, queries: np.ndarray) -> np.ndarray:
        """Return the rank at which the window of each of `queries` ends, if only suspects are rejected."""
        if self.settings.rank_window == "auto":
            return self.suspect_counts[queries] + self._get_auto_sizes(queries)
        return np.full(len(queries), self.settings.rank_window[1])

    def is_past_start(self, is_unlabeled: np.ndarray) -> np.ndarray:
        """Return the mask of the unlabeled hits at or past the window's start."""
        start = 0 if self.settings.rank_window == "auto" else self.settings.rank_window[0]
        return is_unlabeled & (is_unlabeled.cumsum(1) > start)

    def is_before_end(self, queries: np.ndarray, is_unlabeled: np.ndarray, is_suspect: np.ndarray) -> np.ndarray:
        if self.settings.rank_window == "auto":
            return (is_unlabeled & ~is_suspect).cumsum(1) <= self._get_auto_sizes(queries)[:, None]
        return is_unlabeled.cumsum(1) <= self.settings.rank_window[1]

    def compute_sort_keys(self, query_keys: np.ndarray, document_keys: np.ndarray) -> np.ndarray:
        """Return a negative key per hit; lower keys are tried first. Batching and row order do not affect them."""
        if self.settings.sampling == "top":
            return np.broadcast_to(np.arange(-document_keys.shape[1], 0), document_keys.shape)
        return -1 - (self.hash_pairs(query_keys, document_keys) >> np.uint64(2)).astype(np.int64)

    def hash_pairs(self, query_keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
        """Return pseudo-random integers that depend only on the seed, the round, `query_keys` and `other_keys`."""
        salt = mix_splitmix64(np.array([(self.round_index << 32) + self.settings.seed]))
        return mix_splitmix64(mix_splitmix64(query_keys.view(np.uint64) ^ salt)[:, None] ^ other_keys.view(np.uint64))

    def sample_unconfirmed_suspects(self, is_unconfirmed: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
        """Return a mask of the `2 * num_negatives // 3` top-ranked unconfirmed suspects with the lowest `sort_keys`.

        True negatives among them are the hardest ones, and the loss still ranks false negatives above other documents.
        """
        count = 2 * self.settings.num_negatives // 3
        if not count or not is_unconfirmed.any():
            return np.zeros_like(is_unconfirmed)
        is_eligible = is_unconfirmed & (is_unconfirmed.cumsum(1) <= count + 2)
        max_keys = np.sort(np.where(is_eligible, sort_keys, 0), axis=1)[:, :count][:, -1:]
        return is_eligible & (sort_keys <= max_keys)

    def order_candidates(self, in_window: np.ndarray, is_priority: np.ndarray, sort_keys: np.ndarray) -> np.ndarray:
        """Return column indices in trial order: `is_priority`, then `in_window` by `sort_keys`, the rest by rank."""
        priorities = np.where(in_window, sort_keys, np.arange(sort_keys.shape[1]))
        return np.argsort(np.where(is_priority, np.iinfo(np.int64).min, priorities), axis=1)
