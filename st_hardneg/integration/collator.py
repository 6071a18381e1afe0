"""Collation of rows into a batch whose metadata tells the loss what to mask. The callback shares these functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator
from torch.utils.data import get_worker_info

from st_hardneg.config.settings import check_keyword_names
from st_hardneg.corpus.columns import ColumnRule, Columns, ColumnSample, NoPairError
from st_hardneg.corpus.datasets import SAMPLE_ROW_COUNT, choose_columns, sample_columns, to_dataset
from st_hardneg.corpus.names import DATASET_NAME_COLUMN, LABEL_COLUMNS
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.prompts import get_input_modules
from st_hardneg.encoding.tokenizer import ModelTokenizer
from st_hardneg.integration.batch_table import BatchTable
from st_hardneg.integration.lookup import AnchorLookup
from st_hardneg.integration.statistics import find_datasets_without_denoised_loss
from st_hardneg.integration.tokenization import BatchTokenizer, Row
from st_hardneg.losses.batch_metadata import attach_batch_metadata
from st_hardneg.upstream.model_card import patch_card_for_missing_texts
from st_hardneg.upstream.models import Batch
from st_hardneg.upstream.stack import find_running_trainer


class HardNegativeDataCollator(SentenceTransformerDataCollator):
    """Masks a query's other positives even when their rows are in other batches.

    It accepts any number of negatives per row as a list, and drops ids. Negatives default to the positive's prompt.

    Args:
        model: The model to train.
        dataset: The training data. A stream is read once; for an infinite one, pass None to mask per batch.
        anchor_column: The column of queries. By default it is found by name, or else by order.
        positive_column: The column of their documents, found likewise.
        negative_columns: The columns of the dataset's negatives. By default, all remaining columns.
        ignore_labels: Treat every row as a positive pair, even if a column resembles labels.
        group_column: Exclude documents that match a positive in this column.
        prompts: As in the training arguments, whose prompts apply by default.
        router_mapping: As in the training arguments, whose routes apply by default.
        valid_label_columns: The names that a label column may have.
        max_length: A token limit for training, or one per task.

    Example::

        trainer = SentenceTransformerTrainer(..., data_collator=HardNegativeDataCollator(model, train))
    """

    @check_keyword_names
    def __init__(
        self,
        model: SentenceTransformer | SparseEncoder | MultiVectorEncoder,
        dataset: Dataset | IterableDataset | Mapping[str, Dataset] | None = None,
        *,
        anchor_column: str | None = None,
        positive_column: str | None = None,
        negative_columns: Sequence[str] | None = None,
        ignore_labels: bool = False,
        group_column: str | None = None,
        prompts: str | dict[str, str] | dict[str, dict[str, str]] | None = None,
        router_mapping: dict[str, str] | dict[str, dict[str, str]] | None = None,
        valid_label_columns: Sequence[str] = LABEL_COLUMNS,
        max_length: int | dict[str, int] | None = None,
    ) -> None:
        if isinstance(model, CrossEncoder):
            raise TypeError("A CrossEncoder needs its default collator. Add ANCERefreshCallback to get the masks.")
        super().__init__(
            preprocess_fn=model.preprocess,
            valid_label_columns=list(valid_label_columns),
            router_mapping=router_mapping or {},
            prompts=prompts or {},
            max_length=max_length,
        )
        patch_card_for_missing_texts(model)
        self._rule = ColumnRule(
            anchor_column, positive_column, negative_columns, [group_column], ignore_labels, in_trainer=True
        )
        self._roles: dict[tuple[str, ...], Columns | None] = {}
        self._lookups: dict[str | None, AnchorLookup] = {}
        self._without_metadata: set[str | None] = set()  # datasets whose loss would pass metadata to the model
        self._tokenizer, self._is_stream = create_batch_tokenizer(self), isinstance(dataset, IterableDataset)
        # A column's route is unknown until training starts, so with several routes only text keys are compared.
        tasks = ["document"] if isinstance(model, MultiVectorEncoder) else list(get_input_modules(model))
        tokenizer = ModelTokenizer(model, task=tasks[0]) if len(tasks) == 1 else None
        datasets: Mapping[Any, Any] = dataset if isinstance(dataset, Mapping) else {None: dataset}
        for name, data in datasets.items() if dataset is not None else ():
            sample = sample_columns(data := to_dataset(data))
            if name is None or self._get_column_roles(sample) is not None:
                rule = self._rule if name is None else self._rule.restrict_to(sample)
                columns = self._roles[_get_column_names(sample)] = choose_columns(data, rule)
                labels = RelevanceIndex(data, columns, tokenizer, group_column=group_column, masks_overlaps=True)
                labels.log_summary("The collator" + (f", for {name!r}," if name else ""))
                if tokenizer is not None and not prompts and not any(model.prompts.values()):
                    labels.pretokenize(tokenizer, tokenizer, range(0))
                self._lookups[name] = AnchorLookup(labels)

    def _get_column_roles(self, sample: ColumnSample) -> Columns | None:
        """Return the roles of the columns in `sample`, or None for a dataset without pairs, such as labeled texts."""
        if (names := _get_column_names(sample)) not in self._roles:
            try:
                self._roles[names] = self._rule.restrict_to(sample).choose_columns(sample)
            except NoPairError:
                self._roles[names] = None
        return self._roles[names]

    def adopt_training_arguments(self) -> None:
        """Copy the running trainer's prompts and routes, which it passes only to a collator that it builds itself."""
        if (trainer := find_running_trainer()) is not None:
            self.prompts: Any = self.prompts or trainer.args.prompts
            self.router_mapping: Any = self.router_mapping or trainer.args.router_mapping
            self._without_metadata = find_datasets_without_denoised_loss(trainer)
            datasets = trainer.train_dataset, trainer.eval_dataset
            splits_batches = trainer.accelerator.dispatch_batches
            self._is_stream = bool(splits_batches) or any(isinstance(data, IterableDataset) for data in datasets)

    def __getstate__(self) -> dict[str, Any]:
        self.adopt_training_arguments()  # a spawned worker cannot find the trainer
        return dict(vars(self))

    def get_lookups(self, dataset_name: str | None) -> list[AnchorLookup]:
        return [self._lookups[dataset_name]] if dataset_name in self._lookups else list(self._lookups.values())

    def __call__(self, features: list[Row]) -> Batch:
        self.adopt_training_arguments()
        if not features:
            return {}
        sample = {name: [row[name] for row in features[:SAMPLE_ROW_COUNT]] for name in features[0]}
        if (columns := self._get_column_roles(sample)) is None:
            return super().__call__(features)
        dataset_name = features[0].get(DATASET_NAME_COLUMN)
        table = BatchTable.from_rows(features, columns, self.get_lookups(dataset_name))
        return collate_table(self._tokenizer, table, dataset_name not in self._without_metadata, self._is_stream)


def _get_column_names(sample: ColumnSample) -> tuple[str, ...]:
    return tuple(name for name in sample if name != DATASET_NAME_COLUMN)


def create_batch_tokenizer(collator: Any) -> BatchTokenizer:
    base = SentenceTransformerDataCollator if isinstance(collator, HardNegativeDataCollator) else type(collator)
    return BatchTokenizer(collator, base.__call__)


def collate_table(tokenizer: BatchTokenizer, table: BatchTable, with_keys: bool, is_stream: bool = False) -> Batch:
    """Tokenize `table`, and add the teacher's scores and, `with_keys`, the metadata (as tensors if `is_stream`)."""
    batch = tokenizer(table.columns, table.rows)
    if table.scores is not None:
        batch["label"] = torch.from_numpy(table.scores)
    if with_keys:
        attach_batch_metadata(batch, [column.name for column in table.columns], table.build_batch_keys(), is_stream)
    return batch if get_worker_info() is None else _merge_storages(batch)


def _merge_storages(batch: Batch) -> Batch:
    """Make the int64 tensors of `batch` views of one storage, since a worker sends each storage over its own socket."""
    tensors = {name: value for name, value in batch.items() if torch.is_tensor(value) and value.dtype == torch.int64}
    if not tensors:
        return batch
    flat = [tensor.flatten() for tensor in tensors.values()]
    views = torch.cat(flat).split([len(tensor) for tensor in flat])
    return batch | {name: view.view(tensors[name].shape) for name, view in zip(tensors, views, strict=True)}
