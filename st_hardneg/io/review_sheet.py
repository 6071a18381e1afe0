"""The review sheet. Its text cells are for display; the exact texts are encoded in its key columns."""

import base64
import csv
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_path

from st_hardneg.files import atomic_write
from st_hardneg.io.delimited import read_delimited_rows
from st_hardneg.io.tables import MAX_LINE_CHARACTERS, OTHER_FILE_TYPES, get_suffix, prefix_errors

MARK = "is_answer"
MAX_CELL_CHARACTERS = 30_000  # Excel truncates a cell at 32,767
YES_MARKS = ("yes", "y", "true", "t", "1", "1.0", "x", "✓", "✔")
NO_MARKS = ("no", "n", "false", "f", "0", "0.0")
UNSURE_MARKS = ("", "?", "unsure", "skip")
# Matches a formula, a number or a date. A spreadsheet that splits on semicolons also starts a cell after one.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@＝＋－＠])|^(?=[\d.($][^ ]*( \S+)?$)')


class ReviewPair(NamedTuple):
    """A document that may answer a query, though it is not among the query's labeled positives."""

    query: str
    document: str
    positives: tuple[str, ...]


def truncate_text(text: str, limit: int) -> str:
    """Return `text` as one printable line of at most `limit` characters."""
    line = " ".join(text.replace("\0", " ").split()).encode(errors="replace").decode()
    return line if len(line) <= limit else line[: limit - 1] + "…"


def _escape_cell(text: str, max_characters: int) -> str:
    """Truncate `text`, and insert an apostrophe where a spreadsheet would parse a formula, a number or a date."""
    return _FORMULA.sub(lambda match: match[0] + "'", truncate_text(text, max_characters))


def _encode_key(suspect: ReviewPair) -> list[str]:
    key = base64.urlsafe_b64encode(zlib.compress(json.dumps(suspect).encode())).decode()
    return ["k" + key[start : start + MAX_CELL_CHARACTERS] for start in range(0, len(key), MAX_CELL_CHARACTERS)]


def _get_key_column(index: int) -> str:
    return f"key_{index + 1}" if index else "key"


def build_sheet_rows(suspects: Sequence[ReviewPair], max_characters: int = MAX_CELL_CHARACTERS // 3) -> list[list[str]]:
    """Return the header and a row for each of `suspects`. Text cells are truncated to `max_characters`."""
    keys = [_encode_key(suspect) for suspect in suspects]
    key_column_count = max(map(len, keys), default=1)
    rows = [["number", MARK, "query", "document", "positive", *map(_get_key_column, range(key_column_count))]]
    for number, (suspect, key) in enumerate(zip(suspects, keys, strict=True), 1):
        texts = (_escape_cell(text, max_characters) for text in (suspect.query, suspect.document, suspect.positives[0]))
        rows.append([str(number), "", *texts, *key, *[""] * (key_column_count - len(key))])
    return rows


def write_sheet(suspects: Sequence[ReviewPair], path: str | Path) -> None:
    if Path(path).suffix.lower() != ".csv":
        raise ValueError(f"The review sheet is a CSV file, but {str(path)!r} is not named like one. End it in .csv.")
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(build_sheet_rows(suspects))


def _decode_key(row: dict[str, str | None], location: str) -> ReviewPair:
    key = "".join((row.get(_get_key_column(index)) or "").strip()[1:] for index in range(len(row)))
    try:
        decompressor = zlib.decompressobj()
        payload = decompressor.decompress(base64.urlsafe_b64decode(key), MAX_LINE_CHARACTERS)
        query, document, positives = json.loads(payload)
        if decompressor.eof and all(isinstance(text, str) for text in (query, document, *positives)):
            return ReviewPair(query, document, tuple(positives))
    except (ValueError, TypeError, zlib.error):
        pass
    raise ValueError(f"{location} has a missing or damaged key. Copy it from a fresh export, or clear the row's mark.")


def _read_rows(path: str | Path) -> Iterator[dict[str, str | None]]:
    """Iterate over the rows of a sheet, in whichever encoding the spreadsheet saved it. Its keys are ASCII."""
    if (text := from_path(path, threshold=1.0).best()) is None or get_suffix(Path(path)) in OTHER_FILE_TYPES:
        raise ValueError("This is not a text file. If it is a workbook, save the sheet as CSV.")
    return read_delimited_rows(lambda: io.StringIO(str(text), None), ",", has_header=True)


def read_sheet(path: str | Path) -> tuple[dict[ReviewPair, bool], int]:
    """Return whether each marked suspect in the sheet at `path` answers its query, and the number of unmarked rows."""
    marks: dict[ReviewPair, bool] = {}
    unmarked_count = 0
    with prefix_errors(path):
        for row_number, row in enumerate(_read_rows(path), 1):
            if missing := [name for name in (MARK, "key") if name not in row]:
                raise ValueError(f"The sheet has no column {missing[0]!r}. Keep the columns that export_review wrote.")
            location = f"Row {row.get('number') or row_number} ({row.get('query') or ''!r:.60})"
            mark = (row[MARK] or "").strip().lower().rstrip(".")
            if mark in UNSURE_MARKS:
                unmarked_count += 1
            elif mark not in YES_MARKS + NO_MARKS:
                raise ValueError(f"{location} has the unclear mark {row[MARK]!r:.40}. Write yes, no or nothing.")
            elif marks.setdefault(_decode_key(row, location), mark in YES_MARKS) != (mark in YES_MARKS):
                raise ValueError(f"{location} repeats an earlier row with the opposite mark. Keep one of them.")
        if not marks:
            raise ValueError(f"No row is marked. Write yes or no in the column {MARK!r}, and save the sheet as CSV.")
    return marks, unmarked_count


def is_sheet(path: str | Path) -> bool:
    """Return whether `path` is a delimited file whose header has the mark column, and the key or the row number."""
    if not Path(path).is_file() or get_suffix(Path(path)) not in (".csv", ".tsv", ".txt"):
        return False
    with suppress(ValueError):
        header = next(_read_rows(path), {})
        return MARK in header and ("key" in header or {"number", "document", "positive"} <= header.keys())
    return False
