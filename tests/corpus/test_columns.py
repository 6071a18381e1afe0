"""One rule for columns and labels, in the reader, the miner, the collator and the callback."""

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from support.training import collect_features, make_random_model, make_trainer

from st_hardneg import (
    ANCERefreshCallback,
    HardNegativeDataCollator,
    HardNegativeEvaluator,
    HardNegativeMiner,
    read_pairs,
)
from st_hardneg.corpus.columns import ColumnRule


def make_table(names, **more):
    return Dataset.from_dict({name: [f"some {name} text {n}" for n in range(8)] for name in names.split()} | more)


def make_model(data):
    return make_random_model(sorted({cell for row in data for cell in row.values() if isinstance(cell, str)}))


def train_with_callback(data, output_directory, **options):
    model = make_model(data)
    make_trainer(model, data, output_directory, callbacks=[ANCERefreshCallback(**options)], max_steps=1).train()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("question answer answer_html", "question answer"),
        ("question context answer", "question context"),
        ("question answers positive_ctxs hard_negative_ctxs", "question positive_ctxs hard_negative_ctxs"),
        ("positive anchor", "anchor positive"),
        ("id answer question", "question answer"),
        ("customer question answer", "question answer"),
        ("id question answer source", "question answer"),
        ("question answer contexts", "question contexts"),
        ("title query passage doc_id", "query passage"),
        ("premise entailment contradiction", "premise entailment contradiction"),
        ("language sentence1 sentence2", "sentence1 sentence2"),
        ("query paid hard_neg neg_ids", "query paid hard_neg"),
        ("Query Positive Negative_Title", "Query Positive Negative_Title"),
    ],
)
def test_reader_and_miner_select_and_log_same_columns(names, expected, caplog):
    data, expected = make_table(names), expected.split()
    assert read_pairs(data).column_roles.names == expected
    assert HardNegativeMiner(make_model(data), data, num_negatives=1).columns[:-1] == expected
    assert caplog.text.count(f"anchor {expected[0]!r}, positive {expected[1]!r}") == 2
    assert "Read 8 pairs" in caplog.text and f"8 rows, 8 queries and {8 * len(expected[1:])} documents" in caplog.text


@given(st.permutations(["question", "answer", "negative", "doc_id", "comment", "shop"]))
def test_conventional_names_override_column_order(names):
    assert ColumnRule().choose_columns(make_table(" ".join(names))[:]).names == ["question", "answer", "negative"]


@pytest.mark.parametrize(
    "names", ["query intent other", "topic paragraph other_paragraph", "query positive negative_title", "a b source"]
)
def test_trainer_columns_match_upstream(tmp_path, names, caplog):
    model = make_model(make_table(names))

    def get_first_batch(**options):
        trainer = make_trainer(model, make_table(names), tmp_path, max_steps=1, **options)
        batches = []
        trainer.loss.register_forward_pre_hook(lambda _, inputs: batches.append([c["input_ids"] for c in inputs[0]]))
        trainer.train()
        return torch.cat(batches[0], dim=1).tolist()  # [rows, columns]: the lookup model has one token for each text

    upstream = get_first_batch(loss=MultipleNegativesRankingLoss(model))
    assert [row[:-1] for row in get_first_batch(callbacks=[ANCERefreshCallback(num_negatives=1)])] == upstream
    assert get_first_batch(collator=HardNegativeDataCollator(model, make_table(names))) == upstream
    assert "The callback took 8 rows" in caplog.text and "The collator took 8 rows" in caplog.text


def test_trainer_warns_when_names_override_order(caplog):
    assert ColumnRule(in_trainer=True).choose_columns(make_table("positive anchor")[:]).names == ["anchor", "positive"]
    assert "sentence-transformers would use 'positive'" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("question answer answer_html", "'answer_html' for negatives"),
        ("question context answer", "'answer' for negatives"),
        ("customer question answer", "by the trainer's column order"),
    ],
)
def test_trainer_requires_column_arguments_when_names_and_order_conflict(names, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}.*negative_columns"):
        train_with_callback(make_table(names), tmp_path)
    data = read_pairs(make_table(names))
    train_with_callback(data.pairs, tmp_path, **data.columns)


def test_ambiguous_metadata_name_is_rejected():
    with pytest.raises(ValueError, match=r"'category'.* may be the anchor or the positive.*anchor_column='frage'"):
        HardNegativeMiner("bm25", make_table("category frage antwort"))


@pytest.mark.parametrize("names", ["title body url", "sentence1 sentence2 sentence3", "query paid negotiation"])
def test_reader_asks_where_the_miner_uses_column_order(names):
    assert ColumnRule().choose_columns(make_table(names)[:]).names == names.split()[:2]
    with pytest.raises(ValueError, match=r"anchor_column.*positive_column"):
        read_pairs(make_table(names))


@pytest.mark.parametrize("name", ["similar", "is_match", "target", "is_selected"])
@pytest.mark.parametrize(("yes", "no"), [(1, 0), ("1", "0"), (True, False), ("Yes", "No")])
def test_unnamed_binary_column_requires_label_option(name, yes, no):
    rows = [{"question_1": f"q {n % 300}", "question_2": f"d {n}", name: yes if n < 300 else no} for n in range(302)]
    data = Dataset.from_list(rows)  # sorted, so its first rows show no zero
    with pytest.raises(ValueError, match=f"label_column='{name}'"):
        read_pairs(data)
    assert len(read_pairs(data, label_column=name).pairs) == 300
    ignored = read_pairs(data, ignore_labels=True)
    assert HardNegativeMiner("bm25", ignored.pairs, ["other"], num_negatives=1, **ignored.columns).report.rows == 302


def test_extra_text_column_does_not_disable_labels():
    rows = {"query": ["red shoes"] * 2, "passage": ["Red trainers", "A garden hose"], "score": [1, 0]}
    data = read_pairs(Dataset.from_dict(rows | {"product_name": ["Fast red runner", "Long green hose"]}))
    assert (data.pairs["passage"][:], data.pairs["negatives"][:]) == (["Red trainers"], [["A garden hose"]])


@pytest.mark.parametrize(
    "labels",
    [{"label": [1, 0] * 4}, {"esci_label": list("ESCI") * 2}, {"score": [2, 1] * 4}, {"ok": [True, False] * 4}],
)
def test_unapplied_labels_are_rejected_by_all_consumers(labels, tmp_path):
    data = make_table("query product_title", **labels)
    model = make_model(data)
    for use in (
        lambda: HardNegativeMiner(model, data),
        lambda: HardNegativeDataCollator(model, data),
        lambda: HardNegativeEvaluator(data),
        lambda: train_with_callback(data, tmp_path),
    ):
        with pytest.raises(ValueError, match=f"'{next(iter(labels))}' seems to say.*read_pairs"):
            use()


@pytest.mark.parametrize("labels", [{"label": [0.0, 2.5] * 4}, {"scores": [[1.0, 0.0]] * 8}, {"label": [1] * 8}])
def test_teacher_scores_are_accepted(labels):
    data = make_table("query positive negative", **labels)
    assert HardNegativeMiner(make_model(data), data).report.rows == len(read_pairs(data).pairs) == 8


def test_miner_rejects_id_values():
    data = Dataset.from_dict({"query": ["a b", "c d"], "positive": ["100", "200"]})
    with pytest.raises(ValueError, match=r"seems to hold ids.*positive_column='positive'"):
        HardNegativeMiner(make_model(data), data)
    assert HardNegativeMiner(make_model(data), data, positive_column="positive").report.rows == 2


def test_collator_preserves_non_text_negatives(model):
    class Picture:
        pass

    def preprocess(inputs, **options):
        return upstream(inputs) if isinstance(inputs[0], str) else {"pixel_values": inputs}

    upstream, model.preprocess = model.preprocess, preprocess
    rows = [{"anchor": text, "positive": text * 2, "negative": Picture()} for text in "ab"]
    assert collect_features(HardNegativeDataCollator(model)(rows))[2]["pixel_values"] == [
        row["negative"] for row in rows
    ]
