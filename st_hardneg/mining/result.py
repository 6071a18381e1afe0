"""The result of a mining round, and its file format."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from scipy.sparse import csr_array

from st_hardneg.corpus.adjacency import gather_csr_values
from st_hardneg.files import durable_write
from st_hardneg.mining.pair_scores import PairScores
from st_hardneg.mining.report import MiningReport
from st_hardneg.suspects.base import SuspectCounts, SuspectEstimate, Verdicts

_NEIGHBORS_KEY = "neighbours"  # the spelling in stored checkpoints
_COUNT_KEYS = "suspect_counts", "confirmed_counts", "pseudo_positive_counts"
FORMAT_VERSION = 2  # version 1 has no confirmed counts, unconfirmed suspects, verdicts or scores


def repeat_negatives(negatives: np.ndarray) -> np.ndarray:
    """Fill the trailing -1 padding of each row of `negatives` by repeating the row's ids, if it has any."""
    counts = (negatives >= 0).sum(1, keepdims=True)
    return np.take_along_axis(negatives, np.arange(negatives.shape[1]) % counts.clip(min=1), 1)


@dataclass(frozen=True)
class MiningResult:
    """One round's negatives and suspects. Ids refer to the job's `RelevanceIndex`."""

    negatives: np.ndarray  # [queries, num_negatives]; -1 for a query that has none
    neighbors: np.ndarray  # [queries, k]: the top of each ranking, for measuring the overlap with the next round
    suspects: csr_array  # [queries, texts], with `SuspectGrade` values
    round: int = 0
    counts: SuspectCounts | None = None  # None until they have been estimated
    verdicts: Verdicts = field(default_factory=Verdicts.create_empty)
    report: MiningReport = field(default_factory=MiningReport)  # not stored
    scores: PairScores | None = None  # from a teacher

    @property
    def suspect_estimate(self) -> SuspectEstimate:
        return SuspectEstimate(self.suspects, self.counts, self.verdicts)

    def get_unsuspected_negatives(self) -> np.ndarray:
        """Return `negatives` with each suspect replaced by a repeat of another negative of its query, or by -1."""
        grades = gather_csr_values(self.suspects, np.arange(len(self.negatives)), self.negatives)
        negatives = np.where(grades > 0, -1, self.negatives)
        return repeat_negatives(np.take_along_axis(negatives, np.argsort(negatives < 0, axis=1, kind="stable"), 1))

    def save(self, path: Path, metadata: dict[str, object]) -> None:
        """Write the result and the JSON-serializable `metadata` to the safetensors file `path`."""
        arrays = {"negatives": self.negatives, _NEIGHBORS_KEY: self.neighbors}
        arrays |= {"grades": self.suspects.data, "indices": self.suspects.indices, "indptr": self.suspects.indptr}
        arrays |= {f"verdict_{name}": array for name, array in self.verdicts._asdict().items()}
        if self.counts is not None:
            arrays |= dict(zip(_COUNT_KEYS, self.counts, strict=True))
        if self.scores is not None:
            arrays |= {"score_keys": self.scores.keys, "scores": self.scores.scores}
        header = dict(format_version=FORMAT_VERSION, round=self.round, shape=self.suspects.shape, notes=metadata)
        with durable_write(path) as temporary_path:
            arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
            save_file(arrays, temporary_path, metadata={"st_hardneg": json.dumps(header, default=int)})

    @classmethod
    def load(cls, path: Path) -> tuple["MiningResult", dict]:
        """Return the result stored at `path`, and its metadata."""
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["st_hardneg"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format {header['format_version']}, from a newer st-hardneg. Upgrade it.")
        if header["format_version"] == 1:
            arrays |= {f"verdict_{name}": array for name, array in Verdicts.create_empty()._asdict().items()}
            arrays["confirmed_counts"] = arrays["suspect_counts"]
        suspects = csr_array((arrays["grades"], arrays["indices"], arrays["indptr"]), shape=tuple(header["shape"]))
        counts = None
        if "suspect_counts" in arrays:
            arrays.setdefault("pseudo_positive_counts", arrays["suspect_counts"] // 2)  # as in earlier releases
            counts = SuspectCounts(*(arrays[key] for key in _COUNT_KEYS))
        verdicts = Verdicts(*(arrays[f"verdict_{name}"] for name in Verdicts._fields))
        scores = PairScores(arrays["score_keys"], arrays["scores"]) if "scores" in arrays else None
        tables = arrays["negatives"], arrays[_NEIGHBORS_KEY], suspects
        return cls(*tables, header["round"], counts, verdicts, scores=scores), header["notes"]
