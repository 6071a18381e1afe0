"""Conversion of a flat table with known column roles to one row for each anchor and positive."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress, count
from math import ceil, inf
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from st_hardneg.config.settings import MAX_NEGATIVES
from st_hardneg.corpus import names
from st_hardneg.corpus.columns import Columns, Metadata, flatten_values, format_options, is_text_column, to_list
from st_hardneg.corpus.datasets import sample_columns
from st_hardneg.corpus.keys import normalize_text
from st_hardneg.corpus.label_column import MAX_GRADE, parse_labels
from st_hardneg.corpus.text_table import BLOCK_SIZE, TextColumn, check_texts
from st_hardneg.io.labels import choose_label_column, find_positive_grades
from st_hardneg.io.settings import ReadSettings
from st_hardneg.io.tables import Row, build_table, filter_rows, get_arrays, iter_rows, replace_columns
from st_hardneg.log import logger

MAX_NEGATIVE_COPIES = 4  # rows of a query that share one negative; without a limit the table grows quadratically
type TextPair = tuple[str, str]  # a normalized anchor, and a document


def to_pairs(
    table: Dataset, columns: Columns, settings: ReadSettings, metadata: Metadata, is_qrels: bool
) -> tuple[Dataset, Columns]:
    """Return one row for each anchor and positive of `table`, with those two columns first, and the column roles."""
    objects = [name for name, values in sample_columns(table).items() if dict in map(type, flatten_values(values))]
    table = table.remove_columns([name for name in objects if any(c.startswith(f"{name}.") for c in columns.names)])
    has_candidates = _lists_candidates(table, columns.positive, settings)
    for name in (columns.anchor, columns.positive):
        if _is_list_column(table, name):
            table = build_table(_explode_column(table, name, columns, settings))
        _require_texts(table, name)
    if not settings.ignore_labels and (label := choose_label_column(table, settings, columns, metadata, is_qrels)):
        table = _apply_labels(table, columns, label, settings, is_qrels)
        if "negatives" in table.column_names and settings.negative_columns != ():
            columns = replace(columns, negatives=tuple(dict.fromkeys([*columns.negatives, "negatives"])))
    elif has_candidates and not settings.ignore_labels:
        raise ValueError(
            f"{columns.positive!r} seems to list candidates, but no column labels them. Add a list with a label for "
            f"each or, if all are positives, set {format_options(ignore_labels=True)}."
        )
    # A missing negative becomes "", which the trainer accepts and the denoised losses mask.
    if nullable := [n for n in columns.negatives if table.data.column(n).null_count and not _is_list_column(table, n)]:
        table = replace_columns(table, {name: [text or "" for text in table[name][:]] for name in nullable})
    field_prefixes = tuple(f"{name}." for name in objects if name in table.column_names)
    others = [name for name in table.column_names if name in columns.names or not name.startswith(field_prefixes)]
    return table.select_columns(list(dict.fromkeys([columns.anchor, columns.positive, *others]))), columns


def _lists_candidates(table: Dataset, name: str, settings: ReadSettings) -> bool:
    """Return whether the column `name`, by its name or by an index beside it, has more than the positives."""
    has_index = _is_list_column(table, name) and any(map(names.is_positive_index, table.column_names))
    is_named = names.is_candidate_list(name) and not settings.positive_column
    return is_named or (has_index and name not in names.EXPLICIT_POSITIVE_COLUMNS)


def _is_list_column(table: Dataset, name: str) -> bool:
    data_type = table.data.schema.field(name).type
    return pa.types.is_nested(data_type) and not pa.types.is_struct(data_type)


def _warn_skipped_anchors(anchors: Sequence[Any]) -> None:
    if anchors:
        logger.warning("Skipped %d anchors that have no positive, such as %.60r.", len(anchors), anchors[0])


def _select_negatives[T](negatives: list[T], index: int, row_count: int) -> list[T]:
    """Return the `negatives` for row `index` of a query's `row_count` rows. Together the rows have them all."""
    total = len(negatives)
    size = max(ceil(total / row_count), min(ceil(MAX_NEGATIVE_COPIES * total / row_count), MAX_NEGATIVES))
    start = index * total // row_count
    return negatives if size >= total else [negatives[(start + offset) % total] for offset in range(size)]


def _find_parallel_lists(table: Dataset, name: str, lists: list[str], settings: ReadSettings) -> list[str]:
    """Return those of `lists` that have a value for each element of the list column `name`."""
    arrays, sample, parallel_lists = get_arrays(table), sample_columns(table), []
    lengths = {other: pc.list_value_length(arrays[other]).fill_null(0).to_numpy() for other in (name, *lists)}
    for other in lists:
        is_mismatch = (lengths[other] != lengths[name]) & (lengths[other] > 0) & (lengths[name] > 0)
        has_grades = max(parse_labels(flatten_values(sample[other])), default=inf) <= MAX_GRADE
        is_label = other == settings.label_column or (names.is_label(other) and not any(map(names.is_negative, sample)))
        if not is_mismatch.any():  # lists of one text, such as `answers`, have equal lengths by accident
            is_accident = lengths[name].max() <= 1 and is_text_column(sample[other]) and "." not in other
            parallel_lists += [other] if is_label or has_grades or names.is_id(other) or not is_accident else []
        elif (is_label or (has_grades and is_mismatch.mean() < 0.5)) and not settings.ignore_labels:
            row = is_mismatch.argmax()
            raise ValueError(
                f"Row {row} has {lengths[name][row]} texts in {name!r} but {lengths[other][row]} values in {other!r}. "
                f"Give one label for each text or, if all are positives, set {format_options(ignore_labels=True)}."
            )
    return parallel_lists


def _explode_column(table: Dataset, name: str, columns: Columns, settings: ReadSettings) -> Iterator[Row]:
    """Yield a row for each element of the list column `name`. Lists of the same lengths are split with it."""
    lists = [other for other in table.column_names if _is_list_column(table, other) and other != name]
    negative_lists = [other for other in lists if other in columns.negatives or names.is_negative(other)]
    parallel_lists = _find_parallel_lists(table, name, [n for n in lists if n not in negative_lists], settings)
    anchors_without_positive = []
    for row in iter_rows(table):
        texts = row[name] or []
        indices = [index for index, text in enumerate(texts) if text is not None]  # None is a dangling id
        anchors_without_positive += [] if indices or name == columns.anchor else [row[columns.anchor]]
        for position, index in enumerate(indices):
            negatives = {other: _select_negatives(row[other] or [], position, len(indices)) for other in negative_lists}
            elements = {other: row[other][index] if row[other] else None for other in (name, *parallel_lists)}
            yield row | negatives | elements
    _warn_skipped_anchors(anchors_without_positive)


def _apply_labels(table: Dataset, columns: Columns, label: str, settings: ReadSettings, is_qrels: bool) -> Dataset:
    """Return the positive rows. The other rows' documents become their anchor's `negatives`, unless `is_qrels`."""
    labels, positive_grades = table[label][:], find_positive_grades(table, label, settings)
    is_positive = [str(value) in positive_grades for value in labels]
    anchors = list(map(cache(normalize_text), table[columns.anchor][:]))
    row_counts = Counter(compress(anchors, is_positive))
    _warn_skipped_anchors([anchor for anchor in dict.fromkeys(anchors) if anchor not in row_counts])
    pairs, new_columns = filter_rows(table.remove_columns(label), is_positive), dict[str, list[Any]]()

    # A document without a label may be a positive.
    is_negative = [not flag and value is not None for flag, value in zip(is_positive, labels, strict=True)]
    if any(is_negative) and not is_qrels:
        rows = list(zip(anchors, table[columns.positive][:], strict=True))
        negatives = _group_negatives(compress(rows, is_negative), compress(rows, is_positive))
        existing = pairs["negatives"][:] if "negatives" in pairs.column_names else [None] * len(pairs)
        row_indices = defaultdict[str, Iterator[int]](count)
        new_columns["negatives"] = [
            to_list(texts or []) + _select_negatives(negatives[anchor], next(row_indices[anchor]), row_counts[anchor])
            for anchor, texts in zip(compress(anchors, is_positive), existing, strict=True)
        ]
    if len(set(positive_grades.values())) > 1 and inf not in positive_grades.values():
        new_columns[names.GRADE_COLUMN] = [positive_grades[str(value)] for value in compress(labels, is_positive)]
    return replace_columns(pairs, new_columns)


def _group_negatives(negatives: Iterable[TextPair], positives: Iterable[TextPair]) -> dict[str, list[str]]:
    """Return the distinct documents of `negatives` that are not among `positives`, by anchor."""
    seen, groups = {(anchor, normalize_text(text)) for anchor, text in positives}, defaultdict(list)
    for anchor, text in negatives:
        if (key := (anchor, normalize_text(text))) not in seen:
            seen.add(key)
            groups[anchor].append(text)
    return groups


def _require_texts(table: Dataset, name: str) -> None:
    for index, block in enumerate(TextColumn(name, table).iter_blocks()):
        check_texts(block, name, index * BLOCK_SIZE)
        for row, text in enumerate(block, index * BLOCK_SIZE):
            if not (text and text.strip()):
                raise ValueError(f"Row {row} ({table[row]!r:.100}) has no {name!r}. Fill it in or drop the row.")
