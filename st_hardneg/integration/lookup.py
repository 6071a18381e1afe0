"""Lookup of a batch's anchors in a dataset's relevance index and mining result."""

from dataclasses import dataclass

import numpy as np

from st_hardneg.corpus.adjacency import find_sorted, get_csr_entries
from st_hardneg.corpus.grades import SuspectGrade
from st_hardneg.corpus.relevance import RelevanceIndex, require_found
from st_hardneg.mining.result import MiningResult


@dataclass(frozen=True)
class AnchorLookup:
    """Finds anchors by their text, because a collator receives rows without their indices."""

    labels: RelevanceIndex
    result: MiningResult | None = None

    def get_negatives(self, anchor_keys: np.ndarray, anchors: list[str]) -> np.ndarray:
        """Return the text ids [negatives, anchors] mined for `anchor_keys`. Errors quote the texts `anchors`."""
        if self.result is None:
            return np.empty((0, len(anchors)), np.int64)
        return self.result.negatives[require_found(self.labels.find_queries(anchor_keys), anchors)].T

    @property
    def has_scores(self) -> bool:
        return self.result is not None and self.result.scores is not None

    def get_scores(self, keys: np.ndarray) -> np.ndarray:
        """Return the teacher's scores [rows, documents] for the anchor and document `keys` [1 + documents, rows]."""
        assert self.result is not None and self.result.scores is not None
        pair_scores = self.result.scores
        indices = find_sorted(pair_scores.keys, keys[1:].T + self.labels.find_queries(keys[0])[:, None])
        if (indices < 0).any():
            raise ValueError("A row has a text that the teacher did not score. Remove any random dataset transform.")
        return pair_scores.scores[indices]

    def get_links(self, text_keys: np.ndarray) -> np.ndarray:
        """Return the `BatchKeys.links` of a batch's `text_keys` [columns, rows]."""
        if self.result is not None:
            self.labels.require_labeled_pairs(text_keys)
        keys = np.unique(text_keys[0])
        queries = self.labels.find_queries(keys)
        keys, queries = keys[queries >= 0], queries[queries >= 0]
        rows, ids = self.labels.get_batch_pairs(queries)
        grades = np.full(len(ids), SuspectGrade.CONFIRMED)
        if self.result is not None:
            suspect_rows, indices = get_csr_entries(self.result.suspects, queries)
            rows, ids = np.append(rows, suspect_rows), np.append(ids, self.result.suspects.indices[indices])
            grades = np.append(grades, self.result.suspects.data[indices])
        positions, masked_keys = self.labels.get_keys(ids)
        links = np.column_stack([keys[rows[positions]], masked_keys, grades[positions]])
        return np.concatenate([links, self.labels.get_group_links(text_keys)])
