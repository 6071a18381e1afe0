"""A batch as one unpadded sequence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from sentence_transformers.base.modules import Transformer

from st_hardneg.devices import to_device
from st_hardneg.encoding.backends.attention import LAYOUT_NAME, FlatLayout
from st_hardneg.encoding.backends.base import FlatTokens, PackingBackend
from st_hardneg.encoding.backends.chunks import LengthSortedBackend
from st_hardneg.encoding.backends.equivalence import EquivalenceCheck
from st_hardneg.encoding.models import override_attributes
from st_hardneg.upstream.backbones import Override, get_checkpoint_overrides
from st_hardneg.upstream.models import Features

KERNEL_BLOCK_SIZE = 128  # the variable-length kernel splits texts into blocks of this many tokens


@dataclass(frozen=True)
class Acceleration:
    """What `accelerate_backend` adds for one job."""

    description: str = ""
    overrides: list[Override] = field(default_factory=list)
    replaces_compiled_model: bool = False


@dataclass(frozen=True)
class FlatBackend(PackingBackend):
    """Concatenates the texts, with positions that restart at each text and attention that stays within it.

    The inputs have the format that sentence-transformers uses for flash attention, so its modules pool them.
    """

    modules: list[Transformer]
    attention_overrides: list[Override]  # empty if the model keeps a flash attention of its own
    first_position: int
    has_varlen_kernel: bool
    check: EquivalenceCheck
    fallback: LengthSortedBackend
    acceleration: Acceleration | None = None  # set only if every layer uses the variable-length kernel

    @property
    def max_tokens(self) -> int:
        return self.fallback.max_tokens

    def describe(self) -> str:
        return f"the packed forward pass: one unpadded sequence{(self.acceleration or Acceleration()).description}"

    def resolve_for(self, tokens: FlatTokens) -> PackingBackend:
        if not tokens.lengths.all():
            return replace(self.fallback, reason="a text has no tokens")
        if self.check.accepts_longest_text(replace(self, acceleration=None), tokens):
            return self
        return replace(self.fallback, reason=f"unpadding changes a text of {self.check.rejected_length} tokens")

    def iter_chunks(self, tokens: FlatTokens, max_tokens: int | None = None) -> Iterator[tuple[np.ndarray, Features]]:
        # Sorted texts need less padding in grouped attention. Unsorted ones give CUDA graphs fewer distinct shapes.
        order = np.arange(len(tokens.lengths)) if self.acceleration else np.argsort(-tokens.lengths, kind="stable")
        budget, offsets = (
            min(max_tokens or self.max_tokens, self.max_tokens),
            np.append(0, tokens.lengths[order].cumsum()),
        )
        start = 0
        while start < len(order):
            stop = max(int(np.searchsorted(offsets, offsets[start] + budget, "right")) - 1, start + 1)
            yield order[start:stop], self._build_features(tokens.select_texts(order[start:stop]))
            start = stop

    def _build_features(self, tokens: FlatTokens) -> Features:
        token_count, offsets = int(tokens.lengths.sum()), np.append(0, tokens.lengths.cumsum())
        starts, cumulative_lengths = to_device(np.stack([np.append(tokens.starts, 0), offsets]), tokens.device)
        text_indices = torch.repeat_interleave(cumulative_lengths.diff(), output_size=token_count)[None]
        positions = torch.arange(token_count, device=tokens.device) - cumulative_lengths[text_indices]
        indices = starts[text_indices] + positions
        max_length = -(-int(tokens.lengths.max()) // KERNEL_BLOCK_SIZE) * KERNEL_BLOCK_SIZE
        return {
            **{name: tensor[indices] for name, tensor in tokens.tensors.items()},
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), cumulative_lengths.int()),
            **dict.fromkeys(("max_length_q", "max_length_k"), max_length),
            "position_ids": positions + self.first_position,
            "seq_idx": text_indices,
            LAYOUT_NAME: FlatLayout(tokens.lengths, self.has_varlen_kernel),
            **tokens.constants,
        }

    @contextmanager
    def activate(self) -> Iterator[None]:
        checkpoint_overrides = get_checkpoint_overrides(self.fallback.checkpointable_modules, self._run_checkpointed)
        acceleration = Acceleration() if checkpoint_overrides or not self.acceleration else self.acceleration
        stance = torch.compiler.set_stance("force_eager") if acceleration.replaces_compiled_model else nullcontext()
        with stance, override_attributes(self.attention_overrides + checkpoint_overrides + acceleration.overrides):
            yield

    def _run_checkpointed(self, checkpoint: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        """Give `function` the flat attention also when `checkpoint` calls it again, in the backward pass."""
        return checkpoint(override_attributes(self.attention_overrides)(function), *args, **kwargs)
