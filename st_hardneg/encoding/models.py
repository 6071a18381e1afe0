"""Context managers and copies for using a model without side effects on it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from sentence_transformers import SentenceTransformer
from torch import nn

from st_hardneg.upstream.backbones import Override

_UNSET = object()


@contextmanager
def use_training_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Set `model` to `training` mode temporarily, and then restore each module's previous mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout in `model`, and gradients, temporarily."""
    with use_training_mode(model, training=False), torch.no_grad():
        yield


@contextmanager
def override_attributes(overrides: list[Override]) -> Iterator[None]:
    """Apply `overrides` temporarily. This bypasses `__setattr__`, which is slow for modules and configs."""
    originals = [(vars(target), name, vars(target).get(name, _UNSET)) for target, name, _ in overrides]
    for target, name, value in overrides:
        vars(target)[name] = value
    try:
        yield
    finally:
        for attributes, name, value in originals:
            attributes.pop(name, None) if value is _UNSET else attributes.update({name: value})


def copy_model(model: SentenceTransformer, device: torch.device | None = None) -> SentenceTransformer:
    """Return a copy of `model` with an empty card. Its weights are copied directly to `device`, without gradients."""
    card = type(model.model_card_data)(generate_widget_examples=False, local_files_only=True)
    weights = {id(p): nn.Parameter(p.detach().to(device, copy=True), p.requires_grad) for p in model.parameters()}
    # Under mixed precision, accelerate binds `forward` to the original's weights.
    bound_forward = {id(vars(model)["forward"]): None} if "forward" in vars(model) else {}
    model_copy = copy.deepcopy(model, {id(model.model_card_data): card, **weights, **bound_forward})
    vars(model_copy).pop("forward", None)
    card.register_model(model_copy)
    return model_copy.to(device) if device else model_copy
