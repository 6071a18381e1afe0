"""Batches for a cross-encoder, in the layout that its loss expects."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import expit
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from torch import nn

from st_hardneg.corpus.names import DATASET_NAME_COLUMN
from st_hardneg.integration.batch_table import BatchTable
from st_hardneg.integration.loss_types import LISTWISE_LOSSES, POINTWISE_LOSSES, find_loss_name
from st_hardneg.integration.tokenization import Row
from st_hardneg.losses.denoising import DenoisingMixin
from st_hardneg.upstream.models import Batch


@dataclass(frozen=True)
class RerankerLayout:
    """Reshapes the rows for a cross-encoder loss and passes them to the trainer's collator."""

    shape: Literal["tuples", "pairs", "lists"]
    expects_probabilities: bool
    expects_batch_keys: bool

    @classmethod
    def from_loss(cls, loss: nn.Module) -> "RerankerLayout":
        flags = bool(find_loss_name(loss, (BinaryCrossEntropyLoss,))), bool(find_loss_name(loss, (DenoisingMixin,)))
        if find_loss_name(loss, POINTWISE_LOSSES):
            return cls("pairs", *flags)
        return cls("lists" if find_loss_name(loss, LISTWISE_LOSSES) else "tuples", *flags)

    def collate(self, collator: Any, table: BatchTable) -> Batch:
        name_column = {key: value for key, value in table.rows[0].items() if key == DATASET_NAME_COLUMN}
        batch = collator([row | name_column for i in range(len(table.rows)) for row in self._reshape_row(table, i)])
        return batch | {"label": table.build_batch_keys()} if self.expects_batch_keys else batch

    def _reshape_row(self, table: BatchTable, row_index: int) -> list[Row]:
        query, *documents = (column.inputs[row_index] for column in table.columns)
        labels = np.eye(1, len(documents))[0] if table.scores is None else table.scores[row_index]
        labels = expit(labels) if table.scores is not None and self.expects_probabilities else labels
        if self.shape == "tuples":
            texts = {f"document_{index}": text for index, text in enumerate(documents)}
            return [{"query": query, **texts} | ({} if table.scores is None else {"label": labels.tolist()})]

        # Pairs and lists allow a variable document count, so padding and duplicates are dropped.
        keys, valid_indices = table.text_keys[1:, row_index], np.flatnonzero(~table.is_padding[1:, row_index])
        indices = np.sort(valid_indices[np.unique(keys[valid_indices], return_index=True)[1]]).tolist()
        if self.shape == "pairs":
            return [{"query": query, "document": documents[i], "label": float(labels[i])} for i in indices]
        return [{"query": query, "documents": [documents[i] for i in indices], "label": labels[indices].tolist()}]
