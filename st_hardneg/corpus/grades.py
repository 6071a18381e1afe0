"""The grades of suspects, which the miner assigns and the batch pairs carry to the loss."""

from enum import IntEnum

import numpy as np
from scipy.sparse import csr_array

from st_hardneg.corpus.adjacency import IndexPairs, build_adjacency_matrix


class SuspectGrade(IntEnum):
    """How the sampler and the loss treat a suspect. Checkpoints store the values."""

    NONE = 0
    CONFIRMED = 1  # never a negative
    PSEUDO_POSITIVE = 2  # never a negative, and trained as a positive
    UNCONFIRMED = 3  # a negative of the labeled positive only
    UNCONFIRMED_PSEUDO_POSITIVE = 4  # also trained to outrank every document that is not a suspect


def is_pseudo_positive(grades: np.ndarray) -> np.ndarray:
    return (grades == SuspectGrade.PSEUDO_POSITIVE) | (grades == SuspectGrade.UNCONFIRMED_PSEUDO_POSITIVE)


def is_unconfirmed(grades: np.ndarray) -> np.ndarray:
    return grades >= SuspectGrade.UNCONFIRMED


def encode_grades(pseudo_positive: np.ndarray, unconfirmed: np.ndarray | bool) -> np.ndarray:
    """Return the `SuspectGrade` values of suspects from their masks `pseudo_positive` and `unconfirmed`."""
    return (SuspectGrade.CONFIRMED + pseudo_positive + 2 * np.asarray(unconfirmed)).astype(np.int8)


def set_grades(suspects: csr_array, pairs: IndexPairs, new_grade: int) -> csr_array:
    """Return `suspects` with `new_grade` for the (query, document) `pairs`. `SuspectGrade.NONE` removes them."""
    if not len(pairs[0]):
        return suspects
    changed = build_adjacency_matrix(*pairs, suspects.shape).astype(np.int8)
    return suspects - suspects.multiply(changed) + changed * np.int8(new_grade)
