"""Private attributes of models, accelerate and torch.compile."""

from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState, is_initialized
from torch import nn

Features = dict[str, Any]  # one column's model inputs
Batch = dict[str, Any]  # a collator's output


def unwrap_compiled(model: nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)


def is_compiled(model: nn.Module) -> bool:
    """Return whether `model` or a submodule was compiled, by `torch.compile` or by its `compile()` method."""
    return any(hasattr(module, "_orig_mod") or module._compiled_call_impl is not None for module in model.modules())


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the mixed-precision dtype of this process's trainer, if it has one that `device` supports."""
    name = AcceleratorState().mixed_precision if is_initialized() else None
    return {"bf16": torch.bfloat16, "fp16": None if device.type == "cpu" else torch.float16}.get(name or "")


def call_unpatched_forward(model: nn.Module, features: Features) -> Features:
    """Call the class's `forward` on `features`, bypassing one that `MatryoshkaLoss` or accelerate set on `model`."""
    return type(model).forward(model, features)


def get_attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def get_public_name(model: Any) -> str:
    """Return the Hub name of `model`, or else its path's last component, or else its function or class name."""
    backbone = getattr(model, "transformers_model", None)
    name = model if isinstance(model, str) else getattr(backbone, "name_or_path", None)
    if not name:
        return getattr(model, "__name__", type(model).__name__)
    return Path(name).resolve().name if Path(name).exists() else name
