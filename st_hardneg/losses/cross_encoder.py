"""The denoised loss for rerankers, and its cached variant."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import losses
from torch import Tensor, nn

from st_hardneg.config.settings import LossSettings
from st_hardneg.corpus.columns import is_text_column
from st_hardneg.corpus.keys import NO_KEY, hash_texts
from st_hardneg.devices import to_device
from st_hardneg.losses.denoising import DenoisingMixin, require_model_type
from st_hardneg.losses.masks import IS_PADDING, BatchKeys, BatchMasks
from st_hardneg.losses.objective import MaskedSoftmax

# `alpha` and `suspect_weight` need the score of every pair in the batch, which is too expensive for a cross-encoder.
_MASK_ONLY_SETTINGS = LossSettings.parse({"alpha": None, "suspect_weight": 0})
_SIGMOID = nn.Sigmoid()


def _build_batch_keys(columns: list[list[Any]]) -> BatchKeys:
    keys = BatchKeys.create_empty(len(columns), len(columns[0]))
    for index, values in enumerate(columns):
        if is_text_column(values):  # not images
            keys.text_keys[index] = hash_texts(values)
            keys.flags[index] = IS_PADDING * (index > 1) * (keys.text_keys[index] == NO_KEY)
    return keys


class _RerankerMixin(DenoisingMixin):
    """Samples the few in-batch negatives that the upstream loss scores per row from the unmasked documents."""

    num_negatives: int | None
    activation_fn: nn.Module | None

    def forward(
        self, inputs: list[list[str]], labels: Any = None, prompt: str | None = None, task: str | None = None
    ) -> Tensor:
        """Return the loss of `inputs`, a list of texts per column. The callback passes `BatchKeys` as `labels`."""
        self._masks = BatchMasks(labels if isinstance(labels, BatchKeys) else _build_batch_keys(inputs))
        columns = [["" if text is None else text for text in column] for column in inputs]
        return super().forward(columns, None, prompt=prompt, task=task)  # type: ignore[misc]

    def get_in_batch_negatives(self, anchors: list[str], candidates: list[list[str]]) -> Iterator[list[str]]:
        row_count, texts = len(anchors), [text for column in candidates for text in column]
        is_other_row = np.arange(len(texts)) % row_count != np.arange(row_count)[:, None]  # [rows, documents]
        if self.num_negatives is None or self.num_negatives >= len(texts) - len(candidates):
            self._sampled = is_other_row.nonzero()[1].reshape(row_count, -1)
        elif self.num_negatives:
            # A row with too few unmasked documents also samples masked ones, which the softmax excludes.
            is_masked = self._masks.get_document_masks(slice(0, row_count)).is_masked | self._masks.is_padding
            weights = is_other_row * np.where(is_masked, 1e-30, 1)
            self._sampled = torch.multinomial(torch.from_numpy(weights).float(), self.num_negatives).numpy()
        else:
            self._sampled = np.empty((row_count, 0), np.int64)
        return ([texts[index] for index in column] for column in self._sampled.T.tolist())

    def calculate_loss(self, logits: Tensor | list[Tensor], batch_size: int) -> Tensor:
        """Return the loss from the `logits` of the positives, then the sampled negatives, then the hard ones."""
        logits = logits if isinstance(logits, Tensor) else torch.cat(logits)  # the type varies by upstream version
        scores = logits.float().reshape(-1, batch_size).T  # [rows, pairs]
        scores = scores if self.activation_fn is None else self.activation_fn(scores)
        row_documents = np.arange(len(self._masks.is_padding)).reshape(-1, batch_size).T
        indices = np.hstack([row_documents[:, :1], self._sampled, row_documents[:, 1:]])
        is_scored = np.zeros((batch_size, row_documents.size), bool)
        np.put_along_axis(is_scored, indices, True, axis=1)
        table = scores.new_zeros(is_scored.shape).scatter(1, to_device(indices, scores.device), scores)
        # Each row of `table` represents its query and already contains that query's similarities.
        softmax = MaskedSoftmax(self, lambda rows, _: rows, table, table.T, self._masks, None, is_scored)
        return self.compute_mean_loss(softmax, range(batch_size), batch_size)

    def get_denoising_config(self) -> dict[str, Any]:
        return {}


class CrossEncoderDenoisedMultipleNegativesRankingLoss(_RerankerMixin, losses.MultipleNegativesRankingLoss):
    """The cross-encoder's `MultipleNegativesRankingLoss`, whose negatives are never labeled or suspected positives.

    It takes that loss's arguments.

    Example::

        trainer = CrossEncoderTrainer(model, args, pairs, loss=CrossEncoderDenoisedMultipleNegativesRankingLoss(model))
        trainer.add_callback(ANCERefreshCallback(corpus, proposers="sentence-transformers/all-MiniLM-L6-v2"))
    """

    def __init__(
        self,
        model: CrossEncoder,
        num_negatives: int | None = 4,
        scale: float = 10.0,
        activation_fn: nn.Module | None = _SIGMOID,
    ) -> None:
        require_model_type(model, "CrossEncoder")
        super().__init__(model, num_negatives, scale or 1.0, activation_fn)
        self.init_denoising(_MASK_ONLY_SETTINGS)


class CachedCrossEncoderDenoisedMultipleNegativesRankingLoss(_RerankerMixin, losses.CachedMultipleNegativesRankingLoss):
    """The cross-encoder loss for batches larger than memory, with the arguments of the upstream cached loss."""

    def __init__(
        self,
        model: CrossEncoder,
        num_negatives: int | None = 4,
        scale: float = 10.0,
        activation_fn: nn.Module | None = _SIGMOID,
        mini_batch_size: int = 32,
        show_progress_bar: bool = False,
    ) -> None:
        require_model_type(model, "CrossEncoder")
        options: dict[str, Any] = {"mini_batch_size": mini_batch_size, "show_progress_bar": show_progress_bar}
        super().__init__(model, num_negatives, scale or 1.0, activation_fn, **options)
        self.init_denoising(_MASK_ONLY_SETTINGS)
