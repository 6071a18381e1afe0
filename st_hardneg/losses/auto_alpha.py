"""The loss's `alpha`: which of a row's hard negatives to mask for scoring too close to its positive.

`alpha="auto"` acts only on a column that resembles unfiltered mined negatives, which include false negatives. Three
signals must agree, because purpose-written negatives, which must keep their gradient, can show any one or two.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from st_hardneg.config.settings import compute_margin_threshold
from st_hardneg.encoding.tokenizer import TokenRows
from st_hardneg.losses.masks import BatchMasks

AUTO_ALPHA = 0.95
MIN_OUTRANK_FRACTION = 2 / 3  # well above the half of the negatives that outrank their positive in an untrained model
MIN_BIGRAM_OVERLAP = 0.6  # a negation or a swapped word keeps more of its source's bigrams; a retrieved text, fewer
EDIT_SAMPLE_SIZE = 32  # rows that are read to decide whether a column consists of edits
COLLAPSE_TOLERANCE = 1e-4  # scores with a smaller relative range come from a collapsed model and are uninformative


@torch.no_grad()
def score_row_documents(similarity: Callable[[Tensor, Tensor], Tensor], queries: Tensor, documents: Tensor) -> Tensor:
    """Return the `similarity` [columns, rows] of each of `queries` to its row's `documents` [columns, rows, …]."""
    blocks = zip(queries.split(64), documents.split(64, dim=1), strict=True)
    scores = [similarity(q, d.flatten(0, 1)).unflatten(1, d.shape[:2]).diagonal(dim1=0, dim2=2) for q, d in blocks]
    return torch.cat(scores, dim=1)


def compute_margin_mask(scores: Tensor, alpha: float) -> Tensor:
    """Return a mask of the negatives in `scores` [1 + negatives, rows] that exceed the threshold of `alpha`."""
    is_collapsed = scores.max() - scores.min() <= COLLAPSE_TOLERANCE * scores.abs().max()
    return (scores[1:] > compute_margin_threshold(scores[0], alpha)) & ~is_collapsed


def compute_auto_margin_mask(scores: Tensor, is_candidate: Tensor) -> Tensor:
    """Return the margin mask within `is_candidate` [negatives, rows], in columns that mostly outrank the positives."""
    outranks = ((scores[1:] > scores[0]) & is_candidate).sum(1) > MIN_OUTRANK_FRACTION * is_candidate.sum(1)
    return compute_margin_mask(scores, AUTO_ALPHA) & is_candidate & outranks[:, None]


def find_mined_columns(masks: BatchMasks, is_unfiltered: np.ndarray, tokens: list[TokenRows], start: int) -> np.ndarray:
    """Return [negatives]: the columns that resemble mining. `tokens` has this process's rows, from row `start`."""
    is_mined = np.zeros(len(is_unfiltered), bool)
    if not _is_from_shared_pool(masks, is_unfiltered):
        return is_mined
    local_rows = is_unfiltered[:, start : start + len(tokens[0])]
    for column in np.flatnonzero(local_rows.any(1)).tolist():
        identities = masks.identities[column + 2, is_unfiltered[column]]
        is_varied = 2 * len(np.unique(identities)) >= len(identities)  # a few template phrases also recur across rows
        is_mined[column] = is_varied and not _is_edit_column(tokens, column + 2, np.flatnonzero(local_rows[column]))
    return is_mined


def _is_from_shared_pool(masks: BatchMasks, is_unfiltered: np.ndarray) -> bool:
    """Return whether an `is_unfiltered` negative also occurs in an unrelated row. One written for its row does not."""
    documents, is_valid = masks.identities[1:], np.vstack([np.ones_like(is_unfiltered[:1]), is_unfiltered])

    def find_shared_documents(row_ids: np.ndarray) -> np.ndarray:
        pairs = np.unique(documents[is_valid] << 32 | np.broadcast_to(row_ids, documents.shape)[is_valid])
        return np.bincount(pairs >> 32, minlength=documents.max() + 1) > 1

    is_shared = find_shared_documents(masks.identities[0]) & find_shared_documents(masks.identities[1])
    return bool(is_shared[documents[1:][is_unfiltered]].any())


def _is_edit_column(tokens: list[TokenRows], column: int, rows: np.ndarray) -> bool:
    """Return whether the median text of `column` within `rows` is a small edit of its row's anchor or positive."""
    overlaps = []
    for row in sorted(rows, key=lambda row: tokens[0][row].tobytes()[::-1])[:EDIT_SAMPLE_SIZE]:
        negative, *sources = (_get_bigrams(tokens[index][row]) for index in (column, 0, 1))
        overlaps.append(max(len(source & negative) / max(len(source), 1) for source in sources))
    return not overlaps or float(np.median(overlaps)) >= MIN_BIGRAM_OVERLAP


def _get_bigrams(ids: np.ndarray) -> set[tuple[int, int]]:
    return set(pairwise((ids[1:-1] if len(ids) > 4 else ids).tolist()))  # without the special tokens, which all share
