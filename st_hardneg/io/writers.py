"""Conversion of mined rows to the layouts that trainers expect, and writing them to disk."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from datasets import Dataset

from st_hardneg.config.settings import suggest_name
from st_hardneg.corpus.columns import ColumnRule, Columns, to_list
from st_hardneg.corpus.datasets import choose_columns, sample_columns, to_dataset
from st_hardneg.corpus.names import is_id, is_negative
from st_hardneg.files import atomic_write, is_empty_directory
from st_hardneg.io.tables import Row, build_table, iter_rows
from st_hardneg.log import logger

ScoredText = tuple[str, float | None]


@dataclass
class _Example:
    """An anchor with its documents, as (text, score or None) tuples."""

    anchor: str
    positives: list[ScoredText] = field(default_factory=list)
    negatives: list[ScoredText] = field(default_factory=list)
    extras: Row = field(default_factory=dict)
    padding: ScoredText = ("", None)  # used if a layout needs a negative and the row has none


def _iter_examples(dataset: Dataset, columns: Columns) -> Iterator[_Example]:
    named_negatives = ColumnRule(columns.anchor, columns.positive).choose_columns(sample_columns(dataset)).negatives
    for index, row in enumerate(iter_rows(dataset)):
        texts = [text for name in columns.negatives for text in to_list(row[name])]
        scores = row.get("scores") or [None] * (1 + len(texts))
        if row.get("neg_scores") and not row.get("scores"):
            scores = [row.get("pos_scores"), *row["neg_scores"]]
        source_columns = [name for name in named_negatives for _ in to_list(row[name])]
        if len(to_list(scores)) == 1 + len(source_columns) and set(columns.negatives) <= set(named_negatives):
            # The scores cover every column of negatives, of which the layout may take only some.
            by_column = list(zip(source_columns, scores[1:], strict=True))
            selected = [score for name in columns.negatives for source, score in by_column if source == name]
            scores = [scores[0], *selected]
        if len(to_list(scores)) != 1 + len(texts):
            column = "scores" if row.get("scores") else "neg_scores"
            raise ValueError(
                f"Row {index} has {len(to_list(scores))} scores for a positive and {len(texts)} negatives. Mine with "
                f"output_scores to score them all, list the scored ones in negative_columns, or remove {column!r}."
            )
        scored = [(text or "", score) for text, score in zip(texts, scores[1:], strict=True)]
        negatives = [(text, score) for text, score in scored if text]
        padding = scored[0] if scored else ("", None)
        extras: Row = {name: row[name] for name in ("prompt", "type") if name in row and name not in columns.names}
        yield _Example(row[columns.anchor], [(row[columns.positive], scores[0])], negatives, extras, padding)


def _merge_by_anchor(examples: Iterable[_Example]) -> Iterator[_Example]:
    """Yield one example for each distinct anchor, without duplicate documents."""
    groups: dict[str, _Example] = {}
    for example in examples:
        group = groups.setdefault(example.anchor, _Example(example.anchor, extras=example.extras))
        group.positives += example.positives
        group.negatives += example.negatives
    for group in groups.values():
        positives = dict(group.positives)
        negatives = [item for item in dict(group.negatives).items() if item[0] not in positives]
        yield _Example(group.anchor, list(positives.items()), negatives, group.extras)


def _build_score_column(name: str, documents: Sequence[ScoredText]) -> Row:
    scores = [score for _, score in documents]
    return {} if None in scores or not scores else {name: scores}


def _build_tuples(examples: Iterable[_Example], columns: Columns) -> Iterator[Row]:
    examples = list(examples)
    negative_count = max(1, *(len(example.negatives) for example in examples))
    for example in examples:
        negatives = list(islice(cycle(example.negatives or [example.padding]), negative_count))  # pad by repetition
        row = {columns.anchor: example.anchor, columns.positive: example.positives[0][0]}
        row |= {f"negative_{index}": text for index, (text, _) in enumerate(negatives, 1)}
        yield row | _build_score_column("scores", example.positives + negatives)


def _build_triplets(examples: Iterable[_Example], columns: Columns) -> Iterator[Row]:
    for example in examples:
        for negative in dict(example.negatives or [example.padding]).items():
            row = {columns.anchor: example.anchor, columns.positive: example.positives[0][0], "negative": negative[0]}
            yield row | _build_score_column("scores", [*example.positives, negative])


def _build_labeled_pairs(examples: Iterable[_Example], columns: Columns) -> Iterator[Row]:
    for example in _merge_by_anchor(examples):
        for label, documents in ((1, example.positives), (0, example.negatives)):
            for text, score in documents:
                row = {columns.anchor: example.anchor, columns.positive: text}
                yield row | ({"label": label} if score is None else {"score": score})


def _build_labeled_lists(examples: Iterable[_Example], columns: Columns) -> Iterator[Row]:
    for example in examples:
        documents = [*example.positives, *dict(example.negatives).items()]
        row = {columns.anchor: example.anchor, columns.positive: [text for text, _ in documents]}
        yield row | (_build_score_column("scores", documents) or {"labels": [1] + [0] * (len(documents) - 1)})


def _build_flag_embedding(examples: Iterable[_Example], columns: Columns) -> Iterator[Row]:
    for example in _merge_by_anchor(examples):
        row = {"query": example.anchor, "pos": list(dict(example.positives)), "neg": list(dict(example.negatives))}
        row |= _build_score_column("pos_scores", example.positives)
        yield row | _build_score_column("neg_scores", example.negatives) | example.extras


_BUILDERS: dict[str, Callable[[Iterable[_Example], Columns], Iterator[Row]]] = {
    "n-tuple": _build_tuples,
    "triplet": _build_triplets,
    "labeled-pair": _build_labeled_pairs,
    "labeled-list": _build_labeled_lists,
    "flagembedding": _build_flag_embedding,
}
LAYOUTS = ("columns", *_BUILDERS)


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"There is no layout {layout!r}. {suggest_name(layout, LAYOUTS)}")


def to_layout(
    dataset: Dataset,
    layout: str = "n-tuple",
    *,
    anchor_column: str | None = None,
    positive_column: str | None = None,
    negative_columns: Sequence[str] | None = None,
    ignore_labels: bool = False,
) -> Dataset:
    """Reshape mined rows. Every layout except "columns", which changes nothing, drops the metadata.

    Args:
        dataset: Rows of an anchor, a positive and negatives, and optionally the miner's `scores`.
        layout: "columns", "n-tuple", "triplet", "labeled-pair", "labeled-list" or "flagembedding".
        anchor_column, positive_column, negative_columns, ignore_labels: As for `HardNegativeMiner`.

    Example::

        triplets = to_layout(pairs.map(miner, batched=True), "triplet")
    """
    check_layout(layout)
    dataset = to_dataset(dataset)
    if layout == "columns":
        return dataset
    rule = ColumnRule(anchor_column, positive_column, negative_columns, ignore_labels=ignore_labels)
    columns = choose_columns(dataset, rule)
    if layout in ("n-tuple", "triplet") and not columns.negatives:
        raise ValueError(f"The rows have no negatives, which the layout {layout!r} needs. Mine them first.")
    unused = [name for name in dataset.column_names if name not in columns.names and not name.endswith("scores")]
    if omitted := [name for name in unused if is_negative(name) and not is_id(name)]:
        logger.warning(f"Omitted {omitted}, which negative_columns does not list.")
    return build_table(_BUILDERS[layout](_iter_examples(dataset, columns), columns))


def check_output(path: str | Path, is_directory: bool = False) -> None:
    """Raise before any work is done if `path` cannot be written as a file, or if `is_directory` as a directory."""
    target = Path(os.path.realpath(path))
    if is_directory and target.exists() and not (target.is_dir() and is_empty_directory(target)):
        raise FileExistsError(f"{path} exists and is not an empty directory. Remove it or choose another output.")
    if not is_directory and target.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Give the output a file name.")
    if target.is_symlink() or (target.exists() and not (is_directory or target.is_file())):
        raise OSError(f"{path} is a device, a pipe or a symlink loop, not a regular file. Choose another output.")
    parent = next(parent for parent in (target, *target.parents)[not is_directory :] if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise PermissionError(f"Cannot write {path}: {parent} is not a writable directory. Choose another output.")


def check_data_output(path: str | Path) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in ("", ".jsonl", ".json", ".parquet"):
        cause = ", since a spreadsheet would run texts that start with =" if suffix in (".csv", ".tsv") else ""
        raise ValueError(
            f"{suffix} files are not written{cause}. "
            "End the name in .jsonl, .json or .parquet, or give it no suffix for a saved dataset."
        )
    check_output(path, is_directory=not suffix)


def write_mined(dataset: Dataset, path: str | Path, layout: str = "columns", **columns: Any) -> None:
    """Write rows to disk atomically.

    Args:
        dataset, layout, **columns: As for `to_layout`.
        path: A .jsonl, .json or .parquet file or, with no suffix, the directory of a saved dataset.
    """
    check_data_output(path)
    dataset, suffix = to_layout(dataset, layout, **columns), Path(path).suffix.lower()
    with atomic_write(path) as temporary_path:
        if not suffix:
            dataset.save_to_disk(str(temporary_path))
        elif suffix == ".parquet":
            dataset.to_parquet(str(temporary_path))
        else:
            start, separator, end = ("[\n", ",\n", "\n]\n") if suffix == ".json" else ("", "\n", "\n")
            with temporary_path.open("w", encoding="utf-8", newline="\n") as file:
                for index, row in enumerate(iter_rows(dataset)):
                    file.write((separator if index else start) + json.dumps(row, ensure_ascii=False, default=str))
                file.write(end)
