"""Distillation: a teacher's scores as the labels of fresh negatives."""

import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from sentence_transformers.cross_encoder import losses as reranking
from sentence_transformers.multi_vector_encoder.losses import MultiVectorDistillKLDivLoss
from sentence_transformers.sentence_transformer.losses import DistillKLDivLoss, MarginMSELoss, MatryoshkaLoss
from sentence_transformers.sparse_encoder.losses import SparseMarginMSELoss, SpladeLoss
from support.training import make_trainer

from st_hardneg import ANCERefreshCallback, DenoisedMultipleNegativesRankingLoss, HardNegativeMiner, Recipe, to_layout


def score_pair(query, document):
    normalized = (query + document).lower().replace(" ", "")  # invariant under tokenizing and decoding
    return zlib.crc32(normalized.encode()) % 100 / 10


class CountingTeacher:
    def __init__(self):
        self.calls = Counter()

    def __call__(self, query, document):
        self.calls[query, document] += 1
        return score_pair(query, document)


def record_loss_inputs(model, loss):
    """Return a list that records the texts and labels of each row that `loss` receives."""
    rows = []

    def record_batch(_, arguments):
        columns, labels = arguments
        if isinstance(columns[0], dict):
            columns = [
                model.tokenizer.batch_decode(column["input_ids"], skip_special_tokens=True) for column in columns
            ]
        rows.extend(zip(zip(*columns, strict=True), (label.tolist() for label in labels), strict=True))

    loss.register_forward_pre_hook(record_batch)
    return rows


STUDENT_LOSSES = {
    "dense": MarginMSELoss,
    "dense kl": DistillKLDivLoss,
    "dense matryoshka": lambda model: MatryoshkaLoss(model, MarginMSELoss(model), [384, 64]),
    "sparse": lambda model: SpladeLoss(model, SparseMarginMSELoss(model), 1e-5, 1e-5),
    "multi": MultiVectorDistillKLDivLoss,
    "reranker": reranking.MarginMSELoss,
}


@pytest.mark.parametrize("name", STUDENT_LOSSES)
def test_labels_match_teacher_scores_and_each_pair_is_scored_once(name, load_model, pairs, corpus, tmp_path):
    model, teacher = load_model(name.split()[0]), CountingTeacher()
    loss = STUDENT_LOSSES[name](model)
    rows = record_loss_inputs(model, loss)
    dataset = pairs.add_column("negatives", [["A ready negative", "And another"][: n % 3] for n in range(48)])
    dataset = dataset.add_column("label", [[0.5]] * 48)  # an earlier teacher's
    options = {"proposers": "bm25"} if name == "reranker" else {}
    callback = ANCERefreshCallback(corpus, teacher=teacher, num_negatives=2, every=1, **options)
    make_trainer(model, dataset, tmp_path, loss, [callback], dataloader_num_workers=int(name == "dense")).train()
    assert len(rows) == 48
    for (query, *documents), labels in rows:
        assert len(documents) == 5 and labels == pytest.approx([score_pair(query, text) for text in documents])
    assert set(teacher.calls.values()) == {1}
    assert 4 * 48 < len(teacher.calls) < 8 * 48  # later rounds bring some new negatives
    assert not callback.report.seen.keys() - {"suspects", "veto_overlap"}  # scoring vetoes nothing


def test_row_without_negatives_has_equal_labels_and_resume_reuses_scores(model, pairs, corpus, tmp_path):
    def run_training(teacher, **resume):
        loss = MarginMSELoss(model)
        rows = record_loss_inputs(model, loss)
        callback = ANCERefreshCallback(corpus, teacher=teacher, judges=lambda q, *_: "card" in q, every=99)
        make_trainer(model, pairs, tmp_path, loss, [callback], save_strategy="steps", save_steps=1).train(**resume)
        return rows

    rows, resumed_teacher = run_training(CountingTeacher()), CountingTeacher()
    assert [len(set(texts[1:])) == len(set(labels)) == 1 for texts, labels in rows if "card" in texts[0]] == [True] * 6
    assert run_training(resumed_teacher, resume_from_checkpoint=str(tmp_path / "checkpoint-1")) == rows[16:]
    assert not resumed_teacher.calls


def test_memory_check_does_not_call_teacher(model, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("st_hardneg.integration.memory_check.MIN_DOCUMENTS", 0)
    callback = ANCERefreshCallback(teacher=(teacher := CountingTeacher()), num_negatives=2)
    make_trainer(model, pairs, tmp_path, MarginMSELoss(model), [callback], max_steps=1).train()
    assert len(teacher.calls) == 3 * 48


def test_binary_cross_entropy_gets_probabilities(load_model, pairs, tmp_path):
    model = load_model("reranker")
    loss = reranking.BinaryCrossEntropyLoss(model)
    rows = record_loss_inputs(model, loss)
    make_trainer(
        model, pairs, tmp_path, loss, [ANCERefreshCallback(teacher=score_pair, proposers="bm25")], max_steps=1
    ).train()
    assert [label for _, label in rows] == pytest.approx([1 / (1 + np.exp(-score_pair(*pair))) for pair, _ in rows])


@pytest.mark.parametrize("model_type", ["reranker", "dense", "sparse"])
def test_named_teacher_scores_offline_rows_with_or_without_mining(model_type, load_model, model_paths, pairs, corpus):
    teacher, dataset = load_model(model_type), pairs.take(6).add_column("negative", corpus[-6:])
    recipe = Recipe().updated(miner={"teacher": model_paths[model_type]})
    for count, model in ((0, None), (2, "bm25")):
        miner = recipe.build_miner(model, dataset, corpus, num_negatives=count, show_progress_bar=False)
        for row in to_layout(dataset.map(miner, batched=True)):
            query, *documents = list(row.values())[:-1]
            if model_type == "reranker":
                expected = teacher.predict([(query, text) for text in documents], activation_fn=torch.nn.Identity())
            else:
                expected = teacher.similarity(teacher.encode_query([query]), teacher.encode_document(documents))[0]
            assert len(documents) == 2 + count and row["scores"] == pytest.approx(expected.tolist(), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (MarginMSELoss, {}, "MarginMSELoss needs a score for each mined negative"),
        (STUDENT_LOSSES["dense matryoshka"], {}, "teacher="),
        (DenoisedMultipleNegativesRankingLoss, {"teacher": score_pair}, "would ignore the teacher"),
        (MarginMSELoss, {"teacher": score_pair, "start": 1}, "Set it to 0"),
        (MarginMSELoss, {"teacher": score_pair, "num_negatives": 0}, "use HardNegativeMiner"),
        (DistillKLDivLoss, {"teacher": score_pair}, "needs scores in eval_dataset"),
    ],
)
def test_invalid_configuration_raises_before_encoding(loss, options, message, model, pairs, tmp_path):
    eval_dataset = pairs if loss is DistillKLDivLoss else None
    with pytest.raises(ValueError, match=message):
        trainer = make_trainer(
            model, pairs, tmp_path, loss(model), [ANCERefreshCallback(**options)], None, eval_dataset
        )
        model[0].register_forward_pre_hook(lambda *_: pytest.fail("The model was called."))
        trainer.train()


def test_teacher_requires_numeric_scores_and_negatives(pairs):
    rows = Dataset.from_dict({"query": ["a"], "positive": ["b"], "negative": ["c"]})
    with pytest.raises(TypeError, match="one number for each pair"):
        HardNegativeMiner(None, rows, num_negatives=0, teacher=lambda query, document: "high")
    with pytest.raises(ValueError, match="they have none"):
        HardNegativeMiner(None, pairs, num_negatives=0, teacher=score_pair)
