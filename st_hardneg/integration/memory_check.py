"""One forward pass at full batch size, so that an out-of-memory error comes before a long mining round."""

from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from st_hardneg.devices import is_out_of_memory
from st_hardneg.encoding.models import use_training_mode
from st_hardneg.integration.loader import DatasetName, NamedRows, RefreshingCollator
from st_hardneg.integration.statistics import find_denoised_losses
from st_hardneg.mining.job import MiningJob
from st_hardneg.mining.pair_scores import PairScores
from st_hardneg.mining.result import MiningResult
from st_hardneg.suspects.base import SuspectEstimate

MIN_DOCUMENTS = 20_000  # below this, mining is too fast to justify the check


def check_batch_memory(trainer: Any, collator: RefreshingCollator, name: DatasetName, job: MiningJob) -> None:
    """Compute the loss of one batch of the dataset `name`, then restore the random state, buffers and statistics."""
    if job.labels.num_documents < MIN_DOCUMENTS:
        return
    model, device = trainer.model, trainer.args.device
    dataset = trainer.train_dataset if name is None else NamedRows(trainer.train_dataset[name], name)
    batch_size = trainer.args.train_batch_size // max(1, trainer.args.n_gpu)  # per device, also under DataParallel
    rows = [dataset[index] for index in range(min(len(dataset), batch_size))]
    batch = send_to_device(collator.collate(rows, _create_random_result(job)), device)
    saved_buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:  # gradient checkpointing is active only in training mode
        with use_training_mode(model, training=True), torch.random.fork_rng([device] if device.type == "cuda" else []):
            trainer.compute_loss(model, batch)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise torch.OutOfMemoryError(
            f"A batch of {len(rows)} rows with {job.settings.num_negatives} negatives each is out of memory. Lower the "
            f"batch size or num_negatives, or use CachedDenoisedMultipleNegativesRankingLoss.\n{error}"
        ) from error  # auto_find_batch_size matches the original message
    for buffer, saved in saved_buffers:
        buffer.copy_(saved)
    for loss in find_denoised_losses(trainer).values():
        loss.pop_statistics()


def _create_random_result(job: MiningJob) -> MiningResult:
    """Return random negatives, and random teacher scores, in the shapes that `job` will produce."""
    labels, rng, scores = job.labels, np.random.default_rng(0), None
    negatives = rng.integers(labels.num_documents, size=(labels.num_queries, job.settings.num_negatives))
    if job.teacher is not None:
        scores = PairScores.from_negatives(labels, negatives, lambda queries, _: rng.random(len(queries), np.float32))
    return MiningResult(negatives, negatives, SuspectEstimate.create_empty(labels).grades, scores=scores)
