"""Digests of everything that determines a model's tokens and vectors. A digest is None where that cannot be known."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from sentence_transformers.sparse_encoder.modules import SpladePooling
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PretrainedConfig

from st_hardneg.corpus.keys import compute_digest
from st_hardneg.upstream.models import get_attention_implementation

_REMOTE_CODE_PACKAGE = "transformers_modules"
# The behavior of these packages' classes follows from their version or source files, and from their attributes.
_KNOWN_PACKAGES = {"torch", "transformers", "tokenizers", "sentence_transformers", "peft", "accelerate"}
_IGNORED_ATTRIBUTES = {"training", "name_or_path", "prompts", "default_prompt_name"}
_TOKENIZER_ATTRIBUTES = (
    *("model_max_length", "truncation_side", "padding_side", "truncation", "split_special_tokens"),
    *("special_tokens_map", "chat_template", "model_input_names"),
)


def get_backend_tokenizer(module: Any) -> Tokenizer | None:
    tokenizer = getattr(module, "tokenizer", None)
    return tokenizer if isinstance(tokenizer, Tokenizer) else getattr(tokenizer, "backend_tokenizer", None)


def get_tokenizer_revision(module: Any) -> tuple[Any, ...]:
    """Return a value that changes when the tokenizer of the input `module` is modified. It is cheap per batch."""
    tokenizer, backend = getattr(module, "tokenizer", None), get_backend_tokenizer(module)
    if backend is None:
        sizes = len(getattr(tokenizer, "added_tokens_decoder", ())), getattr(tokenizer, "vocab_size", None)
    else:
        sizes = len(backend.get_added_tokens_decoder()), backend.get_vocab_size(with_added_tokens=False)
    return id(tokenizer), id(backend), sizes, _describe_preprocessing(module)


def _describe_preprocessing(module: Any) -> tuple[Any, ...]:
    """Return the settings of the input `module` and its tokenizer, without the vocabulary."""
    tokenizer, backend = getattr(module, "tokenizer", None), get_backend_tokenizer(module)
    stages = [getattr(backend, name, None) for name in ("normalizer", "pre_tokenizer", "post_processor")]
    attributes = [getattr(tokenizer, name, None) for name in _TOKENIZER_ATTRIBUTES]
    template = getattr(getattr(module, "processor", None), "chat_template", None)
    return *map(_serialize_stage, stages), repr((type(tokenizer), attributes, template, _get_config(module)))


def _serialize_stage(stage: Any) -> bytes | None:
    """Return the JSON of a tokenizer's `stage`, or None if it is written in Python and cannot be serialized."""
    try:
        return b"" if stage is None else stage.__getstate__()
    except Exception:  # tokenizers raises no more specific class
        return None


def compute_tokenizer_digest(module: Any) -> str | None:
    """Return a digest of the input `module`'s whole vocabulary, added tokens, normalizer, templates and limits."""
    backend, settings = get_backend_tokenizer(module), _describe_preprocessing(module)
    if backend is None or None in settings or not _is_known(type(module.tokenizer)):
        return None
    added_tokens = sorted(backend.get_added_tokens_decoder().items())
    return compute_digest(backend.model.__getstate__(), added_tokens, settings)


def find_custom_code(model: Any) -> str | None:
    """Return the name of a class, hook or runtime of `model` whose behavior no digest covers, or None."""
    if getattr(model, "backend", "torch") != "torch":
        return f"{model.backend} backend"
    for module in model.modules():
        methods = [vars(module)[name] for name in ("forward", "encode", "preprocess") if name in vars(module)]
        for code in (type(module), *methods, *module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            if not _is_known(code):
                return getattr(code, "__name__", type(code).__name__)
    return None


def _is_known(code: Any) -> bool:
    package = (getattr(code, "__module__", None) or "").partition(".")[0]
    return package in _KNOWN_PACKAGES or package == _REMOTE_CODE_PACKAGE


def compute_model_digest(model: nn.Module) -> str:
    """Return a digest of the weights, buffers, modules and configs of `model`, and of the code that runs them."""
    state = model.state_dict() | dict(model.named_buffers())
    tensors = [(name, _compute_tensor_digest(value)) for name, value in state.items() if isinstance(value, Tensor)]
    modules = [_describe_module(module) for module in model.modules()]
    configs = {
        id(config): config for m in model.modules() if isinstance(config := vars(m).get("config"), PretrainedConfig)
    }
    backbones = [(_select_plain(config.to_dict()), get_attention_implementation(config)) for config in configs.values()]
    names = {type(module).__module__ for module in model.modules()}
    directories = {Path(str(sys.modules[n].__file__)).parent for n in names if n.startswith(_REMOTE_CODE_PACKAGE)}
    sources = [path.read_bytes() for directory in sorted(directories) for path in sorted(directory.glob("*.py"))]
    return compute_digest(
        tensors, modules, backbones, sources, version("transformers"), version("sentence-transformers")
    )


def compute_portable_digest(model: Any) -> str:
    """Return a digest of the weights, vocabulary and pooling of `model`, which a library upgrade does not change."""
    tensors = sorted(map(_compute_tensor_digest, model.state_dict().values()))  # their names vary between versions
    vocabulary: list[Any] = sorted(getattr(getattr(model, "tokenizer", None), "get_vocab", dict)().items())
    modules = [(type(module).__name__, getattr(module, "pooling_mode", None)) for module in model]
    return compute_digest(tensors, vocabulary, modules, model.similarity_fn_name)


def _compute_tensor_digest(tensor: Tensor) -> str:
    return compute_digest(tensor.dtype, tensor.shape, tensor.cpu().reshape(-1).view(torch.uint8).numpy())


def _describe_module(module: Any) -> tuple[Any, ...]:
    attributes = _select_plain(vars(module)) | _get_config(module)
    if isinstance(module, SpladePooling):
        attributes["embedding_dimension"] = None  # it is set only by the first call
    is_lora = isinstance(getattr(module, "disable_adapters", None), bool)
    return type(module), sorted(attributes.items()), is_lora and (module.active_adapters, module.disable_adapters)


def _get_config(module: Any) -> dict[str, Any]:
    return module.get_config_dict() if hasattr(module, "get_config_dict") else {}


def _select_plain(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the public `attributes` that are settings: scalars, and containers of them."""
    names = sorted(name for name in attributes.keys() - _IGNORED_ATTRIBUTES if not name.startswith("_"))
    return {name: attributes[name] for name in names if _is_plain(attributes[name])}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | torch.dtype | None)
