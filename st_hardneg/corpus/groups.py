"""Masks by `group_column` that list no (query, member) pairs, whose number is quadratic in the size of a group."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from st_hardneg.corpus.adjacency import build_adjacency_matrix, gather_csr_values

# A *large* group has more members than both of these, and is masked during the search. A smaller one is skipped by
# searching deeper, which any engine can do.
MAX_SMALL_SIZE, MAX_SMALL_FRACTION = 128, 1 / 256
MASKS_GROUP, IN_GROUP = -1, -2  # in place of a link's grade: from an anchor, or from a member, to a group's key


@dataclass(frozen=True)
class GroupMask:
    """The members of the groups of some queries, except for each query's positives."""

    query_groups: csr_array  # [queries, groups]
    positives: csr_array  # [queries, texts]
    text_groups: csr_array  # [texts, groups]

    def __getitem__(self, rows: np.ndarray | slice) -> "GroupMask":
        return GroupMask(self.query_groups[rows], self.positives[rows], self.text_groups)

    def select_texts(self, ids: np.ndarray | slice) -> "GroupMask":
        return GroupMask(self.query_groups, self.positives[:, ids], self.text_groups[ids])

    @property
    def has_group(self) -> np.ndarray:
        """Whether each query has a group."""
        return np.diff(self.query_groups.indptr) > 0

    def contains(self, ids: np.ndarray) -> np.ndarray:
        """Return whether each of `ids` [queries, k] is masked for its query."""
        if not self.query_groups.nnz:
            return np.zeros(ids.shape, bool)
        return self.contains_pairs(np.arange(len(ids)).repeat(ids.shape[1]), ids.ravel()).reshape(ids.shape)

    def contains_pairs(self, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return whether each of `ids` is masked for the query in the same position of `rows`."""
        is_shared = self.query_groups[rows].multiply(self.text_groups[ids]).sum(1) > 0
        return is_shared & (ids >= 0) & ~gather_csr_values(self.positives, rows, ids[:, None])[:, 0]

    def to_dense(self, device: torch.device | str = "cpu") -> Tensor:
        """Return the [queries, texts] mask on `device`."""
        if not len(groups := np.unique(self.query_groups.indices)):
            return torch.zeros(self.positives.shape, dtype=torch.bool, device=device)
        queries, texts = (torch.from_numpy(m[:, groups].toarray()) for m in (self.query_groups, self.text_groups))
        mask = queries.to(device).float() @ texts.to(device).float().T > 0
        mask[tuple(torch.from_numpy(indices).long() for indices in self.positives.nonzero())] = False
        return mask

    def iter_rows(self) -> Iterator[np.ndarray]:
        """Yield the rows of `to_dense`, with few in memory at once."""
        query_count, text_count = self.positives.shape
        for start in range(0, query_count, step := 1 + 2**22 // text_count):
            yield from self[start : start + step].to_dense().numpy()

    def apply(self, scores: Tensor, first_id: int) -> Tensor:
        """Write -inf into `scores` [queries, documents] where masked. Its documents start at `first_id`."""
        if not self.query_groups.nnz:
            return scores
        block = self.select_texts(slice(first_id, first_id + scores.shape[1]))
        return scores.masked_fill_(block.to_dense(scores.device), -torch.inf)


def index_group_links(links: np.ndarray, sources: np.ndarray, size: int) -> tuple[csr_array, csr_array] | None:
    """Return the groups that each of a batch's `size` texts masks and belongs to, or None if `links` has no groups.

    `sources` has the index of the text at which each link starts.
    """
    if not (is_group := links[:, 2] < 0).any():
        return None
    keys, groups = np.unique(links[is_group, 1], return_inverse=True)
    sources, masks_group, shape = sources[is_group], links[is_group, 2] == MASKS_GROUP, (size, len(keys))
    masked = build_adjacency_matrix(sources[masks_group], groups[masks_group], shape)
    return masked, build_adjacency_matrix(sources[~masks_group], groups[~masks_group], shape)
