"""Read pairs and corpora from common file formats."""

from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset, DatasetDict

from st_hardneg.corpus import names
from st_hardneg.corpus.columns import (
    ColumnRule,
    Columns,
    Metadata,
    find_longest_column,
    format_options,
    has_prose,
    is_numeric_column,
    require_columns,
    to_list,
)
from st_hardneg.corpus.datasets import find_text_column, sample_columns
from st_hardneg.corpus.label_column import find_unapplied_label_column
from st_hardneg.io import tables
from st_hardneg.io.collection import find_collection, read_files, read_variant
from st_hardneg.io.flatten import flatten_table, get_leaf_columns, join_title
from st_hardneg.io.ids import resolve_document_ids, resolve_query_ids
from st_hardneg.io.pairs import to_pairs
from st_hardneg.io.settings import ReadSettings, SourceSettings
from st_hardneg.io.tables import build_table, iter_rows, prefix_errors
from st_hardneg.log import logger

type DataSource = str | Path | Dataset | DatasetDict


@dataclass(frozen=True)
class LoadedData:
    """`pairs` has one row for each anchor and positive, in its first two columns. Some formats bring a `corpus`."""

    pairs: Dataset
    corpus: Dataset | None
    column_roles: Columns
    own_corpus: Dataset | None = None  # the source's corpus, even if the `corpus` argument replaces it

    @property
    def columns(self) -> dict[str, Any]:
        """The column arguments with which the miner, the collator and the callback interpret `pairs` as read."""
        sample, roles = sample_columns(self.pairs), self.column_roles
        arguments: dict[str, Any] = {"anchor_column": roles.anchor, "positive_column": roles.positive}
        metadata = [name for name in sample if name not in roles.names and not names.is_id(name)]
        has_text_metadata = not all(is_numeric_column(sample[name]) for name in metadata)
        if has_text_metadata or not all(map(names.is_negative, roles.negatives)):
            arguments["negative_columns"] = list(roles.negatives)
        if find_unapplied_label_column(self.pairs, sample, roles, ()):
            arguments["ignore_labels"] = True
        return arguments


class _Tables(NamedTuple):
    """The tables of a source. Its `rows` may refer to its `corpus` and `queries` by id."""

    rows: Dataset
    corpus: Dataset | None = None
    queries: Dataset | None = None
    is_qrels: bool = False


def read_pairs(
    source: DataSource,
    *,
    corpus: DataSource | None = None,
    queries: DataSource | None = None,
    metadata_columns: Metadata = (),
    **options: Any,
) -> LoadedData:
    """Read training pairs.

    Args:
        source: A JSON, JSON Lines, CSV, TSV or Parquet file, a BEIR or TREC directory, or a saved, Hub or loaded
            dataset.
        corpus: Documents for `read_corpus`, instead of the source's corpus. Rows that list ids are joined to them.
        queries: A table of query ids and texts, for rows that have only the ids.
        metadata_columns: Columns that hold no labels, whatever they look like.
        **options: See `st_hardneg.io.settings.ReadSettings`.

    Example::

        data = read_pairs("pairs.csv")
        miner = HardNegativeMiner(model, data.pairs, corpus=data.corpus, **data.columns)
    """
    settings = ReadSettings.parse(options)
    shared_options = settings.model_dump(include={"encoding", "header"})
    is_loaded = corpus is None or (isinstance(corpus, Dataset) and "text" in corpus.column_names)
    documents: Any = corpus if is_loaded else read_corpus(corpus, text_column=settings.text_column, **shared_options)
    if queries is not None:
        with prefix_errors(queries):
            queries = _to_queries(_read_tables(queries, SourceSettings(**shared_options)).rows)
    with prefix_errors(source):
        table, own_corpus, own_queries, is_qrels = _read_tables(source, settings)
        if not len(table):
            raise ValueError("There are no rows.")
        try:
            table = flatten_table(table.with_format(None))
            settings = _match_user_columns(table, settings)
            if queries := queries or own_queries:
                table, settings = resolve_query_ids(table, settings, queries)
            if id_corpus := own_corpus or documents:
                table, settings = resolve_document_ids(table, settings, id_corpus, metadata_columns)
            columns = _assign_roles(table, settings, metadata_columns)
            pairs, columns = to_pairs(table, columns, settings, metadata_columns, is_qrels)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{error}\n{_format_sample(table)}") from None
    documents = own_corpus if documents is None else documents
    counts = f"{len(pairs):,} pairs" + ("" if documents is None else f" and {len(documents):,} documents")
    logger.info(f"Read {counts}: {columns.describe(pairs.column_names)}.")
    return LoadedData(pairs, documents, columns, own_corpus)


def read_corpus(source: DataSource, *, text_column: str | None = None, **options: Any) -> Dataset:
    """Read documents into the column `text`, each after its title. The other columns are kept.

    Args:
        source: As for `read_pairs`, a .txt file with a document on each line, or a directory of .md and .txt files.
        text_column: By default `text`, `document`, `passage` or a similar name, or else the only column of texts.
        **options: See `st_hardneg.io.settings.SourceSettings`.
    """
    settings = SourceSettings.parse(options | {"text_column": text_column})
    with prefix_errors(source):
        if collection := find_collection(source):
            if (table := read_variant(collection["corpus"], settings)) is None:
                raise ValueError("The directory has qrels or queries, but not exactly one corpus. Name its file.")
            return _to_corpus(table, text_column)
        rows, corpus, _, _ = _read_tables(source, settings)
        return corpus or _to_corpus(rows, text_column)


def _read_tables(source: DataSource, settings: SourceSettings) -> _Tables:
    """Read the tables of a collection directory or of LlamaIndex's JSON file, or the one table of any other source."""
    is_file = isinstance(source, str | Path) and Path(source).is_file()
    if collection := find_collection(source):
        if not (labels := collection["qrels"] or collection["pairs"] or collection["queries"]):
            raise ValueError("The directory has only a corpus. Give it as corpus (--corpus) with a file of pairs.")
        variant = tables.select_split({name or "train": name for name in labels}, None if is_file else settings.split)
        corpus = read_variant(collection["corpus"], settings, variant)
        queries = None if labels is collection["queries"] else read_variant(collection["queries"], settings, variant)
        corpus, queries = corpus and _to_corpus(corpus, settings.text_column), queries and _to_queries(queries)
        return _Tables(read_files(labels[variant], settings), corpus, queries, bool(collection["qrels"]))
    if is_file and tables.is_qrels_file(path := Path(str(source))):
        return _Tables(read_files([path], settings))
    if not is_file or tables.get_suffix(path) != ".json":
        return _Tables(tables.read_table(source, settings))
    document = tables.load_json(path, settings.encoding)
    if not (isinstance(document, dict) and isinstance(document.get("relevant_docs"), dict)):
        return _Tables(build_table(tables.iter_json_rows(document, settings.header)))
    if missing := [key for key in ("corpus", "queries") if not isinstance(document.get(key), dict)]:
        raise ValueError(f"LlamaIndex's format needs {missing} as objects keyed by id. Add them.")
    qrels = {key: [] for key in document["queries"]} | document["relevant_docs"]
    texts = (build_table({"_id": k, "text": t} for k, t in document[key].items()) for key in ("corpus", "queries"))
    rows = build_table({"query_id": key, "doc_id": list(dict.fromkeys(to_list(ids)))} for key, ids in qrels.items())
    return _Tables(rows, next(texts), next(texts))


def _match_user_columns(table: Dataset, settings: ReadSettings) -> ReadSettings:
    """Return `settings` with its column names spelled as in `table`, since CSV headers are normalized."""

    def match_column(name: str) -> str:
        require_columns([name := names.find_column(table.column_names, name) or name], table.column_names)
        return name

    options = settings.model_dump(include={"anchor_column", "positive_column", "label_column"}, exclude_none=True)
    updates: dict[str, Any] = {option: match_column(name) for option, name in options.items()}
    updates["negative_columns"] = settings.negative_columns and tuple(map(match_column, settings.negative_columns))
    return settings.model_copy(update=updates)


def _assign_roles(table: Dataset, settings: ReadSettings, metadata: Metadata) -> Columns:
    """Step 3 of the reader: apply the rule that the miner and the trainer use, in its strict form."""
    sample = sample_columns(table)
    metadata = [*metadata, settings.label_column, *(sample.keys() - get_leaf_columns(sample))]
    user_columns = settings.anchor_column, settings.positive_column, settings.negative_columns
    return ColumnRule(*user_columns, metadata, in_reader=True).choose_columns(sample)


def _format_sample(table: Dataset) -> str:
    """Return the columns of `table` with their first values, for an error message."""
    lines = [f"  {name:.60}: {', '.join(f'{value!r:.50}' for value in values)}" for name, values in table[:2].items()]
    return "\n".join(["The columns and their first values:", *lines[:40]])


def _to_queries(table: Dataset) -> Dataset:
    return _to_corpus(table, names.find_pair_columns(filterfalse(names.is_id, table.column_names))[0])


def _to_corpus(table: Dataset, text_column: str | None = None) -> Dataset:
    """Return `table` with its documents or queries in the column `text`, each after its title."""
    sample = sample_columns(table)
    name = names.find_column(sample, text_column) if text_column else find_text_column(sample)
    if name is None:
        longest = find_longest_column(sample, [name for name in sample if has_prose(sample[name])] or sample)
        advice = f"Rename the column of texts to 'text' or, for a corpus, set {format_options(text_column=longest)}."
        raise ValueError(f"There is no column {text_column or 'text'!r}. {advice}\n{_format_sample(table)}")
    if name != "text":
        table = table.remove_columns(["text"] if "text" in sample else []).rename_column(name, "text")
    if "title" not in table.column_names:
        return table
    return build_table(row | {"text": join_title(row["title"], row["text"])} for row in iter_rows(table))
