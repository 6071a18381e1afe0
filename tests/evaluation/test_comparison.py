import copy
from itertools import combinations

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformerTrainer
from support.audits import make_topic_dataset
from support.commands import load_small_model
from support.training import make_trainer

from st_hardneg import DenoisedMultipleNegativesRankingLoss, HardNegativeEvaluator, Recipe, compare
from st_hardneg.evaluation.comparison import ARMS, Comparison
from st_hardneg.evaluation.metrics import RANKING_METRICS

RECIPE = Recipe().updated(
    miner={"num_negatives": 2},
    training={"per_device_train_batch_size": 16, "learning_rate": 5e-4, "warmup_steps": 0, "num_train_epochs": 2},
)


@pytest.fixture
def model(model_path):
    return load_small_model(model_path)


@pytest.fixture
def trainers(monkeypatch):
    recorded, train = [], SentenceTransformerTrainer.train
    monkeypatch.setattr(SentenceTransformerTrainer, "train", lambda self: recorded.append(self) or train(self))
    return recorded


def test_arms_train_on_copies_and_are_evaluated_on_held_out_queries(model, pairs, corpus, trainers):
    before = copy.deepcopy(model.state_dict())
    pairs = pairs.add_column("id", range(len(pairs))).select([*range(len(pairs))] * 2)
    result = compare(model, pairs, iter(corpus), recipe=RECIPE, eval_share=0.25, show_progress_bar=False)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert model.model_card_data.train_datasets == []
    assert [len(trainer.train_dataset.column_names) for trainer in trainers] == [2, 4, 2]
    assert [isinstance(run.loss, DenoisedMultipleNegativesRankingLoss) for run in trainers] == [False, False, True]
    assert any("hardneg/refresh" in log for log in trainers[2].state.log_history)

    training_anchors = set(trainers[0].train_dataset["anchor"])
    held_out = HardNegativeEvaluator(pairs.filter(lambda row: row["anchor"] not in training_anchors), corpus)
    assert len(held_out.queries) == 12
    for arm, arm_model in zip(result.scores, [model, *(trainer.model for trainer in trainers)], strict=True):
        np.testing.assert_allclose(result.per_query[arm]["gap"], held_out.per_query(arm_model)["gap"], atol=1e-6)
    assert result.scores["denoised"]["ndcg@10"] > result.scores["untrained"]["ndcg@10"]
    assert "over 12 held-out queries" in str(result)


def test_compare_applies_seeds_and_prompts_and_warns_of_overlap(model, pairs, trainers):
    model.prompts = {"query": "ask: ", "document": "text: "}
    recipe = RECIPE.updated(training={"max_steps": 1}, loss={"mini_batch_size": 8})
    result = compare(model, pairs, eval_pairs=pairs.select(range(5)), recipe=recipe, seeds=[1, 2])
    assert [trainer.args.seed for trainer in trainers] == [1, 2] * 3
    assert trainers[2].args.prompts == {"anchor": "ask: "} | dict.fromkeys(
        ["positive", "negative_1", "negative_2"], "text: "
    )
    assert "5 of the queries in eval_pairs are trained on too" in str(result)


@pytest.mark.parametrize(("miner", "uses_corpus"), [({}, False), ({"mine_from": "corpus"}, True)])
def test_raw_and_denoised_arms_mine_the_same_documents(miner, uses_corpus, trainers):
    model, pairs, corpus, _ = make_topic_dataset(100, 3, 1)
    recipe = RECIPE.updated(miner=miner, training={"max_steps": 1})
    model.model_card_data.generate_widget_examples = False
    compare(model, pairs, corpus, recipe=recipe, show_progress_bar=False)
    raw, callbacks = trainers[1].train_dataset, trainers[2].callback_handler.callbacks
    assert set(raw["negative_1"]).issubset(raw["positive"]) != uses_corpus
    assert [item.report.documents for item in callbacks if hasattr(item, "report")] == [300 if uses_corpus else 80]


@pytest.mark.parametrize("fraction", [0, 0.01, 0.99, 20])
def test_split_with_too_few_queries_is_rejected(shared_model, pairs, fraction):
    with pytest.raises(ValueError, match=f"eval_share={fraction} of 48 queries"):
        compare(shared_model, pairs, eval_share=fraction)


@pytest.mark.parametrize(
    ("means", "has_label_noise", "expected_text"),
    [
        (
            (0.4, 0.5, 0.4, 0.6),
            True,
            "signature of label noise: the hardest negatives trained a model worse than random",
        ),
        ((0.4, 0.5, 0.5, 0.6), True, "no better than random"),
        ((0.4, 0.5, 0.6, 0.7), False, "Raw mining beat random negatives"),
        ((0.4, 0.5, 0.5, 0.5), False, "within the noise"),
        ((0.4, 0.5, 0.6, 0.4), False, "trusted-labels"),
        ((0.9, 0.5, 0.5, 0.5), False, "lower the learning rate"),
    ],
)
def test_verdict_follows_the_intervals(means, has_label_noise, expected_text):
    rng = np.random.default_rng(0)
    jitter = np.tile([0.1, -0.1], 100)
    per_query = {
        arm: dict.fromkeys(["top1", "ndcg@10", "recall@100"], mean + rng.permutation(jitter))
        for arm, mean in zip(["untrained", "random", "raw", "denoised"], means, strict=True)
    }
    result = Comparison(per_query, (0,))
    assert result.label_noise is has_label_noise
    assert expected_text in str(result)
    assert result.difference("denoised", "raw")[0] == pytest.approx(means[3] - means[2])


def test_recall_does_not_decide():
    def make_metrics(recall):
        return {"top1": np.zeros(9), "ndcg@10": np.full(9, 0.1), "recall@100": np.full(9, recall)}

    arms = {"random": make_metrics(0.8), "raw": make_metrics(0.7), "denoised": make_metrics(0.8)}
    assert not Comparison(arms, (0,)).label_noise


def test_equally_good_arms_rarely_differ():
    rng, clear_count = np.random.default_rng(0), 0
    for _ in range(300):
        arms = {arm: dict.fromkeys(RANKING_METRICS, rng.random(40)) for arm in ARMS}
        intervals = [Comparison(arms, (0,)).difference(*pair) for pair in combinations(ARMS, 2)]
        clear_count += any(low > 0 or high < 0 for _, low, high in intervals)
    assert clear_count <= 0.05 * 300


def test_compare_accepts_a_model_attached_to_a_trainer(model, pairs, tmp_path):
    make_trainer(model, pairs, tmp_path, max_steps=1).train()
    before = model.encode("a card")
    result = compare(model, pairs, recipe=RECIPE.updated(training={"max_steps": 1}), show_progress_bar=False)
    np.testing.assert_array_equal(model.encode("a card"), before)
    assert not np.allclose(result.per_query["random"]["gap"], result.per_query["untrained"]["gap"])
