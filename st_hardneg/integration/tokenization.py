"""Tokenization of a batch's columns: from the token cache if possible, and otherwise by the upstream collator."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from sentence_transformers import MultiVectorEncoder, SentenceTransformer
from sentence_transformers.base.data_collator import BaseDataCollator

from st_hardneg.corpus.columns import is_text_column
from st_hardneg.corpus.names import DATASET_NAME_COLUMN
from st_hardneg.corpus.text_table import TextTable
from st_hardneg.encoding.prompts import InputFormat
from st_hardneg.encoding.tokenizer import ModelTokenizer
from st_hardneg.integration.private_api import get_column_format
from st_hardneg.upstream.models import Batch

Row = dict[str, Any]


@dataclass
class BatchColumn:
    """One input per row of the batch. Mined texts are specified by `ids`, and are read only on demand."""

    name: str
    source: str  # the dataset's column whose prompt and route it takes
    texts: TextTable | None  # the table that should contain its texts
    values: list[Any] | None = None
    ids: np.ndarray | None = None

    @property
    def inputs(self) -> list[Any]:
        if self.values is None:
            assert self.texts is not None and self.ids is not None
            self.values = self.texts[self.ids]
        return self.values


def get_pair_formats(collator: Any, name: str | None, anchor: str, positive: str) -> tuple[InputFormat, InputFormat]:
    """Return the formats that `collator` gives the columns `anchor` and `positive` of the dataset `name`."""
    is_multi_vector = isinstance(getattr(collator.preprocess_fn, "__self__", None), MultiVectorEncoder)  # needs a task
    query, document = (InputFormat(None, task if is_multi_vector else None) for task in ("query", "document"))
    return _get_format(collator, name, anchor, query), _get_format(collator, name, positive, document)


def _get_format(collator: Any, dataset_name: str | None, column: str, default: InputFormat) -> InputFormat:
    prompt, task = get_column_format(collator, dataset_name, column)
    return InputFormat(default.prompt if prompt is None else prompt, default.task if task is None else task)


class BatchTokenizer:
    """Produces the same batch as `collator`, whose unbound method for flat rows is `collate_rows`."""

    def __init__(self, collator: Any, collate_rows: Any) -> None:
        self._collator, self._collate_rows = collator, collate_rows
        self._tokenizers: dict[tuple[Any, ...], ModelTokenizer] = {}

    def __call__(self, table: list[BatchColumn], rows: list[Row]) -> Batch:
        collator, dataset_name = self._collator, rows[0].get(DATASET_NAME_COLUMN)
        anchor, positive = get_pair_formats(collator, dataset_name, table[0].source, table[1].source)
        formats = {column.name: _get_format(collator, dataset_name, column.source, positive) for column in table[1:]}
        formats[table[0].name] = anchor

        tokenizers = [self._get_tokenizer(column, formats[column.name]) for column in table]
        from_cache = None not in tokenizers
        values = {} if from_cache else {column.name: column.inputs for column in table}
        for name in collator.valid_label_columns:
            if name in rows[0] and _is_rectangular(labels := [row[name] for row in rows]):
                values[name] = labels
        batch = self._call_collator(values, formats) if values else {}
        for column, tokenizer in zip(table, tokenizers, strict=True) if from_cache else ():
            assert tokenizer is not None and column.texts is not None
            if column.values is None and column.ids is not None:
                tokens = column.texts.get_tokens(column.ids, tokenizer)
            else:
                tokens = column.texts.get_text_tokens(column.inputs, tokenizer)
            features = tokenizer.build_features(tokens) | ({} if tokenizer.task is None else {"task": tokenizer.task})
            batch |= {f"{column.name}_{name}": value for name, value in features.items()}
        return batch if dataset_name is None else batch | {DATASET_NAME_COLUMN: dataset_name}

    def _call_collator(self, values: dict[str, list[Any]], formats: dict[str, InputFormat]) -> Batch:
        collator = copy.copy(self._collator)
        collator.prompts = {name: input_format.prompt for name, input_format in formats.items()}
        collator.router_mapping = {name: input_format.task for name, input_format in formats.items()}
        rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
        return self._collate_rows(collator, rows)

    def _get_tokenizer(self, column: BatchColumn, input_format: InputFormat) -> ModelTokenizer | None:
        """Return None if the token cache cannot serve `column`, or the collator does more than preprocessing."""
        collator = self._collator
        model: Any = getattr(collator.preprocess_fn, "__self__", None)
        is_default = self._collate_rows is BaseDataCollator.__call__ and collator.max_length is None
        if not is_default or getattr(collator.preprocess_fn, "__func__", None) is not SentenceTransformer.preprocess:
            return None
        if column.texts is None or not is_text_column(column.values or ()):
            return None
        key = input_format, model.max_seq_length
        if key not in self._tokenizers:
            self._tokenizers[key] = ModelTokenizer(model, input_format.prompt, input_format.task)
        return self._tokenizers[key] if self._tokenizers[key].supports_token_cache else None


def _is_rectangular(labels: list[Any]) -> bool:
    """Return whether the upstream collator can convert `labels` to a tensor."""
    return len({np.shape(label) for label in labels}) == 1 and np.asarray(labels).dtype.kind in "biuf"
