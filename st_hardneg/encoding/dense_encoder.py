"""Dense embeddings for search, computed with the training prompts and without side effects on the model."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import batch_to_device
from torch import Tensor, nn

from st_hardneg.devices import exclude_cudnn_attention, retry_on_out_of_memory, to_device, use_autocast
from st_hardneg.encoding.backends.base import EncoderBackend, FlatTokens, PackingBackend, UpstreamBackend
from st_hardneg.encoding.backends.selection import select_backend
from st_hardneg.encoding.model_encoder import ModelEncoder, create_non_finite_error
from st_hardneg.encoding.models import use_eval_mode
from st_hardneg.encoding.prompts import InputFormat, get_default_formats
from st_hardneg.encoding.tokenizer import ModelTokenizer, TokenRows
from st_hardneg.upstream.models import Features, unwrap_compiled

MAX_TOKENS_PER_TEXT = 2048  # a packed chunk has at most `batch_size` times this many tokens


@dataclass(frozen=True)
class DenseEncoder(ModelEncoder):
    """Encodes texts as vectors whose inner product is the dense model's similarity."""

    backend_source: "DenseEncoder | None" = None  # reusing its backend saves a second equivalence check

    @classmethod
    def create_pair(
        cls,
        model: SentenceTransformer,
        batch_size: int,
        formats: tuple[InputFormat, InputFormat] | None = None,
        autocast: torch.dtype | None = None,
    ) -> tuple[Self, Self]:
        """Return the query and document encoders of `model`, with `formats` or else the model's default prompts."""
        query_format, document_format = formats or get_default_formats(model)
        query_encoder = cls(model, query_format, batch_size, autocast)
        return query_encoder, cls(model, document_format, batch_size, autocast, backend_source=query_encoder)

    @property
    def cached_tokenizer(self) -> ModelTokenizer | None:
        return self.tokenizer if isinstance(self.backend, PackingBackend) else None

    @cached_property
    def _overrides_encode(self) -> bool:
        return type(unwrap_compiled(self.model)).encode is not SentenceTransformer.encode

    @cached_property
    def backend(self) -> EncoderBackend:
        if self._overrides_encode or not self.tokenizer.supports_token_cache:
            return UpstreamBackend("the model needs the texts and not only their token ids")
        source = self.backend_source
        if source is not None and source.model is self.model and isinstance(source.backend, PackingBackend):
            return source.backend
        return select_backend(unwrap_compiled(self.model))

    def __call__(self, inputs: list[str] | TokenRows) -> Tensor:
        """Return float32 vectors on the model's device. `inputs` may be token ids if there is a `cached_tokenizer`.

        The vectors equal those of `model.encode`, whose inference mode would invalidate tensors that a model caches.
        """
        if isinstance(inputs, list) and self.cached_tokenizer is not None:
            inputs = self.tokenizer.tokenize(inputs) or inputs
        encode: Any = self._encode_tokens if isinstance(inputs, TokenRows) else self._encode_texts
        with use_eval_mode(self.model), use_autocast(self.model.device, self.autocast), exclude_cudnn_attention():
            vectors = retry_on_out_of_memory(partial(encode, inputs), self.batch_size).float()
        if (is_non_finite := ~vectors.sum(1).isfinite()).any():
            first = inputs[int(is_non_finite.nonzero()[0])]
            text = first if isinstance(first, str) else self.model.tokenizer.decode(first, skip_special_tokens=True)
            raise create_non_finite_error(text)
        return nn.functional.normalize(vectors) if self.model.similarity_fn_name == "cosine" else vectors.clone()

    def _embed_features(self, features: Features) -> Tensor:
        return unwrap_compiled(self.model)(features, **self.task)["sentence_embedding"][:, : self.model.truncate_dim]

    def _encode_tokens(self, rows: TokenRows, batch_size: int) -> Tensor:
        assert isinstance(self.backend, PackingBackend)
        tensors = {"input_ids": to_device(rows.ids, self.model.device)}
        if "token_type_ids" in self.tokenizer.tensor_names:
            tensors["token_type_ids"] = torch.zeros_like(tensors["input_ids"])
        tokens = FlatTokens(tensors, rows.starts, rows.lengths, self.tokenizer.constant_features)
        backend = self.backend.resolve_for(tokens)
        budget = min(self.batch_size * MAX_TOKENS_PER_TEXT, backend.max_tokens) * batch_size // self.batch_size
        with backend.activate():
            chunks = backend.iter_chunks(tokens, max(budget, 1))
            order, vectors = zip(*((indices, self._embed_features(chunk)) for indices, chunk in chunks), strict=True)
        return torch.cat(vectors)[to_device(np.argsort(np.concatenate(order)), self.model.device)]

    def _encode_texts(self, texts: list[str], batch_size: int) -> Tensor:
        if self._overrides_encode:
            return self.encode(texts, convert_to_tensor=True)
        by_length = torch.tensor([-len(text) for text in texts]).argsort(stable=True)
        batches = ([texts[row] for row in rows.tolist()] for rows in by_length.split(batch_size))
        vectors = [self._embed_features(batch_to_device(self.tokenizer(batch), self.model.device)) for batch in batches]
        return torch.cat(vectors)[by_length.argsort()]
