"""The callback's pool of documents, and what depends on it."""

from pathlib import Path

import pytest
from support.topics import make_synthetic_dataset
from support.training import get_logged_values, make_trainer

from st_hardneg import ANCERefreshCallback
from st_hardneg.mining.result import MiningResult


def train_model(output_directory, checkpoint=None, save_strategy="no", **options):
    """Train for two epochs of 4 steps, on pairs with over 64 documents and a corpus with 160."""
    model, pairs, corpus = make_synthetic_dataset([4] * 40, queries_per_topic=4)
    callback = ANCERefreshCallback(corpus, **options)
    arguments = {"per_device_train_batch_size": 40, "num_train_epochs": 2, "learning_rate": 0, "save_steps": 5}
    trainer = make_trainer(model, pairs, output_directory, None, [callback], save_strategy=save_strategy, **arguments)
    trainer.save_model = lambda directory, **_: Path(directory).mkdir(exist_ok=True)
    trainer._load_from_checkpoint = lambda _: None
    trainer.train(resume_from_checkpoint=checkpoint)
    uses_corpus = bool(set().union(*callback.negatives().values()) - set(pairs["positive"]))
    return uses_corpus, [step for step, _ in get_logged_values(trainer, "refresh")], callback


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (False, [0, 2, 4, 6])),
        ({"every": "epoch"}, (False, [0, 4])),
        ({"judges": [lambda query, positive, document: False]}, (False, [0, 4])),
        ({"mine_from": "corpus"}, (True, [0, 4])),
    ],
)
def test_pairs_are_mined_twice_per_epoch_where_that_is_cheap(tmp_path, options, expected):
    assert train_model(tmp_path, **options)[:2] == expected


def test_run_from_an_earlier_release_resumes_with_its_corpus(tmp_path):
    expected = train_model(tmp_path, save_strategy="steps", mine_from="corpus")[2].negatives()
    (path,) = tmp_path.glob("checkpoint-5/hard_negatives/*.safetensors")
    result, metadata = MiningResult.load(path)
    del metadata["prefers_pairs"]
    result.save(path, metadata)
    uses_corpus, steps, callback = train_model(tmp_path, str(tmp_path / "checkpoint-5"), save_strategy="steps")
    assert uses_corpus and steps == [0, 4] and callback.negatives() == expected
    assert train_model(tmp_path, str(tmp_path / "checkpoint-8"))[2].negatives() == expected


def test_summary_of_a_fixed_window_has_no_estimate(tmp_path):
    summary = train_model(tmp_path, rank_window=(0, 10))[2].summaries[None]
    assert summary.suspects_per_query is None and "were not estimated" in str(summary)
