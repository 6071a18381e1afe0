"""Conversion of a batch's columns to a packing backend's chunks, and of the embeddings back to columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from st_hardneg.devices import to_device
from st_hardneg.encoding.backends.base import FlatTokens, PackingBackend
from st_hardneg.encoding.tokenizer import TokenRows
from st_hardneg.upstream.models import Features

# These inputs only locate the texts in their tensors. Each backend computes its own.
_UNPADDED_LAYOUT_NAMES = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_ANCHOR_KEY_STEP = 0x1E3779B97F4A7C15  # spreads anchors among the documents' keys, so that chunks have similar shapes


def flatten_column(features: Features, rows: TokenRows | None) -> FlatTokens | None:
    """Flatten `features`, whose ids are `rows`. Return None unless they are ids, unpadded or padded on one side."""
    is_unpadded = "cu_seq_lens_q" in features
    if rows is None or (rows.padding_side is None and not is_unpadded):
        return None
    shape, tensors, constants = features["input_ids"].shape, {}, {}
    for name, value in features.items():
        if name in (_UNPADDED_LAYOUT_NAMES if is_unpadded else ("attention_mask",)):
            continue
        if isinstance(value, Tensor) and value.shape == shape and not value.is_floating_point():
            tensors[name] = value.flatten()
        elif isinstance(value, str | int | None):
            constants[name] = value
        else:
            return None
    padding = shape[1] - rows.lengths if rows.padding_side == "left" else 0
    starts = rows.starts if is_unpadded else np.arange(shape[0]) * shape[1] + padding
    return FlatTokens(tensors, starts, rows.lengths, constants)


@dataclass
class PackedBatch:
    """A batch as the chunks of `backend`."""

    backend: PackingBackend
    chunks: list[Features]
    order: Tensor  # [columns, rows]: each text's index in the concatenated chunks

    @classmethod
    def from_columns(
        cls, backend: PackingBackend, columns: list[FlatTokens], token_keys: np.ndarray, max_tokens: int | None
    ) -> "PackedBatch":
        """Pack `columns` in chunks of `max_tokens`. Documents with equal `token_keys` [columns, rows] appear once."""
        groups: dict[Any, list[int]] = {}  # the indices of the columns that may share a model call
        for index, column in enumerate(columns):
            groups.setdefault((*column.tensors, *column.constants.items()), []).append(index)

        merged = [(indices, _concatenate_columns([columns[i] for i in indices])) for indices in groups.values()]
        for _, tokens in merged:
            backend = backend.resolve_for(tokens)

        chunks: list[Features] = []
        order, text_count = np.empty(token_keys.shape, np.int64), 0
        for indices, tokens in merged:
            keys = token_keys[indices]
            if indices[0] == 0:  # anchors are not deduplicated: SimCSE trains on the dropout between equal texts
                keys[0] = np.arange(1, keys.shape[1] + 1) * _ANCHOR_KEY_STEP
            _, first, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
            text_indices, features = zip(*backend.iter_chunks(tokens.select_texts(first), max_tokens), strict=True)
            order[indices] = text_count + np.argsort(np.concatenate(text_indices))[inverse].reshape(keys.shape)
            chunks, text_count = [*chunks, *features], text_count + len(first)
        return cls(backend, chunks, to_device(order, columns[0].device))

    def unpack_embeddings(self, embeddings: list[Tensor]) -> list[Tensor]:
        """Return each column's embeddings from the chunks' `embeddings`."""
        return list(torch.cat(embeddings).index_select(0, self.order.flatten()).unflatten(0, self.order.shape))


def _concatenate_columns(columns: list[FlatTokens]) -> FlatTokens:
    tensors = {name: torch.cat([column.tensors[name] for column in columns]) for name in columns[0].tensors}
    offsets = np.cumsum([0, *(len(column.tensors["input_ids"]) for column in columns[:-1])])
    starts = np.concatenate([column.starts + offset for column, offset in zip(columns, offsets, strict=True)])
    return FlatTokens(tensors, starts, np.concatenate([column.lengths for column in columns]), columns[0].constants)
