"""Checks that a backend reproduces the embeddings of a model's upstream forward pass."""

from contextlib import nullcontext

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import batch_to_device
from torch import Tensor
from transformers.utils.generic import is_flash_attention_requested

from st_hardneg.devices import exclude_cudnn_attention, get_active_autocast_dtype
from st_hardneg.encoding.backends.base import FlatTokens, PackingBackend
from st_hardneg.encoding.backends.packing import flatten_column
from st_hardneg.encoding.models import use_eval_mode
from st_hardneg.encoding.tokenizer import TokenRows
from st_hardneg.upstream.models import Features, call_unpatched_forward, get_autocast_dtype, is_compiled

# The relative error that rounding can explain: in float32, in an accelerator's TensorFloat-32, and in half precision.
CPU_TOLERANCE, ACCELERATOR_TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-4, 3e-3, 3e-2
_SAMPLE_TEXTS = ["a b", "c d e f " * 4, "g h i", "j"]
# A backbone raises one of these if it rejects a backend's inputs.
_INPUT_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)


class EquivalenceCheck:
    """Compares embeddings in the model's full precision, which tells a wrong attention pattern from rounding.

    Args:
        model: The model, without wrappers.
        input_modules: Its `Transformer` module for each task that takes text.
    """

    def __init__(self, model: SentenceTransformer, input_modules: dict[str | None, torch.nn.Module]) -> None:
        self._model, self._is_compiled = model, is_compiled(model)
        self._requires_half = any(is_flash_attention_requested(module.config) for module in input_modules.values())
        is_half = self._requires_half or any(parameter.element_size() < 4 for parameter in model.parameters())
        full_tolerance = CPU_TOLERANCE if model.device.type == "cpu" else ACCELERATOR_TOLERANCE
        self._tolerance = HALF_PRECISION_TOLERANCE if is_half else full_tolerance
        self._accepted_lengths: dict[str | None, int] = {}  # by task
        self.rejected_length: int | None = None
        self.samples: list[tuple[FlatTokens, Tensor]] = []  # for each task that can be packed: texts and embeddings
        for task in input_modules:
            features = dict(model.preprocess(_SAMPLE_TEXTS, task=task))
            rows, features = TokenRows.from_features(features), batch_to_device(features, model.device)
            if (tokens := flatten_column(features, rows)) is not None:
                self.samples.append((tokens, self.embed_features(features)))

    def embed_features(self, features: Features, mixed_precision: bool = False) -> Tensor:
        """Embed `features` without dropout or compilation. With `mixed_precision`, use the job's autocast dtype."""
        device = self._model.device
        dtype = get_active_autocast_dtype(device) or get_autocast_dtype(device)
        autocast = torch.autocast(device.type, dtype, bool(dtype) and (mixed_precision or self._requires_half))
        stance = torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext()
        with use_eval_mode(self._model), autocast, stance, exclude_cudnn_attention():
            return call_unpatched_forward(self._model, dict(features))["sentence_embedding"]

    def accepts_samples(self, backend: PackingBackend) -> bool:
        """Return whether `backend` reproduces the embeddings of a few short texts of different lengths."""
        return all(self._accepts_texts(backend, *sample) for sample in self.samples)

    def accepts_longest_text(self, backend: PackingBackend, tokens: FlatTokens) -> bool:
        """Return whether `backend` reproduces the longest of `tokens`. Only a text longer than all before is run."""
        task, longest = tokens.constants.get("task"), tokens.select_texts(tokens.lengths.argmax(keepdims=True))
        start, length = longest.starts.item(), longest.lengths.item()
        if self.rejected_length is None and length > self._accepted_lengths.get(task, 0):
            features = {name: tensor[None, start : start + length] for name, tensor in tokens.tensors.items()}
            features |= {"attention_mask": torch.ones_like(features["input_ids"]), **tokens.constants}
            if self._accepts_texts(backend, longest, self.embed_features(features)):
                self._accepted_lengths[task] = length
            else:
                self.rejected_length = length
        return self.rejected_length is None

    def _accepts_texts(self, backend: PackingBackend, tokens: FlatTokens, expected: Tensor) -> bool:
        actual = torch.empty_like(expected)
        try:
            with backend.activate():
                for text_indices, features in backend.iter_chunks(tokens):
                    actual[text_indices] = self.embed_features(features)
        except _INPUT_ERRORS as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False
        errors = (actual - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        return bool(errors.max() <= self._tolerance)
