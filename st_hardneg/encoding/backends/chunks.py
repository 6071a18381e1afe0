"""Padded chunks of similar length, for backbones that cannot take a flat sequence."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from st_hardneg.devices import exclude_cudnn_attention, to_device
from st_hardneg.encoding.backends.base import FlatTokens, PackingBackend
from st_hardneg.encoding.backends.length_groups import CostModel, group_by_length
from st_hardneg.upstream.models import Features


@dataclass(frozen=True)
class LengthSortedBackend(PackingBackend):
    """Groups texts of similar length, one per row, so that chunks need little padding."""

    cost: CostModel
    checkpointable_modules: Sequence[Any] = ()
    reason: str = "the model cannot take an unpadded sequence"

    @property
    def max_tokens(self) -> int:
        return self.cost.max_tokens

    def describe(self) -> str:
        return f"the packed forward pass: length-sorted chunks, because {self.reason}"

    def iter_chunks(self, tokens: FlatTokens, max_tokens: int | None = None) -> Iterator[tuple[np.ndarray, Features]]:
        for text_indices in group_by_length(tokens.lengths, self.cost, max_tokens):
            chunk = tokens.select_texts(text_indices)
            positions = torch.arange(max(chunk.lengths.item(0), 1), device=tokens.device)
            starts, lengths = to_device(np.stack([chunk.starts, chunk.lengths]), tokens.device)[:, :, None]
            indices = starts + torch.minimum(positions, lengths - 1).clamp(min=0)  # padding repeats the last token
            features = {name: tensor[indices] for name, tensor in tokens.tensors.items()}
            yield text_indices, {**features, "attention_mask": (positions < lengths).long(), **tokens.constants}

    def activate(self) -> AbstractContextManager[None]:
        # Gradient checkpointing recomputes a layer outside this context, and needs the same kernel both times.
        is_checkpointed = any(module.gradient_checkpointing for module in self.checkpointable_modules)
        return nullcontext() if is_checkpointed else exclude_cudnn_attention()
