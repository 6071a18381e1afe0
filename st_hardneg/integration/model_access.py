"""The `ModelAccess` contract: how mining obtains an inference model with the current training weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from st_hardneg.encoding.models import copy_model
from st_hardneg.integration.loader import DatasetName
from st_hardneg.retrieval.base import Embedder
from st_hardneg.retrieval.factory import create_model_embedder
from st_hardneg.upstream.models import get_autocast_dtype

type Embedders = Mapping[DatasetName, Embedder]


class ModelAccess(Protocol):
    """Provides the current weights for inference. Every process calls it between steps, on the training thread."""

    def get_embedders(self, embedders: Embedders) -> Embedders:
        """Return embedders with the current weights, and with the prompts, routes and batch size of `embedders`."""


class LiveModelAccess:
    """Uses the trainer's model itself, so training must pause while the embedders are in use."""

    def get_embedders(self, embedders: Embedders) -> Embedders:
        return embedders


@dataclass(frozen=True)
class CopiedModelAccess:
    """Copies `model` to `device` on every call, so training may continue while the embedders are in use."""

    model: Any
    device: torch.device | None

    def get_embedders(self, embedders: Embedders) -> Embedders:
        model_copy: Any = copy_model(self.model, self.device) if embedders else None
        copies = {}
        for name, embedder in embedders.items():
            encoders: Any = embedder.model_encoders
            formats, autocast = (encoders[0].format, encoders[1].format), get_autocast_dtype(model_copy.device)
            copies[name] = create_model_embedder(model_copy, formats, encoders[0].batch_size, autocast)
        return copies


def create_model_access(trainer: Any, asynchronous: bool, device: torch.device | None = None) -> ModelAccess:
    """Return access to the model of `trainer`: to a copy on `device` if `asynchronous`. Refuse sharded weights."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError("The callback cannot encode with FSDP or DeepSpeed. Mine offline with HardNegativeMiner.")
    return CopiedModelAccess(get_unwrapped_model(trainer), device) if asynchronous else LiveModelAccess()


def get_unwrapped_model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model)
