"""The result of a search."""

from typing import NamedTuple

import numpy as np

from st_hardneg.distributed import ProcessGroup


class Hits(NamedTuple):
    """The documents of each query by descending score. Padding has id -1 and score -inf."""

    scores: np.ndarray  # [queries, k]
    ids: np.ndarray  # [queries, k]

    @classmethod
    def from_scores(cls, scores: np.ndarray, ids: np.ndarray, k: int) -> "Hits":
        """Select the top `k` of each row of `scores` and `ids`. Ties go to the lower id, so that all engines agree."""
        padding = ((0, 0), (0, max(0, k - ids.shape[1])))
        scores, ids = np.pad(scores, padding, constant_values=-np.inf), np.pad(ids, padding, constant_values=-1)
        # A float's bits sort as the float does once the negative ones are flipped; the id fills the low half.
        bits = (-scores.astype(np.float32) + 0).view(np.int32).astype(np.int64)
        order = np.argsort(((bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32) + ids, axis=1)[:, :k]
        scores, ids = np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)
        return cls(scores, np.where(np.isneginf(scores), -1, ids))

    @classmethod
    def concatenate(cls, batches: list["Hits"]) -> "Hits":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def merge_shards(self, processes: ProcessGroup) -> "Hits":
        """Merge the hits of all `processes`, each from its shard."""
        if processes.size == 1:
            return self
        scores, ids = map(np.hstack, zip(*processes.gather(self), strict=True))
        return Hits.from_scores(scores, ids, self.ids.shape[1])
