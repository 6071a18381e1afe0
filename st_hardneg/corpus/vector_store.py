"""Blocks of vectors, stored on their device, in CPU memory or on disk, whichever first has capacity."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from st_hardneg.corpus.spill import SpillArray
from st_hardneg.corpus.text_table import BLOCK_SIZE
from st_hardneg.distributed import ProcessGroup

MEMORY_BYTES = 2**29  # per store; further blocks spill to a temporary file
DEVICE_FRACTION = 0.2  # of the GPU memory that is free when a store receives its first block


class VectorStore:
    """The rows `shard` of a matrix of vectors that is distributed over `processes`."""

    def __init__(self, shard: range, processes: ProcessGroup) -> None:
        self.shard, self.processes = shard, processes
        self._blocks: list[Tensor | Callable[[], np.ndarray]] = []  # a block, or a function that maps it from disk
        self._starts, self._cpu_bytes = [shard.start], 0
        self._free_device_bytes: float | None = None
        self._spilled = SpillArray(np.float32, max_memory_bytes=0)

    @classmethod
    def from_tensor(cls, vectors: Tensor) -> "VectorStore":
        store = cls(range(len(vectors)), ProcessGroup())
        store._blocks, store._starts = list(vectors.split(BLOCK_SIZE)), [*store.shard[::BLOCK_SIZE], len(vectors)]
        return store

    def append(self, block: Tensor | Path) -> None:
        """Append `block`, which is a tensor or the path of a .npy file."""
        if isinstance(block, Path):
            self._blocks.append(partial(np.load, block, mmap_mode="c"))
        elif not block.numel() or self._reserve_device_memory(block):
            self._blocks.append(block)
        elif self._cpu_bytes + block.nbytes <= MEMORY_BYTES:
            self._blocks.append(block.cpu())
            self._cpu_bytes += block.nbytes
        else:
            self._blocks.append(partial(self._spilled.read, self._spilled.append(block.cpu().numpy()), block.shape))
        self._starts.append(self._starts[-1] + len(self.get_block(-1)))

    def extend(self, blocks: Iterable[Tensor]) -> None:
        """Append small `blocks`, concatenated to at least `BLOCK_SIZE` rows."""
        pending: list[Tensor] = []
        for block in blocks:
            pending.append(block)
            if sum(map(len, pending)) >= BLOCK_SIZE:
                self.append(torch.cat(pending))
                pending.clear()
        if pending:
            self.append(torch.cat(pending))

    def _reserve_device_memory(self, block: Tensor) -> bool:
        if not block.is_cuda:
            return False
        if self._free_device_bytes is None:
            self._free_device_bytes = DEVICE_FRACTION * torch.cuda.mem_get_info(block.device)[0]
        self._free_device_bytes -= block.nbytes
        return self._free_device_bytes >= 0

    def iter_blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yield the first id and the contents of each block. A file is mapped only while its block is in use."""
        return ((self._starts[index], self.get_block(index)) for index in range(len(self._blocks)))

    def get_block(self, index: int) -> Tensor:
        return block if isinstance(block := self._blocks[index], Tensor) else torch.from_numpy(block())

    def map(
        self, transform: Callable[[Tensor], Tensor], overrides: "tuple[np.ndarray, VectorStore] | None" = None
    ) -> "VectorStore":
        """Apply `transform` to each block on the CPU. `overrides` has sorted ids and the vectors to use for them."""
        result = VectorStore(self.shard, self.processes)
        for start, block in self.iter_blocks():
            transformed = transform(block.cpu())
            if overrides is not None:
                ids, store = overrides
                rows = np.arange(*np.searchsorted(ids, [start, start + len(block)]))
                for positions, vectors in store.take_local(rows):
                    transformed[ids[rows[positions]] - start] = torch.from_numpy(vectors)
            result.append(transformed.to(block.device))
        return result

    def take_local(self, ids: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (positions in `ids`, vectors) for each local block that contains some of `ids`."""
        groups = split_by_block(ids, self._starts, self.get_block)
        return [(positions, block[torch.from_numpy(rows)].cpu().numpy()) for positions, rows, block in groups]

    def take(self, ids: np.ndarray) -> Tensor:
        """Gather the vectors of `ids` from all shards. Every process must pass the same `ids`."""
        groups_by_rank = self.processes.gather(self.take_local(ids))
        return assemble_vectors([group for groups in groups_by_rank for group in groups], len(ids))

    def score_local(self, queries: Tensor, ids: np.ndarray) -> np.ndarray:
        """Return the inner product of each of `queries` with its row of `ids` [queries, k]; -inf outside the shard."""
        scores, queries_by_device = np.full(ids.size, -np.inf, np.float32), {}
        for positions, rows, block in split_by_block(ids.ravel(), self._starts, self.get_block):
            if block.device not in queries_by_device:
                queries_by_device[block.device] = queries.to(block.device)
            pairs = torch.from_numpy(np.stack([positions // ids.shape[1], rows])).to(block.device)
            scores[positions] = score_pairs(queries_by_device[block.device], block, pairs[0], pairs[1]).cpu()
        return scores.reshape(ids.shape)

    def score(self, queries: Tensor, ids: np.ndarray) -> np.ndarray:
        """Return `score_local(queries, ids)`, merged over all shards."""
        return np.max(self.processes.gather(self.score_local(queries, ids)), axis=0)


def split_by_block[T](
    ids: np.ndarray, starts: list[int], get_block: Callable[[int], T]
) -> Iterator[tuple[np.ndarray, np.ndarray, T]]:
    """Yield (positions in `ids`, rows in the block, block) for the blocks, bounded by `starts`, that contain `ids`."""
    order = np.argsort(ids, kind="stable")
    bounds = np.searchsorted(ids[order], starts)
    for index in np.flatnonzero(np.diff(bounds)).tolist():
        positions = order[bounds[index] : bounds[index + 1]]
        yield positions, ids[positions] - starts[index], get_block(index)


def assemble_vectors(groups: list[tuple[np.ndarray, np.ndarray]], row_count: int) -> Tensor:
    """Scatter `groups` of (positions, vectors) into one [row_count, dim] tensor."""
    result = torch.empty(row_count, groups[0][1].shape[1], dtype=torch.float32, device="cpu")
    for positions, vectors in groups:
        result.index_copy_(0, torch.from_numpy(positions), torch.from_numpy(vectors))
    return result


def score_pairs(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the pairwise inner products of `left[rows]` and `right[columns]`, in chunks that fit the CPU cache."""
    chunk_size = 512 if left.is_cpu else 2**16
    chunks = zip(rows.split(chunk_size), columns.split(chunk_size), strict=True)
    return torch.cat([left.index_select(0, r).mul_(right.index_select(0, c)).sum(1) for r, c in chunks])
