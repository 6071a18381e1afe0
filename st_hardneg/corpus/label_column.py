"""Detection of the label column, which marks the rows that are positives."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from datasets import Dataset

from st_hardneg.corpus import names
from st_hardneg.corpus.columns import Columns, ColumnSample, Metadata, is_list
from st_hardneg.corpus.text_table import TextColumn

MAX_GRADE = 10  # rating scales end here; larger numbers without a zero among them are not relevance labels


def parse_label(value: Any) -> float:
    """Return a number, a boolean or a word such as 'yes' as a float, and any other `value` as infinity."""
    text = re.sub(r",(?!\d{3}$)", ".", str(value).strip())  # a decimal comma, unless it may separate thousands
    try:
        return math.inf if math.isnan(number := float(text)) else number
    except ValueError:
        return names.LABEL_WORDS.get(names.normalize_name(text), math.inf)


def parse_labels(values: Iterable[Any]) -> set[float]:
    """Return the distinct labels among `values`, without the missing ones."""
    return set(map(parse_label, {str(value) for value in values if value is not None} - {""}))


def is_binary(labels: set[float]) -> bool:
    return labels <= {0, 1} or labels <= {-1, 1}


def has_fractions(labels: set[float]) -> bool:
    return any(label % 1 > 0 for label in labels)


def _has_classes(values: Sequence[Any], anchors: Sequence[Any], labels: set[float]) -> bool:
    """Return whether `values` are a few repeated classes, of which one is negative or one anchor has several."""
    class_count, anchor_count = len(set(values)), len(set(anchors))
    varies_within_anchor = 2 * class_count <= len(values) and len(set(zip(anchors, values, strict=True))) > anchor_count
    return class_count <= MAX_GRADE and (0 in labels or varies_within_anchor)


def iter_label_columns(
    table: Dataset, sample: ColumnSample, columns: Columns, metadata: Metadata, any_name: bool = False
) -> Iterator[tuple[str, set[float]]]:
    """Yield each column of `table` that may label its rows, with its distinct labels. Teacher scores do not qualify.

    Args:
        table, sample: The rows, and their `sample_columns`. Columns are read entirely, since positives may come first.
        columns, metadata: The columns that are not labels.
        any_name: Also yield grades and counts whose name does not explain them. Binary columns are always yielded.
    """
    for name in sorted(sample, key=lambda name: (not names.is_label(name), names.is_score(name))):
        is_named = names.is_label(name) or names.is_judgment(name)
        if name in (*columns.names, *metadata, names.GRADE_COLUMN) or names.is_id(name) or names.is_measure(name):
            continue
        is_nested = any(is_list(value) or isinstance(value, dict) for value in sample[name])
        labels = set() if is_nested else parse_labels(sample[name])
        has_classes = any_name and not is_nested and _has_classes(sample[name], sample[columns.anchor], labels)
        if is_nested or (math.inf in labels and not (is_named or has_classes)):
            continue
        values = list(chain.from_iterable(TextColumn(name, table).iter_blocks()))
        if not (labels := parse_labels(values)):
            continue
        if columns.negatives and (names.is_score(name) or has_fractions(labels)):  # a teacher's scores
            is_label = name in names.LABEL_COLUMNS and is_binary(labels)
        elif names.is_label(name) or (is_binary(labels) and len(labels) == 2):
            is_label = True
        elif columns.negatives or not (is_named or (any_name and not names.may_be_metadata(name))):
            is_label = False
        else:
            is_row_number = len(values) > 2 and list(map(parse_label, values)) == sorted(labels) and not is_named
            is_grade = min(labels) <= 0 or max(labels) <= MAX_GRADE or min(labels) == math.inf
            is_label = is_grade and not is_row_number and (is_named or has_classes or len(labels) > 1 or None in values)
        if is_label:
            yield name, labels


def find_unapplied_label_column(
    table: Dataset, sample: ColumnSample, columns: Columns, metadata: Metadata
) -> str | None:
    """Return a column that may mark some rows as negatives. Fractional scores are left for the loss."""
    candidates = iter_label_columns(table, sample, columns, metadata)
    return next((name for name, labels in candidates if labels != {1} and not has_fractions(labels)), None)
