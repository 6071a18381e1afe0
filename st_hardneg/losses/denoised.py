"""The denoised loss."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Module
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.util import cos_sim
from torch import Tensor

from st_hardneg.config.settings import LossSettings, check_keyword_names
from st_hardneg.encoding.backends.acceleration import accelerate_backend
from st_hardneg.encoding.backends.base import EncoderBackend, FlatTokens, PackingBackend, UpstreamBackend
from st_hardneg.encoding.backends.packing import PackedBatch, flatten_column
from st_hardneg.encoding.backends.selection import select_backend
from st_hardneg.log import logger
from st_hardneg.losses.batch_metadata import BatchMetadata, get_model_inputs, hide_batch_metadata
from st_hardneg.losses.denoising import DenoisingMixin, require_model_type
from st_hardneg.losses.objective import DEFAULT_SCALE, DEFAULT_SETTINGS
from st_hardneg.upstream.losses import embed_columns, find_outer_loss_features, requires_upstream_forward
from st_hardneg.upstream.models import Features, is_compiled
from st_hardneg.upstream.stack import find_running_trainer


@dataclass
class PreparedBatch:
    """What the loss derives from a batch's inputs before the forward pass."""

    metadata: BatchMetadata | None  # None if no column is text
    packed: PackedBatch | None  # None for the upstream forward pass


class DenoisedMultipleNegativesRankingLoss(DenoisingMixin, MultipleNegativesRankingLoss):
    """`MultipleNegativesRankingLoss` that masks labeled and suspected positives in the softmax, and is faster.

    If nothing is masked, it equals the upstream loss, whose arguments come first.

    Args:
        model: The model to train.
        scale: Multiplier of the similarities: the inverse of the temperature.
        similarity_fct: Returns the pairwise scores of two sets of embeddings.
        gather_across_devices: Use the other devices' documents as negatives.
        directions: Which similarities enter the softmax.
        partition_mode: One softmax over all directions, or one per direction.
        hardness_mode: Which negatives upstream's hardness weighting covers.
        hardness_strength: The strength of that weighting.
        alpha: Mask a row's hard negatives that score above this fraction of its positive's score.
        in_batch: Use the other rows' documents as negatives.
        debias: False negative rate τ⁺: one prior, or a pair for (in-batch, hard) negatives.
        beta: Weight each negative by exp(β × similarity).
        suspect_weight: Loss weight of the suspects that become pseudo-positives.

    Example::

        loss = DenoisedMultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, train_dataset=pairs, loss=loss).train()
    """

    @check_keyword_names
    def __init__(
        self,
        model: SentenceTransformer,
        scale: float = DEFAULT_SCALE,
        similarity_fct: Callable[[Tensor, Tensor], Tensor] = cos_sim,
        gather_across_devices: bool = False,
        directions: tuple[str, ...] = ("query_to_doc",),
        partition_mode: Literal["joint", "per_direction"] = "joint",
        hardness_mode: Literal["in_batch_negatives", "hard_negatives", "all_negatives"] | None = None,
        hardness_strength: float = 0.0,
        *,
        alpha: Literal["auto"] | float | None = "auto",
        in_batch: bool = True,
        debias: float | tuple[float, float] | None = None,
        beta: float = 0.0,
        suspect_weight: float = DEFAULT_SETTINGS.suspect_weight,
    ) -> None:
        settings, upstream_arguments = LossSettings.split_arguments(locals())
        require_model_type(model, "SentenceTransformer", "SparseEncoder")
        super().__init__(**upstream_arguments)
        if not settings.in_batch and len(set(directions)) > 1:
            raise ValueError(f"directions={directions} requires in_batch=True, got in_batch=False.")
        self.init_denoising(settings)
        self._backends: dict[tuple[Any, ...], EncoderBackend] = {}
        self._logged_messages: set[str] = set()

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        columns = list(sentence_features)
        prepared = self.prepare_batch(columns)
        if (packed := prepared.packed) is None:
            with hide_batch_metadata(columns):
                return self.compute_loss_from_embeddings(embed_columns(self.model, columns), prepared)
        with packed.backend.activate():
            embeddings = [self.model(chunk)["sentence_embedding"] for chunk in packed.chunks]
        return self.compute_loss_from_embeddings(packed.unpack_embeddings(embeddings), prepared)

    def prepare_batch(self, columns: list[Features], get_budget: Callable[[int], int] | None = None) -> PreparedBatch:
        """Read and pack `columns`. `get_budget` maps the longest text's length to a chunk's maximum token count."""
        metadata, packed = self.read_metadata(columns), None
        tokens = self._flatten_columns(columns, metadata) if metadata else []
        backend: EncoderBackend
        if requires_upstream_forward():
            backend = UpstreamBackend("a wrapping loss reads the model's layers")
        elif len(tokens) < len(columns):
            backend = UpstreamBackend("the inputs are not all token ids of texts")
        else:
            backend = self._get_backend(tokens)
        if metadata is not None and isinstance(backend, PackingBackend):
            max_tokens = get_budget(max(int(column.lengths.max()) for column in tokens)) if get_budget else None
            packed = PackedBatch.from_columns(backend, tokens, metadata.keys.token_keys, max_tokens)
        self._log_once(f"The loss uses {(packed.backend if packed else backend).describe()}.")
        return PreparedBatch(metadata, packed)

    def _flatten_columns(self, columns: list[Features], metadata: BatchMetadata) -> list[FlatTokens]:
        """Return the tokens of those `columns` that can be packed."""
        inputs = [get_model_inputs(features) for features in columns]
        for features, prompt_length in zip(inputs, metadata.prompt_lengths, strict=True):
            # Columns with different prompts can share a model call, unless a module needs the prompt's length.
            if features.pop("prompt_length", None) is not None and self._reads_prompt_length:
                features["prompt_length"] = prompt_length
        return [tokens for tokens in map(flatten_column, inputs, metadata.tokens) if tokens is not None]

    @cached_property
    def _reads_prompt_length(self) -> bool:
        """Among upstream's modules, only a pooling with `include_prompt=False` reads it. Any custom module may."""
        modules = [module for module in self.model.modules() if isinstance(module, Module)]
        is_upstream = all(type(module).__module__.startswith("sentence_transformers.") for module in modules)
        return not is_upstream or not all(getattr(module, "include_prompt", True) for module in modules)

    def _get_backend(self, columns: list[FlatTokens]) -> EncoderBackend:
        """Select the backend at a run's first batch, when the model has its weights, device, precision and wrapper."""
        trainer = find_running_trainer()
        batch_count = trainer.state.max_steps * trainer.args.gradient_accumulation_steps if trainer else 0
        key = id(self.model), columns[0].device, id(trainer and trainer.state), batch_count
        if key not in self._backends:
            self._backends.clear()  # releases the previous run's CUDA graphs
            job_tokens = batch_count * sum(int(column.lengths.sum()) for column in columns)
            self._backends[key] = accelerate_backend(select_backend(self.model), job_tokens, is_compiled(self.model))
        return self._backends[key]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_backends": {}}  # a backend is bound to one model's memory

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Any = None) -> Tensor:
        softmax, rows = self.build_softmax(embeddings, self.find_metadata(embeddings, labels), self.similarity_fct)
        return self.compute_mean_loss(softmax, rows, len(rows))

    def find_metadata(self, embeddings: list[Tensor], labels: Any) -> BatchMetadata | None:
        """Return the metadata of `embeddings`: from `labels`, or from the batch of an outer loss like `SpladeLoss`."""
        if isinstance(labels, PreparedBatch):
            return labels.metadata
        columns = find_outer_loss_features(self)
        metadata = self.read_metadata(columns) if len(columns) == len(embeddings) else None
        if metadata is None or metadata.masks.row_count != len(embeddings[0]):
            self._log_once("The loss received embeddings without their texts, so it masks nothing.", logging.WARNING)
            return None
        return metadata

    def _log_once(self, message: str, level: int = logging.INFO) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.log(level, message)
