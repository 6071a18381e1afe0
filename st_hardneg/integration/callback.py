"""The callback that mines before the first training step, and refreshes the negatives during training."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from datasets import Dataset
from sentence_transformers import CrossEncoder
from transformers import TrainerCallback

from st_hardneg.config.settings import CallbackSettings, check_keyword_names
from st_hardneg.corpus.datasets import Corpus, materialize_iterator, sample_columns
from st_hardneg.corpus.names import DATASET_NAME_COLUMN
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.integration import checkpoint, statistics
from st_hardneg.integration.background import BackgroundRefresh, CanceledError
from st_hardneg.integration.checks import check_trainer
from st_hardneg.integration.loader import BatchBuilder, DatasetName, EvaluationCollator, NamedRows, RefreshingCollator
from st_hardneg.integration.memory_check import check_batch_memory
from st_hardneg.integration.model_access import Embedders, create_model_access, get_unwrapped_model
from st_hardneg.integration.private_api import TrainingRun, get_inner_loader, log_without_console
from st_hardneg.integration.refresh_logs import compute_refresh_logs
from st_hardneg.integration.reranker_batches import RerankerLayout
from st_hardneg.integration.schedule import RefreshSchedule
from st_hardneg.integration.summary import MiningSummary, add_mining_card_section
from st_hardneg.integration.training_jobs import create_training_job, select_datasets
from st_hardneg.judges.base import JudgeLike
from st_hardneg.log import logger
from st_hardneg.mining.job import MiningConfig, MiningJob, MiningRound
from st_hardneg.mining.report import MiningReport
from st_hardneg.mining.staleness import estimate_overlap
from st_hardneg.retrieval.factory import Model
from st_hardneg.suspects.base import SuspectEstimator
from st_hardneg.suspects.verdict_sources import CalibrationLike


class ANCERefreshCallback(TrainerCallback):
    """Add denoised hard negatives to the trainer's batches, and keep them current.

    Args:
        corpus: Texts or a `Dataset` to mine from, subject to `mine_from`; by default the training data's documents.
            For a `DatasetDict`, a dict from the name of each dataset to mine to its corpus or None.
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
        every: 'epoch', a number of steps, or 'auto' (when stale). Default: 1 to 3 times per epoch.
        start: Number of training steps before the first mining round.
        existing: Keep or replace the dataset's negatives.
        min_overlap: With every='auto', refresh when the probe's overlap falls below this.
        reencode: Fraction of texts that a refresh encodes; the rest are drift-corrected.
        asynchronous: Refresh from a snapshot of the weights while training continues.
        device: Device on which an asynchronous refresh encodes; by default, the model's.
        exclude: Texts that are never used as negatives, such as a test set's passages.
        judges: Functions `(query, positive, document) -> bool`, `async` or not, or `Judge` objects, that veto.
        cache_dir: Directory that caches the judges' verdicts for later runs.
        anchor_column: The query column. By default it is detected by name, or else by position.
        positive_column: The positive column, detected in the same way.
        negative_columns: The columns of existing negatives. By default, all other text columns.
        ignore_labels: Treat every row as a positive pair, even if a column looks like labels.

    Example::

        trainer.add_callback(ANCERefreshCallback(corpus, num_negatives=4))
    """

    suspect_estimator: SuspectEstimator | None = None  # set it before training to override the default estimator
    _run: TrainingRun
    _collator: RefreshingCollator

    @check_keyword_names
    def __init__(
        self,
        corpus: Corpus | Mapping[str, Corpus] = None,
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
        every: Literal["epoch", "auto"] | int | None = None,
        start: int = 0,
        existing: Literal["keep", "replace"] = "keep",
        min_overlap: float = 0.8,
        reencode: float = 1.0,
        asynchronous: bool = False,
        device: str | torch.device | None = None,
        exclude: Corpus = None,
        judges: JudgeLike | Sequence[JudgeLike] = (),
        cache_dir: str | Path | None = None,
        anchor_column: str | None = None,
        positive_column: str | None = None,
        negative_columns: Sequence[str] | None = None,
        ignore_labels: bool = False,
    ) -> None:
        self.settings = CallbackSettings.from_arguments(locals())
        if not num_negatives:
            raise ValueError("num_negatives=0 mines nothing. To score existing negatives, use HardNegativeMiner.")
        if device is not None and not self.settings.asynchronous:
            raise ValueError(f"device={device!r} requires asynchronous=True, got asynchronous=False.")
        self._device, self._corpus = None if device is None else torch.device(device), materialize_iterator(corpus)
        config = MiningConfig.from_arguments(self.settings, locals() | {"exclude": materialize_iterator(exclude)})
        column_rule = replace(config.column_rule, in_trainer=True)
        self._config = replace(config, column_rule=column_rule, reencode=self.settings.reencode)
        self._background: BackgroundRefresh | None = None
        self.reports: dict[DatasetName, MiningReport] = {}
        self.summaries: dict[DatasetName, MiningSummary] = {}

    @property
    def report(self) -> MiningReport | None:
        """The last refresh's report. `reports` has one for each dataset of a `DatasetDict`."""
        return next(iter(self.reports.values()), None)

    def negatives(self, set_name: DatasetName = None) -> dict[str, list[str]]:
        """Return each anchor's current negatives, none of them a suspect. `set_name` selects from a `DatasetDict`."""
        labels, result = self._jobs[set_name].labels, self._collator.results.get(set_name)
        count = 0 if result is None else self.settings.num_negatives
        texts = [] if result is None else labels.texts[result.get_unsuspected_negatives().ravel()]
        anchors = labels.texts[labels.anchors]
        return {anchor: texts[index * count : (index + 1) * count] for index, anchor in enumerate(anchors)}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        self._cancel_background_refresh()
        if hasattr(self, "_run"):  # an earlier run raised, or auto_find_batch_size restarted it
            self._run.remove_patches()
        self._run = TrainingRun()  # the only lookup of the trainer
        trainer = self._run.trainer
        self._model_access = create_model_access(trainer, asynchronous=False)
        self._copy_access = create_model_access(trainer, asynchronous=True, device=self._device)
        datasets, loader = select_datasets(trainer.train_dataset, self._corpus), get_inner_loader(train_dataloader)
        if isinstance(loader.collate_fn, EvaluationCollator):  # from an earlier run
            loader.collate_fn = trainer.data_collator = loader.collate_fn.collator
        check_trainer(trainer, loader, list(datasets), self.settings)
        schedule = RefreshSchedule.from_training_state(self.settings, args, state, train_dataloader)

        context = ExecutionContext(ProcessGroup.for_mining(), None, not args.disable_tqdm, self._raise_if_canceled)
        config = replace(self._config, estimator=self.suspect_estimator, job_count=len(datasets))
        self._context = context
        self._jobs: dict[DatasetName, MiningJob] = {}
        for name, (rows, corpus) in datasets.items():
            job_config = replace(config, prefers_pairs=checkpoint.load_prefers_pairs(self._run.resumed_from, name))
            self._jobs[name] = create_training_job(trainer, name, rows, corpus, job_config, context)
        self._schedule = replace(schedule, is_cheap=all(job.is_cheap_to_refresh for job in self._jobs.values()))
        # Empty for a cross-encoder, which cannot retrieve.
        self._embedders = {name: job.model for name, job in self._jobs.items() if job.model is not None}
        self._install_collator(loader, [rows for rows, _ in datasets.values()])

        self._rounds: dict[DatasetName, MiningRound] = {}
        self._mined_step = -1  # the step whose weights mined the current negatives
        log_keys = (key for log in state.log_history for key in log if key.startswith(statistics.LOG_PREFIX))
        if self._run.resumed_from and any(key.endswith("/refresh") for key in log_keys):
            self._restore_rounds(self._run.resumed_from)
        else:
            for name, job in self._jobs.items():
                check_batch_memory(trainer, self._collator, name, job)
        self._run.patch_batch_fetching(self._refresh_if_due, self._collator.refresh_batch)
        self._run.patch_checkpoint_saving(self._save_rounds, checkpoint.DIRECTORY_NAME)

    def _install_collator(self, loader: Any, datasets: list[Dataset]) -> None:
        """Make `loader` add the mined negatives as it collates, and evaluation accept rows shaped like `datasets`."""
        trainer, layouts = self._run.trainer, {}
        if not self._embedders:
            losses = trainer.loss if isinstance(trainer.loss, Mapping) else {None: trainer.loss}
            layouts = {name: RerankerLayout.from_loss(loss) for name, loss in losses.items()}
        builder = BatchBuilder(loader.collate_fn, statistics.find_datasets_without_denoised_loss(trainer), layouts)
        self._worker_directory = tempfile.TemporaryDirectory(prefix="st-hardneg-") if loader.num_workers else None
        directory = Path(self._worker_directory.name) if self._worker_directory else None
        labels = {name: job.labels for name, job in self._jobs.items()}
        loader.collate_fn = self._collator = RefreshingCollator(builder, labels, directory)
        if None not in labels:
            items = zip(trainer.train_dataset, loader.dataset.datasets, strict=True)
            loader.dataset.datasets = [NamedRows(rows, name) if name in labels else rows for name, rows in items]
        if trainer.eval_dataset is not None:
            samples, choose_columns = map(sample_columns, datasets), self._config.column_rule.choose_columns
            schemas = {frozenset(sample.keys() - {DATASET_NAME_COLUMN}): choose_columns(sample) for sample in samples}
            trainer.data_collator = EvaluationCollator(builder, schemas)

    def _restore_rounds(self, directory: str) -> None:
        error_message = None
        try:
            stored = {name: checkpoint.load_refresh(directory, name, job) for name, job in self._jobs.items()}
        except checkpoint.UnusableNegativesError as error:
            error_message = str(error)
        if error_message := next(filter(None, self._context.processes.gather(error_message)), None):
            logger.warning(f"{error_message}. They are mined again, so the run will differ from an uninterrupted one.")
        else:
            rounds = {name: self._finalize_round(name, mining_round) for name, (mining_round, _) in stored.items()}
            self._publish_rounds(rounds, max(step for _, step in stored.values()))

    def _save_rounds(self, directory: str) -> None:
        is_writer = self._run.trainer.args.should_save
        for name, mining_round in self._rounds.items():
            checkpoint.save_refresh(directory, name, self._jobs[name], mining_round, self._mined_step, is_writer)

    def _refresh_if_due(self) -> None:
        step = self._run.trainer.state.global_step
        if self._background is not None:
            self._poll_background_refresh(self._background)
        if step < self.settings.start or step == self._mined_step:
            return
        is_due = not self._rounds or (self._background is None and self._is_refresh_due(step))
        if is_due and self._rounds and self.settings.asynchronous:  # the first round is always synchronous
            embedders = self._copy_access.get_embedders(self._embedders)
            self._background = BackgroundRefresh(lambda: self._run_jobs(embedders), step)
        elif is_due:
            self._apply_refresh(self._run_jobs(self._model_access.get_embedders(self._embedders)), step)

    def _is_refresh_due(self, step: int) -> bool:
        is_scheduled = self._schedule.is_due(step)
        if not is_scheduled or self.settings.every != "auto":
            return is_scheduled
        overlaps, interval = [], step - self._mined_step
        for name, embedder in self._model_access.get_embedders(self._embedders).items():
            neighbors = self._rounds[name].result.neighbors
            overlaps.append(estimate_overlap(self._jobs[name].labels, neighbors, embedder, self._context))
            self._log_values(statistics.prefix_log_keys({"probe_overlap": overlaps[-1], "interval": interval}, name))
        return min(overlaps) < self.settings.min_overlap

    def _run_jobs(self, embedders: Embedders) -> dict[DatasetName, MiningRound]:
        return {
            name: self._finalize_round(name, job.run_round(embedders.get(name), self._rounds.get(name)))
            for name, job in self._jobs.items()
        }

    def _finalize_round(self, name: DatasetName, mining_round: MiningRound) -> MiningRound:
        """Add the teacher's scores to `mining_round`, and drop its retriever to free the memory for training."""
        return MiningRound(self._jobs[name].add_teacher_scores(mining_round.result), mining_round.embeddings)

    def _publish_rounds(self, rounds: dict[DatasetName, MiningRound], mined_step: int) -> None:
        """Use the negatives of `rounds` in all later batches, and describe them in the model card."""
        self._rounds, self._mined_step = rounds, mined_step
        results = {name: mining_round.result for name, mining_round in rounds.items()}
        self._collator.publish(results)
        self.summaries = {name: MiningSummary.from_result(self._jobs[name], results[name]) for name in results}
        settings: Any = next(iter(self._jobs.values())).settings
        add_mining_card_section(
            get_unwrapped_model(self._run.trainer), settings, self.summaries, self._config.judges.names
        )

    def _apply_refresh(self, rounds: dict[DatasetName, MiningRound], mined_step: int) -> None:
        """Publish and log the new `rounds`, which the weights of `mined_step` mined."""
        trainer, previous_results, interval = self._run.trainer, self._collator.results, mined_step - self._mined_step
        self._publish_rounds(rounds, mined_step)
        self.reports = {name: result.report for name, result in self._collator.results.items()}
        logs: dict[str, float] = {}
        for name, result in self._collator.results.items():
            previous, step = previous_results.get(name), trainer.state.global_step
            values = compute_refresh_logs(self._jobs[name].labels, result, previous) | {"age_steps": step - mined_step}
            logs |= statistics.prefix_log_keys(values if previous is None else values | {"interval": interval}, name)
            if trainer.is_world_process_zero():
                line = self.summaries[name].format_log_line(step, result.report.seconds, values.get("overlap"))
                logger.info(f"{name}: {line}" if name else line)
                for warning in result.report.warnings if previous is None else ():
                    logger.warning(warning)
        self._log_values(statistics.pop_loss_statistics(trainer))
        self._log_values(logs)

    def _log_values(self, logs: dict[str, float]) -> None:
        if logs:
            log_without_console(self._run.trainer, logs)

    def _poll_background_refresh(self, background: BackgroundRefresh) -> None:
        """Apply the result of `background` once it has finished on every process."""
        states = ProcessGroup.from_world().gather((background.is_alive(), background.error and repr(background.error)))
        if failure := next((error for _, error in states if error), None):
            message = f"The asynchronous refresh started at step {background.step} failed: {failure}"
            raise RuntimeError(message) from background.error
        if not any(is_alive for is_alive, _ in states):
            self._background = None
            self._apply_refresh(background.result, background.step)

    def _raise_if_canceled(self) -> None:
        """Abort a canceled refresh. With several processes it runs to completion, or the others would deadlock."""
        background, is_single_process = self._background, self._context.processes.size == 1
        if background is not None and is_single_process and (background.is_canceled or not self._run.is_running()):
            raise CanceledError

    def _cancel_background_refresh(self) -> BaseException | None:
        """Stop the asynchronous refresh, if there is one, and return its error."""
        if (background := self._background) is None:
            return None
        background.cancel_and_join()
        self._background = None
        return None if isinstance(background.error, CanceledError) else background.error

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_training_stop:  # not in on_train_end: scripts read the run's summary from the last entry
            self._log_values(statistics.pop_loss_statistics(self._run.trainer))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.remove_patches()
        if error := self._cancel_background_refresh():
            logger.warning("The last asynchronous refresh failed, too late to affect training: %r", error)
