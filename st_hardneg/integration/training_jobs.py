"""Creation of a `MiningJob` for each of the trainer's datasets, with its prompts, routes and loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from datasets import Dataset
from sentence_transformers import CrossEncoder

from st_hardneg.config.settings import LossSettings, MinerSettings, suggest_name
from st_hardneg.corpus.datasets import Corpus, choose_columns, sample_columns, to_dataset
from st_hardneg.corpus.names import DATASET_NAME_COLUMN
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.integration import loss_types
from st_hardneg.integration.loader import DatasetName
from st_hardneg.integration.model_access import get_unwrapped_model
from st_hardneg.integration.statistics import find_denoised_losses
from st_hardneg.integration.tokenization import get_pair_formats
from st_hardneg.mining.job import MiningConfig, MiningJob
from st_hardneg.retrieval.factory import create_model_embedder
from st_hardneg.upstream.models import unwrap_compiled

# Any document may become a negative on any process, but above this count each pretokenizes only its shard.
MAX_PRETOKENIZED_DOCUMENTS = 2**20


def select_datasets(train: Any, corpus: Corpus | Mapping[str, Corpus]) -> dict[DatasetName, tuple[Dataset, Corpus]]:
    """Return the datasets of `train` to mine, each with its corpus."""
    if not isinstance(train, Mapping):
        if not isinstance(train, Dataset):
            raise TypeError(
                f"The callback needs every query in advance, so a Dataset, not a {type(train).__name__}. "
                "Use Dataset.from_list(list(stream)), or mine offline and train on "
                "stream.map(miner, batched=True, features=miner.features)."
            )
        return {None: (to_dataset(train), corpus)}
    if not isinstance(corpus, Mapping) or not corpus:
        raise ValueError(
            f"train_dataset has the datasets {list(train)}. Name those to mine, each with its corpus or None: "
            f"ANCERefreshCallback({{{next(iter(train))!r}: corpus}})."
        )
    for name in corpus.keys() - train.keys():
        raise ValueError(f"train_dataset has no dataset {name!r}. {suggest_name(name, train)}")
    return {name: (to_dataset(train[name]), corpus[name]) for name in corpus}


def create_training_job(
    trainer: Any, name: DatasetName, rows: Dataset, corpus: Corpus, config: MiningConfig, context: ExecutionContext
) -> MiningJob:
    """Return the job for the `rows` of the dataset `name`. Its `model` is None if `trainer` trains a cross-encoder."""
    settings, columns = config.settings, choose_columns(rows, config.column_rule)
    model, loss, embedder = get_unwrapped_model(trainer), loss_types.get_dataset_loss(trainer, name), None
    if not isinstance(unwrap_compiled(model), CrossEncoder):
        prompt_name = name if DATASET_NAME_COLUMN in sample_columns(rows) else None
        formats = get_pair_formats(trainer.data_collator, prompt_name, columns.anchor, columns.positive)
        embedder = create_model_embedder(model, formats, settings.batch_size)
    else:
        config = replace(config, prefers_pairs=False)  # a reranker is applied to candidates from the whole corpus
        if loss_types.find_loss_name(loss, loss_types.POINTWISE_LOSSES + loss_types.LISTWISE_LOSSES):
            config = replace(config, settings=_enable_random_negatives(settings))
    denoised_losses = find_denoised_losses(trainer)
    if (denoised_loss := denoised_losses.get(name, denoised_losses.get(None))) is not None:
        values = {field: getattr(denoised_loss, field) for field in LossSettings.model_fields}
        config = replace(config, loss_settings=LossSettings.parse(values))
    log_name = f"The callback, for {name!r}," if name else "The callback"
    config = replace(config, use_teacher=loss_types.accepts_teacher_scores(loss), log_name=log_name)

    job = MiningJob(rows, columns, corpus, embedder, config, context)
    if embedder is not None and (encoders := embedder.model_encoders):
        count = job.labels.num_documents
        documents = range(count) if count <= MAX_PRETOKENIZED_DOCUMENTS else context.processes.get_shard_range(count)
        job.labels.pretokenize(encoders[0].tokenizer, encoders[1].tokenizer, documents)
    return job


def _enable_random_negatives(settings: MinerSettings) -> MinerSettings:
    """Make half of a reranker's negatives random, unless an explicit `rank_window` or `min_score` constrains them."""
    if settings.random_negatives is not None or settings.rank_window != "auto" or settings.min_score is not None:
        return settings
    random_count = min(-(-settings.num_negatives // 2), settings.num_negatives - 1)
    return settings.model_copy(update={"random_negatives": random_count})
