"""The mining job. The offline miner and the audit run one round of it, and the callback one round per refresh."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from st_hardneg.config.settings import LossSettings, MinerSettings
from st_hardneg.corpus.columns import ColumnRule, Columns
from st_hardneg.corpus.datasets import Corpus
from st_hardneg.corpus.grades import SuspectGrade, set_grades
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.judges.factory import UserJudges, build_judges
from st_hardneg.judges.scorers import create_teacher_scorer
from st_hardneg.log import logger
from st_hardneg.mining.pair_scores import PairScores
from st_hardneg.mining.proposers import Proposers
from st_hardneg.mining.random_negatives import add_random_negatives
from st_hardneg.mining.report import MiningReport
from st_hardneg.mining.result import MiningResult, repeat_negatives
from st_hardneg.mining.sampler import NegativeSampler, Selection
from st_hardneg.mining.window import RankWindow
from st_hardneg.retrieval.base import Embedder, Retriever
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.retrieval.embeddings import Embeddings
from st_hardneg.suspects.base import SuspectEstimate, SuspectEstimator
from st_hardneg.suspects.calibration import VerdictEstimator
from st_hardneg.suspects.fixed import NullEstimator
from st_hardneg.suspects.ranks import RankEstimator
from st_hardneg.suspects.verdict_sources import NoOverlapError, create_verdict_source, get_judged_keys, load_calibration

MIN_PAIR_DOCUMENTS = 64  # with fewer, a batch contains most of them anyway, so mine_from="auto" uses the corpus


@dataclass(frozen=True)
class MiningConfig:
    """The inputs of a job that do not depend on its rows. Jobs with one config share the judges' cache and budget."""

    settings: MinerSettings
    column_rule: ColumnRule
    judges: UserJudges
    calibration: Any = None  # as `load_calibration` returns it
    exclude: Corpus = None
    keep_negatives: bool = True  # whether the dataset's negatives stay in the rows
    include_positives: bool = False  # whether labeled positives may be mined
    prefers_pairs: bool = False  # whether mine_from="auto" may select the documents of the pairs
    reencode: float = 1.0  # fraction of the texts that each round after the first encodes
    use_teacher: bool = True  # False if the loss would ignore the scores of `settings.teacher`
    loss_settings: LossSettings | None = None  # of the loss that receives the suspects, if one does
    estimator: SuspectEstimator | None = None  # overrides the one that the settings and `calibration` select
    job_count: int = 1  # jobs that split the calibration budget
    log_name: str = "The miner"

    @classmethod
    def from_arguments(cls, settings: MinerSettings, arguments: Mapping[str, Any]) -> "MiningConfig":
        """Return the config with `settings`, from the `arguments` that the miner and the callback have in common."""
        judges, existing = UserJudges(arguments["judges"], settings, arguments["cache_dir"]), arguments["existing"]
        if existing not in ("keep", "replace"):
            raise ValueError(f"existing={existing!r} must be 'keep' or 'replace'.")
        names = arguments["anchor_column"], arguments["positive_column"], arguments["negative_columns"]
        rule = ColumnRule(*names, (settings.group_column, settings.match_column), arguments["ignore_labels"])
        calibration = load_calibration(arguments["calibration"])
        return cls(settings, rule, judges, calibration, arguments["exclude"], existing == "keep")

    @property
    def min_pair_documents(self) -> float:
        """The number of documents from which the pairs replace the corpus. Explicit ranks and matches refer to it."""
        settings = self.settings
        if settings.mine_from != "auto":
            return 0 if settings.mine_from == "pairs" else math.inf
        is_unconstrained = settings.rank_window == "auto" and settings.match_column is None
        return MIN_PAIR_DOCUMENTS if self.prefers_pairs and is_unconstrained else math.inf


class MiningRound(NamedTuple):
    """The output of one round, and the input of the next."""

    result: MiningResult
    embeddings: Embeddings | None = None  # only if `reencode < 1`, since training needs the memory otherwise
    retriever: Retriever | None = None  # holds the round's vectors; the next round does not need it


class MiningJob:
    """Mines negatives for a fixed set of rows. Invalid input fails in the constructor, before any encoding.

    Args:
        rows: The training pairs: a whole dataset, or any subset of it.
        columns: The roles of the columns of `rows`.
        corpus: The documents to mine from, or None for the documents of `rows`.
        model: The embedder whose tokenizer identifies duplicate texts. None if only other proposers can retrieve.
        config: The settings, judges and calibration.
        context: The processes, cache and progress display.
    """

    def __init__(
        self,
        rows: Dataset,
        columns: Columns,
        corpus: Corpus,
        model: Embedder | None,
        config: MiningConfig,
        context: ExecutionContext,
    ) -> None:
        self.rows, self.columns, self.model, self.config, self.context = rows, columns, model, config, context
        self.settings = settings = config.settings
        tokenizer = model.model_encoders[1].tokenizer if model is not None and model.model_encoders else None
        positive_mode: Any = "mined" if config.include_positives else "masked"
        options = settings.group_column, settings.match_column, config.keep_negatives, positive_mode
        self.labels = labels = RelevanceIndex(
            rows,
            columns,
            tokenizer,
            corpus,
            config.exclude,
            *options,
            min_pair_documents=config.min_pair_documents,
            masks_overlaps=settings.veto_overlap,
            judged_keys=get_judged_keys(config.calibration, columns),
        )
        labels.log_summary(config.log_name)
        if corpus is not None and not labels.uses_corpus and settings.mine_from == "auto":
            logger.info(
                "Negatives come from the documents of the pairs, since training demotes a document that is only ever a "
                "negative. Set mine_from='corpus' if future queries will ask for the labeled documents."
            )
        if settings.num_negatives:  # with 0, the job only provides the teacher and cannot run a round
            if labels.num_documents <= (0 if settings.rank_window == "auto" else settings.rank_window[0]):
                raise ValueError(
                    f"The corpus has {labels.num_documents} usable documents, so rank_window={settings.rank_window!r} "
                    "is empty. Pass a larger corpus, exclude fewer texts, or lower the start of rank_window."
                )
            self.proposers = Proposers(labels, settings, context, has_model=model is not None)
            self.judges = build_judges(settings, config.judges, labels, context)
            self.estimator = config.estimator or self._create_estimator()
        self.teacher = None
        if settings.teacher is not None and config.use_teacher:
            self.teacher = create_teacher_scorer(settings.teacher, labels, settings.batch_size, context)

    @property
    def is_cheap_to_refresh(self) -> bool:
        """Whether a round encodes only the pairs, which costs a small part of an epoch, and calls no other model."""
        settings, labels = self.settings, self.labels
        other_models = settings.guide, settings.cross_encoder, self.teacher
        has_judges = self.config.judges.names or any(model is not None for model in other_models)
        return not labels.uses_corpus and labels.num_documents >= self.config.min_pair_documents and not has_judges

    @property
    def estimates_suspects(self) -> bool:
        return not isinstance(self.estimator, NullEstimator)

    def _create_estimator(self) -> SuspectEstimator:
        config, rank_estimator = self.config, RankEstimator(self.config.loss_settings, is_reranker=self.model is None)
        if config.calibration is not None:
            try:
                source = create_verdict_source(config.calibration, self.labels, config.judges, self.context)
                return VerdictEstimator(source, self.settings.calibration_budget // config.job_count, rank_estimator)
            except NoOverlapError as error:  # a sheet or a set of full labels may cover only some of several jobs
                if config.job_count == 1:
                    raise
                logger.warning(f"This dataset is mined without calibration. {error}")
        return rank_estimator if self.settings.rank_window == "auto" else NullEstimator()

    def run_round(self, model: Embedder | None, previous: MiningRound | None) -> MiningRound:
        """Encode, estimate the suspects, and sample each query's negatives. Every process must call this.

        Args:
            model: The job's `model`, or an embedder with the same tokenizer and other weights.
            previous: The previous round, or None in the first.
        """
        start_time, labels, settings = time.perf_counter(), self.labels, self.settings
        last = None if previous is None else previous.result
        round_index = 0 if last is None else last.round + 1
        model_retriever = None
        if model is not None and self.proposers.needs_model:
            model_retriever = self._encode_texts(model, previous)
        retriever = self.proposers.create_retriever(model_retriever)
        estimate = SuspectEstimate.create_empty(labels) if last is None else last.suspect_estimate
        suspects, counts, verdicts = self.estimator.find_suspects(labels, retriever, estimate)

        random_count = settings.random_negatives or 0
        hard_settings = settings.model_copy(update={"num_negatives": settings.num_negatives - random_count})
        window = RankWindow(hard_settings, np.diff(suspects.indptr), round_index)
        sampler = NegativeSampler(labels, retriever, suspects, window, self.judges, self.context)
        selection = sampler.select_negatives()
        selection = add_random_negatives(sampler, selection, random_count) if random_count else selection
        suspects = set_grades(suspects, selection.vetoed, SuspectGrade.CONFIRMED)  # so that the loss masks them too
        negatives = _fill_short_rows(labels, selection, last)

        report = MiningReport.from_selection(labels, selection, suspects if self.estimates_suspects else None)
        report.verdicts, report.recall = len(verdicts.keys), retriever.get_recall()
        report.seconds = time.perf_counter() - start_time
        result = MiningResult(negatives, selection.neighbors, suspects, round_index, counts, verdicts, report)
        embeddings = model_retriever.dense.embeddings if model_retriever and self.config.reencode < 1 else None
        return MiningRound(result, embeddings, retriever)

    def _encode_texts(self, model: Embedder, previous: MiningRound | None) -> Retriever:
        fraction, engine = self.config.reencode, self.settings.engine
        if previous is None or previous.embeddings is None or fraction == 1:
            return model.create_retriever(self.labels, self.context, engine)
        encoders: Any = model.model_encoders
        embeddings = previous.embeddings.reencode(encoders, fraction, previous.result.round + 1, self.context)
        return DenseRetriever(embeddings, encoders[0], engine)

    def add_teacher_scores(self, result: MiningResult) -> MiningResult:
        """Return `result` with the teacher's scores, or without scores if the job has no teacher."""
        if self.teacher is None:
            return replace(result, scores=None)
        # A result from a checkpoint has its scores already.
        scores = result.scores or PairScores.from_negatives(self.labels, result.negatives, self.teacher)
        return replace(result, scores=scores)


def _fill_short_rows(labels: RelevanceIndex, selection: Selection, previous: MiningResult | None) -> np.ndarray:
    """Repeat the negatives of a query with too few. A query with none keeps those of `previous`, or else gets -1."""
    negatives = repeat_negatives(selection.negatives)
    if previous is not None:
        return np.where(negatives >= 0, negatives, previous.negatives)
    is_empty = ((negatives[:, 0] < 0) & (np.diff(labels.dataset_negatives.indptr) == 0))[labels.row_queries]
    if is_empty.mean() > 0.5:
        row = int(is_empty.argmax())
        anchor = labels.get_query_texts(labels.row_queries[[row]])[0]
        filters = ", ".join(f"{name} ({count:,})" for name, count in selection.rejected.most_common() if count)
        raise ValueError(
            f"Row {row} ({anchor!r:.80}) has no possible negative, like {is_empty.mean():.0%} of the rows: every "
            f"candidate is labeled, ranked before rank_window or rejected{' by ' + filters if filters else ''}. "
            "Add documents, or relax the filters."
        )
    return negatives
