"""Logging of the denoised losses' statistics through the trainer."""

from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from st_hardneg.losses.denoising import DenoisingMixin
from st_hardneg.upstream.stack import find_running_trainer

LOG_PREFIX = "hardneg/"


def find_denoised_losses(trainer: Any) -> dict[str | None, DenoisingMixin]:
    """Return the denoised loss in each loss of `trainer`, keyed by dataset name, or by None if there is one loss."""
    losses = trainer.loss if isinstance(trainer.loss, Mapping) else {None: trainer.loss}
    modules = ((name, module) for name, loss in losses.items() for module in loss.modules())
    return {name: module for name, module in modules if isinstance(module, DenoisingMixin)}


def find_datasets_without_denoised_loss(trainer: Any) -> set[str | None]:
    """Return the names of the datasets of `trainer` whose loss cannot read batch keys. None is an unnamed dataset."""
    losses = find_denoised_losses(trainer)
    dataset_dicts = (data for data in (trainer.train_dataset, trainer.eval_dataset) if isinstance(data, Mapping))
    return set() if None in losses else {None, *(name for data in dataset_dicts for name in data)} - losses.keys()


def prefix_log_keys(values: Mapping[str, float], dataset_name: str | None) -> dict[str, float]:
    return {LOG_PREFIX + (f"{dataset_name}/" if dataset_name else "") + name: value for name, value in values.items()}


def pop_loss_statistics(trainer: Any) -> dict[str, float]:
    """Return and reset the statistics that the losses of `trainer` have accumulated since the previous call."""
    logs: dict[str, float] = {}
    losses = find_denoised_losses(trainer)
    for loss in dict.fromkeys(losses.values()):
        names = [str(name) for name, dataset_loss in losses.items() if dataset_loss is loss and name is not None]
        logs |= prefix_log_keys(loss.pop_statistics(), "+".join(names))  # a shared loss pools its datasets
    return logs


class LossStatisticsCallback(TrainerCallback):
    """Logs the masked fraction, the floored fraction and the mined negatives' gradient fraction along with the loss.

    Example::

        trainer.add_callback(LossStatisticsCallback())
    """

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, float], **kwargs: Any) -> None:
        if "loss" in logs and (statistics := pop_loss_statistics(trainer := find_running_trainer())):
            trainer.log(statistics)
