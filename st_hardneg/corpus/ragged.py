"""Ragged arrays, in which each text has its own number of entries: token ids, token vectors or term weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from st_hardneg.corpus.adjacency import concatenate_ranges
from st_hardneg.corpus.vector_store import VectorStore, split_by_block
from st_hardneg.devices import to_device
from st_hardneg.distributed import ProcessGroup

RAGGED_BLOCK_SIZE = 1024  # texts


@dataclass(frozen=True)
class RaggedArray:
    """The concatenated entries of several texts. Indexing, iteration and `take` work on NumPy arrays and tensors."""

    values: Any  # [entries, ...]
    lengths: np.ndarray  # [texts]

    @classmethod
    def concatenate(cls, arrays: list[Self]) -> Self:
        return cls(torch.cat([a.values.cpu() for a in arrays]), np.concatenate([a.lengths for a in arrays]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Any:
        return self.values[self.starts[row] : self.starts[row] + self.lengths[row]]

    def __iter__(self) -> Iterator[Any]:
        ends = self.lengths.cumsum().tolist()
        return (self.values[start:end] for start, end in zip([0, *ends], ends, strict=False))

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def segment_ids(self) -> Tensor:
        """The row index of each entry, with shape [entries]."""
        return to_device(np.arange(len(self)).repeat(self.lengths), self.values.device)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.values.to(device), self.lengths)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self._gather(concatenate_ranges(self.starts[rows], self.lengths[rows])), self.lengths[rows])

    def take_padded(self, rows: np.ndarray) -> Tensor:
        """Return `rows` as [rows, max_length, dim]. A shorter row repeats its last entry, which changes no maximum."""
        lengths = self.lengths[rows, None]
        indices = self.starts[rows, None] + np.minimum(np.arange(lengths.max()), lengths - 1)
        return self._gather(indices.ravel()).unflatten(0, indices.shape)

    def _gather(self, indices: np.ndarray) -> Any:
        if isinstance(self.values, np.ndarray):
            return self.values[indices]
        return self.values.index_select(0, to_device(indices, self.values.device))


class RaggedStore:
    """Blocks of ragged vectors for consecutive ids from `first_id` on. They spill to disk as in a `VectorStore`."""

    def __init__(self, first_id: int = 0) -> None:
        self._values = VectorStore(range(0), ProcessGroup())
        self._lengths: list[np.ndarray] = []
        self._starts, self.num_entries = [first_id], 0

    def append(self, block: RaggedArray) -> None:
        self._values.append(block.values)
        self._lengths.append(block.lengths)
        self._starts.append(self._starts[-1] + len(block))
        self.num_entries += len(block.values)

    def iter_blocks(self) -> Iterator[tuple[int, RaggedArray]]:
        """Yield the first id and the contents of each block."""
        return ((self._starts[index], self._get_block(index)) for index in range(len(self._lengths)))

    def _get_block(self, index: int) -> RaggedArray:
        return RaggedArray(self._values.get_block(index), self._lengths[index])

    def group_by_block(self, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, RaggedArray]]:
        """Yield (positions in `ids`, rows in the block, block) for each block that contains some of `ids`."""
        return split_by_block(ids, self._starts, self._get_block)

    def take(self, ids: np.ndarray) -> RaggedArray:
        groups = [(positions, block.take(rows)) for positions, rows, block in self.group_by_block(ids)]
        positions, arrays = zip(*groups, strict=True)
        return RaggedArray.concatenate(list(arrays)).take(np.argsort(np.concatenate(positions)))
