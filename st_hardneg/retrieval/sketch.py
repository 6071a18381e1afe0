"""Dense vectors that approximate the inner products of sparse ones (a sparse Johnson–Lindenstrauss transform)."""

import numpy as np
import torch
from scipy.sparse import coo_array, csr_array
from torch import Tensor

from st_hardneg.corpus.keys import mix_splitmix64

SKETCH_DIM = 768  # the error of a cosine is about 1 / √SKETCH_DIM
HASHES_PER_TERM = 4  # so that two terms do not collide in all their dimensions


def compute_sketch(weights: csr_array) -> Tensor:
    """Project `weights` [texts, terms] to [texts, SKETCH_DIM]. A term's dimensions and signs are hashes of its id."""
    entries, vectors = weights.tocoo(), np.zeros((weights.shape[0], SKETCH_DIM), np.float32)
    hashes = mix_splitmix64(entries.col)
    for hash_index in range(HASHES_PER_TERM):
        bits = (hashes >> np.uint64(16 * hash_index)).astype(np.uint16)
        signed = np.where(bits & 1, entries.data, -entries.data) / HASHES_PER_TERM**0.5
        vectors += coo_array((signed, (entries.row, (bits >> 1) % SKETCH_DIM)), shape=vectors.shape).toarray()
    return torch.from_numpy(vectors)
