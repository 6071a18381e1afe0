"""Validation of the combination of trainer, model, loss and settings, before any encoding."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.data_collator import BaseDataCollator

from st_hardneg.config.settings import CallbackSettings
from st_hardneg.corpus.datasets import sample_columns
from st_hardneg.corpus.names import LABEL_COLUMNS
from st_hardneg.integration import loss_types
from st_hardneg.integration.collator import HardNegativeDataCollator
from st_hardneg.integration.loader import DatasetName, RefreshingCollator
from st_hardneg.integration.model_access import get_unwrapped_model
from st_hardneg.integration.statistics import find_datasets_without_denoised_loss
from st_hardneg.log import logger
from st_hardneg.mining.proposers import is_model_proposer
from st_hardneg.upstream.models import unwrap_compiled

_LOSSES_WITHOUT_IN_BATCH = (*loss_types.DISTILLATION_LOSSES, *loss_types.POINTWISE_LOSSES, *loss_types.LISTWISE_LOSSES)


def check_trainer(trainer: Any, loader: Any, names: list[DatasetName], settings: CallbackSettings) -> None:
    """Raise unless `trainer` and its `loader` can train on negatives mined for the datasets `names` with `settings`."""
    if isinstance(loader.collate_fn, RefreshingCollator):
        raise ValueError("The trainer has two ANCERefreshCallbacks. Use one, with a dict that names each dataset.")
    if not isinstance(loader.collate_fn, BaseDataCollator):
        raise TypeError(
            f"The callback cannot add negatives through a {type(loader.collate_fn).__name__}. "
            "Use the default data_collator, a subclass of it, or HardNegativeDataCollator."
        )
    if isinstance(loader.collate_fn, HardNegativeDataCollator):
        loader.collate_fn.adopt_training_arguments()
    losses = {name: loss_types.get_dataset_loss(trainer, name) for name in names}
    loss_types.check_losses(list(losses.values()), has_teacher=settings.teacher is not None)
    _check_model(unwrap_compiled(get_unwrapped_model(trainer)), settings)
    if settings.teacher is not None:
        _check_distillation(trainer, names, settings)
    for name in find_datasets_without_denoised_loss(trainer) & set(names):
        if not loss_types.find_loss_name(losses[name], _LOSSES_WITHOUT_IN_BATCH):
            logger.warning(
                "The loss is not a denoised one: the mined negatives are trained on, but the batch masks are not used. "
                "Use DenoisedMultipleNegativesRankingLoss, or its counterpart for this model, to mask suspects."
            )


def _check_model(model: Any, settings: CallbackSettings) -> None:
    if settings.reencode < 1 and not isinstance(model, SentenceTransformer):
        raise ValueError(f"reencode needs one vector per text, which a {type(model).__name__} lacks. Leave it at 1.")
    if isinstance(model, CrossEncoder) and any(map(is_model_proposer, settings.proposers)):
        raise ValueError(
            "A CrossEncoder cannot search the corpus, so another model must propose its negatives. Pass the retriever "
            "that it will rerank, as in proposers='sentence-transformers/all-MiniLM-L6-v2' or proposers='bm25'."
        )
    if isinstance(model, CrossEncoder) and settings.every == "auto":
        raise ValueError("every='auto' measures the model's retrieval drift, but a CrossEncoder has none. Unset it.")


def _check_distillation(trainer: Any, names: list[DatasetName], settings: CallbackSettings) -> None:
    if settings.start:
        raise ValueError(f"start={settings.start} leaves the first steps without the teacher's scores. Set it to 0.")
    eval_datasets = trainer.eval_dataset if isinstance(trainer.eval_dataset, Mapping) else {None: trainer.eval_dataset}
    for name, dataset in eval_datasets.items():
        is_distilled = name in names or not isinstance(trainer.loss, Mapping)
        if is_distilled and isinstance(dataset, Dataset) and not sample_columns(dataset).keys() & set(LABEL_COLUMNS):
            loss = loss_types.get_dataset_loss(trainer, name)
            if loss_name := loss_types.find_loss_name(loss, loss_types.DISTILLATION_LOSSES):
                raise ValueError(
                    f"{loss_name} needs scores in eval_dataset too, which the callback does not mine. Add negatives "
                    "and scores to it with HardNegativeMiner(..., teacher=...), or use an evaluator instead."
                )
