"""Storage of a job's latest round in the trainer's checkpoints."""

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from st_hardneg.corpus.keys import compute_digest
from st_hardneg.distributed import ProcessGroup
from st_hardneg.integration.loader import DatasetName
from st_hardneg.mining.job import MiningJob, MiningRound
from st_hardneg.mining.result import MiningResult
from st_hardneg.retrieval.dense import DenseEmbedder
from st_hardneg.retrieval.embeddings import Embeddings

DIRECTORY_NAME = "hard_negatives"
COLUMN_RULE_VERSION = 2  # incremented when a release reads the same data as other columns or other texts


class UnusableNegativesError(Exception):
    """The checkpoint can be resumed, but its negatives must be mined again."""


def _get_result_path(checkpoint: str, name: DatasetName) -> Path:
    return Path(checkpoint, DIRECTORY_NAME, f"{compute_digest(name)}.safetensors")


def _compute_signature(job: MiningJob) -> str:
    return compute_digest(job.labels.digest, job.settings.num_negatives)


def save_refresh(
    checkpoint: str, name: DatasetName, job: MiningJob, mining_round: MiningRound, step: int, is_writer: bool
) -> None:
    """Save `mining_round`. Every process must call this. The result file is written last, and marks completion."""
    path = _get_result_path(checkpoint, name)
    if mining_round.embeddings is not None:
        mining_round.embeddings.save(path.with_suffix(""))
    ProcessGroup.from_world().gather(None)  # barrier
    if is_writer:
        metadata = {"signature": _compute_signature(job), "step": step, "column_rule": COLUMN_RULE_VERSION}
        mining_round.result.save(path, metadata | {"prefers_pairs": job.config.prefers_pairs})


def load_prefers_pairs(checkpoint: str | None, name: DatasetName) -> bool:
    """Return `MiningConfig.prefers_pairs` for a run resumed from `checkpoint`, so that the stored ids stay valid."""
    if checkpoint is not None and (path := _get_result_path(checkpoint, name)).exists():
        with suppress(SafetensorError):  # `load_refresh` reports it
            return MiningResult.load(path)[1].get("prefers_pairs", False)  # earlier releases always mined the corpus
    return True


def load_refresh(checkpoint: str, name: DatasetName, job: MiningJob) -> tuple[MiningRound, int]:
    """Return the round stored in `checkpoint` for the dataset `name`, and the step whose weights mined it."""
    path = _get_result_path(checkpoint, name)
    if not path.exists():
        raise UnusableNegativesError(f"{checkpoint} holds no mined negatives{f' of {name!r}' if name else ''}")
    try:
        result, metadata = MiningResult.load(path)
    except SafetensorError as error:
        raise UnusableNegativesError(f"{path} is damaged ({error})") from None
    if metadata["signature"] != _compute_signature(job):
        cause = f"The negatives in {checkpoint} were mined for other pairs, another corpus or another num_negatives"
        if metadata.get("column_rule") != COLUMN_RULE_VERSION:  # that release may have read the same data differently
            raise UnusableNegativesError(cause)
        raise ValueError(f"{cause}. Resume with the same ones, or start a new run from the checkpoint's weights.")
    embeddings = None
    if isinstance(job.model, DenseEmbedder):
        device = job.model.encoders[0].device
        embeddings = Embeddings.load(path.with_suffix(""), job.labels, device, job.context.processes)
    return MiningRound(result, embeddings), metadata["step"]
