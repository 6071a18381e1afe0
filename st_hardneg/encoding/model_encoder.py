"""The base encoder for dense, sparse and multi-vector models."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from st_hardneg.corpus.keys import compute_digest
from st_hardneg.devices import exclude_cudnn_attention, is_half_precision_faster, retry_on_out_of_memory, use_autocast
from st_hardneg.encoding.fingerprint import compute_model_digest, compute_tokenizer_digest, find_custom_code
from st_hardneg.encoding.models import use_eval_mode
from st_hardneg.encoding.prompts import InputFormat, get_input_modules
from st_hardneg.encoding.tokenizer import ModelTokenizer
from st_hardneg.log import logger
from st_hardneg.upstream.models import unwrap_compiled

_LIMIT_NAMES = ("max_seq_length", "truncate_dim", "max_active_dims", "similarity_fn_name")


@dataclass(frozen=True)
class ModelEncoder:
    """A sentence-transformers model, configured for queries or for documents."""

    model: Any
    format: InputFormat
    batch_size: int = 32
    autocast: torch.dtype | None = None  # for a copy of a model, which lacks the trainer's mixed precision

    def __post_init__(self) -> None:
        if self.model.similarity_fn_name in ("euclidean", "manhattan"):
            raise ValueError(
                f"The model's similarity is {self.model.similarity_fn_name!r}, but mining ranks by 'cosine' or 'dot'. "
                "Set model.similarity_fn_name to the one that you train with."
            )

    @property
    def device(self) -> torch.device:
        return self.model.device

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        return ModelTokenizer(unwrap_compiled(self.model), self.format.prompt, self.format.task)

    @property
    def task(self) -> dict[str, str]:
        return {"task": self.format.task} if self.format.task else {}

    def encode(self, texts: list[str], **options: Any) -> Any:
        """Call the model's `encode` on `texts` with `options`, halving the batch size when memory runs out."""
        options |= {"prompt": self.format.prompt or "", "show_progress_bar": False, **self.task}
        with use_eval_mode(self.model), use_autocast(self.device, self.autocast), exclude_cudnn_attention():
            encode = partial(self.model.encode, texts, **options)
            return retry_on_out_of_memory(lambda size: encode(batch_size=size), self.batch_size)

    def get_cache_key(self, texts: list[str]) -> str | None:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str | None:
        """A digest of everything that affects the vectors, or None if the model has custom code and no `cache_key`."""
        model = unwrap_compiled(self.model)
        tokenizers = [compute_tokenizer_digest(module) for module in get_input_modules(model).values()]
        custom_code = find_custom_code(model) or ("tokenizer" if None in tokenizers else None)
        cache_key = getattr(model, "cache_key", None)
        if custom_code and not isinstance(cache_key, str):
            if self.format.task != "query":  # once for the pair of encoders
                logger.warning(
                    f"The model's embeddings are not kept in cache_dir, since a change to its {custom_code} could not "
                    "be detected. To keep them, set model.cache_key to a string, and change it whenever that changes."
                )
            return None
        device_type = self.device.type
        autocast = self.autocast or (torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type))
        matmul_precision = device_type == "cuda" and torch.backends.cuda.matmul.fp32_precision
        precision = autocast, matmul_precision, is_half_precision_faster(self.device)
        limits = [getattr(model, name, None) for name in _LIMIT_NAMES]
        return compute_digest(compute_model_digest(model), tokenizers, cache_key, precision, limits, self.format)


def create_non_finite_error(text: str) -> FloatingPointError:
    return FloatingPointError(
        f"The model gives NaN or infinite embeddings, first for {text!r:.80}. "
        "Its weights have diverged or overflow: lower the learning rate, or use bf16 instead of fp16."
    )
