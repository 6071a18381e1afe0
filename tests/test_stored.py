"""Files that a release wrote still open. Never regenerate those in `stored/`; add new ones beside them.

`test_docs.py` runs each release's examples.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import MarginMSELoss
from support.seeded_runs import make_seeded_dataset
from support.training import make_random_model, make_trainer

from st_hardneg import ANCERefreshCallback, HardNegativeMiner, Recipe, read_pairs, read_review, to_layout

STORED = Path(__file__).parent / "stored"
FIRST_RELEASE, SECOND_RELEASE = STORED / "release-0.1", STORED / "release-54326f3"


def read_json(path):
    return json.loads(path.read_bytes())


def resume_training(trainer, checkpoint):
    trainer._load_from_checkpoint = lambda _: None  # the stored checkpoints have no weights
    trainer.train(resume_from_checkpoint=str(checkpoint))


def create_failing_judge():
    def is_same_topic(query, positive, document):
        pytest.fail("The judge was called although its verdicts are stored.")

    is_same_topic.cache_key = "same topic"
    return is_same_topic


def test_partial_recipe_loads():
    recipe = Recipe.from_pretrained(STORED / "recipe-1.yaml")
    assert (recipe.miner.rank_window, recipe.loss.scale, recipe.refresh.every) == ((10, 60), 50, 100)


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE], ids=lambda path: path.name)
def test_saved_recipe_keeps_every_value(release):
    expected = yaml.safe_load((release / "recipe.yaml").read_bytes())
    actual = Recipe.from_pretrained(release / "recipe.yaml").model_dump(mode="json")
    for name, section in expected.items():
        assert ({key: actual[name][key] for key in section} if isinstance(section, dict) else actual[name]) == section


def test_format_1_checkpoint_restores_negatives(tmp_path):
    documents, queries = [f"d{n}" for n in range(40)], [f"q{n}" for n in range(8)]
    callback, pairs = ANCERefreshCallback(documents, every=100), Dataset.from_dict({"q": queries, "d": documents[:8]})
    model = make_random_model([*documents, *queries], seed=1)  # would mine other negatives than the stored ones
    resume_training(make_trainer(model, pairs, tmp_path, callbacks=[callback], max_steps=2), STORED / "checkpoint-1")
    assert callback.negatives() == read_json(STORED / "negatives-1.json")


@pytest.mark.parametrize(("name", "reencode", "encoded_count"), [("full", 1.0, 168), ("partial", 0.5, 84)])
def test_format_1_checkpoint_restores_embeddings(tmp_path, name, reencode, encoded_count):
    model, pairs, corpus = make_seeded_dataset()
    callback, steps = ANCERefreshCallback(corpus, num_negatives=2, every=2, reencode=reencode), []
    rows = pairs.add_column("negative", corpus[:48])
    trainer = make_trainer(model, rows, tmp_path, callbacks=[callback], max_steps=3)
    trainer.loss.register_forward_pre_hook(lambda *_: steps.append((callback.negatives(), model[0].encoded)))
    trainer.loss.register_forward_hook(lambda *_: setattr(model[0], "encoded", 0))
    resume_training(trainer, FIRST_RELEASE / f"checkpoint-{name}")
    assert steps[0] == (read_json(FIRST_RELEASE / "negatives.json"), 0)
    assert steps[1][1] == encoded_count  # a partial refresh builds on the stored embeddings


def test_format_2_checkpoint_restores_verdicts(tmp_path):
    model, pairs, corpus = make_seeded_dataset()
    callback = ANCERefreshCallback(corpus, num_negatives=2, every=2, calibration=create_failing_judge())
    trainer, steps = make_trainer(model, pairs, tmp_path, callbacks=[callback], max_steps=3), []
    trainer.loss.register_forward_pre_hook(lambda *_: steps.append(callback.negatives()))
    resume_training(trainer, SECOND_RELEASE / "checkpoint-verdicts")
    assert steps[0] == read_json(SECOND_RELEASE / "checkpoint-verdicts/negatives.json")
    assert callback.report.verdicts == 40  # the refresh after step 2 reuses them


def test_format_2_checkpoint_restores_teacher_scores(tmp_path):
    model, pairs, corpus = make_seeded_dataset()
    callback = ANCERefreshCallback(corpus, num_negatives=2, every=100, teacher=lambda query, document: -1.0)
    trainer, labels = make_trainer(model, pairs, tmp_path, MarginMSELoss(model), [callback], max_steps=2), []
    trainer.loss.register_forward_pre_hook(lambda _, arguments: labels.append(arguments[1]))
    resume_training(trainer, SECOND_RELEASE / "checkpoint-teacher")
    assert callback.negatives() == read_json(SECOND_RELEASE / "checkpoint-teacher/negatives.json")
    assert set(np.unique(labels[0])) == {9, 10}  # the stored teacher returned each document's length


def test_verdict_store_replaces_judge_calls(tmp_path):
    shutil.copytree(SECOND_RELEASE / "verdicts", tmp_path / "cache")
    model, pairs, corpus = make_seeded_dataset()
    options = {"num_negatives": 2, "rank_window": (0, 30), "sampling": "top", "cache_dir": tmp_path / "cache"}
    miner = HardNegativeMiner(model, pairs, corpus, judges=[create_failing_judge()], **options)
    assert miner(pairs[:]) == read_json(SECOND_RELEASE / "verdicts/negatives.json")
    assert miner.report.rejected["is_same_topic"] > 0


def test_marked_review_sheet_loads():
    review = read_review(FIRST_RELEASE / "review.csv")
    assert (list(review.marks.values()), review.unmarked) == ([True, False, True, False, True], 1)
    assert HardNegativeMiner(*make_seeded_dataset(), calibration=FIRST_RELEASE / "review.csv").report.verdicts == 5
    assert len(review.apply(make_seeded_dataset()[1])) == 48 + 3


@pytest.mark.parametrize("path", sorted(FIRST_RELEASE.glob("mined-*")), ids=lambda path: path.stem)
def test_mined_rows_load_in_every_layout(path):
    expected = map(json.loads, (FIRST_RELEASE / "mined-triplet.jsonl").read_text().splitlines())
    actual = to_layout(read_pairs(path).pairs, "triplet")
    assert {tuple(row.values())[:3] for row in actual} == {tuple(row.values())[:3] for row in expected}
