"""Loading of a saved model with the class that matches its type."""

import json
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.util import load_file_path

_CLASSES = {
    "SparseEncoder": SparseEncoder,
    "MultiVectorEncoder": MultiVectorEncoder,
    "ColBERT": MultiVectorEncoder,  # as PyLate saves it
    "CrossEncoder": CrossEncoder,
}
_HUB_OPTIONS = ("revision", "token", "cache_folder", "local_files_only")


def load_model(
    name: str,
    default: type = SentenceTransformer,
    max_seq_length: int | None = None,
    dtype: str | None = None,
    **options: Any,
) -> Any:
    """Load `name` with `options`, as the class `default` if its files do not specify a model type."""
    if (name.startswith(".") or Path(name).is_absolute()) and not Path(name).is_dir():
        raise FileNotFoundError(f"There is no directory {name!r}. Pass a saved model's path, or a name on the Hub.")
    model_class = _detect_model_class(name, options) or default
    if dtype is not None:
        options["model_kwargs"] = {"dtype": getattr(torch, dtype), **options.get("model_kwargs", {})}
    with torch.random.fork_rng(devices=[]):  # initializing a new head must not advance the user's RNG
        model = model_class(name, **options)
    if max_seq_length is not None:
        _set_max_length(model, max_seq_length)
    return model


def _detect_model_class(name: str, options: dict[str, Any]) -> type | None:
    """Return the class of the model `name`. `SentenceTransformer` would add untrained mean pooling to any type."""
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}

    def read_json(file: str) -> dict[str, Any]:
        path = load_file_path(name, file, **hub_options)
        return {} if path is None else json.loads(Path(path).read_bytes())

    config = read_json("config_sentence_transformers.json")
    if "model_type" in config:
        return _CLASSES.get(config["model_type"], SentenceTransformer)
    backbone = read_json("config.json")
    architecture = "".join(backbone.get("architectures") or [])
    if architecture.endswith(("HF_ColBERT", "ForRetrieval")):
        return MultiVectorEncoder
    if config:  # before `model_type` existed, sentence-transformers wrote this file only for dense models
        return SentenceTransformer
    has_one_label = architecture.endswith("ForSequenceClassification") and len(backbone.get("id2label", ())) == 1
    return CrossEncoder if has_one_label else None


def _set_max_length(model: Any, max_length: int) -> None:
    for module in model.modules():
        if isinstance(module, Transformer):
            positions = getattr(module.config, "max_position_embeddings", None) or max_length
            # RoBERTa and similar models reserve the first positions for padding.
            embeddings = getattr(module.auto_model, "embeddings", None)
            padding_index = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
            if max_length > (limit := positions - (0 if padding_index is None else padding_index + 1)) > 0:
                raise ValueError(f"max_seq_length={max_length} is more than the {limit:,} tokens the model supports.")
            module.max_seq_length = max_length
            if module.document_length is not None:  # ColBERT's limit, which takes precedence
                module.document_length = max_length
