"""Attention within each text of a flat sequence, registered with transformers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from st_hardneg.corpus.adjacency import concatenate_ranges
from st_hardneg.devices import allows_cuda_kernels, exclude_cudnn_attention, get_active_autocast_dtype, to_device
from st_hardneg.encoding.backends.length_groups import CostModel, group_by_length
from st_hardneg.upstream.backbones import run_flash_attention

ATTENTION_NAME = "st_hardneg_flat"
LAYOUT_NAME = "flat_layout"  # the model input, and the parameter of `attend_within_texts`


class _Groups(NamedTuple):
    """A flat sequence's texts as padded groups, stored end to end."""

    token_indices: Tensor  # for each padded position, its token in the flat sequence
    padded_indices: Tensor  # for each token, its padded position
    shapes: list[tuple[int, int]]  # each group's text count and padded length
    token_masks: list[Tensor | None]  # each is [texts, padded length]; None for a group without padding


@dataclass
class FlatLayout:
    """The lengths of a flat sequence's texts, in CPU memory."""

    lengths: np.ndarray
    has_varlen_kernel: bool
    groups: _Groups | None = None  # set by the first layer that the variable-length kernel cannot compute


def has_varlen_kernel(device: torch.device) -> bool:
    """Return whether torch's own FlashAttention runs on `device`: on NVIDIA GPUs from Ampere on."""
    if not allows_cuda_kernels():
        return False
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()


def attend_within_texts(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    flat_layout: FlatLayout,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention, with the arguments that transformers gives to flash attention.

    Args:
        module: The attention layer, whose `is_causal` applies unless the argument is given.
        query: [1, heads, tokens, head_dim].
        key: [1, key heads, tokens, head_dim].
        value: Like `key`.
        attention_mask: Must be None.
        flat_layout: The texts' lengths.
        cu_seq_lens_q: Their cumulative lengths from 0, as int32 on the device.
        max_length_q: An upper bound of the lengths.
        dropout: The probability of dropping an attention weight.
        scaling: Multiplies the scores.
        sliding_window: A token attends to those at a distance below this.
        is_causal: Whether a token attends only to itself and earlier ones.
        **kwargs: The model's other inputs.

    Returns:
        The output [1, tokens, heads, head_dim], and None for the attention weights.
    """
    if attention_mask is not None or any(kwargs.get(n) is not None for n in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("Flat attention supports no attention_mask, softcap, s_aux or position_bias.")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    dtype, head_dim = get_active_autocast_dtype(query.device) or value.dtype, query.shape[-1]
    states = [tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value)]
    # With dropout, the kernel's backward pass for larger heads needs more shared memory than some GPUs have.
    fits_kernel = head_dim % 8 == 0 and head_dim <= (192 if dropout else 256) and value.shape[-1] == head_dim
    if not (flat_layout.has_varlen_kernel and fits_kernel and dtype in (torch.float16, torch.bfloat16)):
        return _attend_in_groups(states, flat_layout, dropout, scaling, is_causal, sliding_window)[None], None
    options: dict[str, Any] = {"scale": scaling}
    if sliding_window is not None:
        options |= {"window_size_left": sliding_window - 1, "window_size_right": 0 if is_causal else sliding_window - 1}
    return run_flash_attention(states, cu_seq_lens_q, max_length_q, dropout, is_causal, **options)[None], None


def _build_groups(lengths: np.ndarray, device: torch.device, hidden_size: int) -> _Groups:
    groups = group_by_length(lengths, CostModel.from_attention_device(device, hidden_size))
    shapes = [(len(group), lengths.item(group[0])) for group in groups]
    row_lengths = np.concatenate([np.full(*shape) for shape in shapes])
    texts = np.repeat(np.concatenate(groups), row_lengths)  # of each padded position
    positions = concatenate_ranges(np.zeros_like(row_lengths), row_lengths)
    is_token = positions < lengths[texts]
    token_indices = (lengths.cumsum() - lengths)[texts] + np.minimum(positions, lengths[texts] - 1)
    padded_indices = np.empty(lengths.sum(), np.int64)
    padded_indices[token_indices[is_token]] = np.flatnonzero(is_token)
    masks = to_device(is_token, device).split([rows * length for rows, length in shapes])
    token_masks = [
        None if lengths[group[-1]] == shape[1] else mask.view(shape)
        for group, shape, mask in zip(groups, shapes, masks, strict=True)
    ]
    return _Groups(to_device(token_indices, device), to_device(padded_indices, device), shapes, token_masks)


@torch.compiler.disable  # the number of groups changes with each batch
def _attend_in_groups(
    states: list[Tensor], layout: FlatLayout, dropout: float, scale: float | None, is_causal: bool, window: int | None
) -> Tensor:
    """Pad texts of similar length into groups, and attend in each. `states` are [tokens, heads, head_dim]."""
    query, key, value = states
    groups = layout.groups = layout.groups or _build_groups(layout.lengths, query.device, query.shape[1:].numel())
    if (repeats := query.shape[1] // key.shape[1]) > 1:  # the memory-efficient kernel has no grouped-query attention
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    sizes = [rows * length for rows, length in groups.shapes]
    padded = [tensor.index_select(0, groups.token_indices).split(sizes) for tensor in (query, key, value)]
    outputs = []
    with exclude_cudnn_attention():
        for shape, is_token, *group_states in zip(groups.shapes, groups.token_masks, *padded, strict=True):
            mask = None if is_token is None or is_causal else is_token[:, None, None]  # padding comes last
            if window is not None and shape[1] > window:
                band = torch.ones(shape[1], shape[1], dtype=torch.bool, device=query.device)
                band = band.triu(1 - window).tril(0 if is_causal else window - 1)
                mask = band if mask is None else band & (mask | ~mask.mT)  # no query is left without a key
            query, key, value = (tensor.unflatten(0, shape).transpose(1, 2) for tensor in group_states)
            output = nn.functional.scaled_dot_product_attention(
                query, key, value, mask, dropout, is_causal and mask is None, scale=scale
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups.padded_indices)


AttentionInterface.register(ATTENTION_NAME, attend_within_texts)
