"""Estimates of the negatives' part of the partition function, in log space. A masked logit is -inf."""

import math

import torch
from torch import Tensor


def masked_logsumexp(logits: Tensor, is_included: Tensor | None = None) -> Tensor:
    """Reduce the last dimension of `logits`, within `is_included`. A fully masked row has zero gradient, not NaN."""
    logits = logits if is_included is None else logits.where(is_included, -math.inf)
    is_empty = logits.detach().amax(-1, keepdim=True).isneginf()
    return logits.masked_fill(is_empty, 0).logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def compute_log_weights(similarities: Tensor, is_negative: Tensor, beta: float) -> Tensor:
    """Return each row's log-softmax of `beta` × `similarities` within `is_negative` (Robinson et al., 2021)."""
    return (beta * similarities).masked_fill(~is_negative, torch.finfo(similarities.dtype).min / 2).log_softmax(1)


def debias_log_mean(log_mean: Tensor, log_positive: Tensor, prior: float, log_floor: float) -> tuple[Tensor, Tensor]:
    """Return log max((mean − prior × positive) / (1 − prior), floor) and the floored rows (Chuang et al., 2020)."""
    log_ratio = math.log(prior) + log_positive - log_mean
    is_non_positive = log_ratio >= 0
    corrected = log_mean + torch.log(-torch.expm1(log_ratio.masked_fill(is_non_positive, -1))) - math.log1p(-prior)
    is_floored = is_non_positive | (corrected < log_floor)
    return corrected.masked_fill(is_floored, log_floor), is_floored


def estimate_negative_logsumexp(
    logits: Tensor, similarities: Tensor, positive: Tensor, prior: float, beta: float, log_floor: float
) -> tuple[Tensor, Tensor]:
    """Return log(negative count × mean exp(`logits`), weighted by `beta` and debiased by `prior`), and floored rows."""
    is_negative = ~logits.isneginf()
    count = is_negative.sum(1).to(logits.dtype)
    log_mean = (logits.masked_fill(~is_negative, 0) + compute_log_weights(similarities, is_negative, beta)).logsumexp(1)
    is_floored = torch.zeros_like(count, dtype=torch.bool)
    if prior:
        log_mean, is_floored = debias_log_mean(log_mean, positive, prior, log_floor)
    return (log_mean + count.clamp(min=1).log()).masked_fill(count == 0, -math.inf), is_floored & (count > 0)
