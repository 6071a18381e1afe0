"""A mining result as a function for `datasets.map`: small, picklable, and without the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from st_hardneg.corpus.adjacency import find_sorted
from st_hardneg.corpus.columns import Columns, require_columns, to_list
from st_hardneg.corpus.keys import hash_texts
from st_hardneg.corpus.relevance import RelevanceIndex, blank_excluded_texts, require_found
from st_hardneg.corpus.text_table import BLOCK_SIZE
from st_hardneg.mining.pair_scores import PairScores


@dataclass
class MinedRows:
    """Looks up each row's negatives and scores by the keys of its texts."""

    columns: Columns
    output_columns: list[str]
    anchor_keys: np.ndarray  # sorted
    queries: np.ndarray  # query id of each anchor key
    negatives: np.ndarray  # [queries, output columns]: indices into `texts`
    texts: Any  # the mined documents, as an Arrow array
    scores: PairScores | None
    excluded_keys: np.ndarray

    @classmethod
    def from_negatives(
        cls, labels: RelevanceIndex, negatives: np.ndarray, output_columns: list[str], scores: PairScores | None
    ) -> "MinedRows":
        queries, anchor_keys = labels.get_keys(labels.anchors)
        order = np.argsort(anchor_keys)
        ids, indices = np.unique(negatives, return_inverse=True)
        blocks = np.array_split(ids, len(ids) // BLOCK_SIZE + 1)
        texts = pa.concat_arrays([pa.array(labels.texts[block], pa.large_string()) for block in blocks])
        lookup = anchor_keys[order], queries[order], indices, texts
        return cls(labels.columns, output_columns, *lookup, scores, labels.excluded_keys)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        anchor, positive = self.columns.anchor, self.columns.positive
        require_columns([anchor, positive], list(batch))
        if isinstance(batch[anchor], str):  # map(batched=False)
            return {name: values[0] for name, values in self({name: [batch[name]] for name in batch}).items()}
        queries = self.queries[require_found(find_sorted(self.anchor_keys, hash_texts(batch[anchor])), batch[anchor])]
        columns = zip(self.output_columns, self.negatives[queries].T, strict=True)
        mined = {name: self.texts.take(indices).to_pylist() for name, indices in columns}
        existing = {name: batch[name] for name in self.columns.negatives if name in batch}
        if len(keys := self.excluded_keys):
            existing = {name: [blank_excluded_texts(value, keys) for value in existing[name]] for name in existing}
        if self.scores is not None:
            rows = zip(batch[positive], *existing.values(), *mined.values(), strict=True)
            texts = ([text for value in row for text in to_list(value)] for row in rows)
            mined["scores"] = [self.scores.get_row_scores(*row) for row in zip(queries, texts, strict=True)]
        return (existing if len(self.excluded_keys) else {}) | mined
