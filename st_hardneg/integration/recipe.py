"""Building the model, the loss, the miner, the callback and the training arguments from a recipe."""

# Imported on first use, so that loading a recipe does not import torch.
__lazy_modules__ = [
    "sentence_transformers",
    "sentence_transformers.sentence_transformer.losses",
    "st_hardneg.encoding.loading",
    "st_hardneg.integration.adapters",
    "st_hardneg.integration.callback",
    "st_hardneg.losses.cached",
    "st_hardneg.losses.denoised",
    "st_hardneg.mining.miner",
    "torch",
]

import sys
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss
from torch import nn

from st_hardneg.config.recipe import RecipeSettings
from st_hardneg.config.sections import LoadSettings
from st_hardneg.config.settings import RefreshSettings
from st_hardneg.encoding.loading import load_model
from st_hardneg.integration.adapters import make_trainable
from st_hardneg.integration.callback import ANCERefreshCallback
from st_hardneg.losses.cached import CachedDenoisedMultipleNegativesRankingLoss
from st_hardneg.losses.denoised import DenoisedMultipleNegativesRankingLoss
from st_hardneg.mining.miner import HardNegativeMiner


def assemble_loss(model: Any, loss_class: type, cached_loss_class: type, options: dict[str, Any]) -> nn.Module:
    """Build the loss that `options` specify: cached with `mini_batch_size`, and wrapped with `matryoshka_dims`."""
    mini_batch_size, dimensions = options.pop("mini_batch_size"), options.pop("matryoshka_dims")
    if mini_batch_size:
        loss_class, options["mini_batch_size"] = cached_loss_class, mini_batch_size
    loss = loss_class(model, **options)
    return MatryoshkaLoss(model, loss, list(dimensions)) if dimensions else loss


class Recipe(RecipeSettings):
    """Settings for the model, the miner, the loss, the refresh and the trainer. Equal settings make equal recipes.

    The `options` of each `build_*` method are passed to the object's constructor, and override the recipe.

    Example::

        recipe = Recipe.from_pretrained("balanced").updated(miner={"num_negatives": 8})
        arguments = recipe.build_training_arguments("run")
        trainer = SentenceTransformerTrainer(model, arguments, pairs, loss=recipe.build_loss(model))
        trainer.add_callback(recipe.build_callback(corpus))
    """

    def build_model(self, name: str, **options: Any) -> SentenceTransformer:
        """Load the model `name` for training, with any LoRA adapters."""
        model = load_model(name, **self.model.model_dump(include=set(LoadSettings.model_fields)) | options)
        make_trainable(model, self.model, self.training.seed)
        return model

    def build_loss(self, model: SentenceTransformer, **options: Any) -> nn.Module:
        """Return the denoised loss for `model`: cached with `mini_batch_size`, wrapped with `matryoshka_dims`."""
        loss_classes = DenoisedMultipleNegativesRankingLoss, CachedDenoisedMultipleNegativesRankingLoss
        return assemble_loss(model, *loss_classes, dict(self.loss) | options)

    def build_miner(self, model: Any, pairs: Any, corpus: Any = None, **options: Any) -> HardNegativeMiner:
        """Mine `corpus` for `pairs` with `model` now, and return the miner for `pairs.map(miner, batched=True)`."""
        return HardNegativeMiner(model, pairs, corpus, **dict(self.miner) | options)

    def build_callback(self, corpus: Any = None, **options: Any) -> ANCERefreshCallback:
        """Return the callback that mines `corpus` during training, or only before step 1 if `refresh` is None."""
        refresh = self.refresh or RefreshSettings.parse({"every": sys.maxsize})
        return ANCERefreshCallback(corpus, **dict(self.miner) | dict(refresh) | options)

    def build_training_arguments(self, output_dir: str | Path, **options: Any) -> SentenceTransformerTrainingArguments:
        """Return upstream's training arguments for a run that writes to `output_dir`."""
        options = self.training.model_dump(exclude_none=True) | options
        if options.pop("gradient_checkpointing"):  # the recipe's key for upstream's activation_checkpointing
            options.setdefault("activation_checkpointing", True)
        return SentenceTransformerTrainingArguments(output_dir=str(output_dir), **options)
