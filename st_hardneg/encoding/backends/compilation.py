"""Compiling a backbone's layers once, for flat sequences of any length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from st_hardneg.log import logger
from st_hardneg.upstream.backbones import Override, configure_compiler

MAX_VARIANTS = 64  # of layer type, mode and precision, over all models of the process


def _call_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class LayerCompiler:
    """Runs layers through one compiled function, so that layers of the same structure share their kernels."""

    def __init__(self) -> None:
        self._compiled: Callable[..., Any] | None = torch.compile(_call_layer, dynamic=True, fullgraph=True)

    def get_overrides(self, layers: list[nn.Module]) -> list[Override]:
        """Return the overrides under which `layers` run compiled."""
        return [(layer, "forward", partial(self._run_layer, layer)) for layer in layers]

    def _run_layer(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is not None:
            try:
                with torch.compiler.set_stance("default"), configure_compiler(MAX_VARIANTS):
                    return self._compiled(layer, *args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # no Triton or C compiler, or a layer that cannot be traced
                self._compiled = None
                logger.warning(f"torch.compile failed, so the layers run uncompiled: {str(error).strip():.200}")
        return _call_layer(layer, *args, **kwargs)
