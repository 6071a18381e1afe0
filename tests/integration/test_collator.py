import pytest
import torch
from datasets import Dataset, DatasetDict
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from support.training import collect_features, make_random_model, make_trainer, preprocess_columns, record_batches

from st_hardneg import DenoisedMultipleNegativesRankingLoss as Denoised
from st_hardneg import HardNegativeDataCollator


def test_positive_from_another_batch_is_masked_in_any_spelling(model):
    rows = [{"q": "cats", "d": "A feline"}, {"q": "dogs", "d": "a  KITTEN"}, {"q": "Cats", "d": "a kitten"}]
    actual = Denoised(model)(collect_features(HardNegativeDataCollator(model, Dataset.from_list(rows))(rows[:2])), None)
    scores = 20 * model.similarity(model.encode(["dogs"]), model.encode(["a kitten", "a feline"]))
    torch.testing.assert_close(actual, -scores.log_softmax(1)[0, 0] / 2, atol=1e-4, rtol=1e-4)


def test_collator_accepts_ragged_lists_and_missing_values(model):
    lists = [["red", "green"], [], ["blue", "", None], None]
    rows = [
        {"id": n, "q": f"q{n}", "d": f"d{n}", "negatives": negatives, "url_id": "x"}
        for n, negatives in enumerate(lists)
    ]
    features = collect_features(HardNegativeDataCollator(model, Dataset.from_list(rows))(rows))
    documents = model.encode(["d0", "d1", "d2", "d3", "red", "green", "blue"])
    scores = 20 * model.similarity(model.encode(["q0", "q1", "q2", "q3"]), documents)
    expected = torch.nn.functional.cross_entropy(scores, torch.arange(4))
    torch.testing.assert_close(Denoised(model)(features, None), expected, atol=1e-4, rtol=1e-4)
    assert MultipleNegativesRankingLoss(model)(features, None).isfinite()
    negative_texts = {
        t for f in features[2:] for t in model.tokenizer.batch_decode(f["input_ids"], skip_special_tokens=True)
    }
    assert negative_texts == {"red", "green", "blue"}


def test_empty_text_error_names_row(model, pairs):
    with pytest.raises(ValueError, match="Row 48 has an empty 'positive'"):
        HardNegativeDataCollator(model, pairs.add_item({"anchor": "a", "positive": ""}))
    with pytest.raises(ValueError, match="Row 1 of the batch has an empty 'anchor'"):
        HardNegativeDataCollator(model)([pairs[0], {"anchor": None, "positive": "b"}])


def test_query_with_many_positives_adds_little_padding():
    rows = [{"q": "wide", "d": f"d{n}"} for n in range(10_000)] + [{"q": f"q{n}", "d": f"e{n}"} for n in range(63)]
    model = make_random_model({text for row in rows for text in row.values()})
    batch = HardNegativeDataCollator(model, Dataset.from_list(rows).to_iterable_dataset())(rows[-64:])
    assert sum(value.numel() for value in batch.values()) < 4 * 10_000


def test_documents_of_same_group_are_masked(model):
    rows = [{"q": "one", "d": "first", "page": 1}, {"q": "two", "d": "second", "page": 1}]
    collator = HardNegativeDataCollator(model, Dataset.from_list(rows), group_column="page")
    assert Denoised(model)(collect_features(collator(rows)), None) == 0
    assert Denoised(model)(preprocess_columns(model, ["one", "two"], ["first", "second"]), None) > 0


@pytest.mark.parametrize("workers", [{}, {"dataloader_num_workers": 1}])
def test_training_prompts_apply_and_negatives_inherit_positive_prompt(model, pairs, tmp_path, workers):
    data = DatasetDict({name: pairs.select(range(4)).add_column("negatives", [["x", "y"]] * 4) for name in "ab"})
    prompts = {"a": {"anchor": "ask ", "positive": "tell "}, "b": "both "}
    trainer = make_trainer(
        model, data, tmp_path, collator=HardNegativeDataCollator(model, data), prompts=prompts, **workers
    )
    batches = record_batches(trainer)
    trainer.train()
    starts = {tuple(text.split()[0] for text in row) for batch in batches for row in batch}
    assert starts == {("ask", "tell", "tell", "tell"), ("both",) * 4}


def test_stream_is_masked_by_all_of_its_rows(model, tmp_path):
    rows = [("a", "x"), ("b", "y"), ("a", "y"), ("b", "x")]
    stream = Dataset.from_list([{"q": q, "d": d} for q, d in rows]).to_iterable_dataset()
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "prompts": "p: "}
    assert make_trainer(model, stream, tmp_path, **options).train().training_loss > 0
    collator = HardNegativeDataCollator(model, stream)
    assert make_trainer(model, stream, tmp_path, collator=collator, **options).train().training_loss == 0
