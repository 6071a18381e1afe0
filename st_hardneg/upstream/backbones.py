"""Private attributes and operators behind the flat forward pass: of transformers' models, and of torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

Override = tuple[object, str, object]  # an object, the name of an instance attribute, and a temporary value for it


def get_layers(model: nn.Module) -> list[nn.Module]:
    """Return the repeated transformer layers in `model`."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def get_first_position(input_module: Any) -> int:
    """Return the position id of a text's first token. RoBERTa and related models count from past the padding id."""
    return input_module._infer_flatten_position_offset()


def get_attention_overrides(backbones: list[nn.Module], name: str) -> list[Override]:
    """Return the overrides under which `backbones` use the registered attention `name`, in nested configs too."""
    configs = {id(m.config): m.config for backbone in backbones for m in backbone.modules() if hasattr(m, "config")}
    return [(config, "_attn_implementation_internal", name) for config in configs.values()]


def get_checkpoint_overrides(modules: Sequence[Any], wrapper: Callable[..., Any]) -> list[Override]:
    """Return the overrides under which the checkpointed `modules` call `wrapper(checkpoint, function, *args)`."""
    name = "_gradient_checkpointing_func"
    checkpointed = (module for module in modules if module.gradient_checkpointing and module.training)
    return [(module, name, partial(wrapper, getattr(module, name))) for module in checkpointed]


def run_flash_attention(
    states: Sequence[Tensor], offsets: Tensor, max_length: int, dropout: float, is_causal: bool, **options: Any
) -> Tensor:
    """Call the kernel behind `torch.nn.attention.varlen.varlen_attn`, which itself does not expose dropout.

    Args:
        states: The queries, keys and values, each [tokens, heads, head_dim].
        offsets: The cumulative lengths of the texts, from 0.
        max_length: An upper bound of the lengths.
        dropout: The probability of dropping an attention weight.
        is_causal: Whether a token attends only to itself and earlier ones.
        **options: `scale`, and the inclusive `window_size_left` and `window_size_right`.
    """
    lengths = offsets, offsets, max_length, max_length
    return torch.ops.aten._flash_attention_forward(*states, *lengths, dropout, is_causal, False, **options)[0]


def configure_compiler(recompile_limit: int) -> Any:
    """Return the context for compiling one layer: its floats are constants, and DDP need not split its graph."""
    return torch._dynamo.config.patch(recompile_limit=recompile_limit, optimize_ddp=False, specialize_float=True)
