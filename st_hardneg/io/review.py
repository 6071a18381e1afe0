"""Conversion of a reviewer's marks on suspects into labels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset, List, Value, concatenate_datasets

from st_hardneg.corpus.columns import ColumnRule, to_list
from st_hardneg.corpus.datasets import choose_columns, to_dataset
from st_hardneg.corpus.keys import normalize_text
from st_hardneg.corpus.names import LABEL_COLUMNS
from st_hardneg.io.review_sheet import ReviewPair, read_sheet
from st_hardneg.io.tables import Row, iter_rows

NEGATIVES_COLUMN = "reviewed_negatives"


@dataclass(frozen=True)
class Review:
    """A marked review sheet. `marks` maps each marked suspect to whether it answers its query."""

    marks: dict[ReviewPair, bool]
    unmarked: int = 0

    def __str__(self) -> str:
        answers = sum(self.marks.values())
        return f"{answers:,} answers, {len(self.marks) - answers:,} non-answers and {self.unmarked:,} rows left open."

    @property
    def verified(self) -> Dataset:
        """The reviewed queries with their labeled and confirmed positives, as pairs for the evaluator."""
        pairs = dict.fromkeys(
            (suspect.query, text)
            for suspect, is_answer in self.marks.items()
            for text in (*suspect.positives, *([suspect.document] if is_answer else []))
        )
        return Dataset.from_list([{"anchor": query, "positive": text} for query, text in pairs])

    def _group_by_query(self, is_answer: bool) -> dict[str, dict[str, str]]:
        """Return {normalized query: {normalized document: document}} for the marks that equal `is_answer`."""
        documents: dict[str, dict[str, str]] = defaultdict(dict)
        for suspect in (suspect for suspect, mark in self.marks.items() if mark == is_answer):
            documents[normalize_text(suspect.query)][normalize_text(suspect.document)] = suspect.document
        return dict(documents)

    def apply(
        self,
        pairs: Dataset,
        *,
        anchor_column: str | None = None,
        positive_column: str | None = None,
        negative_columns: Sequence[str] | None = None,
        ignore_labels: bool = False,
    ) -> Dataset:
        """Return `pairs` with the marks applied as labels. Marks on queries that are not in `pairs` are ignored.

        An answer is removed from the negatives and appended as a row, with its query's negatives and no metadata.
        A non-answer is added to the list column `reviewed_negatives`, and is never a suspect again.

        Args:
            pairs: The rows that were audited.
            anchor_column, positive_column, negative_columns, ignore_labels: As for `HardNegativeMiner`.
        """
        dataset = to_dataset(pairs)
        if labels := [name for name in LABEL_COLUMNS if name in dataset.column_names]:
            raise ValueError(f"The column {labels[0]!r} would not fit the changed rows. Remove it, and score again.")
        rule = ColumnRule(anchor_column, positive_column, negative_columns, ignore_labels=ignore_labels)
        columns = choose_columns(dataset, rule)
        answers, non_answers = self._group_by_query(True), self._group_by_query(False)
        features = dataset.features.copy()
        if non_answers:
            features.setdefault(NEGATIVES_COLUMN, List(Value("string")))

        def update_negatives(row: Row) -> Row:
            query = normalize_text(row[columns.anchor] or "")
            if NEGATIVES_COLUMN in features:
                negatives = [*(row.get(NEGATIVES_COLUMN) or []), *non_answers.get(query, {}).values()]
                row = row | {NEGATIVES_COLUMN: list(dict.fromkeys(negatives))}
            return row | _remove_answers(row, columns.negatives, answers[query]) if query in answers else row

        dataset = dataset.with_format(None).map(update_negatives, features=features, keep_in_memory=True)
        first_rows: dict[str, Row] = {}
        for row in iter_rows(dataset):
            if (query := normalize_text(row[columns.anchor] or "")) in answers or query in non_answers:
                first_rows.setdefault(query, row)
                answers.get(query, {}).pop(normalize_text(row[columns.positive] or ""), None)
        if not first_rows:
            raise ValueError(
                f"None of the reviewed queries, such as {next(iter(self.marks)).query!r:.80}, is in the column "
                f"{columns.anchor!r}. Pass the pairs that were audited."
            )
        copied_columns = {*columns.names, NEGATIVES_COLUMN}
        new_rows = [
            {name: row[name] if name in copied_columns else None for name in features} | {columns.positive: text}
            for query, row in first_rows.items()
            for text in answers.get(query, {}).values()
        ]
        return concatenate_datasets([dataset, Dataset.from_list(new_rows, dataset.features)]) if new_rows else dataset


def _remove_answers(row: Row, names: tuple[str, ...], answers: dict[str, str]) -> Row:
    """Return the columns `names` of `row` without `answers`. An emptied scalar repeats another negative, or is ""."""
    remaining = {name: [t for t in to_list(row[name]) if t and normalize_text(t) not in answers] for name in names}
    replacement = next((texts[0] for texts in remaining.values() if texts), "")
    return {
        name: texts if isinstance(row[name], list) else texts[0] if texts else replacement
        for name, texts in remaining.items()
        if row[name]
    }


def read_review(path: str | Path) -> Review:
    """Read the sheet at `path`, which `Audit.export_review` wrote and a reviewer marked.

    Example::

        pairs = read_review("suspects.csv").apply(pairs)
    """
    return Review(*read_sheet(path))
