"""Known pairs, written in many shapes, are read correctly or rejected with advice that reads them correctly."""

import ast
import csv
import json
import random
import re
import shlex
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset

from st_hardneg import HardNegativeMiner, read_corpus, read_pairs
from st_hardneg.corpus.columns import to_list
from st_hardneg.corpus.names import GRADE_COLUMN

WORDS = ["tide", "harbor", "ferry", "l'île", "buoy", '5" rope', "fog, rain", "north; south", "gull", "Überfahrt"]
ID_FORMATS = ["{}", "doc{}", "D-{:05}", "notes/page_{}.md"]
QUERY_NAMES = ["query", "Question", "user_input", "search_query", "frage"]
SEED_COUNT = 6
ADVICE = re.compile(r"((?:\w+=(?:'[^']*'|\[[^\]]*\]|[\w.]+)(?:, )?)+) \((--[^)]*)\)")


class Example(NamedTuple):
    query_id: str
    query: str
    positives: dict[str, str]  # id to text
    negatives: dict[str, str]

    def iter_labeled(self):
        yield from ((key, text, 0) for key, text in self.negatives.items())
        yield from ((key, text, 1) for key, text in self.positives.items())


def make_examples(rng):
    id_format, ids = rng.choice(ID_FORMATS), iter(range(20, 1000))

    def make_documents():
        keys = [next(ids) for _ in range(rng.randint(1, 3))]
        return {id_format.format(key): f"The {' '.join(rng.sample(WORDS, 6))} at pier {key}." for key in keys}

    query_ids = [rng.choice(["{}", "q{}"]).format(index) for index in range(20, 20 + rng.randint(3, 6))]
    return [
        Example(key, f"Where is {rng.choice(WORDS)} {key}?", make_documents(), make_documents()) for key in query_ids
    ]


def write_rows(path, rows, has_header=True):
    """Write dicts in the format of the suffix. Delimited files print lists and objects as Python does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values = rows if has_header else [list(row.values()) for row in rows]
    if path.suffix == ".parquet":
        Dataset.from_list(rows).to_parquet(path)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text(json.dumps(values) if path.suffix == ".json" else "\n".join(map(json.dumps, values)))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([*([rows[0]] if has_header else []), *(row.values() for row in rows)])
    return path


def make_rag_rows(example, rng):
    column = rng.choice(["contexts", "reference_contexts", "gold_passages", "chunks"])
    row = {"reference_answer": "Over there.", "answer": "There.", "author": {"kind": "model", "version": 3}}
    return [{rng.choice(QUERY_NAMES[:4]): example.query, **row, column: list(example.positives.values())}]


def make_labeled_rows(example, rng):
    query, document = rng.choice(QUERY_NAMES), rng.choice(["passage", "product_title", "snippet"])
    query = "query" if document == "product_title" else query
    label = rng.choice(["label", "clicks", "stars", "ok", "rating"])
    no, yes = rng.choice([(0, 1), (False, True), (0, 3), (0, 250), (1, 5), (0.1, 0.9), ("no", "yes")])
    return [{query: example.query, document: text, label: (no, yes)[flag]} for _, text, flag in example.iter_labeled()]


def make_object_rows(example, rng):
    column, field = rng.choice(["hits", "ctxs", "passages"]), rng.choice(["text", "content", "passage_text"])
    label = rng.choice(["label", "has_answer", "is_selected", "grade"])
    objects = [{"id": key, field: text, label: flag} for key, text, flag in example.iter_labeled()]
    if rng.random() < 0.5:
        objects = {name: [item[name] for item in objects] for name in objects[0]}
    return [{"query": example.query, "query_type": "some place", column: objects}]


def make_parallel_rows(example, rng):
    _, texts, flags = map(list, zip(*example.iter_labeled(), strict=True))
    return [{"question": example.query, "documents": texts, rng.choice(["labels", "marks"]): flags}]


def make_wrapped_rows(example, rng):
    return [
        {"inputs": {"question": example.query}, "outputs": {"context": text}, "metadata": {"relevant": flag}}
        for _, text, flag in example.iter_labeled()
    ]


def make_dpr_rows(example, rng):
    def make_contexts(documents):
        items = enumerate(documents.items())
        return [
            {"text": text, "score": 9.5, "title_score": i % 2, "url": "a b", "passage_id": k} for i, (k, text) in items
        ]

    contexts = {
        "positive_ctxs": make_contexts(example.positives),
        "hard_negative_ctxs": make_contexts(example.negatives),
    }
    return [{"question": example.query, "answers": ["There"], **contexts}]


def make_triple_rows(example, rng):
    pairs = [(positive, negative) for positive in example.positives.values() for negative in example.negatives.values()]
    return [{"query": example.query, "positive": positive, "negative": negative} for positive, negative in pairs]


def make_id_list_rows(example, rng):
    positive, negative = rng.choice([("pos", "neg"), ("pos_doc", "neg_doc"), ("relevant_ids", "negative_ids")])
    return [
        {"query": example.query, "answer": "There.", positive: [*example.positives], negative: [*example.negatives]}
    ]


def make_grade_map_rows(example, rng):
    column, grade = rng.choice(["relevant_docs", "qrels"]), rng.choice([1, 3])
    return [{"query": example.query, column: {key: flag * grade for key, _, flag in example.iter_labeled()}}]


def make_input_example_rows(example, rng):
    return [{"texts": [example.query, text], "label": flag} for _, text, flag in example.iter_labeled()]


def make_judged_id_rows(example, rng):
    query, value = rng.choice([("query", example.query), ("qid", example.query_id)])
    return [{query: value, "docid": key, "grade": 2 * flag} for key, _, flag in example.iter_labeled()]


def make_id_triple_rows(example, rng):
    return [{"qid": example.query_id, "pos_id": p, "neg_id": n} for p in example.positives for n in example.negatives]


SHAPES = [make_rag_rows, make_labeled_rows, make_object_rows, make_parallel_rows, make_wrapped_rows, make_dpr_rows]
SHAPES += [make_input_example_rows]
HEADERLESS_SHAPES = [make_labeled_rows, make_triple_rows, make_judged_id_rows, make_id_triple_rows]
ID_SHAPES = [make_id_list_rows, make_grade_map_rows, make_judged_id_rows, make_id_triple_rows]


def write_texts(directory, examples, suffix, has_header):
    documents = [{"_id": key, "text": text} for example in examples for key, text, _ in example.iter_labeled()]
    queries = [{"_id": example.query_id, "text": example.query} for example in examples]
    tables = {"corpus": documents, "queries": queries}
    return {name: write_rows(directory / f"{name}{suffix}", rows, has_header) for name, rows in tables.items()}


def parse_advice(error, as_flags):
    """Return the options of the first advice in `error`, from its Python keywords or from its flags."""
    keywords, flags = ADVICE.search(str(error)).groups()
    if not as_flags:
        call = ast.parse(f"f({keywords})", mode="eval").body
        return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    options = {}
    for flag, *value in (shlex.split(part) for part in flags.removeprefix("--").split(" --")):
        name = flag.removeprefix("no-").replace("-", "_")
        options[name] = (value[0].split(",") if "," in value[0] else value[0]) if value else name == flag
    return options


def read_with_advice(source, as_flags=False, **options):
    for _ in range(3):
        try:
            return read_pairs(source, **options)
        except ValueError as error:
            assert ADVICE.search(str(error)), error
            assert "first values" in str(error) or "header=" in str(error), error
            options |= parse_advice(error, as_flags)
    return read_pairs(source, **options)


def get_pairs(data):
    return {(row[data.columns["anchor_column"]], row[data.columns["positive_column"]]) for row in data.pairs}


def get_negatives(data):
    anchor, _, *columns = data.column_roles.names
    return {(row[anchor], text) for row in data.pairs for name in columns for text in to_list(row[name])}


def get_expected(examples, field):
    return {(example.query, text) for example in examples for text in getattr(example, field).values()}


@pytest.mark.parametrize(
    ("shape", "has_header"),
    [*((shape, True) for shape in SHAPES + ID_SHAPES), *((shape, False) for shape in HEADERLESS_SHAPES)],
)
def test_known_pairs_are_read_from_any_shape(tmp_path, shape, has_header):
    for seed in range(SEED_COUNT):
        rng = random.Random(f"{shape.__name__} {seed}")
        examples = make_examples(rng)
        suffix = rng.choice([".csv", ".tsv", ".json", ".jsonl", *[".parquet"] * has_header])
        rows = [row for example in examples for row in shape(example, random.Random(seed))]
        path = write_rows(tmp_path / f"{seed}{suffix}", rows, has_header)
        options = {}
        if shape in ID_SHAPES:
            options = write_texts(tmp_path / str(seed), examples, *rng.choice([(".jsonl", True), (".tsv", False)]))
        data = read_with_advice(path, as_flags=seed % 2, **options)
        assert get_pairs(data) == get_expected(examples, "positives"), path
        assert get_negatives(data) == (set() if shape is make_rag_rows else get_expected(examples, "negatives")), path


EXAMPLES = make_examples(random.Random(1))
POSITIVES = get_expected(EXAMPLES, "positives")
FLAT_ROWS = [{"query": query, "positive": text} for query, text in sorted(POSITIVES)]


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
def test_read_pandas_json(tmp_path, orient):
    pd.DataFrame(FLAT_ROWS, index=range(5, 5 + len(FLAT_ROWS))).to_json(tmp_path / "frame.json", orient=orient)
    assert get_pairs(read_pairs(tmp_path / "frame.json")) == POSITIVES


def test_read_numpy_printed_lists(tmp_path):
    rows = [row for example in EXAMPLES for row in make_parallel_rows(example, random.Random(1))]
    Dataset.from_list(rows).to_pandas().to_csv(tmp_path / "lists.csv")
    assert get_pairs(read_pairs(tmp_path / "lists.csv")) == POSITIVES
    rows = [{"query": row["question"], "passages": {"text": row["documents"], "label": row["labels"]}} for row in rows]
    Dataset.from_list(rows).to_pandas().to_csv(tmp_path / "objects.csv")
    assert get_pairs(read_pairs(tmp_path / "objects.csv")) == POSITIVES


@pytest.mark.parametrize("cell", [str(np.array(["a b"] * 2000)), "['a b', 'c d..]"])
def test_truncated_printed_list_is_rejected(tmp_path, cell):
    with pytest.raises(ValueError, match="'contexts' has the truncated list"):
        read_pairs(write_rows(tmp_path / "cut.csv", [{"query": "why", "contexts": cell}]))


@pytest.mark.parametrize("text", ["[1] Smith, see also [2]", '{"name": "ferry times", "type": "tool"}', "[draft] x"])
def test_bracketed_text_is_preserved(text):
    rows = [{"query": "why", "positive": text}]
    assert get_pairs(read_pairs(Dataset.from_list(rows))) == {("why", text)}


def test_questions_nested_under_a_chunk_are_unnested():
    questions = ["Is it far?", "Is it open?"]
    for row in ({"questions": questions}, {"qa_pairs": [{"question": text, "answer": "Yes"} for text in questions]}):
        data = read_pairs(Dataset.from_list([{"chunk": "It is near, and open."} | row]))
        assert get_pairs(data) == {(question, "It is near, and open.") for question in questions}


@pytest.mark.parametrize(
    "row",
    [
        {"id": "c1", "text": "A long passage.", "source": "guide.md"},
        {"text": "A long passage.", "source": "The guide"},
        {"_id": "c1", "title": "Tides", "text": "A long passage."},
        {"section": "On tides", "content": "A long passage."},
        {"heading": "On tides", "paragraph": "A long passage."},
        {"doc_name": "The tide guide", "passage": "A long passage."},
        {"page_content": "A long passage.", "metadata": {"source": "guide.md", "heading": "On tides"}},
        {"inhalt": "A long passage.", "datei": "Tide tables.pdf"},
    ],
)
def test_corpus_is_never_read_as_pairs(tmp_path, row):
    path = write_rows(tmp_path / "chunks.jsonl", [row])
    with pytest.raises(ValueError, match=r"(?s)as corpus \(--corpus\).*first values.*A long passage"):
        read_pairs(path)
    assert read_corpus(path)["text"][0].endswith("A long passage.")


@pytest.mark.parametrize("names", ["text positive", "problem answer", "prompt response", "query product_title"])
def test_only_two_text_columns_are_the_pair(names):
    row = dict(zip(names.split(), ["A question that is much the longer text?", "A reply."], strict=True))
    assert read_pairs(Dataset.from_list([row])).column_roles.names == names.split()


def test_query_column_is_preferred_only_in_a_queries_table():
    table = Dataset.from_list([{"qid": "q1", "question": "Why so?", "reply": "It is a long story."}])
    rows = Dataset.from_list([{"qid": "q1", "passage": "A passage."}])
    assert get_pairs(read_pairs(rows, queries=table)) == {("Why so?", "A passage.")}
    with pytest.raises(ValueError, match="text_column='reply'"):
        read_corpus(table)


def test_document_directory_is_never_read_as_pairs(tmp_path):
    (tmp_path / "tides.md").write_text("# Tides\n\nTwice a day.")
    with pytest.raises(ValueError, match="If they are a corpus"):
        read_pairs(tmp_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why so?", "pos_doc": ["d1"]}, "'pos_doc' seems to hold ids.*--corpus"),
        ({"question": "Why so?", "gold": "Tide_tables"}, r"\['gold'\] seem to hold ids.*--corpus"),
        ({"query": "q1", "positive": "A passage."}, "'query' seems to hold ids.*--queries"),
        ({"query": "Why so?", "passages": ["One text.", "Another."], "gold_index": 1}, "no column labels them"),
        ({"query": "Why so?", "candidates": ["One text.", "Another text."]}, "no column labels them"),
        ({"question": "Why?", "answer": "So.", "support": "A passage that says so."}, "positive_column='support'"),
        ({"question": "Why?", "answer": "So.", "source": "A line that says so."}, "positive_column='source'"),
        ({"query": "Why so?", "title": "On tides", "snippet": "A longer passage."}, "positive_column='snippet'"),
        ({"query": "Why so?", "page_title": "On tides", "product_title": "A buoy"}, "set anchor_column and positive"),
        (
            {"title": "Tides", "abstract": "On the tides.", "journal": "Sea letters"},
            "If they are a corpus",
        ),
    ],
)
def test_ambiguous_rows_are_rejected(row, message):
    with pytest.raises(ValueError, match=message):
        read_pairs(Dataset.from_list([row]))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ({"judgment": ["Exact", "Partial", "Unrelated"]}, {"positive_labels": ["Exact", "Partial"]}),
        ({"match": ["Exact", "Partial", "Irrelevant"]}, {"positive_labels": ["Exact", "Partial"]}),
        ({"is_negative": [False, False, True]}, {}),
        ({"impressions": [3, 9, 4], "clicks": [2, 7, 0]}, {}),
        ({"score": [31.5, 12.0, 40.2], "correct": [1, 1, 0]}, {}),
        ({"rank": [1, 1, 2]}, {}),
        ({"label": [2, 1, None]}, {}),
    ],
)
def test_label_advice_selects_the_positives(labels, options):
    table = Dataset.from_dict(
        {"query": ["why"] * 3, "passage": ["first", "second", "third"], "page": [0, 1, 1]} | labels
    )
    with pytest.raises(ValueError, match="may mark which rows are positives"):
        read_pairs(table)
    assert read_with_advice(table, **options).pairs["passage"][:] == ["first", "second"]


@pytest.mark.parametrize(
    ("corpus", "queries", "qrels", "separator"),
    [
        ("collection.tsv", "queries.train.tsv", "qrels.train.tsv", "\t"),
        ("docs.txt", "topics.txt", "qrels.txt", " "),
        ("corpus.tsv", "gen-queries.tsv", "gen-qrels/train.tsv", "\t"),
        ("corpus/part-00000.tsv", "queries.tsv", "marine.qrels", " "),
    ],
)
def test_read_collection_directory(tmp_path, corpus, queries, qrels, separator):
    paths = write_texts(tmp_path / "set", EXAMPLES, ".tsv", has_header=False)
    for name in (corpus, qrels):
        (tmp_path / "set" / name).parent.mkdir(exist_ok=True)
    paths["corpus"].rename(tmp_path / "set" / corpus)
    paths["queries"].rename(tmp_path / "set" / queries)
    write_rows(tmp_path / "set" / "queries.dev.tsv", [{"id": e.query_id, "text": "Not it?"} for e in EXAMPLES])
    lines = [(e.query_id, "0", key, str(flag)) for e in EXAMPLES for key, _, flag in e.iter_labeled()]
    (tmp_path / "set" / qrels).write_text("\n".join(map(separator.join, lines + lines[-1:])))
    for source in (tmp_path / "set", tmp_path / "set" / qrels):
        data = read_pairs(source)
        assert (get_pairs(data), len(data.pairs)) == (POSITIVES, len(POSITIVES))
        assert data.pairs.column_names == ["anchor", "positive", "query_id", "doc_id"]
    assert len(data.corpus) == len(read_corpus(tmp_path / "set")) == len(lines)


def test_few_dangling_ids_are_skipped_and_many_are_rejected(caplog):
    corpus = Dataset.from_list([{"id": f"d{index}", "text": f"Text {index}"} for index in range(40)])
    rows = Dataset.from_list([{"query": f"Query {index}", "doc_id": f"d{index}"} for index in range(50)])
    assert read_pairs(rows.select(range(42)), corpus=corpus).pairs["positive"][:] == corpus["text"][:]
    assert "Skipped 2 of 42 ids in 'doc_id', such as 'd40'" in caplog.text
    with pytest.raises(ValueError, match=r"10 of 50 ids in 'doc_id'.*have no text"):
        read_pairs(rows, corpus=corpus)


@pytest.mark.parametrize(
    "ids", [{"pos_doc": [{"id": 70}]}, {"retrieval_gt": [[70]], "reply": "So it is."}, {"relevant_docs": {"70": 1}}]
)
def test_nested_ids_are_resolved(ids):
    corpus = Dataset.from_list([{"id": 70, "text": "A passage."}])
    assert get_pairs(read_pairs(Dataset.from_list([{"query": "why"} | ids]), corpus=corpus)) == {("why", "A passage.")}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_keys_of_grade_maps_never_become_columns(tmp_path, suffix):
    corpus = Dataset.from_list([{"id": f"d{index}", "text": f"Text {index}"} for index in range(100)])
    rows = [{"query": f"Query {index}", "relevant_docs": {f"d{index}": 1}} for index in range(100)]
    pairs = read_pairs(write_rows(tmp_path / f"maps{suffix}", rows), corpus=corpus).pairs
    assert pairs["positive"][:] == corpus["text"][:]
    assert list(pairs[0]["relevant_docs"]) == ["id", "relevance"]


def test_read_collection_of_json_mappings(tmp_path):
    mappings = {
        "corpus": {key: {"text": text} for example in EXAMPLES for key, text, _ in example.iter_labeled()},
        "queries": {example.query_id: example.query for example in EXAMPLES},
        "qrels": {example.query_id: {key: flag for key, _, flag in example.iter_labeled()} for example in EXAMPLES},
    }
    for name, mapping in mappings.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(mapping))
    assert get_pairs(read_pairs(tmp_path)) == POSITIVES


def test_group_column_is_not_resolved_as_ids():
    corpus = Dataset.from_list([{"doc_id": "d1", "file": "a.md", "text": text} for text in ("One part.", "Another.")])
    rows = Dataset.from_list([{"question": "why", "answer": "One part.", "doc_id": "d1", "file": "a.md"}])
    with pytest.raises(ValueError, match=r"two different texts.*positive_column"):
        read_pairs(rows, corpus=corpus)
    assert get_pairs(read_pairs(rows, corpus=corpus, metadata_columns=["doc_id"])) == {("why", "One part.")}


def test_label_list_of_another_length_is_rejected():
    rows = [{"query": "why", "passages": ["One.", "Two."], "picked": marks} for marks in ([1, 0], [0, 1], [1])]
    with pytest.raises(ValueError, match="Row 2 has 2 texts in 'passages' but 1 values in 'picked'"):
        read_pairs(Dataset.from_list(rows))


def test_labeled_rows_are_grouped_regardless_of_spacing(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "```csv\nquery,passage,label\nwhy ,so it is,1\nwhy,not,0\nwhy,so  it is,0\n```"
    )
    assert read_pairs(path).pairs.to_list() == [{"query": "why ", "passage": "so it is", "negatives": ["not"]}]


def test_unequal_grades_are_kept_as_metadata():
    table = Dataset.from_dict(
        {"query": ["why"] * 4, "passage": ["best", "good", "bad", "worst"], "score": [3, 1, 0, 0]}
    )
    data = read_pairs(table, min_label=1)
    assert data.pairs[GRADE_COLUMN][:] == [3, 1]
    assert data.columns == {"anchor_column": "query", "positive_column": "passage"}
    assert GRADE_COLUMN not in read_pairs(table, min_label=2).pairs.column_names
    for pairs in (data.pairs, read_pairs(table, min_label=0).pairs.select([1, 2])):  # the latter's grades are 1 and 0
        assert read_pairs(pairs).pairs.to_list() == pairs.to_list()
        assert GRADE_COLUMN not in HardNegativeMiner("bm25", pairs, ["other text"], num_negatives=1).columns


@pytest.mark.parametrize("is_listed", [False, True])
def test_table_size_is_linear_in_a_querys_documents(is_listed):
    def read_table(count):
        texts = [f"The text number {index:05}" for index in range(2 * count)]
        rows = {"query": ["why"] * len(texts), "passage": texts, "label": [1] * count + [0] * count}
        rows = {"query": ["why"], "pos": [texts[:count]], "neg": [texts[count:]]} if is_listed else rows
        data = read_pairs(Dataset.from_dict(rows))
        assert get_negatives(data) == {("why", text) for text in texts[count:]}
        return data.pairs

    assert read_table(1200).data.nbytes <= 10.1 * read_table(120).data.nbytes


def test_classes_that_vary_within_a_query_are_not_ignored():
    rows = {"query": ["why", "why", "how", "how"], "passage": ["first", "second", "third", "fourth"]}
    table = Dataset.from_dict(rows | {"feedback": ["up", "down"] * 2})
    with pytest.raises(ValueError, match="'feedback' has the values"):
        read_pairs(table)
    assert read_with_advice(table, positive_labels=["up"]).pairs["passage"][:] == ["first", "third"]
    assert len(read_pairs(Dataset.from_dict(rows | {"team": ["red", "red", "blue", "blue"]})).pairs) == 4
