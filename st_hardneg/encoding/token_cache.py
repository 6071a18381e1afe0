"""A cache of token ids, so that each text is tokenized once per run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from st_hardneg.corpus.adjacency import concatenate_ranges
from st_hardneg.corpus.ragged import RaggedArray
from st_hardneg.corpus.spill import SpillArray
from st_hardneg.corpus.text_table import TOKENIZER_BATCH_SIZE, split_into_batches

MEMORY_BYTES = 2**28  # above this, the ids spill to a temporary file

type TextReader = Callable[[np.ndarray], list[str]]  # from indices into `slots` to the texts of those slots


class TokenCache[Rows: RaggedArray]:
    """`slot_count` slots, each filled by `tokenize` on first use. Ids are stored as `dtype`, returned as `row_type`."""

    def __init__(self, tokenize: Callable[..., Any], row_type: type[Rows], dtype: type, slot_count: int) -> None:
        self._tokenize, self._row_type, self._ids = tokenize, row_type, SpillArray(dtype, MEMORY_BYTES)
        self._starts, self._lengths = np.zeros(slot_count, np.int64), np.full(slot_count, -1, np.int32)

    def get_rows(self, slots: np.ndarray, read_texts: TextReader) -> Rows:
        """Return the token ids in `slots`. If a slot is -1 or cannot be filled, the cache is bypassed."""
        if (slots < 0).any() or not self.fill(slots, read_texts):
            return self._tokenize(read_texts(np.arange(len(slots))))
        lengths = self._lengths[slots].astype(np.int64)
        ids = self._ids.read()[concatenate_ranges(self._starts[slots], lengths)]
        return self._row_type(ids.astype(np.int64), lengths)

    def fill(self, slots: np.ndarray, read_texts: TextReader) -> bool:
        """Fill the empty `slots`. Return False if that needs a write to the shared file from a worker process."""
        missing = np.flatnonzero(self._lengths[slots] < 0)
        if not len(missing) or not self._ids.is_writable:
            return not len(missing)
        missing = np.sort(missing[np.unique(slots[missing], return_index=True)[1]])
        for indices in split_into_batches(missing, TOKENIZER_BATCH_SIZE):
            rows = self._tokenize(read_texts(indices))
            assert rows is not None, "the tokenizer does not support the token cache"
            self._starts[slots[indices]] = self._ids.append(rows.values) + rows.starts
            self._lengths[slots[indices]] = rows.lengths  # written last, since another thread may be reading
        return True
