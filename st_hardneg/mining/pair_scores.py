"""A table of (query, document) scores that is looked up by text."""

from typing import NamedTuple

import numpy as np

from st_hardneg.corpus.adjacency import concatenate_pairs, find_sorted, get_csr_neighbors
from st_hardneg.corpus.keys import NO_KEY, hash_texts
from st_hardneg.corpus.relevance import RelevanceIndex, require_found
from st_hardneg.retrieval.base import PairScorer


class PairScores(NamedTuple):
    """Each query's scores for its positives, its dataset negatives and its mined negatives."""

    keys: np.ndarray  # sorted; each is a query id plus a text key
    scores: np.ndarray

    @classmethod
    def from_negatives(
        cls, labels: RelevanceIndex, negatives: np.ndarray, scorer: PairScorer, with_empty_text: bool = False
    ) -> "PairScores":
        """Score `negatives` [queries, k] and the labeled pairs. `with_empty_text` also scores missing negatives."""
        ids = np.arange(labels.num_queries)
        labeled = get_csr_neighbors(labels.positives, ids), get_csr_neighbors(labels.dataset_negatives, ids)
        mined = ids.repeat(negatives.shape[1]), negatives.ravel()
        padded_ids = ids if labels.has_missing_negatives else ids[:0]  # a dataset negative may be empty
        queries, texts = concatenate_pairs(*labeled, mined, (padded_ids, np.full(len(padded_ids), -1)))
        if not with_empty_text:
            queries, texts = queries[texts >= 0], texts[texts >= 0]
        scores = scorer(queries, texts)
        present, missing = np.flatnonzero(texts >= 0), np.flatnonzero(texts < 0)
        key_indices, text_keys = labels.get_keys(texts[present])
        pair_indices = np.concatenate([present[key_indices], missing])
        keys = queries[pair_indices] + np.concatenate([text_keys, np.full(len(missing), NO_KEY)])
        order = np.argsort(keys)
        return cls(keys[order], scores[pair_indices][order])

    def get_row_scores(self, query: int, texts: list[str]) -> list[float]:
        return self.scores[require_found(find_sorted(self.keys, hash_texts(texts) + query), texts)].tolist()
