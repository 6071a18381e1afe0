"""Grouping of queries by search depth, to bound memory."""

from collections.abc import Iterator

import numpy as np

from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import split_into_batches
from st_hardneg.retrieval.hits import Hits

MAX_BLOCK_ELEMENTS = 2**21  # queries × depth of one search


def group_by_depth(labels: RelevanceIndex, queries: np.ndarray, depths: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Yield blocks of `queries` with a search depth that leaves `depths` documents after the skipped ones.

    Queries are grouped by depth, so one with 10,000 positives does not deepen the others' search.
    """
    depths = np.minimum(depths + labels.skipped_hit_counts[queries], labels.num_documents)
    buckets = np.ceil(np.log2(np.maximum(depths, 64)))
    for bucket in np.unique(buckets):
        members, depth = queries[buckets == bucket], int(depths[buckets == bucket].max())
        yield from ((block, depth) for block in split_into_batches(members, max(1, MAX_BLOCK_ELEMENTS // depth)))


def is_unlabeled(labels: RelevanceIndex, queries: np.ndarray, hits: Hits) -> np.ndarray:
    """Return a mask of the `hits` of `queries` that have no label. Only these count toward a rank."""
    return (hits.ids >= 0) & ~labels.is_skipped(queries, hits.ids)
