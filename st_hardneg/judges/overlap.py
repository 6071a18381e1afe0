"""Lexical judges, which veto documents whose text overlaps a positive's."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from st_hardneg.corpus.adjacency import gather_csr_values
from st_hardneg.corpus.keys import normalize_text
from st_hardneg.judges.base import Candidates

SHINGLE_SIZE = 5  # in characters, so that no word segmentation is needed


class OverlapJudge:
    """Vetoes a chunk that overlaps any of the query's positives."""

    name = "veto_overlap"

    def vetoes(self, candidates: Candidates) -> np.ndarray:
        overlaps = candidates.labels.overlaps
        return gather_csr_values(overlaps, candidates.query_ids, candidates.document_ids[:, None])[:, 0]


@lru_cache(maxsize=64)
def _compute_shingles(text: str) -> frozenset[str]:
    text = normalize_text(text).casefold()
    return frozenset(text[start : start + SHINGLE_SIZE] for start in range(max(1, len(text) - SHINGLE_SIZE + 1)))


def compute_jaccard(positive: str, document: str) -> float:
    """Return the Jaccard similarity of the character shingles of `positive` and `document`."""
    a, b = _compute_shingles(positive), _compute_shingles(document)
    intersection_size = len(a & b)
    return intersection_size / (len(a) + len(b) - intersection_size)


@dataclass(frozen=True)
class NearDuplicateJudge:
    """Vetoes a document whose `compute_jaccard` with any of the query's positives is at least `min_jaccard`."""

    min_jaccard: float
    name = "near_duplicates"

    def vetoes(self, candidates: Candidates) -> np.ndarray:
        rows = zip(candidates.positives, candidates.documents, strict=True)
        return np.array([any(compute_jaccard(p, text) >= self.min_jaccard for p in texts) for texts, text in rows])
