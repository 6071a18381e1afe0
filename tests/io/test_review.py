import csv
import io
import json

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from support.audits import make_topic_dataset, run_audit
from support.training import make_trainer, record_batches

from st_hardneg import (
    ANCERefreshCallback,
    HardNegativeDataCollator,
    HardNegativeEvaluator,
    HardNegativeMiner,
    read_review,
)
from st_hardneg.io.review import Review
from st_hardneg.io.review_sheet import ReviewPair, is_sheet, write_sheet

SUSPECTS = [ReviewPair(f"query {n}", f'Größe, 文 {n}; "quoted"\r\nline', ("the positive",)) for n in range(3)]


def read_cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def make_marked_rows(path, suspects, marks):
    write_sheet(suspects, path)
    header, *rows = read_cells(path)
    return [header, *([row[0], mark, *row[2:]] for row, mark in zip(rows, marks, strict=True))]


def save_csv(path, rows, delimiter=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding, "replace"))
    return path


@pytest.fixture
def sheet_path(tmp_path):
    return tmp_path / "review.csv"


def test_review_converts_audit_suspects_to_labels(sheet_path):
    model, pairs, corpus, full = make_topic_dataset(20, 20, 10)
    assert run_audit(model, pairs, corpus).export_review(sheet_path) == 200
    truth = set(zip(full["anchor"], full["positive"], strict=True))
    header, *rows = read_cells(sheet_path)
    answers = {(row[2], row[3]) for row in rows} & truth
    review = read_review(save_csv(sheet_path, [header, *([r[0], (r[2], r[3]) in truth, *r[2:]] for r in rows)]))
    applied = review.apply(pairs)
    assert len(answers) > 100
    assert {(row["anchor"], row["positive"]) for row in applied.to_list()[len(pairs) :]} == answers
    assert review.apply(applied).to_list() == applied.to_list()
    before = pairs.filter(lambda row: row["anchor"] in set(review.verified["anchor"]))
    assert len(review.verified) == len(before) + len(answers)
    scores = [HardNegativeEvaluator(dataset, corpus)(model)["top1"] for dataset in (before, review.verified)]
    queries = list(set(before["anchor"]))
    top_indices = model.similarity(model.encode(queries), model.encode(corpus)).argmax(1).tolist()
    top_pairs = {(query, corpus[index]) for query, index in zip(queries, top_indices, strict=True)}
    assert top_pairs & answers
    assert scores[1] == pytest.approx(scores[0] + len(top_pairs & answers) / len(queries))


def test_sheet_escapes_formulas_numbers_and_dates(sheet_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1+1", " \r\n=1+1", "＝1+1", "007", "1/2", "1e5", '"=1']
    write_sheet([ReviewPair(text, text, (text,)) for text in [*texts, "a;=1+1", "plain - text"]], sheet_path)
    *escaped, split, unchanged = read_cells(sheet_path)[1:]
    assert [row[2:5] for row in escaped] == [["'" + text.strip()] * 3 for text in texts]
    assert (split[2], unchanged[2]) == ("a;'=1+1", "plain - text")


@given(st.lists(st.text(st.characters()), min_size=3, max_size=3))
def test_sheet_round_trips_any_text(tmp_path_factory, texts):
    sheet_path, suspect = tmp_path_factory.mktemp("review") / "review.csv", ReviewPair(*texts[:2], (texts[2],))
    assert read_review(save_csv(sheet_path, make_marked_rows(sheet_path, [suspect], ["yes"]))).marks == {suspect: True}


def test_long_text_respects_cell_size_limit(sheet_path):
    suspects = [ReviewPair("long", np.random.default_rng(0).bytes(40_000).hex(), ("p",)), SUSPECTS[0]]
    rows = make_marked_rows(sheet_path, suspects, "yn")
    assert max(len(cell) for row in rows for cell in row) < 32_767
    assert list(read_review(save_csv(sheet_path, rows)).marks) == suspects


@pytest.mark.parametrize(
    ("delimiter", "encoding", "marks"),
    [
        (";", "utf-8-sig", ["Yes", "NO", ""]),
        (",", "cp1252", [" Y ", "n", "?"]),
        ("\t", "utf-16", ["TRUE", "FALSE", " "]),
        (",", "utf-8", ["1", "0", "unsure"]),
    ],
)
def test_read_review_accepts_spreadsheet_exports(sheet_path, delimiter, encoding, marks):
    header, *rows = make_marked_rows(sheet_path, SUSPECTS, marks)
    blank = [""] * len(header)
    header = [name.replace("_", " ").title() for name in header]
    rows = [["My review", *blank[1:]], blank, [*header, "Notes"], rows[2], blank, [*rows[1], "hm"], rows[0], []]
    assert is_sheet(save_csv(sheet_path, rows, delimiter, encoding))
    assert read_review(sheet_path) == Review({SUSPECTS[0]: True, SUSPECTS[1]: False}, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: [rows[0], ["2", "maybe", *rows[2][2:]]], r"Row 2 \('query 1'\) has the unclear mark 'maybe'"),
        (lambda rows: [rows[0], [*rows[1][:-1], rows[1][-1][:-8]]], "Row 1 .* damaged key"),
        (lambda rows: [row[:-1] for row in rows], "no column 'key'"),
        (lambda rows: [*rows, ["9", "no", *rows[1][2:]]], "Row 9 .* opposite mark"),
        (lambda rows: [rows[0], rows[3]], "No row is marked"),
        (lambda rows: [["PK\x03\x04"]], "save the sheet as CSV"),
    ],
)
def test_malformed_sheet_error_names_cause(sheet_path, change, message):
    with pytest.raises(ValueError, match=message):
        read_review(save_csv(sheet_path, change(make_marked_rows(sheet_path, SUSPECTS, ["yes", "no", ""]))))


@pytest.mark.parametrize("name", ["labels.jsonl", "labels.csv"])
def test_pairs_that_mention_the_sheets_columns_are_not_a_sheet(tmp_path, name):
    path, row = tmp_path / name, {"query": "what is answer, key", "positive": "The,is_answer,key,column."}
    path.write_text(json.dumps(row)) if name.endswith("jsonl") else save_csv(path, [row, row.values()])
    assert not is_sheet(path)


def test_apply_updates_positives_and_negatives():
    rows = {"anchor": ["q  1", "q 2"], "positive": ["p", "r"], "negative": ["a", "a"], "doc_id": [1, 2]}
    pairs = Dataset.from_dict(rows | {"more_negatives": [["a", "b"], ["c"]]})
    review = Review({ReviewPair("q 1", "a", ("p",)): True, ReviewPair("q 1", "c", ("p",)): False})
    changed = {"anchor": "q  1", "negative": "b", "more_negatives": ["b"], "reviewed_negatives": ["c"]}
    assert review.apply(pairs).to_list() == [
        changed | {"positive": "p", "doc_id": 1},
        pairs[1] | {"reviewed_negatives": []},
        changed | {"positive": "a", "doc_id": None},
    ]
    with pytest.raises(ValueError, match="None of the reviewed queries"):
        review.apply(pairs.select([1]))
    with pytest.raises(ValueError, match="'scores' would not fit"):
        review.apply(pairs.add_column("scores", [1.0, 2.0]))


def test_apply_clears_suspects_and_excludes_answers_from_mining():
    model, pairs, corpus, _ = make_topic_dataset(20, 20, 10)
    cleared, answer = (suspect for suspect, _ in run_audit(model, pairs, corpus).suspects[:2])
    applied = Review({cleared: False, answer: True}).apply(pairs)
    assert not {cleared[:2], answer[:2]} & {s[:2] for s, _ in run_audit(model, applied, corpus).suspects}
    miner = HardNegativeMiner(model, applied, corpus, rank_window=(0, 30), num_negatives=30, show_progress_bar=False)
    row = next(row for row in applied.map(miner, batched=True) if row["anchor"] == answer.query)
    assert answer.document not in [row[name] for name in miner.negative_columns]


@pytest.mark.parametrize("component", ["callback", "collator"])
def test_applied_review_is_trainable(model, pairs, corpus, tmp_path, component):
    query, positive = pairs[0].values()
    marks = {ReviewPair(query, "a cleared text", (positive,)): False, ReviewPair(query, corpus[-1], (positive,)): True}
    applied = Review(marks).apply(pairs.select(range(6)))
    arguments = {"callback": {"callbacks": [ANCERefreshCallback(corpus, num_negatives=1)]}}
    arguments["collator"] = {"collator": HardNegativeDataCollator(model, applied)}
    trainer = make_trainer(model, applied, tmp_path, **arguments[component])
    batches = record_batches(trainer)
    trainer.train()
    rows = [row for row in batches[0] if row[0] == query.lower()]
    assert len(rows) == 2 and all("a cleared text" in row[2:] for row in rows)
