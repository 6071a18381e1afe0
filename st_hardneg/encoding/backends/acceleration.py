"""Compilation and CUDA graphs for the flat backend, where a job is long enough to repay them."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sentence_transformers.base.modules import Transformer
from torch import Tensor, nn

from st_hardneg.encoding.backends.attention import LAYOUT_NAME
from st_hardneg.encoding.backends.base import EncoderBackend
from st_hardneg.encoding.backends.compilation import LayerCompiler
from st_hardneg.encoding.backends.cuda_graphs import GraphedForward
from st_hardneg.encoding.backends.flat import Acceleration, FlatBackend
from st_hardneg.upstream.backbones import Override, get_layers
from st_hardneg.upstream.models import unwrap_compiled

OUTPUT_NAME = "last_hidden_state"
MIN_COMPILED_ACTIVATIONS = 5e11  # a job's tokens × layers × hidden size, with which compilation's saving grows
MIN_GRAPHED_TOKENS = 200_000  # in a job: a few dozen calls, of which the captures take as long as a few
MAX_LAUNCH_BOUND_WORK = 1.5e11  # a call's tokens × a layer's parameters; above this, kernels outlast their launches


def accelerate_backend(backend: EncoderBackend, job_tokens: int, is_model_compiled: bool = False) -> EncoderBackend:
    """Return `backend` with the optimizations that pay in one job. Call this in the job's autocast context and mode.

    Args:
        backend: Only a flat backend whose layers all use the variable-length kernel is changed.
        job_tokens: An estimate of the tokens that the job will encode.
        is_model_compiled: The user compiled the model. Its layers are then compiled, however short the job is.
    """
    if not isinstance(backend, FlatBackend) or not _uses_varlen_kernel(backend):
        return backend
    if any(module.gradient_checkpointing and module.training for module in backend.fallback.checkpointable_modules):
        description = ", without layer compilation or CUDA graphs because of gradient checkpointing"
        return replace(backend, acceleration=Acceleration(description))
    # Compilation and capture change process-wide state, which an asynchronous refresh must leave to the training.
    if threading.current_thread() is not threading.main_thread() or not all(map(_can_replace_forward, backend.modules)):
        return replace(backend, acceleration=Acceleration())

    activation_count = max(len(get_layers(m)) * m.config.get_text_config().hidden_size for m in backend.modules)
    compiles = is_model_compiled or job_tokens * activation_count >= MIN_COMPILED_ACTIVATIONS
    captures = job_tokens >= MIN_GRAPHED_TOKENS
    overrides: list[Override] = []
    for backbone in (unwrap_compiled(module.model) for module in backend.modules if compiles or captures):
        layers, forward = get_layers(backbone), partial[Tensor](_get_token_embeddings, backbone.forward)
        layer_size = max(sum(parameter.numel() for parameter in layer.parameters()) for layer in layers)
        graphed = GraphedForward(backbone, forward, int(MAX_LAUNCH_BOUND_WORK / layer_size)) if captures else forward
        overrides.append((backbone, "forward", partial(_run_backbone, backbone, graphed)))
        overrides += LayerCompiler().get_overrides(layers) if compiles else []
    description = ", with compiled layers" * compiles + ", with CUDA graphs for small calls" * captures
    return replace(backend, acceleration=Acceleration(description, overrides, is_model_compiled))


def _uses_varlen_kernel(backend: FlatBackend) -> bool:
    """Return whether no layer needs grouped attention, which depends on its head size and on the job's precision."""
    if not backend.has_varlen_kernel or not backend.attention_overrides:
        return False
    chunks = [features for tokens, _ in backend.check.samples for _, features in backend.iter_chunks(tokens)]
    with backend.activate():
        for features in chunks:
            backend.check.embed_features(features, mixed_precision=True)
    return all(features[LAYOUT_NAME].groups is None for features in chunks)


def _can_replace_forward(module: Transformer) -> bool:
    """Return whether the backbone has layers, and `module` reads nothing from it but the last hidden state."""
    calls = {(call["method"], str(call["method_output_name"])) for call in module.modality_config.values()}
    is_upstream = type(module).forward is Transformer.forward and not module.config.output_hidden_states
    return is_upstream and calls == {("forward", OUTPUT_NAME)} and bool(get_layers(module))


def _get_token_embeddings(forward: Callable[..., Any], **inputs: Any) -> Tensor:
    return forward(**inputs)[OUTPUT_NAME]


def _run_backbone(backbone: nn.Module, forward: Callable[..., Tensor], **inputs: Any) -> dict[str, Tensor]:
    """Call `forward` on `inputs`, in training mode always with gradients.

    GradCache's first pass then runs the kernels of its second, and so draws the same dropout masks.
    """
    inputs = {name: value for name, value in inputs.items() if name not in ("seq_idx", "cu_seq_lens_k")}
    requires_gradient, device_type = torch.is_grad_enabled(), inputs["input_ids"].device.type
    # A graph must cast the weights itself, or it would replay stale copies from autocast's cache.
    autocast = torch.autocast(device_type, enabled=torch.is_autocast_enabled(device_type), cache_enabled=False)
    with torch.set_grad_enabled(requires_gradient or backbone.training), autocast:
        output = forward(**inputs)
    return {OUTPUT_NAME: output if requires_gradient else output.detach()}
