"""Creation of a `MiningJob` from the arguments of `HardNegativeMiner`, which `audit` accepts too."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from st_hardneg.config.settings import MinerSettings, Prompts
from st_hardneg.corpus.columns import require_columns
from st_hardneg.corpus.datasets import choose_columns, sample_columns, to_dataset
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.encoding.prompts import build_prompt_arguments
from st_hardneg.mining.job import MiningConfig, MiningJob
from st_hardneg.retrieval.factory import create_embedder, create_model_embedder


def create_offline_job(arguments: Mapping[str, Any], **config_overrides: Any) -> MiningJob:
    """Return the job for a complete set of the miner's `arguments`. `config_overrides` are `MiningConfig` fields."""
    prompts, settings = Prompts.from_arguments(arguments), MinerSettings.from_arguments(arguments)
    if include_positives := arguments["include_positives"]:  # disables the defaults that remove false negatives
        if arguments["calibration"] is not None:
            raise ValueError("include_positives=True keeps false negatives, and calibration removes them. Choose one.")
        window = (0, settings.num_negatives) if settings.rank_window == "auto" else settings.rank_window
        settings = settings.model_copy(update={"rank_window": window, "veto_overlap": False})
    config, rows = MiningConfig.from_arguments(settings, arguments), to_dataset(arguments["pairs"])
    config = replace(config, include_positives=include_positives, **config_overrides)
    columns, routes = choose_columns(rows, config.column_rule), arguments["router_mapping"] or {}
    require_columns(list(routes), list(sample_columns(rows)))
    if not settings.num_negatives and not (columns.negatives and config.keep_negatives):
        raise ValueError("num_negatives=0 scores the rows' existing negatives, but they have none. Mine 1 or more.")

    model = create_embedder(arguments["model"], settings.batch_size, prompts) if settings.num_negatives else None
    if model is not None and (encoders := model.model_encoders) and routes:
        query_format, document_format = (
            replace(encoder.format, task=routes.get(column, encoder.format.task))
            for encoder, column in zip(encoders, columns.names, strict=False)
        )
        model = create_model_embedder(encoders[0].model, (query_format, document_format), encoders[0].batch_size)
    processes = ProcessGroup.for_mining() if arguments["distributed"] else ProcessGroup()
    cache_dir = None if arguments["cache_dir"] is None else Path(arguments["cache_dir"])
    context = ExecutionContext(processes, cache_dir, arguments["show_progress_bar"], allows_half_precision=True)
    return MiningJob(rows, columns, arguments["corpus"], model, config, context)


def get_prompt_arguments(job: MiningJob, columns: list[str]) -> dict[str, Any]:
    """Return the training arguments `prompts` and `router_mapping` that encode `columns` as `job` does."""
    if job.model is None or (encoders := job.model.model_encoders) is None:
        return {"prompts": {}, "router_mapping": {}}
    return build_prompt_arguments(encoders[0].model, columns, encoders[0].format, encoders[1].format)
