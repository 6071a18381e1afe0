"""Exact inner-product search, one block at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from st_hardneg.corpus.vector_store import VectorStore, score_pairs
from st_hardneg.devices import retry_on_out_of_memory
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.top_k import RunningTopK

CPU_BLOCK_SIZE = 4096  # documents that stay in the CPU cache while every query is scored
FLOAT16_ERROR = 2**-9  # bounds the error of a product of unit vectors: three roundings, plus one as a margin


class ExactIndex:
    """Searches this process's shard of `vectors` on `device`, streaming its blocks."""

    recall = 1.0

    def __init__(self, vectors: VectorStore, device: torch.device | str = "cpu") -> None:
        self.vectors, self.device = vectors, torch.device(device)
        self.uses_float16 = self.device.type != "cpu"

    def search(self, queries: Tensor, k: int) -> Hits:
        max_scores = 2**22 if self.device.type == "cpu" else 2**28  # in memory at once
        search = self._search_float16 if self.uses_float16 and len(self.vectors.shard) > 8 * k + 128 else self._search
        with torch.autocast(self.device.type, enabled=False):
            return retry_on_out_of_memory(lambda size: search(queries.to(self.device), k, size), max_scores).to_hits()

    def _iter_blocks(self) -> Iterator[tuple[int, Tensor]]:
        for start, block in self.vectors.iter_blocks():
            size = CPU_BLOCK_SIZE if self.device.type == "cpu" else len(block)
            yield from ((start + row, block[row : row + size].to(self.device)) for row in range(0, len(block), size))

    def _search_float16(self, queries: Tensor, k: int, max_scores: int) -> RunningTopK:
        """Search in float16 and rescore in float32. Repeat in float32 each query that rounding may have affected."""
        # Centering shifts all scores of a query equally, and unit norms keep them within float16's range.
        centroid = next(self._iter_blocks())[1].mean(0)
        radius = torch.stack([(block - centroid).norm(dim=1).max() for _, block in self._iter_blocks()]).max() + 1e-20
        norms = queries.norm(dim=1) + 1e-20
        rounded = (queries / norms[:, None]).half()
        top = self._search(rounded, 2 * k + 32, max_scores, lambda block: ((block - centroid) / radius).half())
        max_omitted_scores = (top.scores.amin(1).float() + FLOAT16_ERROR) * norms * radius + queries @ centroid

        scores = queries.new_empty(top.ids.shape)
        for start, block in self._iter_blocks():
            rows, columns = ((top.ids >= start) & (top.ids < start + len(block))).nonzero(as_tuple=True)
            if len(rows):
                scores[rows, columns] = score_pairs(queries, block, rows, top.ids[rows, columns] - start)
        top.scores, top_indices = scores.topk(k)
        top.ids = top.ids.gather(1, top_indices)

        if len(uncertain := (max_omitted_scores > top.scores[:, -1]).nonzero()[:, 0]):
            exact = self._search(queries[uncertain], k, max_scores)
            top.scores[uncertain], top.ids[uncertain] = exact.scores, exact.ids
        return top

    def _search(
        self, queries: Tensor, k: int, max_scores: int, convert: Callable[[Tensor], Tensor] = lambda block: block
    ) -> RunningTopK:
        """Return the top `k` of each of `queries`. `convert` casts a block to the dtype of `queries`."""
        top = RunningTopK(len(queries), k, queries.device, queries.dtype)
        for start, block in self._iter_blocks():
            block, step = convert(block), max(1, max_scores // len(block))
            for row in range(0, len(queries), step):
                top.merge_block(queries[row : row + step] @ block.T, start, row)
        return top
