"""The `EncoderBackend` contract: how the loss and the dense encoder call a model. `selection` chooses the backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from st_hardneg.upstream.models import Features


@dataclass(frozen=True)
class FlatTokens:
    """Tokenized texts. Text `i` is the `lengths[i]` elements from `starts[i]` of each tensor."""

    tensors: Mapping[str, Tensor]  # one-dimensional, on the model's device: `input_ids` and other per-token ids
    starts: np.ndarray
    lengths: np.ndarray
    constants: Mapping[str, Any]  # model inputs that are equal for all texts, such as `task`

    @property
    def device(self) -> torch.device:
        return self.tensors["input_ids"].device

    def select_texts(self, indices: np.ndarray) -> Self:
        """Return the texts at `indices`, without copying the tensors."""
        return replace(self, starts=self.starts[indices], lengths=self.lengths[indices])


class EncoderBackend(ABC):
    """A forward pass for one model: either the `UpstreamBackend` or a `PackingBackend`."""

    @abstractmethod
    def describe(self) -> str:
        """Return the name of the forward pass and the reason for choosing it, for the log."""


@dataclass(frozen=True)
class UpstreamBackend(EncoderBackend):
    """Leaves the inputs as the model's own preprocessing built them, which is correct for every model."""

    reason: str

    def describe(self) -> str:
        return f"the upstream forward pass instead of the faster packed one, because {self.reason}"


class PackingBackend(EncoderBackend):
    """Rearranges token ids into chunks, one per model call, whose embeddings equal those of the upstream pass."""

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """The largest number of tokens per chunk that is efficient on the model's device."""

    def resolve_for(self, tokens: FlatTokens) -> "PackingBackend":
        """Return this backend, or a slower one if this one does not reproduce the embeddings of `tokens`."""
        return self

    @abstractmethod
    def iter_chunks(self, tokens: FlatTokens, max_tokens: int | None = None) -> Iterator[tuple[np.ndarray, Features]]:
        """Yield each chunk's text indices in `tokens` and its model inputs. Only a single text exceeds `max_tokens`."""

    def activate(self) -> AbstractContextManager[None]:
        """Return the context manager within which the model accepts this backend's chunks."""
        return nullcontext()
