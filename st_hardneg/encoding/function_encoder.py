"""An encoder around a user's function, such as a call to an embedding API."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sentence_transformers.util import get_device_name
from torch import Tensor
from torch.nn.functional import normalize

from st_hardneg.corpus.keys import compute_digest
from st_hardneg.log import logger

EmbedFunction = Callable[[list[str]], Any]


@dataclass
class FunctionEncoder:
    """A `VectorEncoder` that calls `embed` with at most `batch_size` texts, each prefixed with `prompt`."""

    embed: EmbedFunction
    prompt: str
    batch_size: int
    is_cosine: bool = True
    cache_key: str | None = None  # identifies `embed`; without it, nothing is cached
    cache_warning: str | None = None  # logged once, when a cache is first skipped
    cached_tokenizer: None = None
    _embedding_dim: int | None = None

    @property
    def device(self) -> torch.device:
        return torch.device(get_device_name())

    def __call__(self, texts: Any) -> Tensor:
        """Encode `texts`. The empty text, which many services reject, gets a zero vector."""
        non_empty = [row for row, text in enumerate(texts) if text]
        batches = (non_empty[start : start + self.batch_size] for start in range(0, len(non_empty), self.batch_size))
        chunks = [self._embed_batch([self.prompt + texts[row] for row in rows]) for rows in batches]
        vectors = torch.zeros(len(texts), self._embedding_dim or 1)
        if chunks:
            vectors[non_empty] = torch.cat(chunks)
        return normalize(vectors) if self.is_cosine else vectors

    def _embed_batch(self, texts: list[str]) -> Tensor:
        output = self.embed(texts)
        try:
            vectors = _to_tensor(list(output) if isinstance(output, Iterator) else output)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"The embedder returned a {type(output).__name__} that is not a numeric matrix ({error}). "
                "It must return one vector for each text, all of one length."
            ) from None
        if vectors.ndim != 2 or len(vectors) != len(texts) or self._embedding_dim not in (None, vectors.shape[1]):
            raise ValueError(
                f"The embedder returned the shape {tuple(vectors.shape)} for {len(texts)} texts. "
                f"It must take a list of texts and return the shape ({len(texts)}, {self._embedding_dim or 'dim'})."
            )
        if not (is_finite := vectors.isfinite().all(1)).all():
            raise ValueError(f"The embedder returned NaN or infinity for {texts[int(is_finite.int().argmin())]!r:.80}.")
        self._embedding_dim = vectors.shape[1]
        return vectors

    def get_cache_key(self, texts: list[str]) -> str | None:
        if self.cache_warning:
            logger.warning(self.cache_warning)
            self.cache_warning = None
        return self.cache_key and compute_digest(self.cache_key, self.prompt, self.is_cosine)


def _to_tensor(vectors: Any) -> Tensor:
    if isinstance(vectors, list | tuple) and vectors and isinstance(vectors[0], Tensor):
        vectors = torch.stack(vectors)
    if isinstance(vectors, Tensor):
        return vectors.detach().to_dense().float().cpu()
    return torch.from_numpy(np.array(vectors.toarray() if hasattr(vectors, "toarray") else vectors, np.float32))
