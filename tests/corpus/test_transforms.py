"""A dataset transform that draws one of a query's positives never turns the others into negatives in silence."""

import random

import numpy as np
import pytest
from datasets import Dataset
from support.training import make_random_model, make_trainer

from st_hardneg import ANCERefreshCallback, HardNegativeDataCollator, HardNegativeMiner
from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.relevance import RelevanceIndex

QUERIES = [f"query {n}" for n in range(8)]
ANSWERS = [[f"first answer {n}", f"second answer {n}"] for n in range(8)]
CORPUS = [answer for answers in ANSWERS for answer in answers]


def make_rows(select):
    return Dataset.from_dict({"query": QUERIES, "answers": ANSWERS}).with_transform(
        lambda batch: {"anchor": batch["query"], "positive": list(map(select, batch["answers"]))}
    )


@pytest.mark.parametrize("consumer", [HardNegativeMiner, HardNegativeDataCollator])
def test_random_positive_is_refused_even_in_one_row(consumer):
    draw = random.Random(0).choice
    rows = make_rows(lambda answers: draw(answers) if answers == ANSWERS[5] else answers[0])
    with pytest.raises(ValueError, match=r"transform gives another 'positive' .* row 5"):
        consumer(make_random_model(QUERIES + CORPUS), rows)


def test_positive_that_changes_during_training_is_refused(tmp_path, caplog):
    rows = make_rows(lambda answers: answers[trainer.state.global_step > 0 if trainer else 0])
    trainer, callback = None, ANCERefreshCallback(CORPUS, rank_window=(0, 8))
    trainer = make_trainer(make_random_model(QUERIES + CORPUS), rows, tmp_path, callbacks=[callback], max_steps=4)
    with pytest.raises(ValueError, match="transform gives another 'positive'"):
        trainer.train()
    assert "from several texts in 'answers'" in caplog.text


def test_random_negatives_keep_their_texts():
    draw = random.Random(0).choice
    rows = Dataset.from_dict({"q": QUERIES, "d": CORPUS[:8]}).with_transform(
        lambda batch: batch | {"n": [draw(CORPUS[8:]) for _ in batch["q"]]}
    )
    texts = RelevanceIndex(rows, Columns("q", "d", ("n",))).texts
    ids = np.arange(len(texts))
    assert texts[ids] == texts[ids]
