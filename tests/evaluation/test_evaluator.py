import numpy as np
import pytest
import pytrec_eval
from datasets import Dataset
from support.training import make_lookup_model, make_random_model, make_trainer

from st_hardneg import HardNegativeEvaluator
from st_hardneg.evaluation.intervals import compute_paired_interval


def test_metrics_match_pytrec_eval_and_a_naive_gap():
    rng = np.random.default_rng(0)
    documents = [f"document {n}" for n in range(260)]
    queries = [f"query {n}" for n in range(30)] + documents[:5]  # the last five are in the corpus too
    qrels = {q: {str(d) for d in rng.choice(documents[5:], rng.choice([1, 3, 15, 130]))} for q in queries}
    rows = Dataset.from_list([{"anchor": q, "positive": d} for q in queries for d in sorted(qrels[q])])
    model = make_random_model(dict.fromkeys(queries + documents))
    evaluator = HardNegativeEvaluator(rows, documents[:240])  # the positives among the rest are added
    documents = [d for d in documents if d in documents[:240] or any(d in positives for positives in qrels.values())]

    scores = model.similarity(model.encode(queries), model.encode(documents)).tolist()
    run = {
        q: {d: s for d, s in zip(documents, row, strict=True) if d != q} for q, row in zip(queries, scores, strict=True)
    }
    names = {"top1": "P_1", "ndcg@10": "ndcg_cut_10", "recall@100": "recall_100"}
    oracle = pytrec_eval.RelevanceEvaluator({q: dict.fromkeys(qrels[q], 1) for q in queries}, set(names.values()))
    expected, actual, means = oracle.evaluate(run), evaluator.per_query(model), evaluator(model)
    assert evaluator.queries == queries
    for name, trec_name in names.items():
        np.testing.assert_allclose(actual[name], [expected[q][trec_name] for q in queries], atol=1e-9)
        assert means[name] == pytest.approx(actual[name].mean())
    gaps = np.array(
        [max(run[q][d] for d in qrels[q]) - max(s for d, s in run[q].items() if d not in qrels[q]) for q in queries]
    )
    np.testing.assert_allclose(actual["gap"], gaps, atol=1e-5)
    assert means["gap_p50"] == pytest.approx(np.median(gaps), abs=1e-5)
    assert means["gap_negative_share"] == pytest.approx((gaps < 0).mean())


@pytest.mark.parametrize("scale", [1, 0.3, 1e6])
def test_ndcg_uses_the_highest_grade_of_each_pair(scale):
    rng, queries, documents = np.random.default_rng(0), [f"q{n}" for n in range(20)], [f"d{n}" for n in range(15)]
    rows = [(query, str(rng.choice(documents)), int(rng.integers(1, 4))) for query in queries for _ in range(6)]
    pairs = Dataset.from_list([{"anchor": q, "positive": d, "relevance_grade": scale * grade} for q, d, grade in rows])
    model, expected = make_random_model(queries + documents), []
    for query, scores in zip(queries, model.similarity(model.encode(queries), model.encode(documents)), strict=True):
        gains = np.array([max((g for q, d, g in rows if (q, d) == (query, text)), default=0) for text in documents])
        discounts = 1 / np.log2(np.arange(2, 12))
        expected.append(gains[np.argsort(-scores.numpy())][:10] @ discounts / (np.sort(gains)[::-1][:10] @ discounts))
    np.testing.assert_allclose(HardNegativeEvaluator(pairs, documents).per_query(model)["ndcg@10"], expected, atol=1e-4)


def test_queries_are_clustered_by_their_most_shared_positive():
    pairs = {"anchor": ["z", "z", "y", "y", "x", "w"], "positive": ["only z", "shared", "shared", "only y", "a", "b"]}
    clusters = HardNegativeEvaluator(Dataset.from_dict(pairs)).query_clusters
    assert clusters[0] == clusters[1] and len(set(clusters)) == 3


def test_corpus_without_negatives_has_no_gap():
    model = make_lookup_model({"q": np.float32([1, 0]), "d": np.float32([1, 1])})
    evaluator = HardNegativeEvaluator(Dataset.from_dict({"anchor": ["q"], "positive": ["d"]}))
    assert evaluator(model) == {"top1": 1, "ndcg@10": 1, "recall@100": 1}


def test_prompts_are_prepended_to_the_texts(shared_model, pairs):
    prompted = pairs.map(lambda row: {"anchor": "ask: " + row["anchor"], "positive": "text: " + row["positive"]})
    actual = HardNegativeEvaluator(pairs, query_prompt="ask: ", corpus_prompt="text: ").per_query(shared_model)
    np.testing.assert_allclose(actual["gap"], HardNegativeEvaluator(prompted).per_query(shared_model)["gap"], atol=1e-5)


def test_trainer_logs_the_metrics_and_the_model_card_shows_them(model, pairs, corpus, tmp_path):
    trainer = make_trainer(model, pairs, tmp_path, max_steps=1)
    trainer.evaluator = HardNegativeEvaluator(pairs, corpus, name="dev")
    logs = trainer.evaluate()
    assert trainer.evaluator.primary_metric == "dev_ndcg@10"
    assert logs["eval_dev_ndcg@10"] == pytest.approx(trainer.evaluator.per_query(model)["ndcg@10"].mean())
    assert logs["eval_dev_gap_p10"] <= logs["eval_dev_gap_p90"]
    model.save(str(tmp_path / "saved"))
    assert "gap_negative_share" in (tmp_path / "saved" / "README.md").read_text()


def test_interval_is_paired_and_matches_the_normal_approximation():
    rng = np.random.default_rng(0)
    baseline = rng.normal(0, 10, 400)
    scores = baseline + rng.normal(0.5, 1, 400)
    mean, low, high = compute_paired_interval(scores, baseline)
    assert mean == pytest.approx((scores - baseline).mean())
    assert (mean - low, high - mean) == pytest.approx([2.17 * (scores - baseline).std() / 20] * 2, rel=0.01)
    with pytest.raises(ValueError, match=r"\(400,\) and \(3,\)"):
        compute_paired_interval(scores, baseline[:3])
