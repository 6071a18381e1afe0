"""The logic that all denoised losses share: settings, the path from embeddings to the masked softmax, statistics."""

from collections import Counter
from dataclasses import replace
from typing import Any, Literal

import torch
from sentence_transformers.util import all_gather_with_grad
from torch import Tensor, nn

from st_hardneg.config.settings import LossSettings
from st_hardneg.devices import to_device
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.tokenizer import TokenRows
from st_hardneg.losses import auto_alpha
from st_hardneg.losses.batch_metadata import BatchMetadata
from st_hardneg.losses.masks import BatchKeys, BatchMasks
from st_hardneg.losses.objective import MaskedSoftmax, Similarity
from st_hardneg.losses.zero_gradient import ZeroGradientMonitor
from st_hardneg.upstream.model_card import patch_card_for_missing_texts
from st_hardneg.upstream.models import Features, unwrap_compiled

_LOSS_NAMES = {  # by model type
    "SentenceTransformer": "DenoisedMultipleNegativesRankingLoss",
    "SparseEncoder": "SparseDenoisedMultipleNegativesRankingLoss, inside SpladeLoss",
    "MultiVectorEncoder": "MultiVectorDenoisedMultipleNegativesRankingLoss",
    "CrossEncoder": "CrossEncoderDenoisedMultipleNegativesRankingLoss",
}


def require_model_type(model: nn.Module, *model_types: str) -> None:
    """Raise a TypeError that names the right loss if `model` is an upstream model of none of the `model_types`."""
    actual = next((cls.__name__ for cls in type(unwrap_compiled(model)).__mro__ if cls.__name__ in _LOSS_NAMES), None)
    if actual is not None and actual not in model_types:
        raise TypeError(f"This loss cannot train a {actual}. Use {_LOSS_NAMES[actual]}.")


class DenoisingMixin:
    """Adds masking to an upstream ranking loss."""

    model: Any
    alpha: Literal["auto"] | float | None
    in_batch: bool
    debias: float | tuple[float, float] | None
    suspect_weight: float
    # Defaults for the options of the dense loss that the other losses lack.
    gather_across_devices = False
    directions: tuple[str, ...] = ("query_to_doc",)
    partition_mode = "joint"
    hardness_mode: str | None = None

    def init_denoising(self, settings: LossSettings) -> None:
        """Store `settings` as attributes. Call this after the upstream constructor."""
        for name, value in settings:
            setattr(self, name, value)
        patch_card_for_missing_texts(self.model)
        self._zero_gradient_monitor = ZeroGradientMonitor()
        self._empty_lengths: dict[str | None, int] = {}  # the token count of an empty text, by task
        self._sums: Counter[str] = Counter()

    def read_metadata(self, columns: list[Features]) -> BatchMetadata | None:
        """Return the metadata of `columns`, or None if no column is text."""
        if len(columns) < 2:
            raise ValueError(f"The loss needs an anchor and a positive column, but the batch has {len(columns)}.")
        if (task := columns[-1].get("task")) not in self._empty_lengths:
            is_text = columns[-1].get("modality") == "text" and hasattr(self.model, "preprocess")
            rows = TokenRows.from_features(self.model.preprocess([""], task=task)) if is_text else None
            self._empty_lengths[task] = len(rows[0]) if rows else 0
        return BatchMetadata.from_batch(columns, self._empty_lengths[task])

    @property
    def processes(self) -> ProcessGroup:
        """The processes that share their documents as in-batch negatives."""
        return ProcessGroup.for_batches() if self.gather_across_devices else ProcessGroup()

    def build_softmax(
        self, embeddings: list[Tensor], metadata: BatchMetadata | None, similarity: Similarity
    ) -> tuple[MaskedSoftmax, range]:
        """Return the softmax over all processes' `embeddings` (a tensor per column), and this process's rows in it."""
        stacked = torch.stack(embeddings, dim=1)  # [rows, columns, …]
        stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
        (row_count, column_count), processes = stacked.shape[:2], self.processes
        if metadata is not None and processes.size == 1:
            masks = metadata.masks
        else:
            keys = metadata.keys if metadata else BatchKeys.create_empty(column_count, row_count)
            masks = BatchMasks(BatchKeys.concatenate(processes.gather(keys)))
        if processes.size > 1:
            padding = stacked.new_zeros(row_count, len(masks.identities) - column_count, *stacked.shape[2:])
            stacked = all_gather_with_grad(torch.cat([stacked, padding], 1))
        if not self.in_batch and len(masks.flags) == 1 and self.model.training:
            raise ValueError("in_batch=False leaves this batch with no negatives. Add the callback, or mine some.")

        queries, documents, start = stacked[:, 0], stacked[:, 1:].transpose(0, 1), processes.rank * row_count
        softmax = MaskedSoftmax(self, similarity, queries, documents.flatten(0, 1), masks, margin_mask=None)
        softmax.margin_mask = self._compute_margin_mask(softmax, metadata, start)
        return softmax, range(start, start + row_count)

    def _compute_margin_mask(self, softmax: MaskedSoftmax, metadata: BatchMetadata | None, start: int) -> Tensor | None:
        """Return [negatives, rows]: the hard negatives that `alpha` masks, or None if it does not apply."""
        is_candidate = softmax.masks.flags[1:] == 0  # neither padding nor filtered by the miner
        if self.alpha is None or not self.model.training or not is_candidate.any():
            return None
        if self.alpha == "auto":
            tokens = [rows for rows in metadata.tokens if rows is not None] if metadata else []
            if metadata is None or len(tokens) < len(metadata.tokens):
                return None
            is_candidate &= auto_alpha.find_mined_columns(softmax.masks, is_candidate, tokens, start)[:, None]
            if not is_candidate.any():
                return None
        documents = softmax.documents.unflatten(0, softmax.masks.flags.shape)
        scores = auto_alpha.score_row_documents(softmax.similarity, softmax.queries, documents)
        if self.alpha == "auto":
            return auto_alpha.compute_auto_margin_mask(scores, to_device(is_candidate, scores.device))
        return auto_alpha.compute_margin_mask(scores, self.alpha) & to_device(is_candidate, scores.device)

    def compute_mean_loss(self, softmax: MaskedSoftmax, rows: range, block_size: int, backward: bool = False) -> Tensor:
        """Return the mean loss of `rows`. `backward` frees the graph every `block_size` rows, for a cached loss."""
        gathered, block_losses = (softmax.queries, softmax.documents), []
        if backward:  # detach, so that the backward pass through the all-gather runs only once
            queries, documents = (tensor.detach().requires_grad_() for tensor in gathered)
            softmax = replace(softmax, queries=queries, documents=documents)
        for start in rows[::block_size]:
            losses, sums = softmax.compute_losses(slice(start, min(start + block_size, rows.stop)))
            if self.model.training:
                self._sums.update(sums)
                self._zero_gradient_monitor.record_batch(sums)
            loss = losses.sum() / len(rows)
            if backward:
                loss.backward()
            block_losses.append(loss.detach() if backward else loss)
        if backward:
            torch.autograd.backward(gathered, (queries.grad, documents.grad))
        return torch.stack(block_losses).sum()

    def pop_statistics(self) -> dict[str, float]:
        """Return the logged fractions over the training batches since the last call, and reset them."""
        sums, self._sums = self._sums, Counter()
        ratios = {
            "batch_masked_share": ("masked", "candidates"),
            "alpha_masked_share": ("margin_masked", "hard_negatives"),
            "mined_gradient_share": ("hard_gradient_weight", "gradient_weight"),
        } | ({"floor_share": ("floored", "rows")} if self.debias else {})
        return {name: float(sums[count] / sums[total]) for name, (count, total) in ratios.items() if sums[total]}

    def get_denoising_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LossSettings.model_fields}

    def get_config_dict(self) -> dict[str, Any]:
        return super().get_config_dict() | self.get_denoising_config()  # type: ignore[misc]
