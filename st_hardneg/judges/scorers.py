"""Cached scoring of (query, document) pairs by a guide, a cross-encoder or a teacher, and the judge built on it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder
from torch import nn

from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.devices import exclude_cudnn_attention, retry_on_out_of_memory
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.encoding.loading import load_model
from st_hardneg.encoding.models import use_eval_mode
from st_hardneg.judges.base import Candidates
from st_hardneg.retrieval.base import PairScorer
from st_hardneg.retrieval.factory import create_embedder

PAIRS_BATCH_SIZE = 4096  # per process, between cancellation checks


@dataclass(frozen=True)
class ModelJudge:
    """A guide or a cross-encoder. It vetoes a document that it scores above the query's lowest-scoring positive."""

    name: str
    score: PairScorer

    def vetoes(self, candidates: Candidates) -> np.ndarray:
        indices, positive_ids = candidates.positive_pairs
        thresholds = np.full(len(candidates), np.inf)
        np.minimum.at(thresholds, indices, self.score(candidates.query_ids[indices], positive_ids))
        return self.score(candidates.query_ids, candidates.document_ids) > thresholds


class ScoreCache:
    """A `PairScorer` that shards uncached pairs across the processes and caches their scores across refreshes."""

    def __init__(self, scorer: PairScorer, context: ExecutionContext) -> None:
        self._scorer, self._context = scorer, context
        self._scores: dict[int, float] = {}

    def __call__(self, query_ids: np.ndarray, text_ids: np.ndarray) -> np.ndarray:
        keys = (query_ids.astype(np.int64) << 32 | text_ids + 1).tolist()  # the empty text's id is -1
        new_keys = np.array(sorted({key for key in keys if key not in self._scores}), np.int64)
        context, batch_size = self._context, PAIRS_BATCH_SIZE * self._context.processes.size
        with context.create_progress_bar(len(new_keys), "Scoring", delay=1) as progress_bar:
            for start in range(0, len(new_keys), batch_size):
                context.check_canceled()
                batch = new_keys[start : start + batch_size]
                scores = context.processes.map(lambda shard: self._scorer(shard >> 32, (shard & 0xFFFFFFFF) - 1), batch)
                self._scores.update(zip(batch.tolist(), map(float, scores), strict=True))
                progress_bar.update(len(batch))
        return np.array([self._scores[key] for key in keys], np.float32)


def create_cross_encoder_scorer(
    model: Any, setting: str, labels: RelevanceIndex, batch_size: int, context: ExecutionContext
) -> PairScorer:
    """Return a cached scorer for the cross-encoder `model`. Error messages refer to it by the name `setting`."""
    model = load_model(model, CrossEncoder) if isinstance(model, str) else model
    if not hasattr(model, "predict") or getattr(model, "num_labels", 1) != 1:
        raise ValueError(f"{setting} must be a CrossEncoder with one score per pair (a reranker), or its name.")
    predict = model.predict

    def score_texts(pairs: list[tuple[str, str]]) -> Any:
        if not isinstance(model, nn.Module):
            return predict(pairs)
        # Return logits: a sigmoid would saturate the best candidates at 1, and MarginMSE distills logits.
        options = {"activation_fn": nn.Identity(), "show_progress_bar": False}
        with use_eval_mode(model), exclude_cudnn_attention():
            return retry_on_out_of_memory(lambda size: predict(pairs, batch_size=size, **options), batch_size)

    return _create_id_scorer(score_texts, setting, labels, context)


def create_teacher_scorer(model: Any, labels: RelevanceIndex, batch_size: int, context: ExecutionContext) -> PairScorer:
    """Return a cached scorer for `model`: a cross-encoder, a function `(query, document) -> score`, or any ranker."""
    model = load_model(model, CrossEncoder) if isinstance(model, str) and model != "bm25" else model
    if hasattr(model, "predict"):
        return create_cross_encoder_scorer(model, "teacher", labels, batch_size, context)
    if _is_binary_function(model):
        return _create_id_scorer(lambda pairs: [model(*pair) for pair in pairs], "teacher", labels, context)
    return ScoreCache(create_embedder(model, batch_size).create_scorer(labels, context), context)


def _is_binary_function(value: Any) -> bool:
    if not callable(value) or isinstance(value, nn.Module):
        return False
    parameters = inspect.signature(value).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def _create_id_scorer(predict: Callable, setting: str, labels: RelevanceIndex, context: ExecutionContext) -> PairScorer:
    """Adapt `predict`, which scores a list of text pairs, to a cached scorer of ids that validates the scores."""

    def score_ids(query_ids: np.ndarray, text_ids: np.ndarray) -> np.ndarray:
        scores = np.asarray(predict(list(zip(labels.get_query_texts(query_ids), labels.texts[text_ids], strict=True))))
        if scores.shape != query_ids.shape or scores.dtype.kind not in "biuf":
            raise TypeError(f"The {setting} must return one number for each pair, got {scores.tolist()!r:.80}.")
        if not np.isfinite(scores).all():
            raise FloatingPointError(f"The {setting} returned a NaN or infinite score. Load a model in float32.")
        return scores

    return ScoreCache(score_ids, context)
