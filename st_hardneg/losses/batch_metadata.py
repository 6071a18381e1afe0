"""A batch's metadata, and its transport from the collator to the loss.

It travels as one object under the anchor's prefix. No loader or trainer moves that object, so it stays on the CPU.
A stream's loader splits batches and accepts only tensors, so there the metadata travels as per-row tensors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from st_hardneg.corpus.keys import NO_KEY
from st_hardneg.encoding.tokenizer import TokenRows
from st_hardneg.losses.masks import IS_PADDING, BatchKeys, BatchMasks
from st_hardneg.upstream.models import Batch, Features

_METADATA, _KEYS, _LINKS = _METADATA_NAMES = "hardneg_metadata", "hardneg_keys", "hardneg_links"
_CPU_FEATURES = ("input_ids", "attention_mask", "cu_seq_lens_q", "offsets", "prompt_length", _KEYS, _LINKS)


@dataclass(frozen=True)
class BatchMetadata:
    """Everything that the loss needs to plan its forward pass and its masks without reading from the device."""

    keys: BatchKeys
    masks: BatchMasks
    tokens: list[TokenRows | None]  # per column; None for a column that is not text
    prompt_lengths: list[int | None]

    @classmethod
    def from_features(
        cls, columns: list[Features], empty_length: int = 0, collator_keys: BatchKeys | None = None
    ) -> "BatchMetadata | None":
        """Build it from CPU `columns`, or return None if none is text. An empty text has `empty_length` tokens."""
        tokens = [TokenRows.from_features(features) for features in columns]
        if not (row_count := next((len(rows) for rows in tokens if rows is not None), 0)):
            return None
        lengths = (features.get("prompt_length") for features in columns)
        prompt_lengths = [None if length is None else int(np.ravel(length)[0]) for length in lengths]
        keys = collator_keys or BatchKeys.create_empty(len(columns), row_count)
        for index, (features, rows) in enumerate(zip(columns, tokens, strict=True)):
            if rows is not None:
                keys.token_keys[index] = rows.hash_rows()
            if _KEYS in features:
                keys.text_keys[index], keys.flags[index] = features[_KEYS].T
            elif rows is not None and collator_keys is None and index > 1:
                keys.flags[index] = IS_PADDING * _find_empty_rows(rows, prompt_lengths[index], empty_length)
        if _LINKS in columns[0]:
            keys = replace(keys, links=columns[0][_LINKS].reshape(-1, 3))
        return cls(keys, BatchMasks(keys), tokens, prompt_lengths)

    @classmethod
    def from_batch(cls, columns: list[Features], empty_length: int) -> "BatchMetadata | None":
        """Return the metadata attached to `columns`, or else build it with a single copy of their ids to the CPU."""
        attached = columns[0].get(_METADATA)
        if attached is not None and len(attached.keys.flags) == len(columns):
            return attached
        columns = [_drop_other_columns(features) for features in columns]
        items = [(column, name) for column in columns for name in _CPU_FEATURES if isinstance(column.get(name), Tensor)]
        if items:
            flat = torch.cat([column[name].flatten().long() for column, name in items]).cpu().numpy()
            arrays = np.split(flat, np.cumsum([column[name].numel() for column, name in items]))
            for (column, name), array in zip(items, arrays, strict=False):
                column[name] = array.reshape(column[name].shape)
        return cls.from_features(columns, empty_length)


def attach_batch_metadata(batch: Batch, names: list[str], keys: BatchKeys, as_tensors: bool = False) -> None:
    """Add the `keys` of the columns `names` to `batch`, as one object or `as_tensors` for a stream's loader."""
    if not as_tensors:
        columns = ({key[len(name) + 1 :]: batch[key] for key in batch if key.startswith(f"{name}_")} for name in names)
        metadata = BatchMetadata.from_features(list(map(_drop_other_columns, columns)), collator_keys=keys)
        batch[f"{names[0]}_{_METADATA}"] = metadata
        return
    for name, keys_and_flags in zip(names, np.stack([keys.text_keys, keys.flags], axis=2), strict=True):
        batch[f"{name}_{_KEYS}"] = torch.from_numpy(keys_and_flags)
    # Each link names its anchor, so the links are spread evenly over the rows: a query with many adds little padding.
    row_count = keys.flags.shape[1]
    padded_links = np.full((row_count * (len(keys.links) // row_count + 1), 3), NO_KEY, np.int64)
    padded_links[: len(keys.links)] = keys.links
    batch[f"{names[0]}_{_LINKS}"] = torch.from_numpy(padded_links.reshape(row_count, -1, 3))


def _drop_other_columns(features: Features) -> Features:
    """Remove the `features` that upstream's prefix match adds, such as those of `negative_1` to `negative`."""
    prefixes = tuple(name.removesuffix("input_ids") for name in features if name.endswith("_input_ids"))
    return {name: value for name, value in features.items() if not name.startswith(prefixes)}


def get_model_inputs(features: Features) -> Features:
    """Return one column's `features` without the metadata."""
    return {name: value for name, value in _drop_other_columns(features).items() if name not in _METADATA_NAMES}


@contextmanager
def hide_batch_metadata(columns: list[Features]) -> Iterator[None]:
    """Remove the metadata from `columns` temporarily, in place, because some loss wrappers store state in them."""
    removed = [{key: column.pop(key) for key in list(column) if key.endswith(_METADATA_NAMES)} for column in columns]
    try:
        yield
    finally:
        for column, metadata in zip(columns, removed, strict=True):
            column.update(metadata)


def _find_empty_rows(rows: TokenRows, prompt_length: int | None, empty_length: int) -> np.ndarray:
    """Return a mask of the `rows` that contain only special tokens and the prompt."""
    if prompt_length is None:
        return rows.lengths <= empty_length
    # A prompt's trailing space can merge with a one-word text. That row is no longer, but its prefix differs.
    has_common_prefix = len({row[:prompt_length].tobytes() for row in rows}) == 1
    return has_common_prefix & (rows.lengths <= prompt_length + min(empty_length, 1))
