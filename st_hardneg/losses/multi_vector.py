"""The denoised loss for multi-vector models, and its cached variant."""

from collections.abc import Callable, Iterable
from typing import Literal

import torch
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.multi_vector_encoder.losses import (
    CachedMultiVectorMultipleNegativesRankingLoss,
    MultiVectorMultipleNegativesRankingLoss,
)
from sentence_transformers.util import cat_padded_token_embeddings
from torch import Tensor
from torch.nn.functional import pad

from st_hardneg.config.settings import LossSettings, check_keyword_names
from st_hardneg.losses.batch_metadata import BatchMetadata, get_model_inputs
from st_hardneg.losses.denoising import DenoisingMixin, require_model_type
from st_hardneg.upstream.losses import embed_token_columns
from st_hardneg.upstream.models import Features


class _MultiVectorDenoisingMixin(DenoisingMixin):
    """Appends each token's mask to its embedding, so that a column is a single tensor, as it is for a dense model."""

    similarity_fct: Callable[..., Tensor] | None
    score_mini_batch_size: int | None

    def init_denoising(self, settings: LossSettings) -> None:
        require_model_type(self.model, "MultiVectorEncoder")
        super().init_denoising(settings)
        self._model_similarity = self.model.similarity  # the trainer may later wrap the model

    def _compute_loss(
        self, columns: list[tuple[Tensor, Tensor]], metadata: BatchMetadata | None, with_backward: bool
    ) -> Tensor:
        """Return the loss of `columns`: pairs of token embeddings [rows, tokens, embedding_dim] and their mask."""
        lengths = [tokens.shape[1] for tokens, _ in columns]
        query_length, length = map(max, zip(*self.processes.gather((lengths[0], max(lengths))), strict=True))
        with_masks = (torch.cat([tokens, mask[..., None].to(tokens.dtype)], 2) for tokens, mask in columns)
        embeddings = [pad(column, (0, 0, 0, length - column.shape[1])) for column in with_masks]

        def compute_similarity(queries: Tensor, documents: Tensor) -> Tensor:
            query_tokens, query_mask = queries[:, :query_length, :-1], queries[:, :query_length, -1] > 0
            tokens, mask = documents[..., :-1], documents[..., -1] > 0
            if self.similarity_fct is None:
                return self._model_similarity(query_tokens, tokens, a_mask=query_mask, b_mask=mask).float()
            masks = {"queries_mask": query_mask, "documents_mask": mask[:, None]}
            return self.similarity_fct(query_tokens, tokens[:, None], **masks).float()

        softmax, rows = self.build_softmax(embeddings, metadata, compute_similarity)
        return self.compute_mean_loss(softmax, rows, self.score_mini_batch_size or len(rows), with_backward)


class MultiVectorDenoisedMultipleNegativesRankingLoss(
    _MultiVectorDenoisingMixin, MultiVectorMultipleNegativesRankingLoss
):
    """`MultiVectorMultipleNegativesRankingLoss` that masks labeled and suspected positives in the softmax.

    It takes that loss's arguments, and the settings of `DenoisedMultipleNegativesRankingLoss`. By default it only
    masks the suspects: training on them as positives cost these models more than it gained.

    Example::

        loss = MultiVectorDenoisedMultipleNegativesRankingLoss(model)
        MultiVectorEncoderTrainer(model, train_dataset=pairs, loss=loss).train()
    """

    @check_keyword_names
    def __init__(
        self,
        model: MultiVectorEncoder,
        *,
        scale: float = 1.0,
        similarity_fct: Callable[..., Tensor] | None = None,
        mini_batch_size: int | None = None,
        score_mini_batch_size: int | None = None,
        gather_across_devices: bool = False,
        alpha: Literal["auto"] | float | None = "auto",
        in_batch: bool = True,
        debias: float | tuple[float, float] | None = None,
        beta: float = 0.0,
        suspect_weight: float = 0.0,
    ) -> None:
        settings, upstream_arguments = LossSettings.split_arguments(locals())
        super().__init__(**upstream_arguments)
        self.init_denoising(settings)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        columns = list(sentence_features)
        metadata = self.read_metadata(columns)
        queries, *documents = map(get_model_inputs, columns)
        embedded = embed_token_columns(self.model, [queries], "query", None)
        embedded += embed_token_columns(self.model, documents, "document", self.mini_batch_size)
        return self._compute_loss(embedded, metadata, with_backward=False)


class CachedMultiVectorDenoisedMultipleNegativesRankingLoss(
    _MultiVectorDenoisingMixin, CachedMultiVectorMultipleNegativesRankingLoss
):
    """The multi-vector loss for batches larger than memory, with the arguments of the upstream cached loss.

    Example::

        loss = CachedMultiVectorDenoisedMultipleNegativesRankingLoss(model, mini_batch_size=32)
    """

    @check_keyword_names
    def __init__(
        self,
        model: MultiVectorEncoder,
        *,
        scale: float = 1.0,
        similarity_fct: Callable[..., Tensor] | None = None,
        mini_batch_size: int = 32,
        mini_batch_num_tokens: int | None = None,
        score_mini_batch_size: int | None = None,
        gather_across_devices: bool = False,
        show_progress_bar: bool = False,
        alpha: Literal["auto"] | float | None = "auto",
        in_batch: bool = True,
        debias: float | tuple[float, float] | None = None,
        beta: float = 0.0,
        suspect_weight: float = 0.0,
    ) -> None:
        settings, upstream_arguments = LossSettings.split_arguments(locals())
        super().__init__(**upstream_arguments)
        self.init_denoising(settings)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        columns = list(sentence_features)
        self._metadata = self.read_metadata(columns)
        return super().forward(list(map(get_model_inputs, columns)), labels)

    def calculate_loss(
        self, reps: list[list[Tensor]], masks_chunks: list[list[Tensor]], *, with_backward: bool = False
    ) -> Tensor:
        columns = list(map(cat_padded_token_embeddings, reps, masks_chunks))
        return self._compute_loss(columns, self._metadata, with_backward)
