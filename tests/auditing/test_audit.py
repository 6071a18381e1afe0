import json

import numpy as np
import pytest
from datasets import Dataset
from support.audits import LOGS, make_topic_dataset, run_audit
from support.training import make_random_model, make_trainer

from st_hardneg import ANCERefreshCallback, Recipe
from st_hardneg.auditing.findings import Findings
from st_hardneg.auditing.refreshes import build_staleness_panel
from st_hardneg.mining.report import format_estimate


@pytest.fixture(scope="module")
def noisy_dataset():
    return make_topic_dataset(20, 20, 10)


@pytest.mark.parametrize("window", ["auto", (10, 60)])
def test_audit_detects_false_negatives_without_full_labels(noisy_dataset, window):
    result = run_audit(*noisy_dataset[:3], rank_window=window)
    assert result.verdict.startswith("Many false negatives")
    assert result.findings.estimated_per_query == pytest.approx(19, rel=0.5)
    assert result.findings.true_rate is None
    assert all(
        s.query.split()[1].split(".")[0] == s.document.split()[1].split(".")[0] for s, _ in result.suspects[:200]
    )


def test_clean_data_is_unproven_until_full_labels_confirm_it():
    model, pairs, corpus, full = make_topic_dataset(200, 1, 1)
    result = run_audit(model, pairs, corpus)
    assert (result.findings.level, result.recipe, result.suspects) == ("unproven", "balanced", [])
    assert "no document outscores a positive" in result.to_html()
    assert run_audit(model, pairs, corpus, full_labels=full).recipe == "trusted-labels"


def test_random_model_is_not_mistaken_for_noisy_labels():
    _, pairs, corpus, _ = make_topic_dataset(600, 1, 1)
    result = run_audit(make_random_model([*pairs["anchor"], *corpus]), pairs, corpus)
    assert (result.findings.level, result.recipe) == ("unclear", "bm25-dense")


@pytest.mark.parametrize(
    ("changes", "recipe"), [({"documents": 10**6}, "large-corpus"), ({"near_duplicates": 0.5}, "near-duplicates")]
)
def test_findings_recommend_a_bundled_recipe(changes, recipe):
    defaults = {"depth": 4, "estimated_rate": 0.2, "true_rate": None, "estimated_per_query": 2, "true_per_query": None}
    findings = Findings(**defaults | {"top1": 0.5, "recall": 0.9, "near_duplicates": 0, "documents": 999} | changes)
    assert (findings.level, findings.recipe[0]) == ("some", recipe)
    assert Recipe.from_pretrained(recipe) != Recipe()


def test_estimated_count_agrees_with_its_noun():
    assert [format_estimate(count, "positive") for count in (0, 0.4, 1.2, 1.5, 63)] == [
        "no positives",
        "less than one positive on average",
        "about 1 positive",
        "about 2 positives",
        "about 65 positives",
    ]


def test_panels_match_naive_loops(noisy_dataset):
    model, pairs, corpus, full = noisy_dataset
    panels = run_audit(model, pairs, corpus, full_labels=full).panels
    scores = model.similarity(model.encode(list(pairs["anchor"])), model.encode(corpus)).double().numpy()
    is_relevant = np.arange(200)[:, None] // 10 == np.arange(400) // 20
    rates, biased, target, debiased, gaps = [], [], [], [], []
    for row, relevance, positive in zip(scores, is_relevant, map(corpus.index, pairs["positive"]), strict=True):
        others, relevance = np.delete(row, positive), np.delete(relevance, positive)
        rates.append(relevance[np.argsort(-others)][:100].cumsum() / np.arange(1, 101))
        biased.append(np.exp(others / 0.2).mean())
        target.append(np.exp(others[~relevance] / 0.2).mean())
        debiased.append(max((biased[-1] - 0.01 * np.exp(row[positive] / 0.2)) / 0.99, np.exp(-5)))
        gaps.append(row[positive] - others.max())
    np.testing.assert_allclose(panels["depth"]["true"]["by_depth"], np.mean(rates, 0), atol=1e-6)
    assert panels["depth"]["true"]["per_query"] == 19
    estimates = panels["debias"]["estimates"][panels["debias"]["temperatures"].index(0.2)]
    actual = estimates["biased"], estimates["target"], estimates["debiased"][panels["debias"]["priors"].index(0.01)]
    assert actual == pytest.approx(
        [0.2 * np.log(np.sort(values)[99]) for values in (biased, target, debiased)], abs=1e-5
    )
    assert panels["gaps"]["gap_mean"] == pytest.approx(np.mean(gaps), abs=1e-5)
    gradient = panels["gradient"]
    assert gradient["raw"] == sorted(gradient["raw"], reverse=True)
    assert gradient["count_fraction"] < gradient["raw"][-1] < 0.2 < 0.8 < gradient["raw"][0]


def test_next_steps_name_objects_by_their_parameters():
    encoder, faq, articles, _ = make_topic_dataset(4, 1, 1)
    steps = run_audit(encoder, faq, articles, judges=[lambda *_: False], rank_window=(0, 4)).next_steps
    assert "SentenceTransformerTrainer(model, args, pairs," in steps.now
    assert "build_callback(corpus, judges=judges, rank_window=[0, 4])" in steps.now
    assert "rank_window=[0, 4], calibration='review.csv')" in steps.calibrated
    with pytest.raises(ValueError, match="Did you mean 'num_negatives'"):
        run_audit(encoder, faq, articles, num_negative=1)


def test_partial_full_labels_restrict_the_sample(noisy_dataset):
    model, pairs, corpus, full = noisy_dataset
    result = run_audit(model, pairs, corpus, full_labels=full.select(range(60)))
    assert (result.sampled_query_count, result.findings.true_per_query) == (3, 19)
    with pytest.raises(ValueError, match="No row of full_labels"):
        run_audit(model, pairs, corpus, full_labels=Dataset.from_dict({"anchor": ["a"], "positive": ["b"]}))


def test_tiny_dataset_with_positives_outside_the_corpus_gives_finite_values():
    model, pairs, corpus, _ = make_topic_dataset(4, 1, 1)
    result = run_audit(model, pairs.select([0, 1]), corpus[2:3])
    assert result.findings.top1 == 1
    assert "NaN" not in json.dumps(result.panels) and "Infinity" not in json.dumps(result.panels)


def test_staleness_knee_minimizes_the_cost():
    panel = build_staleness_panel(LOGS)
    assert panel["refresh_steps"] == 10
    for weight in (5, 20, 100):  # 10 / R + weight × 0.002 R
        knee = panel["intervals"][panel["knees"][panel["weights"].index(weight)]]
        assert knee == pytest.approx((10 / (weight * 0.002)) ** 0.5, rel=0.1)
    assert build_staleness_panel(LOGS[:-1])["refresh_steps"] is None
    assert build_staleness_panel(LOGS[:1]) is None


def test_audit_reads_the_trainer_state_of_a_real_run(model, pairs, corpus, tmp_path):
    trainer = make_trainer(model, pairs, tmp_path, callbacks=[ANCERefreshCallback(corpus, every=1, num_negatives=1)])
    trainer.train()
    trainer.save_state()
    panel = run_audit(model, pairs, corpus, log_history=tmp_path / "trainer_state.json").panels["staleness"]
    overlaps = [log["hardneg/overlap"] for log in trainer.state.log_history if "hardneg/overlap" in log]
    assert panel["points"] == [(1, overlap, False) for overlap in overlaps] != []
    assert panel["refresh_steps"] > 0


@pytest.mark.parametrize(("content", "message"), [("{", "is not JSON"), ("{}", "no list of log entries")])
def test_invalid_logs_fail_before_any_encoding(tmp_path, content, message):
    model, pairs, corpus, _ = make_topic_dataset(4, 1, 1)
    (tmp_path / "trainer_state.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        run_audit(model, pairs, corpus, log_history=tmp_path)
    assert model[0].encoded == 0


@pytest.mark.parametrize(("mine_from", "recipe"), [("auto", "balanced"), ("corpus", "large-corpus")])
def test_large_corpus_recipe_requires_that_training_mines_the_corpus(mine_from, recipe, monkeypatch):
    monkeypatch.setattr("st_hardneg.auditing.findings.LARGE_CORPUS_SIZE", 200)
    assert run_audit(*make_topic_dataset(70, 3, 1)[:3], mine_from=mine_from).recipe == recipe
