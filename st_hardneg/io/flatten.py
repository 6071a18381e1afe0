"""Step 1 of the reader: printed lists, objects and lists of objects become columns of scalars or of lists."""

import ast
import json
import re
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from datasets import Dataset

from st_hardneg.corpus import names
from st_hardneg.corpus.columns import ColumnSample, flatten_values, is_list, is_text_column, to_list
from st_hardneg.corpus.datasets import sample_columns
from st_hardneg.io.tables import Row, build_table, expand_grade_map, get_arrays, iter_rows, replace_columns

MAX_FIELD_COUNT = 64  # an object with more keys is a mapping, whose keys are data and not column names
_PRINTED_VALUE = re.compile(r"""\s*(\[\s*(['"{\[\d-]|True|False).*\]|\[\]|\{\s*['"].*\})\s*""", re.DOTALL)
# NumPy prints `['a' 'b']`, which Python would concatenate, and wraps nested values in `array(..., dtype=...)`.
_NUMPY_TOKEN = re.compile(
    r"""array(?=\()|np\.\w+|,\s*dtype=[^)]*|('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.]+|\})(\s+(?=[\w'"{.-]))?"""
)


def join_title(title: Any, text: Any) -> str:
    return " ".join(str(value) for value in (title, text) if value not in (None, ""))


def flatten_table(table: Dataset) -> Dataset:
    """Return `table` with a dotted column for each field of an object, and with passage objects replaced by texts."""
    table = _unwrap_rows(table)
    for name, values in sample_columns(table).items():
        texts = [value for value in values if isinstance(value, str) and value.strip()]
        is_printed = 2 * sum(bool(_PRINTED_VALUE.fullmatch(text)) for text in texts) >= max(len(texts), 1)
        cells = [expand_grade_map(name, _parse_printed(value, name) if is_printed else value) for value in values]
        keys = {key for value in flatten_values(cells) if isinstance(value, dict) for key in value}
        if (keys or is_printed) and len(keys) <= MAX_FIELD_COUNT:
            rows = (_flatten_cell(name, row[name]) for row in iter_rows(table.select_columns([name])))
            table = replace_columns(table, get_arrays(build_table(rows)))
    if {*table.column_names} - {"label", "guid"} == {"texts"} and is_list(table[0]["texts"]):
        table = build_table(map(_split_texts, iter_rows(table)))
    if {"answers.text", "context"} <= set(table.column_names):  # SQuAD 2.0 has unanswerable questions
        table = build_table(row if row["answers.text"] else row | {"context": []} for row in iter_rows(table))
    return table


def get_leaf_columns(sample: ColumnSample) -> list[str]:
    """Return the columns that may take a role: an object's fields but not the object, a text but not its attributes."""
    hidden = set()
    for name, values in sample.items():
        if fields := [other for other in sample if other.startswith(f"{name}.")]:
            is_object = all(str(value).lstrip().startswith("{") for value in flatten_values(values))
            is_json_text = is_text_column(values) and name in (*names.EXPLICIT_POSITIVE_COLUMNS, "answer")
            hidden.update([name] if is_object and not is_json_text else fields)
    return [name for name in sample if name not in hidden]


def _unwrap_rows(table: Dataset) -> Dataset:
    """Return the plain rows of a format that nests them, or `table` for any other format."""
    sample, rows = sample_columns(table), iter_rows(table)
    if anchor := names.find_pair_columns(sample)[0]:
        has_instructions = "pos" in sample and all(is_list(value) and len(value) == 2 for value in sample[anchor])
        return build_table(_split_instructions(row, anchor) for row in rows) if has_instructions else table
    if list(sample) == ["set"]:  # sentence-transformers' embedding training data: a row, or equivalent texts
        sets = (row["set"] for row in rows)
        return _unwrap_rows(build_table(s if isinstance(s, dict) else dict(anchor=s[0], positive=s[1:]) for s in sets))
    if any(map(_has_questions, flatten_values(list(sample.values())))):
        return build_table(pair for row in rows for pair in _unnest_questions(row))
    if any(isinstance(value, dict) for value in flatten_values(sample.get("messages", []))):
        return build_table(map(_flatten_messages, rows))
    return table


def _parse_printed(value: Any, name: str) -> Any:
    """Return the list or object that the string `value` prints as JSON, Python or NumPy. Other values are unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        try:
            return json.loads(value)
        except ValueError:
            source = _NUMPY_TOKEN.sub(lambda match: (match[1] or "") + "," * bool(match[2]), value.strip())
            return json.loads(json.dumps(ast.literal_eval(source)))  # fails on NumPy's `...`
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if re.match(r"""\s*\[\s*\{?['"]""", value) and not names.may_be_metadata(name):
            raise ValueError(f"{name!r} has the truncated list {value!r:.80}. Export the rows as JSON.") from None
        return value


def _flatten_cell(name: str, value: Any) -> Row:
    """Return the columns that a cell yields. The column `name` keeps an object as it was, printed or not."""
    parsed = expand_grade_map(name, _parse_printed(value, name))
    return {name: value if isinstance(parsed, dict) else parsed} | _flatten_value(name, parsed)


def _flatten_value(name: str, value: Any) -> Row:
    """Return the dotted columns that an object yields. A list of objects yields a list for each field."""
    if isinstance(value, list) and value and all(isinstance(element, dict) for element in value):
        value = {key: [element.get(key) for element in value] for key in dict.fromkeys(chain.from_iterable(value))}
    if not isinstance(value, dict):
        return {name: value}
    row, fields = _extract_passage(name, value)
    for key, field in fields.items():
        row |= _flatten_value(f"{name}.{key}", field)
    return row


def _extract_passage(name: str, fields: Row) -> tuple[Row, Row]:
    """Return a passage's title and text as the column `name` and its id as `<name>_ids`, and the other `fields`."""
    text_field = "text" if "text" in fields else next(filter(names.is_text_field, fields), None)
    is_row = names.find_pair_columns(fields)[0] or any(map(names.is_negative, fields))
    is_annotation = name == "answers" or names.is_metadata(name.partition(".")[0])  # SQuAD's answers are spans
    if text_field is None or is_row or is_annotation:
        return {}, fields
    others = dict(fields)
    text, title = others.pop(text_field), others.pop("title", None)
    titles = title if isinstance(title, list) else repeat(title)
    row = {name: list(map(join_title, titles, text)) if isinstance(text, list) else join_title(title, text)}
    if id_field := next(filter(names.is_id, others), None):
        row[f"{name}_ids"] = others.pop(id_field)
    return row, others


def _has_questions(value: Any) -> bool:
    """Return whether `value` is a list of objects that have an anchor field, or that contain such a list."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(
        names.find_pair_columns(first)[0] or any(map(_has_questions, first.values()))
    )


def _unnest_questions(row: Row) -> Iterator[Row]:
    """Yield a row for each question nested in `row`, as in SQuAD's paragraphs, with the fields that enclose it."""
    if name := next((name for name, value in row.items() if _has_questions(value)), None):
        for element in row.pop(name):
            yield from _unnest_questions(row | element)
    elif names.find_pair_columns(row)[0]:
        yield row | ({"context": []} if row.pop("is_impossible", False) else {})


def _flatten_messages(row: Row) -> Row:
    """Flatten an ms-swift row. Without `positive_messages` it is a chat, whose reply is the positive."""

    def join_messages(messages: Any, *roles: str) -> str:
        return "\n".join(message["content"] for message in to_list(messages) if message.get("role", "user") in roles)

    messages = row.pop("messages")
    pair = {"query": join_messages(messages, "user"), "pos": list(filter(None, [join_messages(messages, "assistant")]))}
    for name, column in (("pos", "positive_messages"), ("neg", "negative_messages")):
        if column in row:
            pair[name] = [join_messages(document, "user", "assistant") for document in row.pop(column) or []]
    return pair | row


def _split_instructions(row: Row, anchor: str) -> Row:
    """Flatten GritLM's `[instruction, text]` values. The query's instruction becomes metadata."""
    row["instruction"], row[anchor] = row[anchor]
    return row | {
        name: [to_list(text)[-1] for text in to_list(row[name] or [])] for name in row.keys() & {"pos", "neg"}
    }


def _split_texts(row: Row) -> Row:
    """Flatten a sentence-transformers `InputExample`, whose `texts` are a row without a header."""
    return {f"column_{number}": text for number, text in enumerate(row.pop("texts") or [], 1)} | row
