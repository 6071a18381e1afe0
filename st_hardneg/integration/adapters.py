"""Selecting a model's trainable weights and their data type, with or without LoRA adapters."""

from typing import Any

import torch
from sentence_transformers import SentenceTransformer

from st_hardneg.config.sections import ModelSettings


def make_trainable(model: Any, settings: ModelSettings, seed: int) -> None:
    """Add any adapters, initialized from `seed`. Trainable weights become float32, unless all are set to bfloat16."""
    if not isinstance(model, SentenceTransformer):
        raise TypeError(
            f"model is a {type(model).__name__}, and only a SentenceTransformer is trained here. "
            "Train it from Python, with its trainer class and ANCERefreshCallback."
        )
    if settings.lora_rank is None and settings.dtype == "float16":
        raise ValueError("Weights with dtype='float16' cannot be trained. Use fp16 mixed precision, bfloat16, or LoRA.")
    if settings.lora_rank is not None:
        from peft import LoraConfig

        alpha: Any = settings.lora_alpha or 2 * settings.lora_rank  # peft annotates it as int, but accepts a float
        rank, modules = settings.lora_rank, list(settings.lora_modules or ()) or "all-linear"
        config = LoraConfig(task_type="FEATURE_EXTRACTION", r=rank, lora_alpha=alpha, target_modules=modules)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model.add_adapter(config)
        for name, parameter in model.transformers_model.named_parameters():
            if "lora_" in name:
                parameter.data = parameter.data.float()
    elif settings.dtype is None:
        model.float()


def merge_adapters(model: SentenceTransformer) -> None:
    """Merge the LoRA adapters of `model` into its weights, so that the saved model loads without its base model."""
    from peft.tuners.lora import LoraLayer

    backbone = model.transformers_model
    for name, layer in list(backbone.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            backbone.set_submodule(name, layer.get_base_layer())
    backbone.delete_adapter("default")
