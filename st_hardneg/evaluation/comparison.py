"""Training one model on random, raw-mined and denoised negatives, and interpreting the differences."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from sentence_transformers.sentence_transformer import losses
from transformers import PrinterCallback

from st_hardneg.config.settings import LossSettings, suggest_name
from st_hardneg.corpus.columns import ColumnRule, Columns
from st_hardneg.corpus.datasets import Corpus, choose_columns, materialize_iterator, sample_columns, to_dataset
from st_hardneg.corpus.names import get_parent_column
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.loading import load_model
from st_hardneg.encoding.models import copy_model
from st_hardneg.evaluation.change import MetricChange, format_scores, format_table
from st_hardneg.evaluation.evaluator import HardNegativeEvaluator
from st_hardneg.evaluation.held_out import find_training_queries, hash_training_queries, split_queries
from st_hardneg.evaluation.metrics import RANKING_METRICS, QueryMetrics
from st_hardneg.integration.recipe import Recipe, assemble_loss
from st_hardneg.judges.factory import UserJudges
from st_hardneg.mining.job import MiningConfig
from st_hardneg.mining.miner import HardNegativeMiner
from st_hardneg.suspects.verdict_sources import CalibrationLike

ARMS = ("random", "raw", "denoised")
_TAILS = (0.007, 0.007)  # the intervals of the three pairs of arms together cover at least 95%


@dataclass(frozen=True)
class Comparison:
    """The held-out queries' metrics for `untrained`, `random`, `raw` and `denoised`, averaged over the seeds."""

    per_query: dict[str, QueryMetrics]
    seeds: tuple[int, ...]
    warnings: tuple[str, ...] = ()  # about the evaluation set, and from the denoised arm's miner
    clusters: np.ndarray | None = None  # as for `compute_paired_interval`

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each arm's mean of each ranking metric."""
        arms = self.per_query.items()
        return {arm: {name: float(metrics[name].mean()) for name in RANKING_METRICS} for arm, metrics in arms}

    def difference(self, arm: str, baseline: str = "random", metric: str = "ndcg@10") -> tuple[float, float, float]:
        """Return the mean `metric` of `arm` minus that of `baseline`, and the bounds of its 95% interval."""
        for name, valid_names in ((arm, self.per_query), (baseline, self.per_query), (metric, RANKING_METRICS)):
            if name not in valid_names:
                raise ValueError(f"The comparison has no {name!r}. {suggest_name(name, valid_names)}")
        return self._compare_arms(arm, baseline).intervals[metric]

    def _compare_arms(self, arm: str, baseline: str) -> MetricChange:
        return MetricChange(self.per_query[baseline], self.per_query[arm], self.clusters, _TAILS)

    def _is_better(self, arm: str, baseline: str) -> bool:
        return self._compare_arms(arm, baseline).verdict == "better"

    @property
    def label_noise(self) -> bool:
        """Whether raw mining is no better than random negatives, and significantly worse than another arm."""
        is_outperformed = self._is_better("random", "raw") or self._is_better("denoised", "raw")
        return is_outperformed and not self._is_better("raw", "random")

    @property
    def verdict(self) -> str:
        """An interpretation of the significant differences, with the next step."""
        notes = []
        if self.label_noise:
            is_worse = self._is_better("random", "raw")
            effect = "worse than" if is_worse else "worse than denoised ones, and no better than"
            notes.append(
                f"This is the signature of label noise: the hardest negatives trained a model {effect} random ones, "
                "as they do when many of them are false negatives. An audit lists the most probable."
            )
        elif self._is_better("raw", "random"):
            notes.append("Raw mining beat random negatives, so label noise does not limit this data.")
        if self._is_better("denoised", "random"):
            notes.append("Denoised negatives beat random ones.")
        elif self._is_better("random", "denoised"):
            notes.append("Denoised negatives did worse than random ones: try another recipe, or train without mining.")
        else:
            notes.append("Denoised and random negatives are within the noise: use more queries or training steps.")
        if self._is_better("raw", "denoised"):
            notes.append("Raw mining beat denoising, which may be discarding true negatives: try trusted-labels.")
        if all(self._is_better("untrained", arm) for arm in ARMS):
            notes.append("Every trained model is worse than the untrained one: lower the learning rate.")
        return " ".join(notes)

    def __str__(self) -> str:
        rows = [(arm, format_scores(metrics)) for arm, metrics in self.per_query.items()]
        for arm, baseline in (("raw", "random"), ("denoised", "random"), ("denoised", "raw")):
            rows.append((f"{arm} - {baseline}", self._compare_arms(arm, baseline).format_intervals()))
        query_count = len(self.per_query["random"]["top1"])
        legend = f"Brackets hold 95% intervals over {query_count:,} held-out queries. Seeds: {list(self.seeds)}."
        return "\n".join([format_table(rows), legend, self.verdict, *self.warnings])


def compare(
    model: SentenceTransformer | str,
    pairs: Dataset,
    corpus: Corpus = None,
    *,
    eval_pairs: Dataset | None = None,
    eval_corpus: Corpus = None,
    recipe: Recipe | str | Path | None = None,
    eval_share: float = 0.2,
    seeds: Sequence[int] | None = None,
    calibration: CalibrationLike | None = None,
    anchor_column: str | None = None,
    positive_column: str | None = None,
    negative_columns: Sequence[str] | None = None,
    ignore_labels: bool = False,
    show_progress_bar: bool = True,
    baseline: SentenceTransformer | None = None,
) -> Comparison:
    """Train three copies of `model` with `SentenceTransformerTrainer`, and evaluate them on held-out queries.

    Args:
        model: A model, which is not modified, or its name.
        pairs: Rows of an anchor and a positive. No arm trains on the dataset's negatives.
        corpus: Texts or a `Dataset` to mine from and to search. Default: the documents in `pairs`.
        eval_pairs: Pairs to evaluate on. Default: queries held out from `pairs`.
        eval_corpus: The documents to search for `eval_pairs`. Default: the training corpus.
        recipe: Settings of the denoised arm. All arms use its training arguments, scale and number of negatives.
        eval_share: Fraction of the queries to hold out, up to 2,000 queries, if `eval_pairs` is None.
        seeds: Each arm is trained once per seed. Default: the recipe's seed.
        calibration: Verdicts for the denoised arm, as for `ANCERefreshCallback`.
        anchor_column, positive_column, negative_columns, ignore_labels, show_progress_bar: As for `HardNegativeMiner`.
        baseline: The model that is scored as `untrained`. Default: `model`; if that is a name, as it was saved.

    Example::

        print(compare(model, pairs, corpus))
    """
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.from_pretrained(recipe or "balanced")
    seeded_recipes = [recipe.updated(training={"seed": seed}) for seed in seeds or [recipe.training.seed]]
    dataset, corpus = to_dataset(pairs), materialize_iterator(corpus)
    column_names = list(sample_columns(dataset))
    fields = filter(None, (recipe.miner.group_column, recipe.miner.match_column))
    metadata_columns = [name for field in fields if (name := get_parent_column(field, column_names)) in column_names]
    rule = ColumnRule(anchor_column, positive_column, negative_columns, metadata_columns, ignore_labels)
    columns = choose_columns(dataset, rule)
    relevance, pair_columns = RelevanceIndex(dataset, columns), [columns.anchor, columns.positive]
    held_out_count = _count_held_out(relevance.num_queries, eval_share) if eval_pairs is None else 0
    if isinstance(model, str):
        model, baseline = recipe.build_model(model), load_model(model) if baseline is None else baseline
    if not isinstance(model, SentenceTransformer):
        raise TypeError(f"compare trains a SentenceTransformer, and not a {type(model).__name__}.")
    if eval_pairs is None:
        split = split_queries(dataset, columns, model, held_out_count)
        dataset, eval_pairs = split.training, split.held_out
    eval_pairs = to_dataset(eval_pairs)
    if eval_corpus is None:
        eval_corpus = relevance.texts[np.arange(relevance.num_documents)] if corpus is None else corpus
    options: dict[str, Any] = {"batch_size": recipe.miner.batch_size, "show_progress_bar": show_progress_bar}
    if set(pair_columns) <= set(sample_columns(eval_pairs)):
        options |= {"anchor_column": columns.anchor, "positive_column": columns.positive}
    evaluator = HardNegativeEvaluator(eval_pairs, eval_corpus, ignore_labels=ignore_labels, **options)
    warnings, training_keys = [], hash_training_queries(dataset, columns.anchor, model)
    if overlap_count := int(find_training_queries(evaluator.queries, training_keys, model).sum()):
        warnings.append(f"{overlap_count:,} of the queries in eval_pairs are trained on too, which inflates scores.")

    per_query = {"untrained": evaluator.per_query(model if baseline is None else baseline)}
    del baseline
    dataset = dataset.select_columns([*pair_columns, *dict.fromkeys(metadata_columns)])
    trainer = _ArmTrainer(model, dataset, corpus, recipe, show_progress_bar)
    for arm in ARMS:
        runs = [evaluator.per_query(trainer.train_arm(arm, seeded, calibration)) for seeded in seeded_recipes]
        per_query[arm] = {name: np.mean([run[name] for run in runs], axis=0) for name in runs[0]}
    seeds = tuple(run.training.seed for run in seeded_recipes)
    return Comparison(per_query, seeds, (*warnings, *trainer.warnings), evaluator.query_clusters)


def _count_held_out(query_count: int, eval_share: float) -> int:
    count = round(eval_share * query_count) if 0 < eval_share < 1 else 0
    if not 2 <= count <= query_count - 2:
        raise ValueError(
            f"eval_share={eval_share} of {query_count:,} queries does not leave two for evaluation and two for "
            "training. Choose a fraction between 0 and 1 that does, add pairs, or pass eval_pairs."
        )
    return count


class _ArmTrainer:
    """Trains a copy of `model` for each arm. The first two columns of `pairs` are the anchor and the positive."""

    def __init__(self, model: Any, pairs: Dataset, corpus: Corpus, recipe: Recipe, show_progress_bar: bool) -> None:
        self.model, self.corpus, self.show_progress_bar = model, corpus, show_progress_bar
        anchor, positive = pairs.column_names[:2]
        self.column_options: dict[str, Any] = {"anchor_column": anchor, "positive_column": positive}
        self.column_options |= {"negative_columns": [], "ignore_labels": True}
        text_pairs = pairs.select_columns([anchor, positive])
        options = recipe.miner.model_dump(include={"num_negatives", "engine", "batch_size"}) | self.column_options
        options |= {"rank_window": (0, recipe.miner.num_negatives), "sampling": "top", "veto_overlap": False}
        # The raw arm mines the same documents as the denoised one, or their difference would not be due to denoising.
        document_count = RelevanceIndex(text_pairs, Columns(anchor, positive)).num_documents
        config = MiningConfig(recipe.miner, ColumnRule(), UserJudges((), recipe.miner, None), prefers_pairs=True)
        options["mine_from"] = "pairs" if document_count >= config.min_pair_documents else "corpus"
        self.raw_miner = HardNegativeMiner(model, text_pairs, corpus, show_progress_bar=show_progress_bar, **options)
        raw_rows = text_pairs.map(self.raw_miner, batched=True, keep_in_memory=True)
        self.datasets = {"random": text_pairs, "raw": raw_rows, "denoised": pairs}
        self.warnings: list[str] = []

    def train_arm(self, arm: str, recipe: Recipe, calibration: CalibrationLike | None) -> SentenceTransformer:
        """Return a copy of the model, trained on the negatives of `arm` with the settings of `recipe`."""
        model, dataset, callbacks = copy_model(self.model), self.datasets[arm], []
        if arm == "denoised":
            callbacks.append(recipe.build_callback(self.corpus, calibration=calibration, **self.column_options))
        prompts = {name: text for name, text in self.raw_miner.prompts.items() if name in dataset.column_names}
        with tempfile.TemporaryDirectory(prefix="st-hardneg-") as output_directory:
            arguments = recipe.build_training_arguments(
                output_directory,
                prompts=prompts or None,
                router_mapping=self.raw_miner.router_mapping,
                save_strategy="no",
                logging_strategy="no",
                report_to="none",
                disable_tqdm=not self.show_progress_bar,
                use_cpu=model.device.type == "cpu",
            )
            loss = recipe.build_loss(model) if callbacks else _build_upstream_loss(model, recipe)
            trainer = SentenceTransformerTrainer(model, arguments, dataset, loss=loss, callbacks=callbacks)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        reports = [report for callback in callbacks for report in callback.reports.values()]
        self.warnings = [warning for report in reports for warning in report.warnings]
        return model


def _build_upstream_loss(model: SentenceTransformer, recipe: Recipe) -> Any:
    options = recipe.loss.model_dump(exclude=set(LossSettings.model_fields))
    return assemble_loss(model, losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss, options)
