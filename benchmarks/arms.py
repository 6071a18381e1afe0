"""The ways of training that the quality benchmarks compare, all through the public interfaces."""

import zlib
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO

import numpy as np
from common import RetrievalData, group_by_query, to_pairs
from datasets import Dataset
from sentence_transformers.sentence_transformer.losses import CachedGISTEmbedLoss, MultipleNegativesRankingLoss
from sentence_transformers.util import mine_hard_negatives

from st_hardneg import (
    ANCERefreshCallback,
    DenoisedMultipleNegativesRankingLoss,
    HardNegativeMiner,
    Recipe,
)
from st_hardneg.suspects.fixed import FixedCountEstimator


def create_judge(data: RetrievalData, error_rate: float):
    """Knows the full labels, and gives the wrong verdict on a fixed `error_rate` of all questions."""
    relevant = group_by_query(data.full)

    def is_relevant(query, _, document):
        return (document in relevant[query]) != (zlib.crc32((query + document).encode()) < error_rate * 2**32)

    return is_relevant


CALIBRATED = {
    "verdicts": lambda data: create_judge(data, 0.0),
    "noisy-verdicts": lambda data: create_judge(data, 0.1),
    "dev-labels": lambda data: to_pairs(data.dev),
}


@dataclass
class Setup:
    rows: Dataset
    loss: object
    callbacks: tuple = ()


def mine_with_upstream(
    model, data: RetrievalData, count: int, margin: float | None, use_corpus: bool = True
) -> Dataset:
    """The upstream miner's negatives. With a margin it searches deep and keeps short rows, which is its best."""
    options = {} if margin is None else {"relative_margin": margin, "range_max": 500}
    with redirect_stdout(StringIO()):
        lists = mine_hard_negatives(
            to_pairs(data.train),
            model,
            corpus=data.corpus if use_corpus else None,
            num_negatives=count,
            output_format="labeled-list",
            verbose=False,
            **options,
        )
    mined, rng = {row["anchor"]: row["positive"][1:] for row in lists}, np.random.default_rng(0)
    rows = data.pairs()
    pool = data.corpus if use_corpus else [text for _, text in data.train]
    filled = [[*mined.get(q, []), *(pool[i] for i in rng.integers(len(pool), size=count))] for q in rows["anchor"]]
    for index in range(count):
        rows = rows.add_column(f"mined_negative_{index + 1}", [negatives[index] for negatives in filled])
    return rows


def create_setup(arm: str, model, new_model, data: RetrievalData, count: int, seed: int, options: dict) -> Setup:
    """Return the setup of `arm`, with the miner's or callback's `options`. docs/quality.md lists the arms."""
    upstream_loss, denoised_loss = MultipleNegativesRankingLoss(model), DenoisedMultipleNegativesRankingLoss(model)
    pairs, settings = data.pairs(), {"num_negatives": count, "seed": seed} | options
    if arm == "in-batch":
        return Setup(pairs, upstream_loss)
    if arm.startswith(("upstream-", "gist-")):  # then pairs or corpus, then an optional relative margin
        loss_name, source, *margin = arm.split("-")
        rows = mine_with_upstream(model, data, count, float(*margin) if margin else None, source == "corpus")
        if loss_name == "gist":  # the uncached GISTEmbedLoss takes one negative at most
            return Setup(rows, CachedGISTEmbedLoss(model, new_model(), temperature=0.05))
        return Setup(rows, upstream_loss)
    if arm == "offline":
        miner = HardNegativeMiner(model, pairs, data.corpus, show_progress_bar=False, **settings)
        return Setup(pairs.map(miner, batched=True), denoised_loss)
    if arm == "ours-corpus":
        return Setup(pairs, denoised_loss, (ANCERefreshCallback(data.corpus, mine_from="corpus", **settings),))
    if arm.startswith("count-"):
        callback = ANCERefreshCallback(data.corpus, **settings)
        callback.suspect_estimator = FixedCountEstimator(int(arm.removeprefix("count-")))
        return Setup(pairs, denoised_loss, (callback,))
    if arm == "ours":
        return Setup(pairs, denoised_loss, (ANCERefreshCallback(data.corpus, **settings),))
    if arm.startswith("recipe-"):  # its training arguments are not used, so that the arms stay comparable
        recipe = Recipe.from_pretrained(arm.removeprefix("recipe-"))
        return Setup(pairs, recipe.build_loss(model), (recipe.build_callback(data.corpus, **settings),))
    if arm in CALIBRATED:
        return Setup(
            pairs, denoised_loss, (ANCERefreshCallback(data.corpus, calibration=CALIBRATED[arm](data), **settings),)
        )
    raise ValueError(f"Unknown arm {arm!r}")
