"""Patches of the sentence-transformers model card."""

from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetDict
from torch import nn

from st_hardneg.upstream.models import Batch, unwrap_compiled


def patch_card_for_missing_texts(model: nn.Module) -> None:
    """Patch the two methods of `model`'s card that the trainer's constructor calls and that fail on a None text."""
    card = getattr(model, "model_card_data", None)
    for name in ("compute_dataset_metrics", "set_widget_examples") if card is not None else ():
        setattr(card, name, partial(_call_without_nulls, card, name))


def _call_without_nulls(card: Any, method_name: str, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(card), method_name)(card, _fill_nulls(dataset), *args, **kwargs)


def _fill_nulls(dataset: Any) -> Any:
    """Return a view of `dataset` in which each null is the empty value of its column's type."""
    if isinstance(dataset, DatasetDict):
        return DatasetDict({name: _fill_nulls(split) for name, split in dataset.items()})
    if not isinstance(dataset, Dataset):
        return dataset
    table, transform = dataset.data, dataset.format["format_kwargs"].get("transform", dict)
    empty = {field.name: _get_empty_value(field.type) for field in table.schema if table.column(field.name).null_count}

    def fill_batch(batch: Batch) -> Batch:
        columns = transform(batch).items()
        return {name: [empty.get(name) if value is None else value for value in values] for name, values in columns}

    return dataset.with_transform(fill_batch) if empty else dataset


def _get_empty_value(data_type: pa.DataType) -> Any:
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type):
        return 0
    return [] if pa.types.is_list(data_type) else ""


def add_card_section(model: nn.Module, title: str, text: str) -> None:
    """Add `title` and `text` to the card of `model`, in a last hyperparameter: the template has no custom section."""
    if (card := getattr(unwrap_compiled(model), "model_card_data", None)) is not None:
        card.add_tags("st-hardneg")
        card.non_default_hyperparameters["hard_negatives"] = f"mined by st-hardneg\n\n#### {title}\n\n{text}"
