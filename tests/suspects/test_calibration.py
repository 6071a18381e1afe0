"""Suspect estimation where each label is the easiest positive, with and without verdicts."""

import copy
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from support.topics import is_same_topic, make_full_labels, make_synthetic_dataset, mine_negatives
from support.training import get_logged_values, make_lookup_model, make_random_model, make_trainer

from st_hardneg import (
    ANCERefreshCallback,
    DenoisedMultipleNegativesRankingLoss,
    HardNegativeMiner,
    audit,
    read_review,
    write_mined,
)
from st_hardneg.corpus.grades import is_pseudo_positive
from st_hardneg.suspects import counts, smoothing
from st_hardneg.suspects.fixed import FixedCountEstimator, NullEstimator
from st_hardneg.suspects.relevance_model import RelevanceModel


@pytest.fixture(scope="module")
def easy_dataset():
    return make_synthetic_dataset([16] * 30)


def test_easy_labels_do_not_hide_false_negatives(easy_dataset):
    assert mine_negatives(*easy_dataset, rank_window=(0, 4))[0] > 0.95
    assert mine_negatives(*easy_dataset)[0] < 0.2


def test_unconfirmed_suspects_are_negatives_only_for_a_loss_that_ranks_them(easy_dataset, tmp_path):
    def train(**options):
        model, callback = copy.deepcopy(easy_dataset[0]), ANCERefreshCallback(easy_dataset[2], num_negatives=3)
        loss = DenoisedMultipleNegativesRankingLoss(model, **options)
        make_trainer(model, easy_dataset[1], tmp_path, loss, [callback], max_steps=1).train()
        exported = callback.negatives()
        assert np.mean([is_same_topic(query, "", text) for query in exported for text in exported[query]]) < 0.2
        assert all(len(texts) == 3 and all(texts) for texts in exported.values())
        labels, result = callback._jobs[None].labels, callback._rounds[None].result
        rows = zip(labels.texts[labels.anchors], result.negatives, strict=True)
        false_negatives = [sum(is_same_topic(query, "", text) for text in labels.texts[ids]) for query, ids in rows]
        return np.median(false_negatives), callback.report

    false_negatives, report = train()
    assert false_negatives == 2 and report.doubtful_per_query > 8 > 1 > report.suspects_per_query
    false_negatives, report = train(suspect_weight=0)
    assert false_negatives == 0 and report.doubtful_per_query == 0


@pytest.mark.parametrize(("estimator", "expected"), [(NullEstimator(), np.nan), (FixedCountEstimator(6), 6)])
def test_miner_and_callback_use_a_custom_estimator(easy_dataset, estimator, expected, tmp_path):
    class CustomMiner(HardNegativeMiner):
        suspect_estimator = estimator

    model, pairs, corpus = easy_dataset
    callback = ANCERefreshCallback(corpus)
    callback.suspect_estimator = estimator
    make_trainer(copy.deepcopy(model), pairs, tmp_path, callbacks=[callback], max_steps=1).train()
    reports = callback.report, CustomMiner(model, pairs, corpus).report
    np.testing.assert_array_equal([report.suspects_per_query for report in reports], expected)


def test_random_model_has_no_suspects(easy_dataset):
    assert (
        mine_negatives(make_random_model(easy_dataset[0][0].ids, width=32), *easy_dataset[1:])[1].suspects_per_query
        == 0
    )


@given(st.integers(16, 200))
def test_uniform_label_ranks_confirm_the_number_of_relevant_documents(relevant_count):
    ranks = np.arange(10 * relevant_count) % relevant_count
    total, confirmed = counts.compute_counts(np.full(len(ranks), relevant_count - 1), ranks)
    assert total == 2 * (relevant_count - 1) and relevant_count - 5 < confirmed < relevant_count


@pytest.mark.parametrize(
    ("neighborhood_size", "quartiles", "expected"),
    [
        (10, (0, 1, 5), (20, 0)),  # easy labels
        (45, (19, 206, 257), (90, 0)),  # clean but hard
        (45, (100, 257, 257), (90, 0)),  # the median is past the search depth
        (3, (1, 3, 12), (6, 4)),
        (0, (0, 0, 1), (0, 0)),
    ],
)
def test_only_uniform_label_ranks_confirm_suspects(neighborhood_size, quartiles, expected):
    assert counts.compute_counts(np.full(5, neighborhood_size), np.array([0, *quartiles, 257])) == expected


def test_lower_quartile_alone_confirms_paraphrases():
    assert counts.compute_counts(np.full(5, 45), np.array([0, 19, 206, 257, 257]), is_paraphrase=True) == (90, 76)


@pytest.mark.parametrize(
    ("offset", "suffix", "expected_fraction"),
    [(0, "", 1 / 2), (0, " passage", 1 / 2), (1, "", 1 / 2), (1, " passage", 1 / 16)],
    ids=["paraphrases", "equal embeddings", "a prompt", "passages"],
)
def test_passages_get_fewer_pseudo_positives_than_paraphrases(
    easy_dataset, tmp_path, offset, suffix, expected_fraction
):
    def rename_text(text):  # without `suffix`, queries and documents have the same bytes
        return f"qd{text[1:]}" if text[0] == "q" else f"dq{text[1:]}{suffix}"

    model, pairs, corpus = easy_dataset
    table, vectors = model[0].table.detach().numpy(), {}
    for text in [*pairs["anchor"], *corpus]:
        vectors[rename_text(text)] = np.append(table[model[0].ids[text]], np.float32(3 * offset * (text[0] == "d")))
    pairs = pairs.map(lambda row: {name: rename_text(text) for name, text in row.items()})
    callback = ANCERefreshCallback(list(map(rename_text, corpus)), mine_from="corpus", veto_overlap=False)
    make_trainer(make_lookup_model(vectors), pairs, tmp_path, callbacks=[callback], max_steps=1).train()
    grades = callback._rounds[None].result.suspects.data
    assert is_pseudo_positive(grades).mean() == pytest.approx(expected_fraction, abs=0.04)
    assert is_pseudo_positive(grades).any() and callback.report.doubtful_per_query > 16


def test_count_and_smoothing_inputs_are_bounded(easy_dataset, monkeypatch):
    sizes, measure = [], counts._measure_queries
    monkeypatch.setattr(counts, "_measure_queries", lambda *args: sizes.append(len(args[1])) or measure(*args))
    monkeypatch.setattr(counts, "SAMPLE_SIZE", 128)
    monkeypatch.setattr(smoothing, "MAX_PARTITION_SIZE", 100)
    assert mine_negatives(*easy_dataset)[0] < 0.3 and sizes == [128]
    groups = smoothing.partition_by_similarity(torch.rand(1000, 4), torch.arange(1000))
    assert max(map(len, groups)) <= 100 and torch.cat(groups).sort().values.tolist() == list(range(1000))


@pytest.mark.parametrize("error_rate", [0, 0.1])
def test_relevance_model_recovers_probabilities_and_judge_error_rate(error_rate):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, 2)) * [2, 1]
    true_probabilities = expit(1 + features @ [-3, 1])
    verdicts = (rng.random(4000) < true_probabilities) != (rng.random(4000) < error_rate)
    model = RelevanceModel.fit(features, verdicts)
    assert np.abs(model.predict_probabilities(features) - true_probabilities).mean() < 0.02
    assert expit(model.weights[-1]) == pytest.approx(error_rate, abs=0.02)
    _, low, high = model.estimate_group_rate(features, features, verdicts)
    assert low < true_probabilities.mean() < high < low + 0.05


def test_group_rate_follows_the_verdicts_of_the_group():
    rng = np.random.default_rng(0)
    features, in_group = rng.normal(size=(400, 1)), np.arange(400) < 100
    verdicts = rng.random(400) < np.where(in_group, 0.8, 0.3)
    _, low, high = RelevanceModel.fit(features, verdicts).estimate_group_rate(
        features[:100], features[:100], verdicts[:100]
    )
    assert 0.6 < low < verdicts[:100].mean() < high


@pytest.mark.parametrize("budget", [1, 60, 200])
def test_judge_receives_its_budget_of_distinct_pairs(easy_dataset, budget):
    judged_pairs = []
    false_negatives, report = mine_negatives(
        *easy_dataset,
        calibration=lambda *case: judged_pairs.append(case) or is_same_topic(*case),
        calibration_budget=budget,
        mine_from="corpus",
    )
    assert len(set(judged_pairs)) == len(judged_pairs) == report.verdicts == budget
    assert budget == 1 or (false_negatives < 0.05 and report.suspects_per_query == pytest.approx(15, abs=3))


def test_verdicts_clear_true_negatives_and_give_per_query_counts():
    assert mine_negatives(*make_synthetic_dataset([16] * 30), calibration=lambda *_: False)[1].suspects_per_query < 0.1
    dataset = make_synthetic_dataset([2, 24] * 20)
    false_negatives, report = mine_negatives(*dataset, calibration=is_same_topic, mine_from="corpus")
    assert false_negatives < 0.1 and report.suspects_per_query == pytest.approx(12, abs=3)


def test_few_positive_verdicts_leave_negatives():
    report = mine_negatives(*make_synthetic_dataset([16] * 5), calibration=lambda *_: True, calibration_budget=4)[1]
    assert report.empty_rows == 0 and report.suspects_per_query < 41


@pytest.mark.parametrize("numbers", [(0, 1), (12, 13)], ids=["training queries", "other queries"])
def test_full_labels_calibrate(easy_dataset, numbers, tmp_path):
    write_mined(
        make_full_labels([f"q{n} {t}" for n in numbers for t in range(30)], easy_dataset[2]), tmp_path / "dev.jsonl"
    )
    assert mine_negatives(*easy_dataset, calibration=tmp_path / "dev.jsonl")[0] < 0.05
    false_negatives, report = mine_negatives(*easy_dataset, calibration=tmp_path / "dev.jsonl", mine_from="corpus")
    assert false_negatives < 0.05 and (report.verdicts, report.suspects_per_query) == (200, pytest.approx(15, abs=3))


def test_marked_sheet_reduces_false_negatives_and_gives_an_interval(easy_dataset, tmp_path):
    uncalibrated, sheet = audit(*easy_dataset, show_progress_bar=False), tmp_path / "sheet.csv"
    assert (
        uncalibrated.findings.level == "unproven"
        and "safe" not in str(uncalibrated)
        and "200 pairs" in str(uncalibrated)
    )
    assert uncalibrated.export_review(sheet) == 200
    header, *rows = csv.reader(sheet.read_text("utf-8-sig").splitlines())
    marked = [[row[0], is_same_topic(row[2], "", row[3]), *row[2:]] for row in rows]
    with sheet.open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *marked])
    assert 40 < sum(row[1] for row in marked) < 160
    assert (
        mine_negatives(*easy_dataset, calibration=sheet)[0]
        == mine_negatives(*easy_dataset, calibration=read_review(sheet))[0]
        < 0.05
    )
    miner = HardNegativeMiner(*easy_dataset, calibration=sheet)  # marks on unlabeled documents count, but none is mined
    assert miner.report.verdicts == 200
    assert set().union(*miner(easy_dataset[1][:]).values()) <= set(easy_dataset[1]["positive"])
    calibrated = audit(*easy_dataset, calibration=sheet, show_progress_bar=False)
    assert calibrated.findings.level == "many" and calibrated.findings.calibrated_rate[1] > 0.9
    assert "95% interval" in calibrated.to_html()
    assert audit(*easy_dataset, calibration=lambda *_: False, show_progress_bar=False).findings.level == "few"


def test_verdicts_are_collected_once_and_stored_in_the_checkpoint(tmp_path):
    judged_pairs = []

    def train(checkpoint=None, **arguments):
        model, pairs, corpus = make_synthetic_dataset([16] * 10)
        callback = ANCERefreshCallback(
            corpus, calibration=lambda *case: judged_pairs.append(case) or is_same_topic(*case), every=2
        )
        trainer = make_trainer(model, pairs, tmp_path, callbacks=[callback], max_steps=6, learning_rate=0, **arguments)
        trainer.save_model, trainer._load_from_checkpoint = (
            lambda directory, **_: Path(directory).mkdir(),
            lambda _: None,
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        assert len(get_logged_values(trainer, "refresh")) == 3 and callback.report.verdicts == 200
        return callback.negatives()

    assert train(save_strategy="steps", save_steps=3) == train(str(tmp_path / "checkpoint-3"))
    assert len(judged_pairs) == 200


def test_datasets_split_the_calibration_budget(tmp_path):
    model, pairs, corpus = make_synthetic_dataset([16] * 10)
    callback = ANCERefreshCallback({"a": corpus, "b": corpus}, calibration=is_same_topic, calibration_budget=50)
    make_trainer(model, DatasetDict(a=pairs, b=pairs), tmp_path, callbacks=[callback], max_steps=1).train()
    assert [report.verdicts for report in callback.reports.values()] == [25, 25]


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (3, "calibration is a int"),
        (Dataset.from_dict({"q": ["a"], "d": ["b"]}), "is in the mined corpus"),
        ("no.csv", "no file"),
    ],
)
def test_unusable_calibration_fails_before_any_encoding(calibration, message):
    model, pairs, corpus = make_synthetic_dataset([4] * 4)
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        HardNegativeMiner(model, pairs, corpus, calibration=calibration)
    assert model[0].encoded == 0
