"""Private functions of the sentence-transformers losses."""

import sys
from typing import Any

from sentence_transformers.base.losses import gradcache, merged_forward
from torch import Tensor, nn

from st_hardneg.upstream.models import Features
from st_hardneg.upstream.stack import iter_stack_frames


def embed_columns(model: nn.Module, columns: list[Features]) -> list[Tensor]:
    """Embed `columns` with `model` as the upstream loss does."""
    return merged_forward.embed_columns(model, columns)


def embed_token_columns(
    model: nn.Module, columns: list[Features], task: str, mini_batch_size: int | None
) -> list[tuple[Tensor, Tensor]]:
    """Return the token embeddings and the mask of each of `columns`, as the upstream multi-vector loss does."""
    copies = [dict(features) for features in columns]  # the model overwrites the masks
    return list(zip(*merged_forward.embed_columns_padded(model, copies, mini_batch_size, task), strict=True))


def capture_random_state(tensor: Tensor) -> Any:
    """Return a context that restores the current random state of the CPU and of the device of `tensor`."""
    return gradcache.RandContext(tensor)


def requires_upstream_forward() -> bool:
    """Return whether a wrapper such as `AdaptiveLayerLoss` stores state in the columns' feature dicts."""
    return merged_forward._MERGING_DISABLED.get()


def find_outer_loss_features(loss: nn.Module) -> list[Features]:
    """Return the columns that a loss wrapping `loss` is processing, or an empty list.

    Wrappers such as `SpladeLoss` embed the batch themselves and pass on only the embeddings. All upstream losses
    name the batch `sentence_features`, so it can be found on the call stack.
    """
    for frame in iter_stack_frames(sys._getframe()):
        if {"self", "sentence_features"} <= set(frame.f_code.co_varnames):
            outer, columns = frame.f_locals.get("self"), frame.f_locals.get("sentence_features")
            if isinstance(outer, nn.Module) and isinstance(columns, list | tuple) and loss in outer.modules():
                return list(columns)
    return []
