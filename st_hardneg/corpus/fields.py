"""Metadata fields, which may be nested in a struct column, as `metadata.file_name` is."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from datasets import Dataset

from st_hardneg.corpus.columns import require_columns
from st_hardneg.corpus.datasets import sample_columns
from st_hardneg.corpus.names import get_parent_column
from st_hardneg.corpus.text_table import TextColumn


def iter_field_values(table: Dataset, name: str) -> Iterator[Any]:
    """Yield the value of the column or dotted field `name` for each row of `table`, or None where it is missing."""
    column = get_parent_column(name, sample_columns(table))
    path, available_fields = name[len(column) :].split(".")[1:], set[str]()
    for value in chain.from_iterable(TextColumn(column, table).iter_blocks()):
        for depth, field in enumerate(path):
            record = value if isinstance(value, dict) else {}
            available_fields.update(".".join([column, *path[:depth], key]) for key in record)
            value = record.get(field)
        yield value
    if path:
        require_columns([name], sorted(available_fields) or [column])
