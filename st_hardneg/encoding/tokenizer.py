"""Conversion between texts, unpadded token ids and a model's input features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sentence_transformers.base.modules import Router, Transformer
from torch import Tensor

from st_hardneg.corpus.adjacency import concatenate_ranges
from st_hardneg.corpus.keys import compute_digest, hash_bytes
from st_hardneg.corpus.ragged import RaggedArray
from st_hardneg.encoding.fingerprint import compute_tokenizer_digest, get_backend_tokenizer, get_tokenizer_revision
from st_hardneg.encoding.token_cache import TokenCache
from st_hardneg.upstream.models import Features

_MEDIA_PREFIXES = ("pixel_", "image_", "input_features", "input_values")
_LENGTH_NAMES = ("max_length_q", "max_length_k")  # the integers among flash attention's inputs
_SAMPLE_TEXTS = ["a", " Größe TEST 123, 文字!\n", "b c " * 5]
_MODULE_IDS: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # unlike `id`, these are never reused


@dataclass(frozen=True)
class TokenRows(RaggedArray):
    """The unpadded token ids of several texts. `padding_side` is that of their source tensors, if it was one side."""

    padding_side: Literal["left", "right"] | None = None

    @classmethod
    def from_features(cls, features: Mapping[str, Any]) -> "TokenRows | None":
        """Extract the token ids from `features` on the CPU. Return None if the ids do not identify the input."""
        has_media = any(name.startswith(_MEDIA_PREFIXES) for name in features)
        if has_media or not isinstance(features.get("input_ids"), Tensor | np.ndarray):
            return None
        ids = np.asarray(features["input_ids"])
        if "cu_seq_lens_q" in features:  # flash attention
            return cls(ids.ravel(), np.diff(np.asarray(features["cu_seq_lens_q"], np.int64)))
        if "offsets" in features:  # static embeddings
            return cls(ids, np.diff(np.asarray(features["offsets"]), append=len(ids)))
        if "attention_mask" not in features:
            return cls(ids.ravel(), np.full(len(ids), ids[0].size))
        mask = np.asarray(features["attention_mask"]).astype(bool)
        pads_left, pads_right = (mask[:, 1:] > mask[:, :-1]).any(), (mask[:, 1:] < mask[:, :-1]).any()
        return cls(ids[mask], mask.sum(1), "right" if not pads_left else None if pads_right else "left")

    @property
    def ids(self) -> np.ndarray:
        return self.values

    def hash_rows(self) -> np.ndarray:
        """Return a key for each row. Keys are comparable only among ids of the same dtype."""
        return hash_bytes(row.tobytes() for row in self)


class ModelTokenizer:
    """The preprocessing of `model`, with a fixed `prompt` and router `task`."""

    def __init__(self, model: Any, prompt: str | None = None, task: str | None = None) -> None:
        self.model, self.prompt, self.task = model, prompt, task
        self._revision = get_tokenizer_revision(self._input_module)

    def __call__(self, texts: Sequence[str]) -> Features:
        return dict(self.model.preprocess(list(texts), prompt=self.prompt, task=self.task))

    @cached_property
    def _sample_features(self) -> Features:
        return self(_SAMPLE_TEXTS)

    @property
    def signature(self) -> str:
        """A digest that is equal only for tokenizers that produce equal features. It follows `add_tokens`."""
        if (revision := get_tokenizer_revision(self._input_module)) != self._revision:
            for name, attribute in vars(ModelTokenizer).items():
                if isinstance(attribute, cached_property):
                    vars(self).pop(name, None)
            self._revision = revision
        return self._signature

    @cached_property
    def _signature(self) -> str:
        module = self._input_module
        # A tokenizer that cannot be serialized shares token ids only with itself.
        digest = compute_tokenizer_digest(module) or (_MODULE_IDS.setdefault(module, uuid4().hex), self._revision)
        # The task matters only through its limit and its template, so that tasks without either share token ids.
        values = [value.tolist() if isinstance(value, Tensor) else value for value in self._sample_features.values()]
        return compute_digest(digest, values, self.prompt or "", getattr(module, f"{self.task}_length", None))

    @property
    def _input_module(self) -> Any:
        module = self.model[0]
        is_routed = isinstance(module, Router) and self.task in module.sub_modules
        return module.sub_modules[self.task][0] if is_routed else module

    @cached_property
    def vocabulary_size(self) -> int | None:
        module = self._input_module
        return len(module.tokenizer) if isinstance(module, Transformer) and module.tokenizer is not None else None

    @cached_property
    def constant_features(self) -> dict[str, Any]:
        """The features that are the same for every text."""
        features = self._sample_features.items()
        return {name: value for name, value in features if not isinstance(value, Tensor) and name not in _LENGTH_NAMES}

    @cached_property
    def tensor_names(self) -> list[str]:
        return [name for name in self._sample_features if name not in self.constant_features]

    @cached_property
    def supports_token_cache(self) -> bool:
        """Whether token ids determine the features, so that `build_features` equals the model's preprocessing."""
        module = self._input_module
        if self.vocabulary_size is None or type(module).preprocess is not Transformer.preprocess:
            return False
        if (backend := get_backend_tokenizer(module)) is not None and getattr(backend.model, "dropout", None):
            return False  # BPE dropout tokenizes at random
        rows = TokenRows.from_features(self._sample_features)
        if rows is None or set(module.modalities) - {"text", "message"}:
            return False
        actual, expected = self.build_features(rows), self(_SAMPLE_TEXTS)
        return all(name in actual and np.array_equal(actual[name], expected[name]) for name in self.tensor_names)

    def create_cache(self, slot_count: int) -> TokenCache[TokenRows]:
        """Return an empty cache for `slot_count` texts. An id takes 2 bytes, or 4 in a large vocabulary."""
        dtype = np.uint16 if (self.vocabulary_size or 0) <= 2**16 else np.uint32
        return TokenCache(self.tokenize, TokenRows, dtype, slot_count)

    def tokenize(self, texts: Sequence[str]) -> TokenRows | None:
        """Return the token ids of `texts`, or None if ids do not identify the model's input."""
        return self._tokenize_with_backend(texts) if self._can_use_backend else TokenRows.from_features(self(texts))

    @cached_property
    def _can_use_backend(self) -> bool:
        """Whether the preprocessing only calls the fast tokenizer on the prompt and the text."""
        if not self.supports_token_cache or not hasattr(self._input_module.tokenizer, "backend_tokenizer"):
            return False
        texts = [*_SAMPLE_TEXTS, "d e " * min(self.model.max_seq_length or 2048, 2**15)]
        expected, actual = TokenRows.from_features(self(texts)), self._tokenize_with_backend(texts)
        return expected is not None and np.array_equal(actual.ids, expected.ids)

    def _tokenize_with_backend(self, texts: Sequence[str]) -> TokenRows:
        """Tokenize `texts` without offsets, padding or tensor conversion, which take most of the time."""
        self(["a"])  # configures the backend's truncation
        backend, prompt = self._input_module.tokenizer.backend_tokenizer, self.prompt or ""
        backend.no_padding()
        ids = [encoding.ids for encoding in backend.encode_batch_fast([prompt + text for text in texts])]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return TokenRows(np.fromiter(chain.from_iterable(ids), np.int64, lengths.sum()), lengths)

    def build_features(self, rows: TokenRows) -> Features:
        """Return the input features for `rows`: padded, or unpadded if the model uses flash attention."""
        is_unpadded = "cu_seq_lens_q" in self.tensor_names
        arrays = self._build_unpadded_arrays(rows) if is_unpadded else self._build_padded_arrays(rows)
        arrays["token_type_ids"] = np.zeros_like(arrays["input_ids"])
        features: Features = {name: torch.from_numpy(arrays[name]) for name in self.tensor_names if name in arrays}
        lengths = dict.fromkeys(_LENGTH_NAMES if is_unpadded else (), int(rows.lengths.max()))
        return features | lengths | self.constant_features

    def _build_padded_arrays(self, rows: TokenRows) -> dict[str, np.ndarray]:
        tokenizer, positions = self._input_module.tokenizer, np.arange(rows.lengths.max())
        mask = (positions[::-1] if tokenizer.padding_side == "left" else positions) < rows.lengths[:, None]
        ids = np.full(mask.shape, tokenizer.pad_token_id, np.int64)
        ids[mask] = rows.ids
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}

    def _build_unpadded_arrays(self, rows: TokenRows) -> dict[str, np.ndarray]:
        first_positions = np.full(len(rows), int(self._sample_features["position_ids"][0, 0]))
        return {
            "input_ids": rows.ids[None].astype(np.int64),
            "position_ids": concatenate_ranges(first_positions, rows.lengths)[None],
            "seq_idx": np.repeat(np.arange(len(rows), dtype=np.int32), rows.lengths)[None],
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), np.append(0, rows.lengths.cumsum()).astype(np.int32)),
        }
