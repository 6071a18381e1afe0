"""A batch before it is tokenized: the dataset's texts and their mined negatives, column by column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from st_hardneg.corpus.columns import Columns, is_list, is_text_column, to_list
from st_hardneg.corpus.keys import NO_KEY, hash_texts
from st_hardneg.corpus.relevance import blank_excluded_texts
from st_hardneg.corpus.text_table import check_texts
from st_hardneg.integration.lookup import AnchorLookup
from st_hardneg.integration.tokenization import BatchColumn, Row
from st_hardneg.losses.masks import IS_MINED, IS_PADDING, BatchKeys


@dataclass(frozen=True)
class BatchTable:
    """The anchors come first, then the positives, and then the negatives."""

    rows: list[Row]
    columns: list[BatchColumn]
    text_keys: np.ndarray  # [columns, rows]
    is_padding: np.ndarray  # [columns, rows]: the missing values, which are filled in `columns`
    scores: np.ndarray | None  # [rows, columns - 1]: the teacher's scores of the documents
    lookups: Sequence[AnchorLookup]

    @classmethod
    def from_rows(cls, rows: list[Row], roles: Columns, lookups: Sequence[AnchorLookup]) -> "BatchTable":
        """Build the table from the `roles` columns of `rows`, and append the negatives mined in `lookups`."""
        table = _read_dataset_columns(rows, roles, lookups)
        keys = np.full((len(table), len(rows)), NO_KEY)
        is_missing = np.array([[value is None for value in column.inputs] for column in table])
        for index, column in enumerate(table):
            if index < 2 or is_text_column(column.inputs):  # negatives may be images
                check_texts(column.inputs, column.source)
                keys[index] = hash_texts(column.inputs)
                is_missing[index] = keys[index] == NO_KEY
        if is_missing[:2].any():
            role, row = np.argwhere(is_missing[:2])[0]
            raise ValueError(f"Row {row} of the batch has an empty {roles.names[role]!r}: {rows[row]!r:.200}")

        for lookup in lookups:
            texts, mined = lookup.labels.texts, lookup.get_negatives(keys[0], table[0].inputs)  # [negatives, rows]
            table += [BatchColumn(f"mined#{n}#", roles.positive, texts, ids=ids) for n, ids in enumerate(mined, 1)]
            keys = np.vstack([keys, np.where(mined < 0, NO_KEY, texts.keys[mined])])
            is_missing = np.vstack([is_missing, mined < 0])

        teacher = next((lookup for lookup in lookups if lookup.has_scores), None)
        used = np.flatnonzero(~is_missing.all(1) | (teacher is not None))  # distillation needs a negative
        table, keys, is_missing = [table[index] for index in used], keys[used], is_missing[used]
        sources = _fill_missing_values(table, is_missing, within_rows=teacher is not None)
        scores = None if teacher is None else teacher.get_scores(np.take_along_axis(keys, sources, 0))
        return cls(rows, table, keys, is_missing, scores, lookups)

    def build_batch_keys(self) -> BatchKeys:
        """Return the keys from which a denoised loss builds its masks."""
        column_flags = [[IS_MINED * (column.ids is not None)] for column in self.columns]
        flags = np.where(self.is_padding, IS_PADDING, column_flags)
        links = [np.empty((0, 3), np.int64), *(lookup.get_links(self.text_keys) for lookup in self.lookups)]
        return BatchKeys(np.full(flags.shape, NO_KEY), self.text_keys, flags, np.concatenate(links))


def _read_dataset_columns(rows: list[Row], columns: Columns, lookups: Sequence[AnchorLookup]) -> list[BatchColumn]:
    """Return the anchors, the positives and the dataset's negatives in `rows`, with lists expanded to columns."""
    texts = lookups[0].labels.texts if lookups else None
    table = [BatchColumn(name, name, texts, [row[name] for row in rows]) for name in columns.names[:2]]
    for name in columns.negatives:
        lists = [to_list(row[name]) for row in rows]
        for excluded in (lookup.labels.excluded_keys for lookup in lookups if len(lookup.labels.excluded)):
            lists = blank_excluded_texts(lists, excluded)
        has_lists = any(is_list(row[name]) for row in rows)
        for index in range(max(map(len, lists))):
            values = [items[index] if index < len(items) else None for items in lists]
            table.append(BatchColumn(f"{name}#{index + 1}#" if has_lists else name, name, texts, values))
    return table


def _fill_missing_values(table: list[BatchColumn], is_missing: np.ndarray, within_rows: bool) -> np.ndarray:
    """Fill `table` with a duplicate negative where `is_missing`, and return each text's source column [columns, rows].

    A denoised loss masks the duplicate, and it is harmless to an upstream loss. A row without negatives takes another
    row's, or `within_rows` its positive, whose teacher score is known and produces no gradient.
    """
    sources: Any = np.indices(is_missing.shape)[0]
    for column, row in np.argwhere(is_missing):
        negatives = np.flatnonzero(~is_missing[2:, row])
        if len(negatives) or within_rows:
            sources[column, row] = 2 + negatives[0] if len(negatives) else 1
            table[column].inputs[row] = table[sources[column, row]].inputs[row]
        else:
            table[column].inputs[row] = table[column].inputs[int(np.argmin(is_missing[column]))]
    return sources
