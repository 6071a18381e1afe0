import csv
import gzip
import io
import json
import os

import pytest
from datasets import Dataset, DatasetDict

from st_hardneg import read_corpus, read_pairs, to_layout, write_mined
from st_hardneg.io import delimited, tables, writers

ROWS = [
    {"anchor": "NA", "positive": "007"},
    {"anchor": "2024-01-02", "positive": "null"},
    {"anchor": 'café; "au lait", 1.50', "positive": "=SUM(A1)\nand a second line"},
]
DATES = [{"anchor": "2024-01-02", "positive": "007"}, {"anchor": "2024-03-04", "positive": "1.50"}]


def to_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def to_csv(rows, delimiter=",", end="\n", empty_columns=0):
    text, lines = io.StringIO(), [rows[0], *(row.values() for row in rows)]
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows(
        [*line] + [""] * empty_columns for line in lines
    )
    return text.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read_rows(write_file):
    return lambda rows, **options: read_pairs(write_file("pairs.jsonl", to_jsonl(rows)), **options).pairs.to_list()


@pytest.mark.parametrize("rows", [ROWS, DATES])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", to_jsonl),
        ("a.JSONL", lambda rows: "\ufeff" + to_jsonl(rows).replace("\n", "\r\n\r\n")),
        ("a.jsonl.gz", lambda rows: gzip.compress(to_jsonl(rows).encode())),
        ("a.json", json.dumps),
        ("a.json", to_jsonl),
        ("a.json", lambda rows: json.dumps({"version": 1, "data": rows})),
        ("a.json", lambda rows: json.dumps(Dataset.from_list(rows).to_dict())),
        ("a.json", lambda rows: Dataset.from_list(rows).to_pandas().to_json()),
        ("a.csv", to_csv),
        ("a.tsv", lambda rows: to_csv(rows, "\t")),
        ("a.csv", lambda rows: "\ufeff" + to_csv(rows, ";", "\r\n")),
        ("a.csv", lambda rows: "sep=;\n" + to_csv(rows, ";")),
        ("a.csv", lambda rows: to_csv(rows).replace("anchor,positive", "Anchor , POSITIVE")),
        ("a.csv", lambda rows: "\n,\n" + to_csv(rows) + ",\n\n"),
        ("a.csv", lambda rows: "Support pairs, May;\n\n" + to_csv(rows, ";")),
        ("a.csv", lambda rows: "Exported,May 2024\n" + to_csv(rows)),
        ("a.csv", lambda rows: to_csv(rows, empty_columns=2)),
        ("a.csv", lambda rows: to_csv(rows[:1]) + to_csv(rows[1:])),
        ("a.csv", lambda rows: to_csv([dict(reversed(row.items())) for row in rows])),
    ],
)
def test_read_pairs_is_invariant_to_file_format(write_file, name, content, rows):
    data = read_pairs(write_file(name, content(rows)))
    assert data.pairs.to_list() == rows
    assert data.pairs.column_names == ["anchor", "positive"]
    assert data.corpus is None


@pytest.mark.parametrize("name", ["out.jsonl", "out.json", "out.parquet", "out"])
def test_write_mined_round_trips(tmp_path, name):
    rows = [row | {"negative_1": "1e5", "id": number} for number, row in enumerate(ROWS)]
    write_mined(Dataset.from_list(rows), tmp_path / name)
    assert read_pairs(tmp_path / name).pairs.to_list() == rows
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_read_pairs_selects_split(tmp_path, write_file, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(DATES)).save_to_disk(tmp_path / "saved")
    for split, rows in (("train", ROWS), ("test", DATES)):
        write_file(f"sheets/{split}.csv", to_csv(rows))
        write_mined(Dataset.from_list(rows), tmp_path / f"parquet/{split}.parquet")
    for directory in ("saved", "sheets", "parquet"):
        assert read_pairs(tmp_path / directory).pairs.to_list() == ROWS
        assert read_pairs(tmp_path / directory, split="test").pairs.to_list() == DATES
        with pytest.raises(ValueError, match=r"no split 'tset'\. Did you mean 'test'"):
            read_pairs(tmp_path / directory, split="tset")


def test_read_pairs_skips_id_columns(write_file):
    path = write_file("a.csv", "No,Doc ID,Frage,Antwort\n1,d1,a,b\n2,d2,c,d\n3,d3,e,f\n")
    assert read_pairs(path).pairs[0] == {"frage": "a", "antwort": "b", "no": "1", "doc_id": "d1"}
    swapped = read_pairs(path, anchor_column="Antwort", positive_column="Frage")
    assert swapped.columns == {"anchor_column": "antwort", "positive_column": "frage"}
    with pytest.raises(ValueError, match="Did you mean 'frage'"):
        read_pairs(path, anchor_column="frag")


def test_read_unquoted_tsv(write_file):
    path = write_file("a.tsv", 'anchor\tpositive\n"Jaws" review\ta 5" nail\n"open\tshut\n')
    assert read_pairs(path).pairs[:] == {"anchor": ['"Jaws" review', '"open'], "positive": ['a 5" nail', "shut"]}


def test_mixed_column_is_cast_to_string_across_blocks(read_rows, monkeypatch):
    rows = [{"anchor": "a", "positive": "b"}, {"anchor": "c", "positive": 42, "late": "kept"}]
    expected = [{"anchor": "a", "positive": "b", "late": None}, {"anchor": "c", "positive": "42", "late": "kept"}]
    assert read_rows(rows) == expected
    monkeypatch.setattr(tables, "BLOCK_SIZE", 1)
    assert read_rows(rows) == expected


@pytest.mark.parametrize(("yes", "no"), [(1, 0), (1.0, 0.0), ("TRUE", "false"), (1, -1), (True, False)])
def test_rows_labeled_zero_become_negatives(read_rows, caplog, yes, no):
    rows = [("q", "good", yes), ("q", "bad", no), ("r", "fine", yes), ("lonely", "bad", no), ("q", "good", no)]
    assert read_rows([dict(zip(("query", "passage", "Label"), row, strict=True)) for row in rows]) == [
        {"query": "q", "passage": "good", "negatives": ["bad"]},
        {"query": "r", "passage": "fine", "negatives": []},
    ]
    assert "Skipped 1 anchors that have no positive, such as 'lonely'" in caplog.text


def test_graded_labels_require_min_label(read_rows):
    rows = [{"a": "q", "b": text, "score": score} for text, score in (("near", 4.5), ("far", 1.0))]
    with pytest.raises(ValueError, match=r"runs from 1 to 4.5.*min_label"):
        read_rows(rows)
    assert read_rows(rows, min_label=4) == [{"a": "q", "b": "near", "negatives": ["far"]}]
    assert read_rows(rows, ignore_labels=True) == rows
    with pytest.raises(ValueError, match=r"the values \['contradiction'\].*positive_labels"):
        read_rows([{"a": "q", "b": "d", "label": "contradiction"}])


def test_flag_embedding_rows_round_trip(read_rows, caplog):
    row = {"query": "q", "pos": ["a", "b"], "neg": ["x"], "pos_scores": [0.9, 0.8], "neg_scores": [0.1], "prompt": "P"}
    pairs = read_rows([row, {"query": "lonely", "pos": [], "neg": ["x"]}])
    assert [(pair["pos"], pair["pos_scores"], pair["neg"]) for pair in pairs] == [("a", 0.9, ["x"]), ("b", 0.8, ["x"])]
    assert "Skipped 1 anchors" in caplog.text
    assert to_layout(Dataset.from_list(pairs), "flagembedding").to_list() == [row]
    mined = Dataset.from_list([pair | {"negative_1": "y"} for pair in pairs])
    with pytest.raises(ValueError, match=r"output_scores.*or remove 'neg_scores'"):
        to_layout(mined, "flagembedding")
    assert to_layout(mined.remove_columns("neg_scores"), "flagembedding")[0]["neg"] == ["x", "y"]


def test_read_tevatron_rows(read_rows):
    first, second = {"docid": "1", "title": "T", "text": "a"}, {"docid": 2, "title": "", "text": "b"}
    row = {"query_id": "7", "query": "q", "positive_passages": [first], "negative_passages": [second, first]}
    assert read_rows([row]) == [
        {
            "query": "q",
            "positive_passages": "T a",
            "query_id": "7",
            "negative_passages": ["b", "T a"],
            "positive_passages_ids": "1",
            "negative_passages_ids": ["2", "1"],
        }
    ]


def test_read_llama_index_json(write_file):
    document = {"queries": {"q": "why"}, "corpus": {"1": "a", "2": "b", "3": "c"}, "relevant_docs": {"q": ["3", "1"]}}
    path = write_file("a.json", json.dumps(document | {"mode": "text"}))
    data = read_pairs(path)
    assert (data.pairs["anchor"][:], data.pairs["positive"][:]) == (["why", "why"], ["c", "a"])
    assert data.corpus["text"][:] == read_corpus(path)["text"][:] == ["a", "b", "c"]


def test_read_beir_directory(write_file, tmp_path):
    corpus = [{"_id": "007", "title": "T", "text": "a", "metadata": {}}, {"_id": 7, "title": "", "text": "b"}]
    write_file("corpus.jsonl", to_jsonl(corpus))
    write_file("queries.jsonl", to_jsonl([{"_id": "NA", "text": "why"}]))
    header = "query-id\tcorpus-id\tscore\n"
    write_file("qrels/train.tsv", header + "NA\t007\t1\nNA\t7\t0\n")
    dev = write_file("qrels/dev.tsv", header + "NA\t7\t2\n")
    write_file("qrels/test.tsv", header + "NA\t8\t1\n")
    data = read_pairs(tmp_path)
    assert data.pairs.to_list() == [{"anchor": "why", "positive": "T a", "query_id": "NA", "doc_id": "007"}]
    assert data.corpus["text"][:] == read_corpus(tmp_path)["text"][:] == ["T a", "b"]
    assert read_pairs(tmp_path, split="dev").pairs["positive"][:] == read_pairs(dev).pairs["positive"][:] == ["b"]
    with pytest.raises(ValueError, match=r"'doc_id'\] seem to hold ids, for which no texts were found"):
        read_pairs(tmp_path, split="test")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "NA\n\none, two; three\n"),
        ("a.json", '["NA", "one, two; three"]'),
        ("a.csv", 'Text\nNA\n"one, two; three"\n'),
        ("a.csv", 'ID;Body\n1;NA\n2;"one, two; three"\n'),
        ("a.jsonl", to_jsonl([{"id": 1, "passage": "NA", "lang": "en"}, {"id": 2, "passage": "one, two; three"}])),
    ],
)
def test_read_corpus_formats(write_file, name, content):
    assert read_corpus(write_file(name, content))["text"][:] == ["NA", "one, two; three"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "anchor,positive\n", "no rows"),
        ("a.csv", "anchor,positive\na,b\nc,d,e\n", "Line 3 has 3 cells"),
        ("a.csv", 'anchor,positive\n"a,b\nc,d\n', "line 2 cannot be read"),
        ("a.csv", "anchor,positive\na,b\nc,\n", "Row 1 .* has no 'positive'"),
        ("a.csv", "anchor,Anchor\na,b\n", "2 columns named 'anchor'"),
        ("a.tsv", "how do I pay?\tUse a card.\nwhy\tbecause\n", "may be data"),
        ("a.csv", "anchor,positive\né,b\n".encode("cp1252"), "Save the file as UTF-8"),
        ("a.csv", "anchor,positive\na,b\n".encode("utf-16-le"), "Save the file as UTF-8"),
        ("a.jsonl", to_jsonl(ROWS) + '{"anchor": "cut', "Line 4 is not JSON"),
        ("a.jsonl", "12\n", "Value 1 is 12, not an object"),
        ("a.jsonl", '{"query": "q", "docs": ["a", "b"], "labels": [1]}', "2 texts in 'docs' but 1 values"),
        ("a.json", '{"anchor": ["a"], "positive": []}', "equally long"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.xlsx", "", "Save it as CSV"),
    ],
)
def test_malformed_file_error_names_path_and_cause(write_file, name, content, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read_pairs(write_file(name, content))


def test_read_pairs_uses_encoding_option(write_file):
    assert read_pairs(write_file("a.csv", to_csv(ROWS).encode("utf-16")), encoding="utf-16").pairs.to_list() == ROWS


def test_size_limits_are_enforced(write_file, monkeypatch):
    long, field_size_limit = {"anchor": "a", "positive": "b" * 200_000}, csv.field_size_limit()
    assert read_pairs(write_file("a.csv", to_csv([long]))).pairs[0] == long
    with pytest.raises(ValueError, match="may have 10,000,000 characters"):
        read_pairs(write_file("a.csv", "anchor,positive\na," + "b" * (delimited.MAX_TEXT_CHARACTERS + 1)))
    assert csv.field_size_limit() == field_size_limit < 200_000
    monkeypatch.setattr(tables, "MAX_LINE_CHARACTERS", 1000)
    monkeypatch.setattr(tables, "MAX_JSON_CHARACTERS", 1000)
    for name, message in (("a.jsonl", "Line 1 is over the limit of 1,000"), ("a.json", "may have 1,000 characters")):
        with pytest.raises(ValueError, match=message):
            read_pairs(write_file(name, to_jsonl([long])))


MINED = Dataset.from_dict(
    {"id": [1, 2], "q": ["q", "q"], "d": ["a", "b"], "negative_1": ["x", "x"], "negative_2": ["y", None]}
)
SCORED = MINED.select([0]).add_column("scores", [[0.9, 0.5, 0.25]])


@pytest.mark.parametrize(
    ("layout", "expected", "scored"),
    [
        (
            "n-tuple",
            {"q": ["q", "q"], "d": ["a", "b"], "negative_1": ["x", "x"], "negative_2": ["y", "x"]},
            {"scores": [[0.9, 0.5, 0.25]]},
        ),
        (
            "triplet",
            {"q": ["q"] * 3, "d": ["a", "a", "b"], "negative": ["x", "y", "x"]},
            {"scores": [[0.9, 0.5], [0.9, 0.25]]},
        ),
        (
            "labeled-pair",
            {"q": ["q"] * 4, "d": ["a", "b", "x", "y"], "label": [1, 1, 0, 0]},
            {"score": [0.9, 0.5, 0.25]},
        ),
        (
            "labeled-list",
            {"q": ["q", "q"], "d": [["a", "x", "y"], ["b", "x"]], "labels": [[1, 0, 0], [1, 0]]},
            {"scores": [[0.9, 0.5, 0.25]]},
        ),
        (
            "flagembedding",
            {"query": ["q"], "pos": [["a", "b"]], "neg": [["x", "y"]]},
            {"pos_scores": [[0.9]], "neg_scores": [[0.5, 0.25]]},
        ),
    ],
)
def test_to_layout_builds_expected_rows(layout, expected, scored):
    rows = to_layout(MINED, layout)
    assert rows.to_dict() == expected
    with_scores = to_layout(SCORED, layout).to_dict()
    assert {name: cells for name, cells in with_scores.items() if name not in expected} == scored
    pairs = read_pairs(rows).pairs
    assert set(pairs[pairs.column_names[1]]) == {"a", "b"}


def test_scored_negatives_are_not_read_as_positives():
    for layout in ("labeled-pair", "labeled-list"):
        with pytest.raises(ValueError, match="min_label"):
            read_pairs(to_layout(SCORED, layout))
    assert read_pairs(SCORED).pairs.to_list() == SCORED.to_list()


def test_failed_write_preserves_existing_file(write_file, monkeypatch):
    def raise_disk_full(dataset):
        yield dataset[0]
        raise OSError("No space left on device")

    path = write_file("out.jsonl", "old")
    monkeypatch.setattr(writers, "iter_rows", raise_disk_full)
    with pytest.raises(OSError, match=r"Cannot write .*out\.jsonl: No space"):
        write_mined(MINED, path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("out.csv", "columns", "a spreadsheet would run"),
        ("taken", "columns", "not an empty directory"),
        ("taken/file/out.jsonl", "columns", "not a writable directory"),
        ("out.jsonl", "triplets", "Did you mean 'triplet'"),
    ],
)
def test_write_mined_rejects_invalid_output(write_file, tmp_path, name, layout, message):
    write_file("taken/file", "")
    with pytest.raises((ValueError, OSError), match=message):
        write_mined(MINED, tmp_path / name, layout)


@pytest.mark.parametrize(
    "content",
    ["red shoes\trunning shoe\nblue hat\twool cap\n", "你好\t世界\n再见\t朋友\n"],
)
def test_ambiguous_first_row_requires_header_option(write_file, content):
    with pytest.raises(ValueError, match=r"Line 1 .* may be data.*header=False"):
        read_pairs(write_file("a.tsv", content))
    assert len(read_pairs(write_file("a.tsv", content), header=False).pairs) == 2
    assert len(read_pairs(write_file("a.tsv", content), header=True).pairs) == 1


def test_first_row_of_ids_is_data(write_file):
    with pytest.raises(ValueError, match=r"(?s)seem to hold ids.*column_1: '100', '101'"):
        read_pairs(write_file("a.tsv", "100\t200\t300\n101\t201\t301\n"))


def test_header_option_applies_only_to_ambiguous_tables(write_file):
    corpus = write_file("corpus.tsv", "pay\tUse a card.\nopen\tAt nine.\n")
    pairs = write_file("pairs.csv", "query,doc_id\nhow do I pay?,pay\n")
    assert read_pairs(pairs, corpus=corpus, header=False).pairs["positive"][:] == ["Use a card."]


def test_header_is_detected_above_longer_texts(write_file):
    data = read_pairs(write_file("a.csv", "Frage,Antwort\nWie zahle ich,Mit der Karte\nWo ist es,Im Laden\n"))
    assert (data.column_roles.names, len(data.pairs)) == (["frage", "antwort"], 2)


def test_unbalanced_tsv_quotes_do_not_merge_rows(write_file):
    rows = [['"Best monitor', "a"], ["b", "c"], ["d", "e"], ["f", 'a screen of 27"'], ['"g', 'h"']]
    path = write_file("a.tsv", "\n".join(map("\t".join, [["anchor", "positive"], *rows])))
    assert [list(row.values()) for row in read_pairs(path).pairs] == rows
    tabbed = [{"anchor": "a\tb", "positive": "c"}]
    assert read_pairs(write_file("b.tsv", to_csv(tabbed, "\t"))).pairs.to_list() == tabbed


def test_ids_are_joined_to_the_corpus(write_file, read_rows):
    corpus = write_file("corpus.jsonl", to_jsonl([{"docid": "doc-1", "text": "a"}, {"docid": "doc-2", "text": "b"}]))
    listed = {"query_text": "q", "positive_document_ids": ["doc-1"], "negative_document_ids": ["doc-2"], "answer": "x"}
    for row in (listed, {"query": "q", "positive": "doc-1", "negative": "doc-2"}):
        with pytest.raises(ValueError, match="corpus"):
            read_rows([row])
        joined = read_pairs(write_file("ids.jsonl", to_jsonl([row])), corpus=corpus)
        assert [list(row.values()) for row in to_layout(joined.pairs, "triplet")] == [["q", "a", "b"]]
    with pytest.raises(ValueError, match="1 of 1 ids in 'negative_document_ids', such as 'doc-3', have no text"):
        read_rows([listed | {"negative_document_ids": ["doc-3"]}], corpus=corpus)


def make_messages(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": make_messages("why"),
            "positive_messages": [make_messages("so")],
            "negative_messages": [make_messages("not")],
        },
        {"query": ["Find the reason", "why"], "pos": [["Represent this", "so"]], "neg": [["Represent this", "not"]]},
        {"query": ["Find the reason", "why"], "pos": ["so"], "neg": ["not"]},
        {"set": {"query": "why", "pos": ["so"], "neg": ["not"]}},
        {"query": "why", "answers": ["the gold answer"], "pos": ["so"], "neg": ["not"]},
    ],
)
def test_read_nested_rows(write_file, row):
    triplets = to_layout(read_pairs(write_file("a.jsonl", to_jsonl([row]))).pairs, "triplet")
    assert [list(row.values()) for row in triplets] == [["why", "so", "not"]]


def test_read_squad_skips_unanswerable_questions(write_file):
    questions = [{"question": "why", "answers": [{"text": "so"}]}, {"question": "who", "is_impossible": True}]
    document = {"version": "2", "data": [{"title": "T", "paragraphs": [{"context": "It is so.", "qas": questions}]}]}
    pairs = read_pairs(write_file("a.json", json.dumps(document))).pairs
    assert pairs.remove_columns("answers").to_list() == [{"question": "why", "context": "It is so.", "title": "T"}]
    flat_rows = [
        {"question": q, "context": "It is so.", "answers": {"text": a}} for q, a in (("why", ["so"]), ("who", []))
    ]
    assert read_pairs(Dataset.from_list(flat_rows)).pairs["question"][:] == ["why"]


def test_workbook_path_is_not_a_hub_id(write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("data/pairs.xlsx", "")
    with pytest.raises(ValueError, match="Save it as CSV"):
        read_pairs("data/pairs.xlsx")
    with pytest.raises(FileNotFoundError, match="no file or directory"):
        read_pairs("data/other.xlsx")


def test_directory_is_read_completely_or_rejected(write_file, tmp_path):
    for number in range(10):
        write_file(f"docs/{number}.md", f"# Page {number}\n\nIts text")
        write_file(f"docs/more/{number}.txt", f"Note {number}")
    texts = read_corpus(tmp_path / "docs")["text"][:]
    assert (len(set(texts)), texts[0], texts[-1]) == (20, "# Page 0\n\nIts text", "Note 9")
    write_file("docs/manual.pdf", "")
    with pytest.raises(ValueError, match="not all would be read"):
        read_corpus(tmp_path / "docs")


def test_missing_negative_becomes_empty_string(write_file):
    pairs = read_pairs(write_file("a.csv", "anchor,positive,negative\na,b,\nc,d,e\n")).pairs
    assert (
        pairs["negative"][:]
        == to_layout(pairs, "triplet")["negative"][:]
        == to_layout(pairs)["negative_1"][:]
        == ["", "e"]
    )


@pytest.mark.parametrize("output", [".", "../link"])
def test_empty_output_directory_is_filled_in_place(tmp_path, monkeypatch, output):
    (directory := tmp_path / "empty").mkdir()
    (directory / ".draft-of-a-killed-run").mkdir()
    (tmp_path / "link").symlink_to(directory)
    monkeypatch.chdir(directory)
    write_mined(MINED, output)
    assert (tmp_path / "link").is_symlink()
    assert Dataset.load_from_disk(".").to_list() == MINED.to_list()


@pytest.mark.parametrize("target_exists", [True, False])
def test_symlinked_output_file_is_written_through(tmp_path, write_file, target_exists):
    target = write_file("store/rows", "old") if target_exists else tmp_path / "store" / "rows"
    (link := tmp_path / "out.jsonl").symlink_to(target)
    write_mined(MINED, link)
    assert link.is_symlink()
    assert list(map(json.loads, target.read_text().splitlines())) == MINED.to_list()


def test_output_that_is_not_a_regular_file_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "loop.jsonl").symlink_to("loop.jsonl")
    for name in ("pipe.jsonl", "loop.jsonl"):
        with pytest.raises(OSError, match=f"{name} is a device, a pipe or a symlink loop"):
            write_mined(MINED, tmp_path / name)
