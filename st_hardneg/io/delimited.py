"""CSV and TSV files as spreadsheets save them. All cells are read as strings."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, dropwhile, islice, repeat
from typing import Any

from st_hardneg.corpus.columns import is_numeric_column
from st_hardneg.corpus.names import is_conventional_name, normalize_name
from st_hardneg.corpus.text_table import MAX_TEXT_CHARACTERS
from st_hardneg.log import logger

SAMPLE_LINE_COUNT = 50  # lines from which the delimiter and the header are detected
_COLUMN_NAME = re.compile(r"[^\W\d][\w\-/#]*( [\w\-/#]+){0,2}")  # up to three words, and no sentence
_CODE_FENCE = re.compile(r"```\w*")  # around a table that a language model wrote
_ID_OR_NUMBER = re.compile(r"(?=.*\d)[!-~]+")


def _has_conventional_name(cells: list[str]) -> bool:
    return any(map(is_conventional_name, cells))


def _read_csv(lines: Iterable[str], **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each non-empty row. `csv`'s global size limit is restored."""
    reader, line = csv.reader(lines, skipinitialspace=True, strict=True, **dialect), 1
    while True:
        previous_limit = csv.field_size_limit(MAX_TEXT_CHARACTERS)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(
                f'The row on line {line} cannot be read ({error}). A cell that holds a " must be put in quotes, '
                f'with each inner quote written as "", and may have {MAX_TEXT_CHARACTERS:,} characters.'
            ) from None
        finally:
            csv.field_size_limit(previous_limit)
        if any(map(str.strip, cells)) and not _CODE_FENCE.fullmatch(cells[0]):
            yield line, cells
        line = reader.line_num + 1


def _detect_delimiter(head: list[str], default_delimiter: str) -> str:
    """Return the delimiter that yields a conventional column name, or else the most rows of equal length."""

    def score_delimiter(delimiter: str) -> tuple[bool, int]:
        rows = list(csv.reader((line[:2000] for line in head), delimiter=delimiter))
        length_counts = Counter(len(row) for row in rows if len(row) > 1)
        header = next((row for row in rows if _has_conventional_name(row)), None)
        return (True, length_counts[len(header)]) if header else (False, max(length_counts.values(), default=0))

    return max((default_delimiter, ",", ";", "\t", "|"), key=score_delimiter)


def _find_header_index(rows: list[list[str]]) -> int:
    """Return the index of the first row with several cells, or of a later one with conventional column names."""
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    typical_length = Counter(map(len, filled)).most_common(1)[0][0]
    first_full_index = next((index for index, row in enumerate(filled) if len(row) >= min(typical_length, 2)), 0)
    name_counts = [sum(map(is_conventional_name, row)) for row in filled[:10]]
    has_title = max(name_counts) >= 2 and not _has_conventional_name(filled[first_full_index])
    return name_counts.index(max(name_counts)) if has_title else first_full_index


def _detect_header(cells: list[str], body: list[list[str]], default: bool | None) -> bool | None:
    """Return whether `cells` are column names for `body`, if that is evident, and otherwise `default`."""
    below = [[row[index] for row in body if index < len(row) and row[index].strip()] for index in range(len(cells))]
    columns = [(cell.strip(), values) for cell, values in zip(cells, below, strict=True) if cell.strip()]
    are_names = all(_COLUMN_NAME.fullmatch(cell) for cell, _ in columns)
    if sum(map(is_conventional_name, cells)) >= 2 or (are_names and any(is_numeric_column(v) for _, v in columns)):
        return True
    if [cell for cell, _ in columns] == [str(index) for index in range(max(len(columns), 2))]:  # pandas' default names
        return True if any(not is_numeric_column(values) for _, values in columns if values) else default
    if any(values and all(map(_ID_OR_NUMBER.fullmatch, [cell, *values])) for cell, values in columns):
        return False
    is_above_texts = any(values and min(len(v.split()) for v in values) >= 2 * len(c.split()) for c, values in columns)
    return True if default is None and (_has_conventional_name(cells) or (are_names and is_above_texts)) else default


def _parse_header(cells: list[str], line: int) -> list[str]:
    names = [normalize_name(cell) or f"unnamed: {index}" for index, cell in enumerate(cells)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"The header on line {line} has {count} columns named {name!r}. Give them distinct names.")
    return names


def _detect_quoting(open_lines: Callable[[], Iterator[str]], delimiter: str) -> Any:
    """Return the `csv` quoting mode. Spreadsheets quote the cells of a TSV file, but scripts often do not.

    Quotes are literal if they violate CSV syntax, or if they enclose tabs although all lines have equally many.
    """
    if delimiter != "\t":
        return csv.QUOTE_MINIMAL
    try:
        quoted_tab_count = sum("\t" in cell for _, row in _read_csv(open_lines(), delimiter="\t") for cell in row)
    except ValueError:
        return csv.QUOTE_NONE
    if quoted_tab_count:
        lines = dropwhile(lambda line: "\t" not in line.strip(), open_lines())  # past any title
        if len({line.count("\t") for line in lines if line.strip()}) == 1:
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def read_delimited_rows(
    open_lines: Callable[[], Iterator[str]], default_delimiter: str, has_header: bool | None = None
) -> Iterator[dict[str, str | None]]:
    """Iterate over the rows of the lines that `open_lines()` returns. The file's suffix gives `default_delimiter`."""
    lines = open_lines()
    head = list(islice(lines, SAMPLE_LINE_COUNT))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
        delimiter, head[0] = declared[1], "\n"
    else:
        delimiter = _detect_delimiter(head, default_delimiter)
    rows = _read_csv(chain(head, lines), delimiter=delimiter, quoting=_detect_quoting(open_lines, delimiter))
    return name_cells(rows, has_header)


def name_cells(
    rows: Iterator[tuple[int, list[Any]]], has_header: bool | None, default_header: bool | None = None
) -> Iterator[dict[str, Any]]:
    """Yield `rows`, which are (line number, cells), keyed by the header's names or by `column_1`, `column_2`, ….

    Where the header is not evident, `has_header` decides, then the look of the first row, then `default_header`.
    """
    if not (first := list(islice(rows, SAMPLE_LINE_COUNT))):
        return
    sample = [list(map(str, cells)) for _, cells in first]
    index = _find_header_index(sample)
    header_line, header = first[index]
    has_header = _detect_header(sample[index], sample[index + 1 :], has_header)
    if has_header is None and default_header is None:
        raise ValueError(
            f"Line {header_line} ({header!r:.80}) may be data and not a header. If it is data, set header=False "
            "(--no-header). If it is a header, set header=True (--header)."
        )
    for line, cells in first[:index]:
        logger.warning("Line %d (%.60r) is above the table, and was skipped as a title.", line, cells)
    if not has_header:
        for _, cells in chain(first[index:], rows):
            yield {f"column_{number}": None if cell == "" else cell for number, cell in enumerate(cells, 1)}
        return
    names = _parse_header(sample[index], header_line)
    for line, cells in chain(first[index + 1 :], rows):
        if len(cells) > len(names) and any(str(cell).strip() for cell in cells[len(names) :]):
            raise ValueError(
                f"Line {line} has {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                "Put quotes around texts that hold the delimiter, and remove any title above the header."
            )
        if cells != header:  # concatenated files repeat the header
            padded = zip(names, sample[index], chain(cells, repeat("")), strict=False)
            yield {name: None if cell == "" else cell for name, title, cell in padded if cell != "" or title.strip()}
