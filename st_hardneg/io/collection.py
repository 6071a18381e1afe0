"""Test collections: a directory with a corpus, queries and qrels, as BEIR, TREC and MS MARCO lay them out."""

import re
from collections import defaultdict
from pathlib import Path

from datasets import Dataset

from st_hardneg.io import tables
from st_hardneg.io.settings import SourceSettings

_ROLE_WORDS = {"corpus": "corpus|collection|docs|documents|passages", "queries": "queries|query|topics|questions"}
# What does not distinguish the files of one role: the role, a default directory, a shard's number, and the suffixes.
_NOISE = re.compile(rf"qrels?|{'|'.join(_ROLE_WORDS.values())}|^(data|default)/|(part)?-\d{{4,}}(-of-\d+)?|\.\w+$")


type Files = dict[str, list[Path]]  # by variant, which is the rest of a path, such as 'train' or 'qgen-train'


def find_collection(source: object) -> dict[str, Files] | None:
    """Return the files of each role, if `source` is the directory or a qrels file of a collection."""
    if not isinstance(source, str | Path):
        return None
    root = path = Path(source).absolute()
    if path.is_file() and tables.is_qrels_file(path):
        root = path.parent.parent if path.parent.name.lower().endswith("qrels") else path.parent
    paths = list(filter(Path.is_file, sorted([*root.glob("[!.]*"), *root.glob("[!.]*/[!.]*")])))
    # Without qrels, a .txt file is a document and not a table, whatever its name.
    skipped_suffixes = (".md",) if any(map(tables.is_qrels_file, paths)) else (".md", ".txt")
    files: dict[str, Files] = defaultdict(lambda: defaultdict(list))
    for file in paths:
        name, suffix = file.relative_to(root).as_posix().lower().removesuffix(".gz"), tables.get_suffix(file)
        words = set(re.findall("[a-z]+", name.partition("/")[0]))
        roles = (role for role, pattern in _ROLE_WORDS.items() if words & set(pattern.split("|")))
        role = "qrels" if tables.is_qrels_file(file) else next(roles, "pairs")
        is_table = (path in (root, file)) if role == "qrels" else suffix in tables.SUFFIXES
        if is_table and suffix not in skipped_suffixes and not tables.DOCUMENTATION_FILE.fullmatch(file.name):
            name = name if suffix in tables.SUFFIXES else f"{name}.txt"  # such as qrels.dev
            files[role]["-".join(re.findall(r"\w+", _NOISE.sub("", name))).strip("_")].append(file)
    role_count = sum(bool(files[role]) for role in ("corpus", "queries", "qrels"))
    return files if role_count > 1 or any(root.glob("corpus.jsonl")) else None


def read_variant(files: Files, settings: SourceSettings, labels_variant: str = "") -> Dataset | None:
    """Return the corpus or the queries whose variant is the most specific one that `labels_variant` includes."""
    words = {"", *labels_variant.split("-")}
    matches = [variant for variant in files if set(variant.split("-")) <= words or len(files) == 1]
    return read_files(files[max(matches, key=len)], settings) if matches else None


def read_files(paths: list[Path], settings: SourceSettings) -> Dataset:
    """Return the concatenated rows of `paths`. In a collection, a .txt file is a table."""
    if len(suffixes := {tables.get_suffix(path) for path in paths}) > 1:
        raise ValueError(f"{[path.name for path in paths]} have the same role. Keep one of {sorted(suffixes)}.")
    with tables.prefix_errors(", ".join(path.name for path in paths[:3])):
        table = tables.build_table(row for path in paths for row in tables.read_file_rows(path, settings, True))
    return _normalize_qrels(table) if tables.is_qrels_file(paths[0]) else table


def _normalize_qrels(table: Dataset) -> Dataset:
    """Return `table` without duplicate rows and, if it had no header, with TREC's column names."""
    new_names = {name: "doc_id" for name in table.column_names if name in ("corpus_id", "corpus-id")}
    if "column_1" in table.column_names and table.num_columns <= 4:
        table = table.remove_columns(["column_2"] if table.num_columns == 4 else [])  # TREC's unused iteration
        new_names = dict(zip(table.column_names, ["query_id", "doc_id", "score"], strict=False))
    return tables.filter_rows(table, ~table.to_pandas().astype(str).duplicated()).rename_columns(new_names)
