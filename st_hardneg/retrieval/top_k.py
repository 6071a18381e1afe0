"""Top-k selection over a stream of score blocks."""

import math

import torch
from torch import Tensor

from st_hardneg.retrieval.hits import Hits


class RunningTopK:
    """The `k` highest scores of each query so far, and their document ids, unsorted."""

    def __init__(self, num_queries: int, k: int, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.scores = torch.full((num_queries, k), -math.inf, dtype=dtype, device=device)
        self.ids = torch.full_like(self.scores, -1, dtype=torch.long)

    def merge_block(self, scores: Tensor, first_id: int, first_row: int = 0) -> None:
        """Merge `scores` [queries, documents], whose documents start at `first_id` and queries at `first_row`."""
        rows, k = slice(first_row, first_row + len(scores)), self.ids.shape[1]
        values, columns = select_top_k(scores, k)
        self.scores[rows], top_indices = torch.cat([self.scores[rows], values], 1).topk(k, sorted=False)
        self.ids[rows] = torch.cat([self.ids[rows], columns + first_id], 1).gather(1, top_indices)

    def to_hits(self) -> Hits:
        return Hits.from_scores(self.scores.cpu().numpy(), self.ids.cpu().numpy(), self.ids.shape[1])


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the unsorted top `k` of each row of `scores`, reading only the `k` column groups of highest maximum."""
    row_count, column_count = scores.shape
    if column_count <= 4 * k:
        return scores.topk(min(k, column_count), sorted=False)
    size = math.isqrt(column_count // k)
    group_count = column_count // size  # group g has the columns g, g + group_count, …
    groups = scores[:, : size * group_count].unflatten(1, (size, group_count)).amax(1).topk(k, sorted=False).indices
    members = (groups[:, None] + group_count * torch.arange(size, device=scores.device)[:, None]).flatten(1)
    remainder = torch.arange(size * group_count, column_count, device=scores.device).expand(row_count, -1)
    columns = torch.cat([members, remainder], 1)
    values, top_indices = scores.gather(1, columns).topk(k, sorted=False)
    return values, columns.gather(1, top_indices)
