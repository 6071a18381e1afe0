"""Loading of a file, a directory or a Hub dataset as an Arrow table. Strings are never converted to other types."""

import gzip
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, count, groupby, islice
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from st_hardneg.config.settings import suggest_name
from st_hardneg.corpus.columns import to_list
from st_hardneg.corpus.names import is_conventional_name, is_grade_map, is_id
from st_hardneg.corpus.text_table import BLOCK_SIZE
from st_hardneg.io.delimited import name_cells, read_delimited_rows
from st_hardneg.io.settings import HELD_OUT, SourceSettings

MAX_LINE_CHARACTERS = 100_000_000
MAX_JSON_CHARACTERS = 1_000_000_000  # a JSON document is parsed at once; JSON Lines has no such limit
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".parquet")
OTHER_FILE_TYPES = (".xlsx", ".xls", ".ods", ".pdf", ".docx", ".html", ".rst")  # recognized as files, but not read

Row = dict[str, Any]
DOCUMENTATION_FILE = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.\w+|state\.json", re.IGNORECASE)
_TREC_LINE = re.compile(r"\s*[^\s,;]+ +(Q?\d+\s+)?\S+\s+-?\d+\s*")  # query, iteration, document and grade
_TYPE_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError)


def get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_qrels_file(path: Path) -> bool:
    return "qrel" in path.name.lower() or path.absolute().parent.name.lower().endswith("qrels")


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of any parsing error with `source`."""
    source = source if isinstance(source, str | Path) else "The dataset"
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{source}: The text is not in the expected encoding ({error}). "
            "Save the file as UTF-8, or name its encoding with the option encoding."
        ) from None
    except (ValueError, TypeError, EOFError, RecursionError, gzip.BadGzipFile) as error:
        raise ValueError(f"{source}: {error}") from None


def _open_text(path: Path, encoding: str) -> IO[str]:
    return gzip.open(path, "rt", encoding=encoding) if path.suffix == ".gz" else path.open(encoding=encoding)


def _iter_lines(path: Path, encoding: str) -> Iterator[str]:
    with _open_text(path, encoding) as file:
        for number in count(1):
            if not (line := file.readline(MAX_LINE_CHARACTERS + 1)):
                return
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"Line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
            if "\0" in line:
                raise UnicodeError(f"line {number} holds a zero byte, as UTF-16 does")
            yield line


def _parse_json_lines(lines: Iterable[str]) -> Iterator[Any]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"Line {number} is not JSON ({error.msg}, column {error.colno}). "
                    "Put one whole object on each line, or name a file that holds one array .json."
                ) from None


def _to_rows(values: Iterable[Any], has_header: bool | None) -> Iterator[Row]:
    """Yield JSON `values` as rows. A string is a text, and arrays are read like the lines of a CSV file."""
    for is_array, group in groupby(enumerate(values, 1), lambda item: isinstance(item[1], list)):
        if is_array:
            yield from name_cells(group, has_header, default_header=False)
        for number, value in () if is_array else group:
            if not isinstance(value, dict | str):
                raise ValueError(
                    f'Value {number} is {value!r:.60}, not an object such as {{"anchor": …, "positive": …}}.'
                )
            yield {"text": value} if isinstance(value, str) else value


def load_json(path: Path, encoding: str) -> Any:
    with _open_text(path, encoding) as file:
        text = "" if path.stat().st_size > MAX_JSON_CHARACTERS else file.read(MAX_JSON_CHARACTERS + 1)
    if max(path.stat().st_size, len(text)) > MAX_JSON_CHARACTERS:
        raise ValueError(f"A JSON file may have {MAX_JSON_CHARACTERS:,} characters. Save it as JSON Lines (.jsonl).")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # Dataset.to_json writes JSON Lines under any name
            return list(_parse_json_lines(text.split("\n")))
        raise ValueError(f"Line {error.lineno} is not JSON ({error.msg}, column {error.colno}). Correct it.") from None


def iter_json_rows(document: Any, has_header: bool | None) -> Iterator[Row]:
    """Iterate over the rows of `document`: a list, possibly under one key; an object of columns; or one row."""
    if isinstance(document, dict):
        values = list(document.values())
        if {"columns", "data"} <= document.keys():  # pandas' orient="split"
            return (dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"])
        if len(values) > 2 and all(isinstance(v, str) for v in values) and not any(map(is_conventional_name, document)):
            return ({"_id": key, "text": text} for key, text in document.items())
        if len(values) > 1 and all(isinstance(value, dict) for value in values):  # rows by id, or pandas' columns
            if any(map(is_conventional_name, values[0])) or all(map(str.isdigit, document)):
                return ({"_id": key} | row for key, row in document.items())
            return ({name: column.get(row) for name, column in document.items()} for row in values[0])
        lists = {name: value for name, value in document.items() if isinstance(value, list)}
        nested = [name for name, value in lists.items() if value and isinstance(value[0], dict)]
        if len(nested) > 1 and len(lists) == len(document):
            raise ValueError(f"The file holds several lists of rows: {nested}. Save the one to read on its own.")
        if len(lists) == 1 and (nested or len(document) == 1 or not any(map(is_conventional_name, document))):
            document = next(iter(lists.values()))
        elif len(lists) == len(document):
            if len(sizes := {len(value) for value in lists.values()}) > 1:
                raise ValueError(f"The columns {list(lists)} have {sorted(sizes)} values. Make them equally long.")
            document = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return _to_rows(to_list(document), has_header)


def _stringify_scalars(value: Any) -> Any:
    """Replace the numbers and booleans in `value` with their JSON text."""
    if isinstance(value, dict):
        return {key: _stringify_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_stringify_scalars(item) for item in value]
    return value if isinstance(value, str | None) else json.dumps(value)


def expand_grade_map(name: str, value: Any) -> Any:
    """Return an `{id: grade}` map as a list of labeled objects. As a struct, it would have a field for every id."""
    if (
        isinstance(value, dict)
        and is_grade_map(name)
        and all(isinstance(v, int | float | None) for v in value.values())
    ):
        return [{"id": key, "relevance": grade} for key, grade in value.items() if grade is not None]
    return value


def _build_column(name: str, values: list[Any]) -> pa.Array:
    types = set(map(type, values))
    if dict in types:
        values = [None if value == {} else expand_grade_map(name, value) for value in values]  # Parquet cannot store {}
    if list in types:
        values = [[] if value is None else to_list(value) for value in values]
    try:
        return pa.array(values)
    except _TYPE_ERRORS:  # such as the answer 42 among texts
        try:
            return pa.array(_stringify_scalars(values))
        except _TYPE_ERRORS:
            raise ValueError(f"The column {name!r} mixes objects with other values. Use one type.") from None


def _build_block(rows: list[Row]) -> pa.Table:
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({name: _build_column(name, [row.get(name) for row in rows]) for name in names})


def _wrap_table(table: pa.Table) -> Dataset:
    return Dataset(table, fingerprint=uuid4().hex)  # without a fingerprint, Dataset hashes the whole table


def build_table(rows: Iterable[Row]) -> Dataset:
    """Convert `rows` to an Arrow-backed dataset, one block at a time."""
    rows, blocks = filter(None, rows), []
    while block := list(islice(rows, BLOCK_SIZE)):
        blocks.append(_build_block(block))
    if not blocks:
        raise ValueError("There are no rows.")
    try:
        return _wrap_table(pa.concat_tables(blocks, promote_options="permissive"))
    except _TYPE_ERRORS:
        return _wrap_table(_build_block([row for table in blocks for row in table.to_pylist()]))


def replace_columns(table: Dataset, columns: Mapping[str, list[Any] | pa.ChunkedArray]) -> Dataset:
    """Return `table` with `columns`, which replace those of the same name and are otherwise appended."""
    arrays = {name: _build_column(name, data) if isinstance(data, list) else data for name, data in columns.items()}
    return _wrap_table(pa.table(get_arrays(table) | arrays))


def filter_rows(table: Dataset, mask: Iterable[bool]) -> Dataset:
    return _wrap_table(pa.table(get_arrays(table)).filter(pa.array(mask, pa.bool_())))


def get_arrays(table: Dataset) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.with_format("arrow")[:].columns, strict=True))


def iter_rows(table: Dataset) -> Iterator[Row]:
    for batch in table.with_format("arrow").iter(BLOCK_SIZE):
        yield from batch.to_pylist()


def read_file_rows(path: Path, settings: SourceSettings, is_table: bool = False) -> Iterator[Row]:
    """Iterate over the rows of the file `path`. With `is_table`, a .txt or unknown file has columns, as in TREC."""
    suffix, encoding, is_qrels = get_suffix(path), settings.encoding, is_qrels_file(path)
    if suffix == ".parquet":
        return iter_rows(_wrap_table(pq.read_table(path)))
    if suffix in (".csv", ".tsv") or (is_table and suffix not in (".json", ".jsonl", ".ndjson")):

        def open_lines() -> Iterator[str]:
            for line in _iter_lines(path, encoding):
                yield "\t".join(line.split()) + "\n" if is_qrels and _TREC_LINE.fullmatch(line) else line

        return read_delimited_rows(open_lines, "," if suffix == ".csv" else "\t", settings.header)
    if suffix == ".json":
        document = load_json(path, encoding)
        if is_qrels and isinstance(document, dict) and not any(map(is_id, document)):  # as pytrec_eval takes them
            document = [[key, *item] for key, grades in document.items() for item in dict(grades).items()]
        return iter_json_rows(document, settings.header)
    lines = _iter_lines(path, encoding)
    if suffix == ".txt":
        return ({"text": line.rstrip("\n")} for line in lines if line.strip())
    if suffix == ".md":
        return ({"text": text, "source": path.name} for text in ["".join(lines).strip()] if text)
    return _to_rows(_parse_json_lines(lines), settings.header)


def select_split(splits: Mapping[Any, Any], split: str | None) -> Any:
    names = sorted(map(str, splits))
    if split == HELD_OUT:
        split = next((name for name in ("test", "dev", "validation") if name in names), None)
    split = split or (names[0] if len(names) == 1 else "train")
    if split not in names:
        raise ValueError(f"There is no split {split!r}. {suggest_name(split, names)} Name it with the option split.")
    return splits[split]


def _read_repository(source: str, settings: SourceSettings) -> Dataset:
    """Read a Hub dataset, or a directory with the same layout."""
    builder = datasets.load_dataset_builder(source, settings.subset, revision=settings.revision)
    files = list(select_split(builder.config.data_files, settings.split))
    if builder.name in ("csv", "json") and all(get_suffix(Path(file)) in SUFFIXES for file in files):
        paths = datasets.DownloadManager().download(files)  # the parsers of `datasets` would infer types
        return build_table(row for path in paths for row in read_file_rows(Path(path), settings))
    builder.download_and_prepare()
    return select_split(builder.as_dataset(), settings.split)


def _read_directory(directory: Path, settings: SourceSettings) -> Dataset:
    """Read a directory of documents or a local Hub dataset. `datasets` would read only the most common file type."""
    all_files = (path.relative_to(directory) for path in sorted(directory.rglob("*")) if path.is_file())
    files = [path for path in all_files if not any(part.startswith(".") for part in path.parts)]
    files = [path for path in files if get_suffix(path) in (*SUFFIXES, *OTHER_FILE_TYPES)]
    data_files = [path for path in files if not DOCUMENTATION_FILE.fullmatch(str(path))]
    suffixes = {get_suffix(path) for path in data_files}
    if ".md" in suffixes and suffixes <= {".md", ".txt"}:
        return build_table(
            row | {"source": str(path)} for path in files for row in read_file_rows(directory / path, settings)
        )
    card = directory / "README.md"
    card_lists_files = card.is_file() and b"data_files" in card.read_bytes()
    if (len(suffixes) > 1 or suffixes & set(OTHER_FILE_TYPES)) and not card_lists_files:
        raise ValueError(
            f"The directory holds {sorted(suffixes)} files, and not all would be read. Name one file, or keep "
            "either tables of one type or .md and .txt documents in it."
        )
    return _read_repository(str(directory), settings)


def read_table(source: str | Path | Dataset | datasets.DatasetDict, settings: SourceSettings) -> Dataset:
    if isinstance(source, Dataset | datasets.DatasetDict):
        return source if isinstance(source, Dataset) else select_split(source, settings.split)
    path = Path(source)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return read_table(datasets.load_from_disk(str(path)), settings)
    on_hub = isinstance(source, str) and re.fullmatch(r"\w[\w.\-]*/[\w.\-]+", source)
    if path.is_dir():
        return _read_directory(path, settings)
    if on_hub and not path.exists() and get_suffix(path) not in (*SUFFIXES, *OTHER_FILE_TYPES):
        return _read_repository(str(source), settings)
    if not path.exists():
        raise FileNotFoundError(f"There is no file or directory {str(source)!r}. A Hub dataset is named owner/name.")
    if get_suffix(path) not in SUFFIXES:
        raise ValueError(f"{path.suffix!r} files are not read. Save it as CSV, or as one of {', '.join(SUFFIXES)}.")
    if get_suffix(path) == ".parquet":
        return _wrap_table(pq.read_table(path))
    return build_table(read_file_rows(path, settings))
