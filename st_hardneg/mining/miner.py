"""The offline miner: one round of mining, as a function for `datasets.map`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from datasets import Dataset, Features, IterableDataset, List, Value
from sentence_transformers import CrossEncoder

from st_hardneg.config.settings import check_keyword_names
from st_hardneg.corpus.columns import is_list
from st_hardneg.corpus.datasets import Corpus, sample_columns
from st_hardneg.corpus.names import LABEL_COLUMNS
from st_hardneg.judges.base import JudgeLike
from st_hardneg.judges.factory import find_cross_encoder_judge
from st_hardneg.judges.scorers import ScoreCache
from st_hardneg.log import logger
from st_hardneg.mining.job import MiningJob
from st_hardneg.mining.offline import create_offline_job, get_prompt_arguments
from st_hardneg.mining.pair_scores import PairScores
from st_hardneg.mining.report import MiningReport
from st_hardneg.mining.rows import MinedRows
from st_hardneg.retrieval.base import PairScorer, Retriever
from st_hardneg.retrieval.factory import Model
from st_hardneg.suspects.base import SuspectEstimator
from st_hardneg.suspects.verdict_sources import CalibrationLike


class HardNegativeMiner:
    """Mine negatives for `pairs` now; `pairs.map(miner, batched=True)` then adds them as columns.

    Args:
        model: A dense, sparse or multi-vector model or its name, 'bm25', `StoredVectors`, or a function from texts to
            vectors.
        pairs: Rows of an anchor and a positive. A stream is read once.
        corpus: Texts or a `Dataset` to mine from, subject to `mine_from`. By default, the documents of `pairs`.
        num_negatives: Number of negatives to mine per row.
        mine_from: Pool of negatives: 'pairs', 'corpus', or 'auto' (the pairs, where they suffice).
        random_negatives: How many negatives to sample from the whole corpus. Default: half for a reranker, else 0.
        rank_window: Ranks to sample from: 'auto', or lo,hi (zero-based, half-open, positives not counted).
        alpha: Reject scores above this fraction of the positive's score.
        absolute_margin: Reject scores above the positive's minus this margin.
        max_score: Reject candidates that score above this value.
        min_score: Reject candidates that score below this value.
        sampling: Sample at random, or in rank order.
        seed: Random seed of the sampling.
        proposers: Retrievers: 'model', 'bm25' or another model. Several are fused.
        guide: A frozen model that vetoes candidates it scores above the positive.
        cross_encoder: A cross-encoder that vetoes candidates it scores above the positive.
        teacher: A model that scores each row's documents, as labels for a distillation loss.
        veto_overlap: Veto chunks that overlap, contain or lie within a positive.
        near_duplicates: Veto texts with this Jaccard similarity to a positive.
        group_column: Exclude documents that match a positive in this column.
        match_column: Mine only documents that match a positive in this column.
        calibration: Relevance verdicts for estimating the false negatives: a function `(query, positive, document) ->
            bool`, a marked review sheet, or fully labeled pairs.
        calibration_budget: Maximum number of `calibration` verdicts.
        judge_budget: Maximum number of calls to the functions in `judges`.
        judge_concurrency: Maximum concurrent calls to an `async` judge.
        engine: Search engine; 'auto' selects by size.
        batch_size: Texts per encoding batch; a packed batch has 2,048 tokens per text.
        exclude: Texts that are never used as negatives, such as a test set's passages.
        judges: Functions `(query, positive, document) -> bool`, `async` or not, or `Judge` objects, that veto.
        anchor_column: The query column. By default it is detected by name, or else by position.
        positive_column: The positive column, detected in the same way.
        negative_columns: The columns of existing negatives. By default, those with a conventional name.
        ignore_labels: Treat every row as a positive pair, even if a column looks like labels.
        existing: Keep or replace the dataset's negatives. Replaced ones can still be mined.
        query_prompt: Prefix of each query. By default, the prompt of `encode_query`.
        corpus_prompt: Prefix of each document. By default, the prompt of `encode_document`.
        query_prompt_name: Name of the model's prompt for queries, instead of `query_prompt`.
        corpus_prompt_name: Name of the model's prompt for documents, instead of `corpus_prompt`.
        router_mapping: For a `Router` model, each column's route, as in the training arguments.
        include_positives: Output the unfiltered top of the ranking, positives included, to evaluate a reranker.
        output_scores: Add `scores`: the positive's, then every negative's. A teacher always adds its scores.
        cache_dir: Directory that caches embeddings and verdicts for a later or an interrupted job.
        show_progress_bar: Show the progress of encoding and mining.
        distributed: Shard the work across the processes of `torch.distributed`, which must all build the miner.

    Example::

        miner = HardNegativeMiner(model, pairs, corpus=corpus, num_negatives=4)
        train = pairs.map(miner, batched=True).select_columns(miner.columns)
        print(miner.report)
    """

    suspect_estimator: SuspectEstimator | None = None  # a subclass may set it to override the default estimator

    @check_keyword_names
    def __init__(
        self,
        model: Model | None,
        pairs: Dataset | IterableDataset,
        corpus: Corpus = None,
        *,
        num_negatives: int = 4,
        mine_from: Literal["auto", "pairs", "corpus"] = "auto",
        random_negatives: int | None = None,
        rank_window: Literal["auto"] | tuple[int, int] = "auto",
        alpha: float | None = None,
        absolute_margin: float | None = None,
        max_score: float | None = None,
        min_score: float | None = None,
        sampling: Literal["random", "top"] = "random",
        seed: int = 0,
        proposers: Model | Sequence[Model] = ("model",),
        guide: Model | None = None,
        cross_encoder: CrossEncoder | str | None = None,
        teacher: CrossEncoder | Model | Callable[[str, str], float] | None = None,
        veto_overlap: bool = True,
        near_duplicates: float | None = None,
        group_column: str | None = None,
        match_column: str | None = None,
        calibration: CalibrationLike | None = None,
        calibration_budget: int = 200,
        judge_budget: int | None = None,
        judge_concurrency: int = 16,
        engine: Literal["auto", "exact", "faiss"] = "auto",
        batch_size: int = 32,
        exclude: Corpus = None,
        judges: JudgeLike | Sequence[JudgeLike] = (),
        anchor_column: str | None = None,
        positive_column: str | None = None,
        negative_columns: Sequence[str] | None = None,
        ignore_labels: bool = False,
        existing: Literal["keep", "replace"] = "keep",
        query_prompt: str | None = None,
        corpus_prompt: str | None = None,
        query_prompt_name: str | None = None,
        corpus_prompt_name: str | None = None,
        router_mapping: Mapping[str, str] | None = None,
        include_positives: bool = False,
        output_scores: bool = False,
        cache_dir: str | Path | None = None,
        show_progress_bar: bool = True,
        distributed: bool = True,
    ) -> None:
        # Mined rows carry no suspects to the loss, so the job has no `loss_settings`.
        job = create_offline_job(locals(), estimator=self.suspect_estimator, prefers_pairs=True)
        sample = sample_columns(job.rows)
        input_columns, output_scores = set(sample), output_scores or teacher is not None
        if output_scores and "scores" in input_columns:
            raise ValueError("The pairs already have a 'scores' column, which the new scores would replace. Rename it.")
        self.settings, labels, scorer = job.settings, job.labels, job.teacher
        if job.columns.negatives and not output_scores and (stale := input_columns & {"neg_scores", *LABEL_COLUMNS}):
            logger.warning(f"{sorted(stale)} will not cover the mined negatives. output_scores=True rescores all.")

        if self.settings.num_negatives:
            result, _, retriever = job.run_round(job.model, None)
            negatives, report = result.negatives, result.report
            scorer = scorer or (_create_output_scorer(job, retriever) if output_scores and retriever else None)
        else:
            negatives = np.empty((labels.num_queries, 0), np.int64)
            report = MiningReport(len(job.rows), labels.num_queries, labels.num_documents)

        reserved_names = input_columns - (set(job.columns.negatives) - set(labels.columns.negatives))
        unused_names = (name for index in count(1) if (name := f"negative_{index}") not in reserved_names)
        self.negative_columns = list(islice(unused_names, self.settings.num_negatives))
        self.columns = [*labels.columns.names, *self.negative_columns]
        score_features = {"scores": List(Value("float32"))} if output_scores else {}
        mined_features = dict.fromkeys(self.negative_columns, Value("string")) | score_features
        self.features = Features(job.rows.features | mined_features)
        prompt_arguments = get_prompt_arguments(job, self.columns)
        self.prompts, self.router_mapping = prompt_arguments["prompts"], prompt_arguments["router_mapping"]
        suffix = "".join(f", with {name}={value}" for name, value in prompt_arguments.items() if value)
        if any(is_list(sample[name][0]) for name in labels.columns.negatives):
            suffix += ", and with data_collator=HardNegativeDataCollator(model, rows), which accepts lists of negatives"
        training_columns = self.columns + ["scores"] * (teacher is not None)
        self.report = replace(report, training=f"Train on select_columns({training_columns}){suffix}")
        scores = None if scorer is None else PairScores.from_negatives(labels, negatives, scorer, with_empty_text=True)
        self._rows = MinedRows.from_negatives(labels, negatives, self.negative_columns, scores)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the columns to add to `batch`, which is a batch or a single row of the mined pairs."""
        return self._rows(batch)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the lookup table: `map` pickles its function for its fingerprint and for its workers."""
        return MinedRows, tuple(vars(self._rows).values())


def _create_output_scorer(job: MiningJob, retriever: Retriever) -> PairScorer:
    """Return the cross-encoder's scorer if there is one, and else one that encodes only what `retriever` has not."""
    if cross_encoder := find_cross_encoder_judge(job.judges):
        return cross_encoder.score
    labels, embedder = job.labels, job.proposers.get_scoring_embedder(job.model)
    encode_and_score = ScoreCache(embedder.create_scorer(labels, job.context), job.context)

    def score_pairs(queries: np.ndarray, texts: np.ndarray) -> np.ndarray:
        is_encoded = (texts >= 0) & ((texts < labels.num_documents) | np.isin(texts, labels.outside_positives))
        scores = np.empty(len(texts), np.float32)
        scores[is_encoded] = retriever.score(queries[is_encoded], texts[is_encoded, None])[:, 0]
        scores[~is_encoded] = encode_and_score(queries[~is_encoded], texts[~is_encoded])
        return scores

    return score_pairs
