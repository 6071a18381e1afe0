"""The options of `read_pairs`, separate from the readers so that `--help` loads quickly."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from st_hardneg.config.settings import Settings

HELD_OUT = "held-out"  # as a split: the first of test, dev and validation that exists


def _to_strings(value: Any) -> list[str]:
    """Return one value or a list of them as a list of strings. An empty flag is an empty list."""
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value]) if item != ""]


Strings = Annotated[tuple[str, ...], BeforeValidator(_to_strings)]


class SourceSettings(Settings):
    """Which table of a source to read, and how to decode it."""

    split: str | None = Field(None, description="A dataset's split, or a BEIR directory's qrels. Unset: train.")
    subset: str | None = Field(None, description="A Hub dataset's subset.")
    revision: str | None = Field(None, description="A Hub dataset's branch, tag or commit.")
    encoding: str = Field("utf-8-sig", description="Encoding of text files, such as cp1252 or utf-16.")
    header: bool | None = Field(None, description="Whether a table starts with its column names, if that is unclear.")
    text_column: str | None = Field(None, description="The corpus's column of documents. Unset: by name.")


class ReadSettings(SourceSettings):
    """Which columns hold the pairs, and which rows count as positive."""

    queries: str | None = Field(None, description="A table of query ids and texts, for rows that have only the ids.")
    anchor_column: str | None = Field(None, description="The queries. Unset: by name, else the first text column.")
    positive_column: str | None = Field(None, description="Their documents. Unset: by name, else the next one.")
    negative_columns: Strings | None = Field(None, description="The rows' existing negatives: a,b. Unset: by name.")
    label_column: str | None = Field(None, description="Marks the positive rows. Unset: by name.")
    min_label: float | None = Field(None, description="The lowest label that marks a positive, for graded labels.")
    positive_labels: Strings | None = Field(None, description="The labels that mark a positive, for classes: a,b.")
    ignore_labels: bool = Field(False, description="Every row is a positive; a label column is only metadata.")
