"""Sparse relations between indices, as boolean CSR matrices and as (row, column) pairs."""

import numpy as np
from scipy.sparse import csr_array

IndexPairs = tuple[np.ndarray, np.ndarray]  # (rows, columns) in coordinate format, both [pairs]


def build_adjacency_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """Return a boolean matrix of `shape` that is true at (`rows[i]`, `columns[i]`). Negative indices are skipped."""
    is_valid = (rows >= 0) & (columns >= 0)
    return csr_array((np.ones(is_valid.sum(), bool), (rows[is_valid], columns[is_valid])), shape=shape)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + length)` over `starts` and `lengths`."""
    ends = lengths.cumsum()
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - (ends - lengths), lengths)


def get_csr_entries(matrix: csr_array, ids: np.ndarray) -> IndexPairs:
    """Return the entries of the rows `ids` as (position in `ids`, offset in `matrix.indices` and `matrix.data`)."""
    starts = matrix.indptr[:-1][ids]
    lengths = matrix.indptr[1:][ids] - starts
    return np.repeat(np.arange(len(ids)), lengths), concatenate_ranges(starts, lengths)


def get_csr_neighbors(matrix: csr_array, ids: np.ndarray) -> IndexPairs:
    """Return the entries of the rows `ids` as (position in `ids`, column of `matrix`)."""
    positions, offsets = get_csr_entries(matrix, ids)
    return positions, matrix.indices[offsets].astype(np.int64)


def concatenate_pairs(*pairs: IndexPairs) -> IndexPairs:
    """Return all `pairs` as one list of pairs, in order and with any duplicates."""
    return np.concatenate([rows for rows, _ in pairs]), np.concatenate([columns for _, columns in pairs])


def find_sorted(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the position of each of `keys` in `sorted_keys`, or -1 where it is absent."""
    if not len(sorted_keys):
        return np.full(keys.shape, -1)
    positions = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[positions] == keys, positions, -1)


def contains_pairs(pairs: IndexPairs, ids: np.ndarray) -> np.ndarray:
    """Return a [rows, k] mask that is true where (row, `ids[row, j]`) is one of `pairs`."""
    rows, columns = pairs
    packed_pairs = np.sort((rows.astype(np.int64) << 32) + columns)
    return find_sorted(packed_pairs, (np.arange(len(ids))[:, None] << 32) + ids) >= 0


def gather_csr_values(matrix: csr_array, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return `matrix[rows[i], ids[i, j]]` as a dense [rows, k] array, with 0 where the id is -1."""
    if not matrix.nnz:
        return np.zeros(ids.shape, matrix.dtype)
    return matrix[rows[:, None], ids.clip(min=0)].toarray() * (ids >= 0)
