"""The optimizations that repay their cost only when a dense encoder has many texts to encode."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from st_hardneg.corpus.keys import sample_indices
from st_hardneg.devices import is_half_precision_faster, use_autocast
from st_hardneg.encoding.backends.acceleration import accelerate_backend
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.encoding.models import use_eval_mode
from st_hardneg.encoding.tokenizer import TokenRows
from st_hardneg.upstream.models import is_compiled, unwrap_compiled

MIN_HALF_PRECISION_TEXTS = 4096  # a smaller job saves less time than the comparison takes
SAMPLE_SIZE = 512
NEIGHBOR_COUNT = 10
MIN_NEIGHBOR_OVERLAP = 0.99  # any rounding swaps a few near ties at the last rank


class EncodingJob:
    """Encodes `text_count` texts block by block, with the precision, compilation and CUDA graphs that pay for them.

    Args:
        encoder: The encoder, which stays unchanged.
        text_count: The number of texts in all blocks.
        allows_half_precision: A float32 model may compute in float16, if that preserves the rankings of a sample.
    """

    def __init__(self, encoder: DenseEncoder, text_count: int, allows_half_precision: bool) -> None:
        self._encoder, self._text_count, self._allows_half_precision = encoder, text_count, allows_half_precision
        self._tuned_encoder: DenseEncoder | None = None

    def __call__(self, inputs: list[str] | TokenRows) -> Tensor:
        """Return the vectors of one block. The first block stands for all in the choice of optimizations."""
        if self._tuned_encoder is None:
            self._tuned_encoder = self._tune_encoder(inputs) if isinstance(inputs, TokenRows) else self._encoder
        if self._tuned_encoder.autocast != self._encoder.autocast:
            with suppress(FloatingPointError):
                return self._tuned_encoder(inputs)
            self._tuned_encoder = self._encoder  # float16 overflowed outside the sample
        return self._tuned_encoder(inputs)

    def _tune_encoder(self, rows: TokenRows) -> DenseEncoder:
        encoder = self._encoder
        is_float32 = encoder.autocast is None and encoder.model.dtype == torch.float32
        is_faster = self._text_count >= MIN_HALF_PRECISION_TEXTS and is_half_precision_faster(encoder.device)
        if self._allows_half_precision and is_float32 and is_faster:
            half, sample = (
                _copy_encoder(encoder, autocast=torch.float16),
                rows.take(sample_indices(len(rows), SAMPLE_SIZE)),
            )
            with suppress(FloatingPointError):
                encoder = half if preserves_neighbors(encoder(sample), half(sample)) else encoder
        token_count = int(self._text_count * rows.lengths.mean())
        with use_eval_mode(encoder.model), use_autocast(encoder.device, encoder.autocast):
            backend = accelerate_backend(encoder.backend, token_count, is_compiled(unwrap_compiled(encoder.model)))
        return _copy_encoder(encoder, backend=backend)


def _copy_encoder(encoder: DenseEncoder, **attributes: Any) -> DenseEncoder:
    """Return `encoder` with other `attributes`. Unlike `dataclasses.replace`, this keeps its cached properties."""
    vars(encoder_copy := copy.copy(encoder)).update(attributes)
    return encoder_copy


def preserves_neighbors(full: Tensor, half: Tensor) -> bool:
    """Return whether the texts have the same nearest neighbors by their `half` vectors as by their `full` ones."""
    expected, actual = (vectors.double() @ vectors.double().T for vectors in (full, half))
    rank = min(NEIGHBOR_COUNT + 1, len(full))  # a text is usually its own nearest neighbor
    is_neighbor = expected.gather(1, actual.topk(rank).indices) >= expected.topk(rank).values[:, -1:]
    return bool(is_neighbor.double().mean() >= MIN_NEIGHBOR_OVERLAP)
