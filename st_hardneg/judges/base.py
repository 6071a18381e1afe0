"""The contract between the miner and its judges."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from st_hardneg.corpus.adjacency import IndexPairs, get_csr_neighbors
from st_hardneg.corpus.relevance import RelevanceIndex

MAX_POSITIVES = 32  # per query; bounds a judge's work on a query with very many positives


@dataclass
class Candidates:
    """A batch of (query, document) pairs to judge. Each array and list has one entry per pair; texts load lazily."""

    labels: RelevanceIndex  # resolves the ids to texts and to labeled positives
    query_ids: np.ndarray  # the query's index in `labels`
    document_ids: np.ndarray  # the document's index in `labels.texts`
    similarities: np.ndarray  # the model's score of the pair
    positive_similarities: np.ndarray  # the model's score of the query's lowest-scoring positive

    def __len__(self) -> int:
        return len(self.query_ids)

    @cached_property
    def queries(self) -> list[str]:
        """Return each candidate's query text."""
        return self.labels.get_query_texts(self.query_ids)

    @cached_property
    def documents(self) -> list[str]:
        """Return each candidate's document text."""
        return self.labels.texts[self.document_ids]

    @cached_property
    def positive_pairs(self) -> IndexPairs:
        """Return (candidate index, text id) for up to `MAX_POSITIVES` labeled positives of each candidate's query."""
        indices, text_ids = get_csr_neighbors(self.labels.positives, self.query_ids)
        is_selected = np.arange(len(indices)) - np.searchsorted(indices, indices) < MAX_POSITIVES
        return indices[is_selected], text_ids[is_selected]

    @cached_property
    def positives(self) -> list[list[str]]:
        """Return the texts of `positive_pairs`, grouped by candidate."""
        indices, text_ids = self.positive_pairs
        positives: list[list[str]] = [[] for _ in range(len(self))]
        for index, text in zip(indices.tolist(), self.labels.texts[text_ids], strict=True):
            positives[index].append(text)
        return positives


@runtime_checkable
class Judge(Protocol):
    """A filter for false negatives. The miner queries it only for candidates that a row would otherwise select."""

    @property
    def name(self) -> str:
        """Return the name under which reports and error messages list this judge."""

    def vetoes(self, candidates: Candidates) -> Sequence[bool] | np.ndarray:
        """Return one boolean per pair of `candidates`, in order: True if the document must not be a negative."""


JudgeFunction = Callable[[str, str, str], bool | Awaitable[bool]]  # (query, positive, document) -> verdict
JudgeLike = Judge | JudgeFunction


def query_judge(judge: Judge, candidates: Candidates) -> np.ndarray:
    """Return the validated verdicts of `judge` on `candidates` as a boolean array.

    It is a masked array if the judge may give no verdict on a candidate. Masked candidates are not vetoed.
    """
    verdicts = judge.vetoes(candidates)
    if inspect.iscoroutine(verdicts):
        verdicts.close()
        raise TypeError(f"The judge {judge.name!r} has an async `vetoes` method. Pass an async function instead.")
    if not (isinstance(verdicts, np.ndarray) and verdicts.dtype == bool):
        verdicts = np.array([parse_verdict(verdict, judge.name) for verdict in verdicts], bool)
    if verdicts.shape != (len(candidates),):
        raise ValueError(f"The judge {judge.name!r} gave {verdicts.size} verdicts for {len(candidates)} candidates.")
    return verdicts


def parse_verdict(result: Any, judge_name: str) -> bool:
    """Convert `result` to a bool. Only True, False, 1 and 0 are accepted, because the string "no" is truthy."""
    value = result.item() if getattr(result, "ndim", None) == 0 else result
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(
            f"The judge {judge_name!r} returned {result!r:.80}, but a verdict is True (the document is relevant to "
            "the query) or False. Convert the result, as in `reply == 'yes'` or `score > 0.5`."
        )
    return bool(value)
