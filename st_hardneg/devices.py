"""Device transfers, mixed precision and out-of-memory handling."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor


def use_autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Return a context that autocasts to `dtype` on `device`. With `dtype=None` it changes nothing."""
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def allows_cuda_kernels() -> bool:
    """Return whether the user opted in to the CUDA-only paths, which have been tested only on an emulation."""
    return os.environ.get("ST_HARDNEG_EXPERIMENTAL_CUDA") == "1"


def is_half_precision_faster(device: torch.device) -> bool:
    """Return whether `device` is a GPU with tensor cores."""
    return allows_cuda_kernels() and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def get_active_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype of the enclosing autocast context for `device`, if there is one."""
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_enabled else None


@contextmanager
def exclude_cudnn_attention() -> Iterator[None]:
    """Use torch's other attention kernels, if enabled: cuDNN's plan for each new shape takes longer than a step."""
    is_excluded = torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.mem_efficient_sdp_enabled()
    if is_excluded:
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if is_excluded:
            torch.backends.cuda.enable_cudnn_sdp(True)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without waiting for the device's queued kernels."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` reports exhausted memory. MPS and some other backends raise a generic RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def retry_on_out_of_memory[T](function: Callable[[int], T], size: int) -> T:
    """Return `function(size)`, halving `size` while the device runs out of memory."""
    while size > 1:
        try:
            return function(size)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            size //= 2
    return function(1)
