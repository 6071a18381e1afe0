"""Evaluating a model during training, and restoring the weights that scored best."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from st_hardneg.config.settings import RefreshSettings
from st_hardneg.distributed import ProcessGroup
from st_hardneg.evaluation.evaluation_set import EvaluationSet
from st_hardneg.evaluation.intervals import DEFAULT_TAILS, TAIL_PROBABILITY
from st_hardneg.evaluation.metrics import QueryMetrics
from st_hardneg.files import atomic_write
from st_hardneg.integration.schedule import RefreshSchedule
from st_hardneg.log import logger

# The earlier checkpoints share this probability of a false "better". With the final one's two tails, the sum is 4%.
SELECTION_TAIL_PROBABILITY = 0.01


def get_selection_tails(earlier_count: int, is_final: bool) -> tuple[float, float]:
    """Return the tail probabilities for weights chosen among the final and `earlier_count` earlier checkpoints.

    Only the lower bound is corrected, since choosing the best score biases the change upward.
    """
    return DEFAULT_TAILS if is_final else (SELECTION_TAIL_PROBABILITY / max(1, earlier_count), TAIL_PROBABILITY)


def is_intact_archive(path: Path) -> bool:
    """Return whether the `torch.save` file `path` matches its checksums, which `torch.load` does not verify."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return False


class BestWeightsCallback(TrainerCallback):
    """Evaluates after each epoch, or after each third of a single-epoch run.

    The best trainable weights are stored in the file `path`, which a resumed run reads. Upstream's
    `load_best_model_at_end` would also write the optimizer, and tie evaluation to the checkpoint interval.
    With `has_noisy_labels`, earlier weights must be significantly better, so that noise does not select them.
    """

    def __init__(
        self, model: Any, data: EvaluationSet, group: ProcessGroup, path: Path, has_noisy_labels: bool
    ) -> None:
        self._model, self._data, self._evaluator, self._group, self._path = model, data, data.evaluator, group, path
        self._has_noisy_labels = has_noisy_labels
        self.step = self.final_step = 0
        self.scores: QueryMetrics | None = None

    @property
    def tails(self) -> tuple[float, float]:
        """The tail probabilities for a comparison of `scores` with the original model, once training has ended."""
        earlier_count = sum(map(self._schedule.is_due, range(1, self.final_step)))
        return get_selection_tails(earlier_count, self.step == self.final_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        self._schedule = RefreshSchedule.from_training_state(RefreshSettings.parse({}), args, state, train_dataloader)
        if self._group.rank or not self._path.exists():
            return
        if not state.global_step:  # the file is from another run, and must not be loaded when this run resumes
            self._path.unlink()
            return
        if not is_intact_archive(self._path):
            logger.warning(f"{self._path} is damaged, so the best weights are chosen among the remaining steps.")
            return
        stored = torch.load(self._path, weights_only=True, mmap=True)
        if stored["data"] == self._evaluator.data_digest:
            self.step = stored["step"]
            self.scores = {name: values.numpy().copy() for name, values in stored["scores"].items()}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        if step < state.max_steps and self._schedule.is_due(step) and self._update_best_scores(step):
            self._save_weights()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Restore the best weights on the main process, which saves the model."""
        self.final_step = state.global_step
        if not self._update_best_scores(state.global_step) and self._group.rank == 0:
            self._model.load_state_dict(torch.load(self._path, weights_only=True, mmap=True)["weights"], strict=False)
        if self.scores is not None:
            epoch = self.step / self._schedule.steps_per_epoch
            self._evaluator.record_metrics(self._model, self._data.select_scores(self.scores), epoch, self.step)
            self._model.model_card_data.set_best_model_step(self.step)

    def _update_best_scores(self, step: int) -> bool:
        """Evaluate the model, and return whether `step` is the new best step. A tie selects the later step."""
        scores = self._evaluator.per_query(self._model, self._group)
        logger.info(f"Step {step:,}: nDCG@10 is {100 * self._data.select_scores(scores)['ndcg@10'].mean():.1f}.")
        if self.scores is not None:
            change = self._data.compare_scores(self.scores, scores)
            mean, _, high = change.intervals["ndcg@10"]
            if (high if self._has_noisy_labels else mean) < 0:
                return False
        self.step, self.scores = step, scores
        return True

    def _save_weights(self) -> None:
        if self._group.rank == 0 and self.scores is not None:
            parameters = self._model.named_parameters()
            weights = {name: parameter.detach().cpu() for name, parameter in parameters if parameter.requires_grad}
            scores = {name: torch.from_numpy(values) for name, values in self.scores.items()}
            stored = {"data": self._evaluator.data_digest, "step": self.step, "scores": scores, "weights": weights}
            with atomic_write(self._path) as temporary_path:
                torch.save(stored, temporary_path)
