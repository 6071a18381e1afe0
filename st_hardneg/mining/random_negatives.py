"""Random negatives, for a loss without in-batch ones: hard negatives alone teach that similarity means irrelevance."""

from dataclasses import replace

import numpy as np

from st_hardneg.corpus.adjacency import concatenate_pairs
from st_hardneg.mining.sampler import NegativeSampler, Selection
from st_hardneg.retrieval.depth import MAX_BLOCK_ELEMENTS
from st_hardneg.retrieval.hits import Hits

EXTRA_SAMPLE_COUNTS = (32, 1024)  # to replace rejected samples; a query that still has too few tries the next


def add_random_negatives(sampler: NegativeSampler, hard: Selection, count: int) -> Selection:
    """Append `count` random negatives per query to `hard`. They pass the filters and judges of `sampler`."""
    labels, window = sampler.labels, sampler.window
    negatives, vetoed = np.full((labels.num_queries, count), -1), [hard.vetoed]
    for extra_count in EXTRA_SAMPLE_COUNTS:
        sample_count, pending = 2 * count + extra_count, np.flatnonzero(negatives[:, -1] < 0)
        overrides = {"num_negatives": count, "rank_window": (0, sample_count), "sampling": "top"}
        random_sampler = replace(sampler, window=replace(window, settings=window.settings.model_copy(update=overrides)))
        block_size = max(1, MAX_BLOCK_ELEMENTS // sample_count)
        for queries in (pending[start : start + block_size] for start in range(0, len(pending), block_size)):
            hashes = window.hash_pairs(labels.texts.keys[labels.anchors[queries]], np.arange(sample_count))
            ids = _mask_duplicates((hashes % np.uint64(labels.num_documents)).astype(np.int64), hard.negatives[queries])
            attempt = random_sampler.select_from_hits(queries, Hits(sampler.retriever.score(queries, ids), ids))
            negatives[queries] = attempt.negatives
            vetoed.append(attempt.vetoed)
    combined = np.hstack([hard.negatives, negatives])
    padding_last = np.take_along_axis(combined, np.argsort(combined < 0, axis=1, kind="stable"), 1)
    return hard._replace(negatives=padding_last, vetoed=concatenate_pairs(*vetoed))


def _mask_duplicates(ids: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Return `ids` [queries, k] with -1 for each id that occurs earlier in its row, or in its row of `selected`."""
    combined = np.hstack([selected, ids])
    first_indices = np.unique((np.arange(len(combined))[:, None] << 32) + combined + 1, return_index=True)[1]
    distinct = np.full(combined.shape, -1)
    distinct.flat[first_indices] = combined.flat[first_indices]
    return distinct[:, selected.shape[1] :]
