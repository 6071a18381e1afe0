"""The denoised loss with the defaults of sparse models."""

from collections.abc import Callable
from typing import Literal

from sentence_transformers import SparseEncoder
from sentence_transformers.util import dot_score
from torch import Tensor

from st_hardneg.config.settings import LossSettings, check_keyword_names
from st_hardneg.losses.denoised import DenoisedMultipleNegativesRankingLoss
from st_hardneg.losses.objective import DEFAULT_SETTINGS


class SparseDenoisedMultipleNegativesRankingLoss(DenoisedMultipleNegativesRankingLoss):
    """The denoised `SparseMultipleNegativesRankingLoss`, for use inside `SpladeLoss`, `CachedSpladeLoss` or `CSRLoss`.

    It takes every argument of `DenoisedMultipleNegativesRankingLoss`, but scores by dot product at a scale of 1.

    Example::

        inner = SparseDenoisedMultipleNegativesRankingLoss(model)
        loss = SpladeLoss(model, inner, document_regularizer_weight=3e-5, query_regularizer_weight=5e-5)
    """

    @check_keyword_names
    def __init__(
        self,
        model: SparseEncoder,
        scale: float = 1.0,
        similarity_fct: Callable[[Tensor, Tensor], Tensor] = dot_score,
        gather_across_devices: bool = False,
        directions: tuple[str, ...] = ("query_to_doc",),
        partition_mode: Literal["joint", "per_direction"] = "joint",
        hardness_mode: Literal["in_batch_negatives", "hard_negatives", "all_negatives"] | None = None,
        hardness_strength: float = 0.0,
        *,
        alpha: Literal["auto"] | float | None = "auto",
        in_batch: bool = True,
        debias: float | tuple[float, float] | None = None,
        beta: float = 0.0,
        suspect_weight: float = DEFAULT_SETTINGS.suspect_weight,
    ) -> None:
        settings, upstream_arguments = LossSettings.split_arguments(locals())
        super().__init__(**upstream_arguments, **dict(settings))
