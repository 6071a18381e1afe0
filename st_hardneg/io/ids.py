"""Step 2 of the reader: values that are ids of a queries table or a corpus become their texts."""

from collections.abc import Sequence
from itertools import filterfalse
from math import inf
from typing import Any

from datasets import Dataset

from st_hardneg.corpus import names
from st_hardneg.corpus.columns import (
    ColumnSample,
    Metadata,
    flatten_values,
    format_options,
    has_id_values,
    is_list,
    to_list,
)
from st_hardneg.corpus.datasets import sample_columns
from st_hardneg.corpus.label_column import MAX_GRADE, parse_labels
from st_hardneg.corpus.text_table import TextColumn
from st_hardneg.io.flatten import get_leaf_columns
from st_hardneg.io.settings import ReadSettings
from st_hardneg.io.tables import filter_rows, iter_rows, replace_columns
from st_hardneg.log import logger

# More dangling ids than both limits, or than half of all ids, indicate the wrong corpus and not a few deleted texts.
MAX_DANGLING_COUNT, MAX_DANGLING_FRACTION = 5, 0.1


def resolve_query_ids(table: Dataset, settings: ReadSettings, queries: Dataset) -> tuple[Dataset, ReadSettings]:
    """Return `table` with the texts of `queries`, and `settings` with their column, if the anchors are their ids."""
    sample = sample_columns(table)
    columns = get_leaf_columns(sample)
    name = settings.anchor_column or names.find_pair_columns(filterfalse(names.is_id, columns))[0]
    name = name or next(filter(names.is_query_id, columns), columns[0])
    if id_column := _match_id_columns(queries, {name: sample[name]}).get(name):
        table, name = _join_texts(table, name, queries, id_column, "anchor")
        settings = settings.model_copy(update={"anchor_column": name})
    return table, settings


def resolve_document_ids(
    table: Dataset, settings: ReadSettings, corpus: Dataset, metadata: Metadata
) -> tuple[Dataset, ReadSettings]:
    """Return `table` with the texts of `corpus` for positives and negatives, and `settings` with their columns."""
    sample, user_negatives = sample_columns(table), settings.negative_columns or ()
    anchor, positive = names.find_pair_columns(filterfalse(names.is_id, get_leaf_columns(sample)))
    anchor, positive = settings.anchor_column or anchor, settings.positive_column or positive
    reserved = (anchor, settings.label_column, *(metadata if positive else ()))
    columns = [name for name in get_leaf_columns(sample) if name not in reserved and _may_hold_ids(name, sample[name])]
    negatives = list(dict.fromkeys([*user_negatives, *filter(names.is_negative, columns)]))
    id_columns = _match_id_columns(corpus, {name: sample[name] for name in (*columns, *negatives, positive) if name})

    has_positive = settings.positive_column or positive in id_columns or (positive and not names.is_answer(positive))
    if not has_positive:  # beside the ids of its documents, an `answer` is metadata
        positive = _choose_positive_ids([name for name in id_columns if name not in negatives])
    if positive and (id_column := id_columns.get(positive)):
        table, positive = _join_texts(table, positive, corpus, id_column, "positive")
        settings = settings.model_copy(update={"positive_column": positive})
        # Negatives that are named as ids, or that the first rows lack, must be in the corpus too.
        id_columns = {n: id_column for n in negatives if names.is_id(n) or not flatten_values(sample[n])} | id_columns
    else:  # beside texts, a column such as `negative_ids` is metadata
        negatives = [name for name in negatives if name in user_negatives or not names.is_id(name)]
    new_names = {}
    for name in filter(id_columns.__contains__, negatives):
        table, new_names[name] = _join_texts(table, name, corpus, id_columns[name], f"{name}_texts", default="")
    negative_columns = settings.negative_columns and tuple(new_names.get(name, name) for name in user_negatives)
    return table, settings.model_copy(update={"negative_columns": negative_columns})


def _may_hold_ids(name: str, values: Sequence[Any]) -> bool:
    """Return whether a match with the corpus is meaningful. Grades and counts match numeric ids by accident."""
    is_row_id = names.is_row_id(name) and "." not in name
    if is_row_id or names.is_query_id(name) or names.is_label(name) or names.is_score(name) or name.startswith("is_"):
        return False
    largest = max(parse_labels(flatten_values(values)), default=inf)  # infinite unless all values are numbers
    if largest == inf or names.is_id(name) or names.is_negative(name):
        return True
    return largest > MAX_GRADE and (is_list(values[0]) or names.is_positional(name))


def _choose_positive_ids(columns: list[str]) -> str | None:
    """Return the one of `columns`, which all match the corpus, that lists the positives."""
    if len(columns := list(filter(names.is_positive_ids, columns)) or columns) > 1:
        raise ValueError(
            f"The columns {columns} all match ids of the corpus. Name the positives, and any negatives or labels, "
            f"as in {format_options(positive_column=columns[0], negative_columns=columns[1:])}."
        )
    return columns[0] if columns else None


def _normalize_id(value: Any) -> str:
    return str(value).strip().removesuffix(".0")  # pandas stores an integer column with gaps as floats


def _collect_ids(cells: Sequence[Any]) -> set[str]:
    return set(map(_normalize_id, flatten_values(flatten_values(cells))))  # AutoRAG lists groups of ids


def _match_id_columns(texts: Dataset, sample: ColumnSample) -> dict[str, str]:
    """Return, for each column of `sample`, any id column of `texts` that has at least a quarter of its values."""
    ids = {name: _collect_ids(values) for name, values in sample.items()}
    all_ids, present = set().union(*ids.values()), {}
    for key, values in sample_columns(texts.remove_columns("text")).items():
        is_unique = len(set(map(str, values))) == len(values)
        if names.is_id(key) or (is_unique and (key == "column_1" or has_id_values(values))):
            blocks = TextColumn(key, texts).iter_blocks()
            present[key] = set().union(*(_collect_ids(block) & all_ids for block in blocks))
    matches = {}
    for name, keys in ids.items():
        counts = {column: len(keys & present[column]) for column in present}
        if columns := [column for column, count in counts.items() if 4 * count >= len(keys) > 0]:
            matches[name] = max(columns, key=lambda column: (names.is_id(column), column == name, counts[column]))
    return matches


def _load_texts(ids: set[str], name: str, source: Dataset, id_column: str) -> dict[str, str]:
    """Return the texts that `source` has for the `ids` of the column `name`. Warn if a few lack one; raise for many."""
    texts: dict[str, str] = {}
    for row in iter_rows(source.select_columns([id_column, "text"])):
        key, text = _normalize_id(row[id_column]), str(row["text"] or "")
        if key in ids and text.strip() and texts.setdefault(key, text) != text:
            raise ValueError(
                f"{name!r} refers to the {id_column!r} {key!r}, which two different texts share. Use distinct ids, "
                "or set positive_column (--positive-column) to a column of texts."
            )
    if dangling := ids - texts.keys():
        summary = f"{len(dangling):,} of {len(ids):,} ids in {name!r}, such as {min(dangling)!r:.60},"
        if len(dangling) > min(max(MAX_DANGLING_COUNT, MAX_DANGLING_FRACTION * len(ids)), len(texts)):
            raise ValueError(f"{summary} have no text. Give the corpus and queries that have them, or remove the rows.")
        logger.warning(f"Skipped {summary} which have no text.")
    return texts


def _join_texts(
    table: Dataset, name: str, source: Dataset, id_column: str, new_name: str, default: str | None = None
) -> tuple[Dataset, str]:
    """Return `table` with the texts of the ids in `name`, and their column: `new_name` if `name` is named as ids.

    A dangling id becomes `default`. If that is None and the id is not in a list, its row is skipped.
    """
    cells = table[name][:]
    texts = _load_texts(_collect_ids(cells), name, source, id_column)

    def get_texts(cell: Any) -> Any:
        if not is_list(cell):
            return texts.get(_normalize_id(cell), default)
        return [get_texts(key) for group in cell for key in to_list(group)]

    values = [None if cell is None else get_texts(cell) for cell in cells]
    is_kept = [value is not None or cell is None for value, cell in zip(values, cells, strict=True)]
    name = new_name if names.is_id(name) else name
    return filter_rows(replace_columns(table, {name: values}), is_kept), name
