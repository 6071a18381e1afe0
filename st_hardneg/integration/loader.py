"""Collators that put the latest mined negatives into the trainer's batches.

Data loader workers read the latest result from a file. A batch that was prefetched before a refresh is collated again
when the trainer fetches it, so a step's batch depends neither on the number of workers nor on resuming.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.names import DATASET_NAME_COLUMN, LABEL_COLUMNS
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.integration.batch_table import BatchTable
from st_hardneg.integration.collator import HardNegativeDataCollator, collate_table, create_batch_tokenizer
from st_hardneg.integration.lookup import AnchorLookup
from st_hardneg.integration.reranker_batches import RerankerLayout
from st_hardneg.integration.tokenization import Row
from st_hardneg.mining.result import MiningResult
from st_hardneg.upstream.models import Batch

DatasetName = str | None  # None for a dataset that is not in a DatasetDict
LabelsByDataset = dict[DatasetName, RelevanceIndex]
_DATASET_KEY, _SOURCE_KEY = "hardneg_set", "hardneg_origin"


@dataclass
class NamedRows:
    """A view of `dataset` that adds its `name` to each row, which sentence-transformers does only in some cases."""

    dataset: Any
    name: str

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        return {**self.dataset[index], _DATASET_KEY: self.name}


@dataclass
class _BatchSource:
    """The input of a batch, in a class because the loader and the trainer rebuild every list and dict in a batch."""

    version: int
    rows: list[Row]


class BatchBuilder:
    """Converts rows to the batch format of their loss, through the trainer's `collator`."""

    def __init__(self, collator: Any, keyless: set[DatasetName], layouts: dict[DatasetName, RerankerLayout]) -> None:
        """Omit the batch keys for the datasets in `keyless`. `layouts` is empty unless the model is a cross-encoder."""
        self.collator, self._keyless_datasets, self.layouts = collator, keyless, layouts
        self._tokenize = create_batch_tokenizer(collator)

    def __call__(self, rows: list[Row], name: DatasetName, columns: Columns, lookups: list[AnchorLookup]) -> Batch:
        if isinstance(self.collator, HardNegativeDataCollator):
            lookups = lookups + self.collator.get_lookups(rows[0].get(DATASET_NAME_COLUMN))
        table = BatchTable.from_rows(rows, columns, lookups)
        if self.layouts:
            return self.layouts[name if name in self.layouts else None].collate(self.collator, table)
        return collate_table(self._tokenize, table, with_keys=name not in self._keyless_datasets)


class RefreshingCollator:
    """The data loader's collate function while the callback is active."""

    def __init__(self, builder: BatchBuilder, labels: LabelsByDataset, directory: Path | None) -> None:
        self._builder, self._labels = builder, labels
        self._paths = {name: directory / f"{i}.safetensors" for i, name in enumerate(labels)} if directory else {}
        self._version, self._published_version = 0, torch.zeros((), dtype=torch.long).share_memory_()
        self.results: dict[DatasetName, MiningResult] = {}

    def publish(self, results: dict[DatasetName, MiningResult]) -> None:
        """Make `results` current in this process and, through the files in `directory`, in the loader's workers."""
        self.results, self._version = results, self._version + 1
        for name, path in self._paths.items():
            results[name].save(path, {})
        self._published_version.fill_(self._version)

    def __call__(self, rows: list[Row]) -> Batch:
        if (version := int(self._published_version)) != self._version:  # in a worker; the files are at least this new
            self.results = {name: MiningResult.load(path)[0] for name, path in self._paths.items()}
            self._version = version
        if (name := rows[0].get(_DATASET_KEY)) not in self._labels:
            return self._builder.collator(rows) | {_SOURCE_KEY: None}
        return self.collate(rows, self.results.get(name)) | {_SOURCE_KEY: _BatchSource(version, rows)}

    def collate(self, rows: list[Row], result: MiningResult | None) -> Batch:
        """Return a batch of `rows` with the negatives of `result`, which is None before the first round."""
        name = rows[0].get(_DATASET_KEY)
        return self._builder(rows, name, self._labels[name].columns, [AnchorLookup(self._labels[name], result)])

    def refresh_batch(self, batch: Batch) -> Batch:
        """Return `batch`, collated again if a newer mining result has been published since it was collated."""
        if _SOURCE_KEY not in batch:
            raise RuntimeError(
                "A batch reached the trainer without passing the callback, so it has no mined negatives. "
                "Use the default get_train_dataloader(), or mine offline with HardNegativeMiner."
            )
        source = batch.pop(_SOURCE_KEY)
        return batch if source is None or source.version == self._version else self.refresh_batch(self(source.rows))


class EvaluationCollator:
    """Extends the trainer's collator to evaluation rows with the training data's columns. It adds no negatives."""

    def __init__(self, builder: BatchBuilder, schemas: dict[frozenset[str], Columns]) -> None:
        self.collator, self._builder, self._schemas = builder.collator, builder, schemas  # column names -> their roles

    def __getattr__(self, name: str) -> Any:
        if "collator" not in vars(self):  # during unpickling
            raise AttributeError(name)
        return getattr(self.collator, name)

    def __call__(self, rows: list[Row]) -> Batch:
        columns = self._schemas.get(frozenset(rows[0].keys() - {DATASET_NAME_COLUMN})) if rows else None
        if columns is None or (self._builder.layouts and rows[0].keys() & set(LABEL_COLUMNS)):  # already labeled
            return self.collator(rows)
        return self._builder(rows, rows[0].get(DATASET_NAME_COLUMN), columns, [])
