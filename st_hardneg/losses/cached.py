"""The denoised loss under GradCache."""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from sentence_transformers.util import cos_sim
from torch import Tensor

from st_hardneg.config.settings import LossSettings, check_keyword_names
from st_hardneg.losses.batch_metadata import get_model_inputs
from st_hardneg.losses.denoised import DenoisedMultipleNegativesRankingLoss
from st_hardneg.losses.denoising import require_model_type
from st_hardneg.losses.objective import DEFAULT_SCALE, DEFAULT_SETTINGS
from st_hardneg.upstream.losses import capture_random_state
from st_hardneg.upstream.models import Features

MAX_SCORES_PER_BLOCK = 2**23  # bounds the memory of the similarity matrix: 32 MiB in float32
_BACKEND_KEY = "hardneg_backend"  # travels with each chunk, which the backward pass embeds again


class CachedDenoisedMultipleNegativesRankingLoss(CachedMultipleNegativesRankingLoss):
    """`DenoisedMultipleNegativesRankingLoss` for batches larger than memory, with the upstream cached loss's arguments.

    A chunk has at most `mini_batch_size` times the tokens of the batch's longest text (or `mini_batch_num_tokens`),
    so short texts are encoded in larger groups within the upstream loss's peak memory.

    Args:
        model: The model to train.
        scale: Multiplier of the similarities: the inverse of the temperature.
        similarity_fct: Returns the pairwise scores of two sets of embeddings.
        gather_across_devices: Use the other devices' documents as negatives.
        directions: Which similarities enter the softmax.
        partition_mode: One softmax over all directions, or one per direction.
        hardness_mode: Which negatives upstream's hardness weighting covers.
        hardness_strength: The strength of that weighting.
        mini_batch_size: Number of texts of the batch's maximum length per model call.
        mini_batch_num_tokens: Number of tokens per model call; overrides `mini_batch_size`.
        show_progress_bar: Show a progress bar for each batch.
        alpha: Mask a row's hard negatives that score above this fraction of its positive's score.
        in_batch: Use the other rows' documents as negatives.
        debias: False negative rate τ⁺: one prior, or a pair for (in-batch, hard) negatives.
        beta: Weight each negative by exp(β × similarity).
        suspect_weight: Loss weight of the suspects that become pseudo-positives.

    Example::

        loss = CachedDenoisedMultipleNegativesRankingLoss(model, mini_batch_size=32)
    """

    mini_batch_size: int
    mini_batch_num_tokens: int | None

    @check_keyword_names
    def __init__(
        self,
        model: SentenceTransformer,
        scale: float = DEFAULT_SCALE,
        similarity_fct: Callable[[Tensor, Tensor], Tensor] = cos_sim,
        mini_batch_size: int = 32,
        mini_batch_num_tokens: int | None = None,
        gather_across_devices: bool = False,
        directions: tuple[str, ...] = ("query_to_doc",),
        partition_mode: Literal["joint", "per_direction"] = "joint",
        show_progress_bar: bool = False,
        hardness_mode: Literal["in_batch_negatives", "hard_negatives", "all_negatives"] | None = None,
        hardness_strength: float = 0.0,
        *,
        alpha: Literal["auto"] | float | None = "auto",
        in_batch: bool = True,
        debias: float | tuple[float, float] | None = None,
        beta: float = 0.0,
        suspect_weight: float = DEFAULT_SETTINGS.suspect_weight,
    ) -> None:
        settings, arguments = LossSettings.split_arguments(locals())
        require_model_type(model, "SentenceTransformer", "SparseEncoder")
        if mini_batch_size < 1:
            raise ValueError(f"mini_batch_size={mini_batch_size} must be at least 1.")
        super().__init__(**arguments)
        del arguments["mini_batch_size"], arguments["mini_batch_num_tokens"], arguments["show_progress_bar"]
        self.loss = DenoisedMultipleNegativesRankingLoss(**arguments, **dict(settings))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in LossSettings.model_fields:
            setattr(self.loss, name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in LossSettings.model_fields or name == "pop_statistics":
            return getattr(self.loss, name)
        return super().__getattr__(name)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        columns = list(sentence_features)
        limits = self.mini_batch_size, self.mini_batch_num_tokens
        prepared = self.loss.prepare_batch(columns, lambda max_length: limits[1] or limits[0] * max_length)
        if prepared.packed is None:
            return self.forward_cached([get_model_inputs(features) for features in columns], prepared)
        # The upstream loss treats each chunk as a column, and must not split it again.
        self.mini_batch_size, self.mini_batch_num_tokens = sys.maxsize, None
        try:
            chunks = [chunk | {_BACKEND_KEY: prepared.packed.backend} for chunk in prepared.packed.chunks]
            return self.forward_cached(chunks, prepared)
        finally:
            self.mini_batch_size, self.mini_batch_num_tokens = limits

    def embed_minibatch(
        self,
        sentence_feature: Features,
        begin: int,
        end: int,
        with_grad: bool,
        copy_random_state: bool,
        random_state: Any = None,
    ) -> tuple[Tensor, Any]:
        """Embed a packed chunk whole, since upstream's slicing would synchronize with the device several times."""
        features = dict(sentence_feature)
        if (backend := features.pop(_BACKEND_KEY, None)) is None:
            return super().embed_minibatch(sentence_feature, begin, end, with_grad, copy_random_state, random_state)
        with backend.activate(), random_state or nullcontext(), nullcontext() if with_grad else torch.no_grad():
            random_state = capture_random_state(features["input_ids"]) if copy_random_state else None
            return self.model(features)["sentence_embedding"], random_state

    def calculate_loss(self, reps: list[list[Tensor]], labels: Any = None, *, with_backward: bool = False) -> Tensor:
        embeddings = [torch.cat(chunks) for chunks in reps]
        if getattr(labels, "packed", None) is not None:
            embeddings = labels.packed.unpack_embeddings(embeddings)
        loss = self.loss
        softmax, rows = loss.build_softmax(embeddings, loss.find_metadata(embeddings, labels), loss.similarity_fct)
        block_size = max(1, MAX_SCORES_PER_BLOCK // len(softmax.documents))
        return loss.compute_mean_loss(softmax, rows, block_size, with_backward)

    def get_config_dict(self) -> dict[str, Any]:
        return super().get_config_dict() | self.loss.get_denoising_config()
