"""Access to the user's pairs and corpus as `datasets` objects."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from datasets import Dataset, IterableDataset

from st_hardneg.corpus import names
from st_hardneg.corpus.columns import (
    ColumnRule,
    Columns,
    ColumnSample,
    Metadata,
    find_longest_column,
    has_prose,
    is_text_column,
)
from st_hardneg.corpus.label_column import find_unapplied_label_column
from st_hardneg.corpus.text_table import TextColumn

type Corpus = Iterable[str] | Dataset | None
SAMPLE_ROW_COUNT = 256  # the leading rows from which column roles are inferred


def to_dataset(data: Any) -> Dataset:
    """Return `data` as a non-empty `Dataset`. An `IterableDataset` is read once, so it must be finite."""
    if isinstance(data, IterableDataset):
        data = Dataset.from_list(list(data))
    if not isinstance(data, Dataset):
        advice = f"Pick one of its sets: {list(data)}." if isinstance(data, Mapping) else "Use Dataset.from_list(rows)."
        raise TypeError(f"The pairs must be a datasets.Dataset, not a {type(data).__name__}. {advice}")
    if not len(data):
        raise ValueError("The dataset has no rows.")
    return data


def materialize_iterator(corpus: Any) -> Any:
    """Return an iterator `corpus` as a list, since it would be exhausted on a second `train()`."""
    return list(corpus) if isinstance(corpus, Iterator) else corpus


def sample_columns(data: Dataset) -> dict[str, list[Any]]:
    """Return the first `SAMPLE_ROW_COUNT` rows of `data` by column, after any transform."""
    return (data if data.format["type"] == "custom" else data.with_format(None))[:SAMPLE_ROW_COUNT]


def choose_columns(data: Dataset, rule: ColumnRule) -> Columns:
    """Apply `rule` to `data`, and raise if a label column shows that not all rows are positives."""
    sample = sample_columns(data)
    columns = rule.choose_columns(sample)
    if not rule.ignore_labels and (label := find_unapplied_label_column(data, sample, columns, rule.metadata)):
        raise ValueError(
            f"The column {label!r} seems to say which rows are positives, but here every row is treated as a positive. "
            f"Read the rows with read_pairs(rows, label_column={label!r}), or set ignore_labels=True if all are."
        )
    return columns


def find_text_column(sample: ColumnSample, *preferred_columns: str) -> str | None:
    """Return the column of a corpus that holds its texts: the one with a conventional name, or the only likely one."""
    if name := names.find_column(sample, *preferred_columns, "text", "contents", "document", "passage"):
        return name
    columns = [name for name in sample if is_text_column(sample[name]) and not names.is_id(name)]
    columns = [name for name in columns if name != "title"] or columns
    columns = [name for name in columns if has_prose(sample[name]) and not names.may_be_metadata(name)] or columns
    anchor, positive = names.find_pair_columns(columns)
    if positive and not anchor:
        return positive
    if columns == list(sample) == ["column_1", "column_2"]:  # an id and a text
        return find_longest_column(sample, columns)
    return columns[0] if len(columns) == 1 else None


def get_corpus_column(
    corpus: Iterable[str] | Dataset, name: str, preferred_column: str, metadata: Metadata
) -> TextColumn:
    """Return the texts of `corpus`, the argument called `name`. The `metadata` columns are never selected."""
    if isinstance(corpus, IterableDataset):
        corpus = to_dataset(corpus)
    if isinstance(corpus, str | Mapping):
        raise TypeError(f"{name} must be a list of texts or a Dataset, not a {type(corpus).__name__}.")
    if not isinstance(corpus, Dataset):
        return TextColumn(name, list(corpus))
    sample = sample_columns(corpus)
    metadata = [names.get_parent_column(field, sample) for field in metadata if field]
    candidates = {column: values for column, values in sample.items() if column not in metadata}
    if (column := find_text_column(candidates, preferred_column, "text", "document", "passage")) is None:
        raise ValueError(f"Cannot infer the text column of {name} from {list(candidates)}. Rename it to 'text'.")
    return TextColumn(column, corpus, TextColumn("title", corpus) if "title" in sample.keys() - {column} else None)
