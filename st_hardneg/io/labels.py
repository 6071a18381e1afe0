"""Labeled rows in the reader: which column labels them, and which rows are the positives."""

from math import inf

from datasets import Dataset

from st_hardneg.corpus import names
from st_hardneg.corpus.columns import Columns, Metadata, format_options
from st_hardneg.corpus.datasets import sample_columns
from st_hardneg.corpus.label_column import has_fractions, is_binary, iter_label_columns, parse_label, parse_labels
from st_hardneg.io.settings import ReadSettings


def choose_label_column(
    table: Dataset, settings: ReadSettings, columns: Columns, metadata: Metadata, is_qrels: bool
) -> str | None:
    """Return the column that labels the rows of `table`, or None. Raise if `settings` must say how to apply it."""
    if name := settings.label_column:
        candidates = {name: parse_labels(table[name][:])}
    else:
        candidates = dict(iter_label_columns(table, sample_columns(table), columns, metadata, any_name=True))
    has_threshold = settings.min_label is not None or settings.positive_labels is not None
    if not candidates and has_threshold:
        raise ValueError("min_label or positive_labels is set, but no column holds labels. Set label_column.")
    if not candidates:
        return None
    name = next(iter(candidates))
    is_named = name == settings.label_column or names.is_label(name)
    if has_threshold or is_qrels:
        is_decided = is_named or len(candidates) == 1
    else:
        is_decided = is_named and is_binary(candidates[name])
    if is_decided and (settings.positive_labels is not None or inf not in map(parse_label, _get_values(table, name))):
        return name
    if not is_decided and (names.is_score(name) or not is_named):  # a retriever's score is the least likely label
        name = max(candidates, key=lambda c: (is_binary(candidates[c]), names.is_judgment(c) and not names.is_score(c)))
    summary, advice = _describe_labels(name, list(map(str, table[name][:])), candidates.pop(name))
    alternatives = f" So may {list(candidates)}." if candidates else ""
    raise ValueError(
        f"The column {name!r} {summary}, and may mark which rows are positives.{alternatives} If it does, {advice}. "
        f"If all rows are positives, set {format_options(ignore_labels=True)}."
    )


def _get_values(table: Dataset, name: str) -> list[str]:
    return list(dict.fromkeys(map(str, table[name][:])))


def _describe_labels(name: str, values: list[str], labels: set[float]) -> tuple[str, str]:
    """Return a summary of the column `name`, whose `values` parse to `labels`, and the advice to apply it."""
    distinct_values = list(dict.fromkeys(values))
    if non_numbers := [value for value in distinct_values if parse_label(value) == inf]:  # classes, or missing labels
        example = f"row {values.index(non_numbers[0])}, {non_numbers[0]!r:.40}, is not a number"
        summary = f"has the values {distinct_values!r:.200} ({example})"
    else:
        summary = f"runs from {min(labels):g} to {max(labels):g}"
    use_column, use_classes = format_options(label_column=name), "in positive_labels (--positive-labels a,b)"
    if inf in labels or not labels:
        return summary, f"list the values that mark positives {use_classes}, and set {use_column}"
    is_lower_better = names.is_negative(name) or name.endswith(("rank", "position"))
    if is_lower_better or non_numbers:
        positives = [min(labels)] if is_lower_better else [label for label in sorted(labels) if label > 0]
        return summary, f"set {format_options(label_column=name, positive_labels=[f'{p:g}' for p in positives])}"
    if is_binary(labels):
        return summary, f"set {use_column}"
    is_count = min(labels) == 0 and not has_fractions(labels)
    min_label = 1 if is_count else float(f"{(min(labels) + max(labels)) / 2:.3g}")
    options = format_options(label_column=name, min_label=min_label)
    return summary, f"set {options}, with the lowest grade of a positive, or list classes {use_classes}"


def find_positive_grades(table: Dataset, name: str, settings: ReadSettings) -> dict[str, float]:
    """Return the values of the label column `name` that mark a positive, as strings, with their grades."""
    grades = {value: parse_label(value) for value in _get_values(table, name)}
    if settings.positive_labels is not None:
        numbers = parse_labels(settings.positive_labels) - {inf}
        values = [value for value, grade in grades.items() if value in settings.positive_labels or grade in numbers]
    elif settings.min_label is not None:
        values = [value for value, grade in grades.items() if grade >= settings.min_label]
    else:
        values = [value for value, grade in grades.items() if grade > 0]
    if not values:
        raise ValueError(f"No row is a positive: {name!r} has only {list(grades)!r:.200}. Check it.")
    return {value: grades[value] for value in values}
