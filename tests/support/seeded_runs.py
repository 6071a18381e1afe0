"""Seeded mining jobs, losses and training runs, through the public interface.

`stored/seeded-runs.json` holds their expected results.
"""

import tempfile

import numpy as np
from datasets import Dataset

from st_hardneg import (
    ANCERefreshCallback,
    CachedDenoisedMultipleNegativesRankingLoss,
    DenoisedMultipleNegativesRankingLoss,
    HardNegativeDataCollator,
    HardNegativeMiner,
)
from support.training import collect_features, make_lookup_model, make_trainer

DIRECTIONS = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")


def make_seeded_dataset(topics=12, size=10):
    """Return a model, pairs and a corpus in which each topic has `size` equally relevant documents."""
    rng, vectors, rows = np.random.default_rng(0), {}, []
    for topic, centroid in enumerate(rng.normal(size=(topics, 24))):
        for text in (f"{prefix}{index} topic{topic}" for prefix in "qd" for index in range(size)):
            vectors[text] = np.float32(centroid + rng.normal(size=24))
        rows += [{"query": f"q{n} topic{topic}", "positive": f"d{rng.integers(size)} topic{topic}"} for n in range(4)]
    return make_lookup_model(vectors), Dataset.from_list(rows), [text for text in vectors if text[0] == "d"]


def run_miner(**options):
    model, pairs, corpus = make_seeded_dataset()
    miner = HardNegativeMiner(model, pairs, corpus, num_negatives=2, show_progress_bar=False, **options)
    new_columns = miner(pairs[:])
    return {
        "negatives": [corpus.index(text) for texts in new_columns.values() for text in texts],
        **miner.report.rejected,
    }


def run_loss(loss_class, **options):
    model, pairs, corpus = make_seeded_dataset()
    rows = pairs.add_column("negative", corpus[:48]).add_column("negatives", [[text] for text in corpus[-48:]])
    batch = HardNegativeDataCollator(model, rows)(rows.to_list()[:16])
    loss = loss_class(model.train(), **options)(collect_features(batch), None)
    loss.backward()
    return {"values": [loss.item(), model[0].table.grad.norm().item()]}


def run_training(**options):
    model, pairs, corpus = make_seeded_dataset()
    callback = ANCERefreshCallback(corpus, num_negatives=2, every=2, **options)
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = make_trainer(model, pairs, output_directory, callbacks=[callback], max_steps=5, learning_rate=0.05)
        loss = trainer.train().training_loss
    negatives = [corpus.index(text) for _, texts in sorted(callback.negatives().items()) for text in texts]
    return {"negatives": negatives, "values": [loss]}


def veto_every_third(query, positive, document):
    return int(document[1]) % 3 == 0


RUNS = {
    "automatic window": lambda: run_miner(),
    "automatic window, fused": lambda: run_miner(proposers=["model", "bm25"], seed=3),
    "fixed window": lambda: run_miner(rank_window=(3, 20), seed=1),
    "margin": lambda: run_miner(rank_window=(0, 10), alpha=0.9, sampling="top"),
    "judges": lambda: run_miner(rank_window=(0, 6), judges=[veto_every_third], near_duplicates=0.9),
    "fusion": lambda: run_miner(rank_window=(0, 20), proposers=["model", "bm25"]),
    "loss": lambda: run_loss(DenoisedMultipleNegativesRankingLoss),
    "loss, alpha": lambda: run_loss(DenoisedMultipleNegativesRankingLoss, alpha=0.9, directions=DIRECTIONS),
    "loss, debiased": lambda: run_loss(DenoisedMultipleNegativesRankingLoss, debias=(0.01, 0.1), beta=2.0),
    "cached loss": lambda: run_loss(CachedDenoisedMultipleNegativesRankingLoss, mini_batch_size=4),
    "training, automatic window": lambda: run_training(),
    "training, fixed window": lambda: run_training(rank_window=(2, 12)),
    "training, partial refresh": lambda: run_training(rank_window=(2, 12), reencode=0.5),
}
