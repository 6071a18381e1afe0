"""The losses and the callback on the sparse, the multi-vector and the cross-encoder trainer."""

from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict
from sentence_transformers.cross_encoder import losses as reranking
from sentence_transformers.multi_vector_encoder import losses as multi_vector
from sentence_transformers.multi_vector_encoder.data_collator import MultiVectorEncoderDataCollator
from sentence_transformers.multi_vector_encoder.scoring import xtr_scores
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from sentence_transformers.sparse_encoder.losses import CachedSpladeLoss, SparseMultipleNegativesRankingLoss, SpladeLoss
from support.training import (
    assert_same_loss_and_gradient,
    collect_features,
    get_logged_values,
    make_random_model,
    make_trainer,
)

import st_hardneg
from st_hardneg import ANCERefreshCallback, HardNegativeDataCollator

SPARSE = st_hardneg.SparseDenoisedMultipleNegativesRankingLoss
MULTI = st_hardneg.MultiVectorDenoisedMultipleNegativesRankingLoss
CACHED_MULTI = st_hardneg.CachedMultiVectorDenoisedMultipleNegativesRankingLoss
RERANKER = st_hardneg.CrossEncoderDenoisedMultipleNegativesRankingLoss
CACHED_RERANKER = st_hardneg.CachedCrossEncoderDenoisedMultipleNegativesRankingLoss


def wrap_in_splade(inner, outer=SpladeLoss, **options):
    return lambda model: outer(model, inner(model, scale=0.05), 1e-9, 1e-9, **options)


def bind_options(denoised, upstream, **options):
    return partial(denoised, **options), partial(upstream, **options)


UPSTREAM_MULTI = multi_vector.MultiVectorMultipleNegativesRankingLoss
LOSS_FACTORIES = {
    "sparse": (wrap_in_splade(SPARSE), wrap_in_splade(SparseMultipleNegativesRankingLoss)),
    "sparse cached": (
        wrap_in_splade(SPARSE, CachedSpladeLoss, mini_batch_size=3),
        wrap_in_splade(SparseMultipleNegativesRankingLoss),
    ),
    "multi": bind_options(MULTI, UPSTREAM_MULTI, score_mini_batch_size=3),
    "multi xtr": bind_options(MULTI, UPSTREAM_MULTI, similarity_fct=partial(xtr_scores, top_k=20), scale=5.0),
    "multi cached": (partial(CACHED_MULTI, mini_batch_size=3), UPSTREAM_MULTI),
    "reranker": bind_options(RERANKER, reranking.MultipleNegativesRankingLoss),
    "reranker all": bind_options(
        RERANKER, reranking.MultipleNegativesRankingLoss, num_negatives=None, activation_fn=None
    ),
    "reranker cached": (partial(CACHED_RERANKER, mini_batch_size=5), reranking.MultipleNegativesRankingLoss),
}


def run_backward_pass(model, loss, columns):
    torch.manual_seed(0)
    if type(model).__name__ == "CrossEncoder":
        inputs = [list(column) for column in columns]
    else:
        rows = [dict(zip("qpn", row, strict=False)) for row in zip(*columns, strict=True)]
        inputs = collect_features(MultiVectorEncoderDataCollator(model.preprocess)(rows))
    model.train().zero_grad()
    value = loss(inputs, None)
    value = sum(value.values()) if isinstance(value, dict) else value
    value.backward()
    return value.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", LOSS_FACTORIES)
def test_loss_equals_upstream_loss_unless_rows_share_positive(name, load_model, pairs, corpus):
    model = load_model(name.split()[0])
    denoised, upstream = (build(model) for build in LOSS_FACTORIES[name])
    columns = pairs["anchor"][:8], pairs["positive"][8:16], corpus[-8:]
    assert_same_loss_and_gradient(
        run_backward_pass(model, denoised, columns), run_backward_pass(model, upstream, columns), 1e-3
    )

    shared = pairs["anchor"][:8], ["One answer for all"] * 8
    assert run_backward_pass(model, upstream, shared)[0] > 1.5
    value, gradient = run_backward_pass(model, denoised, shared)
    assert value < 1e-3 and gradient.isfinite().all()


def test_dense_loss_masks_inside_splade_loss(load_model, pairs):
    model = load_model("sparse")
    loss = SpladeLoss(model, st_hardneg.DenoisedMultipleNegativesRankingLoss(model), 1e-9, 1e-9)
    assert run_backward_pass(model, loss, (pairs["anchor"][:8], ["One answer for all"] * 8))[0] < 1e-3


def test_reranker_loss_equals_naive_softmax_over_unmasked_documents(load_model):
    model = load_model("reranker")
    columns = ["cats", "dogs", "cats"], ["a feline", "a hound", "a kitten"], ["a fish", "a feline", ""]
    allowed = [["a feline", "a hound", "a fish"], ["a hound", "a feline", "a kitten", "a fish", "a feline"]]
    allowed.append(["a kitten", "a hound", "a fish"])
    scores = [
        model.predict([(query, text) for text in texts]) for query, texts in zip(columns[0], allowed, strict=True)
    ]
    expected = np.mean([-torch.tensor(row).log_softmax(0)[0] for row in scores])
    loss = RERANKER(model, num_negatives=None, scale=1.0, activation_fn=None)
    assert run_backward_pass(model, loss, columns)[0] == pytest.approx(expected, abs=1e-4)


def is_same_topic(query, _, document):
    return query.split()[-1] in document


@pytest.mark.parametrize("name", ["sparse", "sparse cached", "multi", "multi cached", "reranker", "reranker cached"])
def test_callback_mines_refreshes_masks_and_resumes(name, load_model, pairs, corpus, tmp_path):
    options = {"proposers": "bm25"} if "reranker" in name else {}

    def run_training(**resume):
        model = load_model(name.split()[0])
        callback = ANCERefreshCallback(corpus, num_negatives=2, judges=is_same_topic, every=2, **options)
        arguments = {"max_steps": 4, "save_strategy": "steps", "save_steps": 3, "per_device_train_batch_size": 8}
        trainer = make_trainer(
            model, pairs, tmp_path, LOSS_FACTORIES[name][0](model), [callback], eval_dataset=pairs.take(8), **arguments
        )
        trainer.train(**resume)
        return trainer, callback.negatives()

    trainer, negatives = run_training()
    assert [step for step, _ in get_logged_values(trainer, "refresh")] == [0, 2]
    assert not any(is_same_topic(query, "", text) for query, texts in negatives.items() for text in texts)
    for metric in ("batch_masked_share", "mined_gradient_share"):
        steps, fractions = zip(*get_logged_values(trainer, metric), strict=True)
        assert steps == (2, 4) and min(fractions) > 0  # at the refresh and at the end of training
    assert np.isfinite(trainer.evaluate()["eval_loss"])
    if "cached" not in name:
        assert run_training(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))[1] == negatives


@pytest.mark.parametrize("name", ["sparse", "multi"])
def test_trained_model_ranks_in_asynchronous_and_automatic_refresh(name, load_model, pairs, corpus, tmp_path):
    model = load_model(name)
    table = model.similarity(model.encode_query(list(pairs["anchor"])), model.encode_document(corpus)).fill_diagonal_(
        -9
    )
    options = {"every": "auto", "min_overlap": 1.0, "asynchronous": True, "veto_overlap": False}
    callback = ANCERefreshCallback(corpus, num_negatives=1, rank_window=(0, 1), **options)
    collator = HardNegativeDataCollator(model, pairs)
    trainer = make_trainer(
        model, pairs, tmp_path, LOSS_FACTORIES[name][0](model), [callback], collator, learning_rate=1e-9
    )
    trainer.train()
    negative_ids = [corpus.index(callback.negatives()[query][0]) for query in pairs["anchor"]]
    torch.testing.assert_close(table[range(48), negative_ids], table.amax(1), atol=1e-3, rtol=1e-3)
    assert get_logged_values(trainer, "probe_overlap")[0][1] > 0.95


def test_callback_matches_upstream_multi_vector_collator(load_model, pairs, corpus, tmp_path):
    model, recorded = load_model("multi"), []
    loss = UPSTREAM_MULTI(model)
    loss.register_forward_pre_hook(lambda _, arguments: recorded.append(arguments[0]))
    make_trainer(model, pairs, tmp_path, loss, [ANCERefreshCallback(corpus, num_negatives=2)], max_steps=1).train()
    assert [features["task"] for features in recorded[0]] == ["query", "document", "document", "document"]
    assert recorded[0][0]["input_ids"].shape[1] == 12


@pytest.mark.parametrize(
    "name", ["BinaryCrossEntropyLoss", "LambdaLoss", "ListNetLoss", "MultipleNegativesRankingLoss"]
)
def test_reranker_batch_layout_matches_loss(name, load_model, model_paths, pairs, corpus, tmp_path):
    model, recorded = load_model("reranker"), []
    loss = getattr(reranking, name)(model)
    loss.register_forward_pre_hook(lambda _, arguments: recorded.append(arguments))
    callback = ANCERefreshCallback({"faq": corpus}, num_negatives=2, proposers=model_paths["dense"])
    data = DatasetDict({"faq": pairs.add_column("id", range(48))})
    make_trainer(model, data, tmp_path, {"faq": loss}, [callback], max_steps=1, dataloader_num_workers=1).train()
    (queries, *documents), labels = recorded[0]
    expected = {row["anchor"]: [row["positive"], *callback.negatives("faq")[row["anchor"]]] for row in pairs}
    if name == "BinaryCrossEntropyLoss":
        assert documents == [[text for query in queries[::3] for text in expected[query]]]
        assert labels.tolist() == [1, 0, 0] * 16
    elif name == "MultipleNegativesRankingLoss":
        assert list(map(list, zip(*documents, strict=True))) == [expected[query] for query in queries]
    else:
        assert documents == [[expected[query] for query in queries]]
        assert torch.stack(labels).tolist() == [[1, 0, 0]] * 16


def test_callback_preserves_reranker_evaluation_labels(load_model, pairs, tmp_path):
    model = load_model("reranker")
    labeled = Dataset.from_dict({**pairs[:8], "label": [0.0] * 8})
    arguments = {"eval_dataset": labeled, "max_steps": 1, "learning_rate": 0.0}
    train = pairs.add_column("label", [1.0] * 48)
    trainer = make_trainer(model, train, tmp_path, reranking.BinaryCrossEntropyLoss(model), **arguments)
    before = trainer.evaluate()["eval_loss"]
    trainer.add_callback(ANCERefreshCallback(proposers="bm25"))
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(before)


@pytest.mark.parametrize(
    ("model_type", "loss", "options", "message"),
    [
        ("reranker", RERANKER, {}, "another model must propose"),
        ("reranker", RERANKER, {"proposers": "bm25", "every": "auto"}, "Unset it"),
        ("multi", MULTI, {"reencode": 0.5}, "Leave it at 1"),
        ("dense", CosineSimilarityLoss, {}, "no place for mined negatives"),
        ("multi", st_hardneg.DenoisedMultipleNegativesRankingLoss, {}, "Use MultiVectorDenoised"),
        ("reranker", st_hardneg.CachedDenoisedMultipleNegativesRankingLoss, {}, "Use CrossEncoderDenoised"),
        ("sparse", MULTI, {}, "Use SparseDenoised"),
        ("dense", RERANKER, {}, "Use DenoisedMultiple"),
        ("reranker", HardNegativeDataCollator, {}, "needs its default collator"),
    ],
)
def test_unsupported_configuration_is_rejected_before_encoding(
    model_type, loss, options, message, load_model, pairs, tmp_path
):
    model = load_model(model_type)
    model[0].register_forward_pre_hook(lambda *_: pytest.fail("The model was called."))
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(model, pairs, tmp_path, loss(model), [ANCERefreshCallback(**options)]).train()


@pytest.mark.parametrize(
    ("loss", "options", "random_count"),
    [
        (reranking.BinaryCrossEntropyLoss, {}, 2),
        (reranking.BinaryCrossEntropyLoss, {"rank_window": (0, 6)}, 0),
        (reranking.BinaryCrossEntropyLoss, {"min_score": 0.1}, 0),
        (RERANKER, {}, 0),
        (RERANKER, {"random_negatives": 3}, 3),
    ],
)
def test_reranker_without_in_batch_negatives_gets_random_negatives(loss, options, random_count, load_model, tmp_path):
    documents, queries = [f"d{n}" for n in range(2000)], [f"q{n}" for n in range(15)]
    model, proposer = load_model("reranker"), make_random_model(documents + queries)
    callback = ANCERefreshCallback(documents, proposers=proposer, judges=lambda q, p, d: d.endswith("7"), **options)
    pairs = Dataset.from_dict({"query": queries, "positive": documents[:15]})
    make_trainer(model, pairs, tmp_path, loss(model), [callback], max_steps=1).train()
    ranks = proposer.similarity(proposer.encode(queries), proposer.encode(documents)).argsort(descending=True).argsort()
    negatives = np.array([[int(text[1:]) for text in callback.negatives()[query]] for query in queries])
    is_random = np.take_along_axis(ranks.numpy(), negatives, 1) > 12
    assert is_random.mean(0).round().tolist() == [0] * (4 - random_count) + [1] * random_count
    assert (negatives % 10 != 7).all() and all(len(set(row)) == 4 for row in negatives)
