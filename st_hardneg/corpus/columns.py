"""Column roles: the rule that the reader, the miner, the collator and the callback share.

1. The user's arguments take precedence over conventional names, and conventional names over column order.
2. Outside the trainer, only columns named as negatives are negatives. Inside it, all other columns except ids and
   labels are, as in sentence-transformers.
3. An ambiguous table raises an error that names the argument that resolves it. The reader, whose files were not
   written for this package, knows more names and accepts less ambiguity.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from statistics import fmean
from typing import Any

import numpy as np

from st_hardneg.config.settings import suggest_name
from st_hardneg.corpus import names
from st_hardneg.corpus.text_table import check_texts
from st_hardneg.log import logger

ColumnSample = Mapping[str, Sequence[Any]]  # a table's first rows, by column
Metadata = Sequence[str | None]  # the columns that the user declared as metadata

_NUMBER_OR_HASH = re.compile(r"\s*(\d+|[0-9a-f-]{24,64})\s*", re.IGNORECASE)
# Also a file name, or one ASCII token with a digit or an inner separator. Dates and decimals are not ids.
_ID_OR_PATH = re.compile(
    rf"{_NUMBER_OR_HASH.pattern}|.+\.(md|txt|pdf|html?|docx?|pptx?)|(?=.*[a-z])(?=.*(\d|\w[._/#:-]+\w))[!-~]+",
    re.IGNORECASE | re.ASCII,
)
_NUMBER = re.compile(r"\s*[-+]?\d*[.,]?\d+(e[-+]?\d+)?\s*")


class NoPairError(ValueError):
    """The data has fewer than two columns of text."""


def require_columns(required: Sequence[str | None], columns: Sequence[str]) -> None:
    """Raise a ValueError for any name in `required`, other than None, that is not in `columns`."""
    for name in required:
        if name is not None and name not in columns:
            raise ValueError(f"There is no column {name!r}. {suggest_name(name, columns)}")


def format_options(**options: Any) -> str:
    """Return `options` as Python keywords, followed by the equivalent command-line flags in parentheses."""
    flags = []
    for name, value in options.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        flags += [f"--{name.replace('_', '-')}"] + [text] * (value is not True)
    return f"{', '.join(f'{name}={value!r}' for name, value in options.items())} ({shlex.join(flags)})"


def is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple, np.ndarray))


def to_list(value: Any) -> list[Any]:
    """Return the elements of a sequence `value`, or a scalar `value` as a list of one."""
    return list(value) if is_list(value) else [value]


def flatten_values(values: Sequence[Any]) -> list[Any]:
    """Return the elements of the scalars and lists in `values`, without None."""
    return [element for value in values for element in to_list(value) if element is not None]


def is_text_column(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str) for value in flatten_values(values))


def is_numeric_column(values: Sequence[Any]) -> bool:
    """Return whether `values` are numbers, or strings such as '3' and '0.5' from a CSV file."""
    values = [value for value in flatten_values(values) if not isinstance(value, str) or value.strip()]
    return bool(values) and all(isinstance(value, int | float) or _NUMBER.fullmatch(str(value)) for value in values)


def has_id_values(values: Sequence[Any], pattern: re.Pattern[str] = _ID_OR_PATH) -> bool:
    """Return whether all `values` look like ids, paths or URLs, and not like texts."""
    values = [value for value in flatten_values(values) if value != ""]
    return bool(values) and all(isinstance(value, int | float) or pattern.fullmatch(str(value)) for value in values)


def _is_flag(values: Sequence[Any]) -> bool:
    """Return whether `values` are words such as 'yes' and 'no'."""
    words = {names.normalize_name(str(value)) for value in flatten_values(values)} - {""}
    return bool(words) and words <= names.LABEL_WORDS.keys()


def has_prose(values: Sequence[Any]) -> bool:
    """Return whether `values` have strings other than numbers, flags and ids."""
    is_text = is_text_column(values) and any(flatten_values(values))
    return is_text and not (is_numeric_column(values) or _is_flag(values) or has_id_values(values))


def _get_mean_length(values: Sequence[Any]) -> float:
    return fmean(len(str(value)) for value in flatten_values(values) or [""])


def find_longest_column(sample: ColumnSample, columns: Iterable[str]) -> str | None:
    return max(columns, key=lambda name: _get_mean_length(sample[name]), default=None)


@dataclass(frozen=True)
class Columns:
    """The columns to train on. Any other is metadata."""

    anchor: str
    positive: str
    negatives: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [self.anchor, self.positive, *self.negatives]

    def describe(self, present: Sequence[str]) -> str:
        """Return the role of each of the `present` columns, for the log."""
        roles = [f"anchor {self.anchor!r}", f"positive {self.positive!r}"]
        if self.negatives:
            roles.append(f"negatives {list(self.negatives)}")
        if unused := [name for name in present if name not in (*self.names, names.DATASET_NAME_COLUMN)]:
            roles.append(f"metadata {unused}")
        return ", ".join(roles)


@dataclass(frozen=True)
class ColumnRule:
    """The user's column arguments, and whether the rule is applied inside the trainer or the reader."""

    anchor: str | None = None
    positive: str | None = None
    negatives: Sequence[str] | None = None
    metadata: Metadata = ()
    ignore_labels: bool = False
    in_trainer: bool = False
    in_reader: bool = False

    def restrict_to(self, sample: ColumnSample) -> "ColumnRule":
        """Return the rule without the names that `sample` lacks, which may belong to another dataset."""
        anchor, positive = (name if name in sample else None for name in (self.anchor, self.positive))
        has_negatives = self.negatives is not None and set(to_list(self.negatives)) <= set(sample)
        return replace(self, anchor=anchor, positive=positive, negatives=self.negatives if has_negatives else None)

    def choose_columns(self, sample: ColumnSample) -> Columns:
        user_negatives = [] if self.negatives is None else to_list(self.negatives)
        user_columns = [self.anchor, self.positive, *user_negatives]
        require_columns(user_columns, list(sample))
        unassigned = [name for name in sample if name not in (*user_columns, *self.metadata, names.DATASET_NAME_COLUMN)]
        unassigned = [name for name in unassigned if not (names.is_id(name) or names.is_label(name))]
        anchor, positive = self._find_by_name(unassigned)
        others = [name for name in unassigned if name not in (anchor, positive) and self._is_input(name, sample[name])]
        if anchor is None or positive is None:
            anchor, positive = self._complete_by_order(sample, others, anchor, positive)
        others = [name for name in others if name not in (anchor, positive)]
        if self.positive is None and names.is_answer(positive):
            self._check_answer(sample, others, positive)
        if anchor == positive:
            raise ValueError(f"anchor_column and positive_column are both {anchor!r}; they must differ.")

        if self.negatives is not None:
            negatives = user_negatives
        elif self.in_trainer:
            negatives = [name for name in others if _is_trainable(name, sample[name])]
        else:
            negatives = [name for name in others if names.is_negative(name) and is_text_column(sample[name])]
        columns = Columns(anchor, positive, tuple(negatives))
        self._check_values(sample, columns, user_columns)
        if self.in_trainer and self.negatives is None:
            self._check_upstream_order(sample, columns)
        return columns

    def _find_by_name(self, columns: list[str]) -> tuple[str | None, str | None]:
        """Return the anchor and the positive that the user or a convention names among `columns`."""
        anchor = names.find_column(columns, *names.ANCHOR_COLUMNS)
        positive = names.find_column(columns, *names.POSITIVE_COLUMNS)
        if self.in_reader:
            anchor, positive = names.find_pair_columns(columns)
        elif names.is_answer(positive or "") and not self.in_trainer:
            positive = names.find_pair_columns(columns)[1] or positive  # such as `contexts`
        return self.anchor or anchor, self.positive or positive

    def _is_input(self, name: str, values: Sequence[Any]) -> bool:
        """Return whether a column that is not named as the pair may still be a model input."""
        if not self.in_reader or names.is_negative(name):
            return not (is_numeric_column(values) or (self.in_reader and _is_flag(values)))
        return has_prose(values) and not (names.is_metadata(name) or names.is_metadata(name.partition(".")[0]))

    def _check_answer(self, sample: ColumnSample, others: list[str], answer: str) -> None:
        """Raise if the positives may be a column of ids or, in the reader, texts over twice as long as `answer`."""
        use_answer = format_options(positive_column=answer)
        if ids := next(filter(names.is_positive_ids, sample), None):
            raise ValueError(
                f"The positives seem to be the documents that {ids!r} lists, and not {answer!r}. Join them to their "
                f"texts with read_pairs(..., corpus=...) or --corpus, or set {use_answer}."
            )
        texts = [name for name in others if not (names.is_negative(name) or name.lower().startswith("answer"))]
        passage = find_longest_column(sample, texts)
        if self.in_reader and passage and _get_mean_length(sample[passage]) > 2 * _get_mean_length(sample[answer]):
            raise ValueError(
                f"The positive may be the passage {passage!r} or the answer {answer!r}. For the passage, set "
                f"{format_options(positive_column=passage)}; for the answer, {use_answer}."
            )

    def _complete_by_order(
        self, sample: ColumnSample, others: list[str], anchor: str | None, positive: str | None
    ) -> tuple[str, str]:
        """Assign the first of `others` to whichever of `anchor` and `positive` is None, unless that is ambiguous."""
        missing_count, texts = [anchor, positive].count(None), list(filterfalse(names.is_negative, others))
        if not self.in_trainer and len(texts) - sum(map(names.is_metadata, texts)) >= missing_count:
            texts = list(filterfalse(names.is_metadata, texts))
        selected, alternatives = texts[:missing_count], list(filterfalse(names.may_be_metadata, texts[missing_count:]))
        if len(selected) < missing_count:
            raise _create_no_pair_error(sample)
        pair = anchor or selected[0], positive or selected[-1]
        if self.in_reader and names.is_corpus_pair(*pair, texts) and not (anchor and alternatives):
            raise _create_no_pair_error(sample)
        if alternatives and (self.in_reader or (any(map(names.may_be_metadata, selected)) and not self.in_trainer)):
            options = _suggest_roles(sample, texts, anchor, positive)
            raise ValueError(f"Any of {texts} may be the anchor or the positive. Name them, as in {options}.")
        return pair

    def _check_values(self, sample: ColumnSample, columns: Columns, user_columns: list[str | None]) -> None:
        """Raise if a role holds ids. Outside the reader, only numbers and hashes count, and the pair must be text."""
        options = {columns.anchor: "anchor_column", columns.positive: "positive_column"}
        for name in columns.names if self.in_reader else options:
            if not self.in_reader:
                check_texts(sample[name], name)
            is_id_name = self.in_reader and (names.is_id(name) or names.is_positional(name))
            has_ids = has_id_values(sample[name], _ID_OR_PATH if self.in_reader else _NUMBER_OR_HASH)
            if has_ids and (is_id_name or name not in user_columns):
                source = "queries" if name == columns.anchor else "corpus"
                option = {options[name]: name} if name in options else {"negative_columns": list(columns.negatives)}
                alternative = "" if is_id_name else f" If the values are the texts, set {format_options(**option)}."
                raise ValueError(
                    f"The column {name!r} seems to hold ids, such as {flatten_values(sample[name])[0]!r:.70}. Give "
                    f"read_pairs their texts as {source} (--{source}).{alternative}"
                )

    def _check_upstream_order(self, sample: ColumnSample, columns: Columns) -> None:
        """Warn or raise if the names disagree with the column order, which is all that sentence-transformers uses."""
        if self.anchor is None and self.positive is None:
            upstream_order = [name for name in sample if name in columns.names and not names.is_negative(name)]
            if upstream_order[:2] != columns.names[:2] and len(upstream_order) > 2:
                raise ValueError(
                    f"By name the pair is {columns.names[:2]}, but by the trainer's column order it is "
                    f"{upstream_order[:2]}. Set anchor_column, positive_column and negative_columns."
                )
            if upstream_order[:2] != columns.names[:2]:
                logger.warning(
                    f"By its name, {columns.anchor!r} is the anchor, where sentence-transformers would use "
                    f"{upstream_order[0]!r}. Set anchor_column and positive_column to choose otherwise."
                )
        for name in filterfalse(names.is_negative, columns.negatives):
            normalized, positive = names.normalize_name(name), names.normalize_name(columns.positive)
            is_variant = re.fullmatch(rf"{re.escape(positive)}_\D+", normalized)
            if is_variant or normalized.removesuffix("s") in names.POSITIVE_COLUMNS:
                raise ValueError(
                    f"The trainer would use {name!r} for negatives, but it is named like a positive. "
                    "List the columns of negatives in negative_columns, or pass negative_columns=[] for none."
                )
            if names.may_be_metadata(name):
                logger.warning(
                    f"{name!r} is trained on as negatives, as in sentence-transformers. If it is metadata, "
                    "leave it out of negative_columns."
                )


def _create_no_pair_error(sample: ColumnSample) -> NoPairError:
    message = (
        f"The rows need an anchor and a positive column of text, but have {list(sample)}. If they are a corpus, give "
        "them as corpus (--corpus) with a file of pairs. If they are pairs, set anchor_column and positive_column "
        "(--anchor-column, --positive-column)."
    )
    ids = [
        name for name in sample if not (names.is_row_id(name) or names.may_be_metadata(name) or names.is_label(name))
    ]
    if ids := [name for name in ids if has_id_values(sample[name])]:
        message += (
            f" The columns {ids} seem to hold ids, for which no texts were found. If so, first give read_pairs the "
            "tables of ids and texts as corpus (--corpus) and queries (--queries)."
        )
    return NoPairError(message)


def _suggest_roles(sample: ColumnSample, texts: list[str], anchor: str | None, positive: str | None) -> str:
    """Return the likeliest options: the first of `texts` is the anchor, and the longest other one the positive."""
    anchor = anchor or next(name for name in texts if names.is_prompt(name) or not names.may_be_metadata(name))
    texts = [name for name in texts if name != anchor]
    if positive is None and all(map(names.is_positional, texts)):  # triples without a header
        return format_options(anchor_column=anchor, positive_column=texts[0], negative_columns=texts[1:])
    return format_options(anchor_column=anchor, positive_column=positive or find_longest_column(sample, texts))


def _is_trainable(name: str, values: Sequence[Any]) -> bool:
    """Return whether the column holds model inputs, such as texts or images, and not dates or records."""
    is_record_or_date = any(isinstance(value, dict) or hasattr(value, "isoformat") for value in flatten_values(values))
    return names.is_negative(name) or not is_record_or_date
