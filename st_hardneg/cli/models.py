"""Loading the commands' models, and joining the processes of `accelerate launch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from st_hardneg.cli.inputs import Inputs, SearchSettings
from st_hardneg.config.sections import LoadSettings
from st_hardneg.config.settings import NO_PROMPTS, Prompts
from st_hardneg.encoding.loading import load_model
from st_hardneg.encoding.prompts import get_default_formats


@contextmanager
def join_process_group() -> Iterator[PartialState]:
    """Join the launcher's process group, if any. On exit, wait for all processes and destroy it."""
    state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available())
    yield state
    state.wait_for_everyone()
    state.destroy_process_group()


def load_ranking_model(name: str, settings: SearchSettings, loading: LoadSettings, device: str | None = None) -> Any:
    """Load the model `name` for inference, or return "bm25" unchanged."""
    if name == "bm25":
        return name
    options = loading.model_dump(include=set(LoadSettings.model_fields))
    model = load_model(name, device=device, trust_remote_code=settings.trust_remote_code, **options)
    return _set_prompts(model, settings)


def load_trainable_model(name: str, inputs: Inputs, device: str | None = None) -> Any:
    if name == "bm25":
        raise ValueError("BM25 has no weights to train. Pass a SentenceTransformer as --model, and --proposers bm25.")
    model = inputs.recipe.build_model(name, device=device, trust_remote_code=inputs.settings.trust_remote_code)
    return _set_prompts(model, inputs.settings)


def load_original_model(name: str, inputs: Inputs, device: str | None = None) -> Any:
    """Load the model `name` with its own prompts, length limit and data type, whatever the flags and recipe set."""
    return load_model(name, device=device, trust_remote_code=inputs.settings.trust_remote_code)


def _set_prompts(model: Any, settings: SearchSettings) -> Any:
    """Store the prompts of `settings` in `model`, so that mining, training and the saved model all use them."""
    if (prompts := Prompts.from_arguments(dict(settings))) != NO_PROMPTS:
        query, document = (text_format.prompt or "" for text_format in get_default_formats(model, prompts))
        model.prompts |= {"query": query, "document": document}
    return model
