"""The row objective, and the masked softmax of a block of rows. Nothing here synchronizes with the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from st_hardneg.config.settings import LossSettings
from st_hardneg.devices import to_device
from st_hardneg.losses.estimators import estimate_negative_logsumexp, masked_logsumexp
from st_hardneg.losses.masks import IS_MINED, BatchMasks

Similarity = Callable[[Tensor, Tensor], Tensor]  # returns the pairwise scores of two sets of embeddings
DEFAULT_SCALE = 20.0  # that of `MultipleNegativesRankingLoss`
DEFAULT_SETTINGS = LossSettings.parse({})


def compute_row_losses(
    positive_logits: Tensor,
    negative_logsumexp: Tensor,
    unconfirmed_logsumexp: Tensor | None,
    pseudo_positives: tuple[Tensor, Tensor] | None,
    suspect_weight: float,
    other_directions: Sequence[Tensor] = (),
    is_joint: bool = True,
) -> Tensor:
    """Return each row's loss [..., rows]: a weighted mean over its labeled positive and its pseudo-positives.

    Args:
        positive_logits: The labeled positives' logits [..., rows].
        negative_logsumexp: The logsumexp [..., rows] of the negatives, which every positive must outrank.
        unconfirmed_logsumexp: That of the unconfirmed suspects, which only the labeled positive must outrank.
        pseudo_positives: The logits [..., rows, documents], and a mask of the pseudo-positives among them.
        suspect_weight: The weight of a pseudo-positive, relative to the labeled positive's.
        other_directions: The logsumexp of each further direction, which only the labeled positive must outrank.
        is_joint: Whether all directions share one softmax. Otherwise their losses are averaged.
    """
    documents_logsumexp = negative_logsumexp
    if unconfirmed_logsumexp is not None:
        documents_logsumexp = masked_logsumexp(torch.stack([negative_logsumexp, unconfirmed_logsumexp], -1))
    terms = [documents_logsumexp, *other_directions]
    if is_joint:
        losses = torch.stack([positive_logits, *terms], -1).logsumexp(-1) - positive_logits
    else:
        losses = torch.stack([torch.logaddexp(positive_logits, term) for term in terms]).mean(0) - positive_logits
    if pseudo_positives is None:
        return losses
    logits, is_pseudo_positive = pseudo_positives
    pseudo_losses = torch.nn.functional.softplus(negative_logsumexp[..., None] - logits).where(is_pseudo_positive, 0)
    total_weight = 1 + suspect_weight * is_pseudo_positive.sum(-1).to(losses.dtype)
    return (losses + suspect_weight * pseudo_losses.sum(-1)) / total_weight


@dataclass
class MaskedSoftmax:
    """One batch's loss."""

    options: Any  # has the loss's settings as attributes
    similarity: Similarity
    queries: Tensor  # [rows, …]
    documents: Tensor  # [document columns × rows, …], indexed as in `BatchMasks`
    masks: BatchMasks
    margin_mask: Tensor | None  # [negatives, rows]: the hard negatives that `alpha` masks
    is_scored: np.ndarray | None = None  # [rows, documents]: the pairs that have a score, if not all do

    def compute_losses(self, rows: slice) -> tuple[Tensor, dict[str, Tensor | float]]:
        """Return the loss of each of `rows`, and their sums for the statistics."""
        options, masks, row_count = self.options, self.masks.get_document_masks(rows), rows.stop - rows.start
        indices = np.arange(rows.start, rows.stop)[:, None] + np.arange(0, len(self.documents), self.masks.row_count)
        row_documents = self._to_device(indices)  # [block, document columns]: each row's positive and hard negatives
        hard_negatives = row_documents[:, 1:]

        # 1. Decide which documents are each row's negatives.
        is_masked = masks.is_masked | self.masks.is_padding  # [block, documents]
        is_usable = np.full(is_masked.shape, options.in_batch if self.is_scored is None else self.is_scored[rows])
        np.put_along_axis(is_usable, indices, True, axis=1)
        is_excluded = self._to_device(is_masked | ~is_usable)
        if self.margin_mask is not None:
            is_hard_excluded = is_excluded.gather(1, hard_negatives) | self.margin_mask[:, rows].T
            is_excluded = is_excluded.scatter(1, hard_negatives, is_hard_excluded)

        # 2. Score them, and sum their part of the partition function.
        similarities = self.similarity(self.queries[rows], self.documents)  # [block, documents]
        logits = self._compute_logits(similarities, row_documents)
        positive = logits.gather(1, row_documents[:, :1])[:, 0]
        if options.in_batch and self.is_scored is None and (self.masks.flags == IS_MINED).any():
            # Many queries mine the same few documents, whose copies would otherwise dominate the softmax.
            logits = logits - self._to_device(np.log(self.masks.count_copies(), dtype=np.float32))
        negatives = logits.masked_fill(is_excluded, -math.inf)
        logsumexp, floored_count = self._reduce_negatives(negatives, similarities, positive, row_documents)

        # 3. Add the suspects and the other directions.
        is_unconfirmed, pseudo_positives = masks.is_unconfirmed & is_usable, None
        unconfirmed = masked_logsumexp(logits, self._to_device(is_unconfirmed)) if is_unconfirmed.any() else None
        if options.suspect_weight and options.in_batch and masks.is_pseudo_positive.any():
            pseudo_positives = similarities * options.scale, self._to_device(masks.is_pseudo_positive)
        others = self._reduce_other_directions(rows, row_documents, is_masked) if options.in_batch else []
        weight, is_joint = options.suspect_weight, options.partition_mode == "joint"
        losses = compute_row_losses(positive, logsumexp, unconfirmed, pseudo_positives, weight, others, is_joint)

        with torch.no_grad():
            gradient_weight = torch.sigmoid(logsumexp - positive)  # a negative's gradient is its softmax weight
            unweighted = masked_logsumexp(negatives) if options.debias or options.beta else logsumexp
            hard_fraction = (negatives.gather(1, hard_negatives).logsumexp(1) - unweighted).exp().nan_to_num()
            # `alpha` never masks in-batch negatives, so with them the CPU masks suffice.
            lacks_negatives: Any = (is_masked & ~is_unconfirmed).all(1) if options.in_batch else logsumexp.isneginf()
            if not options.in_batch and unconfirmed is not None:
                lacks_negatives &= unconfirmed.isneginf()
        is_valid = ~self.masks.is_padding
        return losses, {
            "rows": row_count,
            "candidates": row_count * (int(is_valid.sum()) - 1),
            "masked": int(np.count_nonzero(masks.is_masked & is_valid)) - row_count,
            "hard_negatives": hard_negatives.numel(),
            "margin_masked": 0 if self.margin_mask is None else self.margin_mask[:, rows].sum(),
            "floored": floored_count,
            "without_negatives": lacks_negatives.sum(),
            "gradient_weight": gradient_weight.sum(),
            "hard_gradient_weight": (gradient_weight * hard_fraction).sum(),
        }

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.queries.device)

    def _compute_logits(self, similarities: Tensor, row_documents: Tensor) -> Tensor:
        """Scale `similarities`, and add the upstream loss's hardness term to the negatives of `hardness_mode`."""
        logits, mode = similarities * self.options.scale, self.options.hardness_mode
        if mode is None:
            return logits
        strength = torch.full_like(logits, self.options.hardness_strength * (mode != "hard_negatives"))
        strength.scatter_(1, row_documents[:, 1:], self.options.hardness_strength * (mode != "in_batch_negatives"))
        return logits + strength.scatter_(1, row_documents[:, :1], 0) * similarities.detach()

    def _reduce_negatives(
        self, negatives: Tensor, similarities: Tensor, positive: Tensor, row_documents: Tensor
    ) -> tuple[Tensor, Tensor | int]:
        """Return each row's logsumexp of `negatives` under `debias` and `beta`, and the number of floored rows."""
        debias, beta, log_floor = self.options.debias, self.options.beta, -self.options.scale
        if not debias and not beta:
            return masked_logsumexp(negatives), 0
        pools = [(negatives, debias or 0.0)]  # (logits, prior)
        if isinstance(debias, tuple):
            is_hard = torch.zeros_like(negatives, dtype=torch.bool).scatter_(1, row_documents, True)
            pools = [(negatives.where(mask, -math.inf), p) for mask, p in zip((~is_hard, is_hard), debias, strict=True)]
        estimates = [estimate_negative_logsumexp(pool, similarities, positive, p, beta, log_floor) for pool, p in pools]
        logsumexps, is_floored = (torch.stack(tensors, 1) for tensors in zip(*estimates, strict=True))
        return masked_logsumexp(logsumexps), is_floored.any(1).sum()

    def _reduce_other_directions(self, rows: slice, row_documents: Tensor, is_masked: np.ndarray) -> list[Tensor]:
        """Return the logsumexp that each direction other than `query_to_doc` adds to the partition of `rows`."""
        positives, logsumexps = self.documents[rows], []
        for direction in sorted(set(self.options.directions) - {"query_to_doc"}):
            if direction == "query_to_query":
                scores = self.similarity(self.queries[rows], self.queries)
                mask = self._to_device(self.masks.get_query_to_query_mask(rows))
            elif direction == "doc_to_query":
                scores = self.similarity(self.queries, positives).T
                mask = self._to_device(self.masks.get_doc_to_query_mask(rows))
                # Upstream's joint partition counts the labeled pair again here. A per-direction one already has it.
                mask.scatter_(1, row_documents[:, :1], self.options.partition_mode != "joint")
            else:
                scores = self.similarity(self.documents, positives).T
                mask = self._to_device(is_masked).scatter(1, row_documents, True)
            logsumexps.append(masked_logsumexp(scores * self.options.scale, ~mask))
        return logsumexps
