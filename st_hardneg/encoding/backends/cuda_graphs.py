"""Replaying a backbone's forward and backward passes as CUDA graphs, over a few fixed sizes of flat sequence."""

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from st_hardneg.devices import get_active_autocast_dtype, to_device
from st_hardneg.encoding.backends.attention import LAYOUT_NAME, FlatLayout
from st_hardneg.encoding.models import override_attributes
from st_hardneg.log import logger
from st_hardneg.upstream.models import Features

CALLS_BEFORE_CAPTURE = 2  # of one shape; a capture takes about as long as these did
MAX_GRAPHS = 16
MIN_FREE_MEMORY_RATIO = 4  # to a call's activations, since no other work can use the memory that the graphs hold


def round_up(size: int, significant_bits: int) -> int:
    """Return the smallest integer from `size` on that has at most `significant_bits` leading binary digits."""
    step = 1 << max(size.bit_length() - significant_bits, 0)
    return -(-size // step) * step


def pad_inputs(inputs: Features) -> Features:
    """Append dummy texts and empty texts, so that the token count and the text count take few distinct values."""
    lengths, max_length = inputs[LAYOUT_NAME].lengths, inputs["max_length_q"]
    token_count = int(lengths.sum())
    padded_count = round_up(max(token_count, 256), 4)  # 6% more on average
    offsets = np.append(lengths.cumsum() - lengths, np.arange(token_count, padded_count, max_length))
    text_count = round_up(len(lengths) + -(-padded_count // 8 // max_length) + 2, 2)
    offsets = np.pad(offsets, (0, text_count + 1 - len(offsets)), constant_values=padded_count)
    padded = {
        name: nn.functional.pad(value, (0, padded_count - token_count)) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
        if name != "cu_seq_lens_q"
    }
    cumulative_lengths = to_device(offsets.astype(np.int32), inputs["input_ids"].device)
    return padded | {"cu_seq_lens_q": cumulative_lengths, LAYOUT_NAME: FlatLayout(np.diff(offsets), True)}


@dataclass
class _Capture:
    """The graphs of one shape, and the tensors that they read and write."""

    inputs: dict[str, Tensor]
    output: Tensor
    forward_graph: Any
    output_gradient: Tensor
    backward_graph: Any
    parameters: list[Tensor]  # those that get a gradient
    gradients: list[Tensor]

    def replay_forward(self, inputs: Features) -> Tensor:
        for name, buffer in self.inputs.items():
            buffer.copy_(inputs[name])
        self.forward_graph.replay()
        return self.output.clone()


class _Activations:
    """Exists while the memory pool holds activations that a backward pass will read."""


class _Replay(torch.autograd.Function):
    """Connects a capture to autograd, and so to gradient accumulation and DDP."""

    @staticmethod
    def forward(ctx: Any, capture: _Capture, activations: _Activations, inputs: Features, *_: Tensor) -> Tensor:
        ctx.capture, ctx.activations = capture, activations
        return capture.replay_forward(inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.activations is None:
            raise RuntimeError("A CUDA graph supports one backward pass. Use model[0].unpad_inputs = False.")
        capture, ctx.capture, ctx.activations = ctx.capture, None, None
        capture.output_gradient.copy_(output_gradient)
        capture.backward_graph.replay()
        return None, None, None, *torch._foreach_mul(capture.gradients, 1)  # copies, which `.grad` may keep


class GraphedForward:
    """Replaces a backbone's `forward` for flat inputs.

    All graphs share one memory pool, so a call runs eagerly while another one awaits its backward pass. An eager call
    takes the same padded inputs, and so draws the same dropout masks as a replay.

    Args:
        backbone: The model whose parameters the graphs read in place.
        forward: Its forward pass, which returns the token embeddings.
        max_tokens: Larger calls are neither padded nor captured, since their kernels outlast their launches.
    """

    def __init__(self, backbone: nn.Module, forward: Callable[..., Tensor], max_tokens: int) -> None:
        self._backbone, self._forward, self._max_tokens = backbone, forward, max_tokens
        self._parameters = dict(backbone.named_parameters())
        self._parameter_state: list[tuple[int, bool]] = []
        self._gradients: dict[str, Tensor] = {}
        self._call_counts: Counter[tuple[Any, ...]] = Counter()
        self._activations: Callable[[], _Activations | None] = lambda: None
        self._can_capture = True
        self.captures: dict[tuple[Any, ...], _Capture] = {}

    def __call__(self, **inputs: Any) -> Tensor:
        token_count = inputs["input_ids"].shape[1]
        if token_count > self._max_tokens:
            return self._forward(**inputs)
        inputs = pad_inputs(inputs)
        capture = self._get_capture(inputs) if self._activations() is None else None
        if capture is None:
            output = self._forward(**inputs)
        elif capture.parameters:
            activations = _Activations()
            self._activations = weakref.ref(activations)
            output = _Replay.apply(capture, activations, inputs, *capture.parameters)
        else:
            output = capture.replay_forward(inputs)
        return output[:, :token_count]

    def _get_capture(self, inputs: Features) -> _Capture | None:
        state = [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters.values()]
        if state != self._parameter_state:  # parameters were moved, cast, frozen or unfrozen
            self._parameter_state, self._gradients, self.captures = state, {}, {}
        modes = self._backbone.training, torch.is_grad_enabled(), get_active_autocast_dtype(inputs["input_ids"].device)
        key = *modes, *((n, v.shape if isinstance(v, Tensor) else v) for n, v in inputs.items() if n != LAYOUT_NAME)
        self._call_counts[key] += 1
        is_due = key not in self.captures and self._call_counts[key] > CALLS_BEFORE_CAPTURE
        # GradCache's second pass runs on autograd's thread, inside a backward pass.
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_due and self._can_capture and is_main_thread and len(self.captures) < MAX_GRAPHS:
            with torch.cuda.device(inputs["input_ids"].device):
                if (capture := self._capture(inputs)) is not None:
                    self.captures[key] = capture
        return self.captures.get(key)

    def _capture(self, inputs: Features) -> _Capture | None:
        # A pool that serves its largest shape first fits all smaller ones into the same memory.
        if all(other.output.shape[1] < inputs["input_ids"].shape[1] for other in self.captures.values()):
            self.captures, self._pool = {}, torch.cuda.graph_pool_handle()
        buffers = {name: value.clone() for name, value in inputs.items() if isinstance(value, Tensor)}

        def run_forward() -> tuple[Tensor, dict[str, Tensor]]:
            # The aliases share the parameters' memory but not their autograd nodes, which have DDP's hooks.
            aliases: dict[str, Tensor] = {
                name: nn.Parameter(p.detach(), p.requires_grad) for name, p in self._parameters.items()
            }
            with override_attributes([(self._backbone, "forward", self._forward)]):
                output = torch.func.functional_call(self._backbone, aliases, kwargs=inputs | buffers)
            return output, {name: alias for name, alias in aliases.items() if alias.requires_grad}

        def run_backward(output: Tensor, aliases: dict[str, Tensor]) -> dict[str, Tensor]:
            with torch.autocast(output.device.type, enabled=False):
                gradients = torch.autograd.grad(output, list(aliases.values()), output_gradient, allow_unused=True)
            return {name: gradient for name, gradient in zip(aliases, gradients, strict=True) if gradient is not None}

        # An eager run compiles and tunes the kernels, which a capture cannot do.
        with torch.random.fork_rng([torch.cuda.current_device()]):
            if (result := self._try_forward(run_forward)) is None:
                return None
            output_gradient = torch.zeros_like(result[0])
            names = list(run_backward(*result)) if result[0].requires_grad else []
        del result
        self._gradients |= {n: torch.empty_like(self._parameters[n]) for n in names if n not in self._gradients}
        parameters: list[Tensor] = [self._parameters[name] for name in names]
        gradients = [self._gradients[name] for name in names]
        forward_graph, backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(forward_graph, self._pool, capture_error_mode="thread_local"):
            output, aliases = run_forward()
        if names:
            with torch.cuda.graph(backward_graph, self._pool, capture_error_mode="thread_local"):
                torch._foreach_copy_(gradients, list(run_backward(output, aliases).values()))
        return _Capture(buffers, output.detach(), forward_graph, output_gradient, backward_graph, parameters, gradients)

    def _try_forward[T](self, run_forward: Callable[[], T]) -> T | None:
        """Run the pass eagerly. Return None, and capture no more, if it is unfit: a failed capture is unrecoverable."""
        allocated, debug_mode = torch.cuda.memory_allocated(), torch.cuda.get_sync_debug_mode()
        available = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - allocated
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = run_forward()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            reason = "the model synchronizes with the GPU"
        elif available < MIN_FREE_MEMORY_RATIO * (torch.cuda.memory_allocated() - allocated):
            reason = "too little GPU memory is free"
        else:
            return output
        logger.info(f"No further CUDA graphs are captured, because {reason}.")
        self._can_capture = False
        return None
