"""The batch format of each sentence-transformers loss, and validation that a loss accepts mined negatives."""

from collections.abc import Mapping
from typing import Any

from sentence_transformers.cross_encoder import losses as reranking
from sentence_transformers.multi_vector_encoder import losses as multi_vector
from sentence_transformers.sentence_transformer import losses as dense
from torch import nn

# The sparse losses are subclasses of the dense ones.
DISTILLATION_LOSSES = (
    dense.MarginMSELoss,
    dense.DistillKLDivLoss,
    multi_vector.MultiVectorMarginMSELoss,
    multi_vector.MultiVectorDistillKLDivLoss,
    reranking.MarginMSELoss,
    reranking.MSELoss,
)
LABEL_FREE_LOSSES = (
    dense.MultipleNegativesRankingLoss,
    dense.CachedMultipleNegativesRankingLoss,
    dense.GISTEmbedLoss,
    dense.CachedGISTEmbedLoss,
    dense.TripletLoss,
    multi_vector.MultiVectorMultipleNegativesRankingLoss,
    multi_vector.CachedMultiVectorMultipleNegativesRankingLoss,
    reranking.MultipleNegativesRankingLoss,
)
NEGATIVE_FREE_LOSSES = (
    dense.CosineSimilarityLoss,
    dense.CoSENTLoss,
    dense.ContrastiveLoss,
    dense.OnlineContrastiveLoss,
    dense.SoftmaxLoss,
    dense.MSELoss,
    dense.MegaBatchMarginLoss,
    reranking.CrossEntropyLoss,
)
POINTWISE_LOSSES = (reranking.BinaryCrossEntropyLoss, reranking.MSELoss)
LISTWISE_LOSSES = (reranking.LambdaLoss, reranking.ListNetLoss, reranking.PListMLELoss, reranking.ADRMSELoss)


def get_dataset_loss(trainer: Any, dataset_name: str | None) -> nn.Module:
    return trainer.loss[dataset_name] if isinstance(trainer.loss, Mapping) else trainer.loss


def find_loss_name(loss: nn.Module, loss_types: tuple[type, ...]) -> str | None:
    """Return the class name of the first module in `loss`, including itself, that is an instance of `loss_types`."""
    return next((type(module).__name__ for module in loss.modules() if isinstance(module, loss_types)), None)


def accepts_teacher_scores(loss: nn.Module) -> bool:
    """Return whether `loss` may read labels. A custom loss is assumed to."""
    return bool(find_loss_name(loss, DISTILLATION_LOSSES)) or not find_loss_name(loss, LABEL_FREE_LOSSES)


def check_losses(losses: list[nn.Module], has_teacher: bool) -> None:
    """Raise ValueError if one of `losses` accepts no negatives, or if `has_teacher` does not fit the losses."""
    for loss in losses:
        if (name := find_loss_name(loss, NEGATIVE_FREE_LOSSES)) and name != "AnglELoss":  # also takes tuples
            raise ValueError(
                f"{name} has no place for mined negatives in its inputs. Use a denoised ranking loss, or mine offline "
                "and write the rows in a layout that it takes, such as 'labeled-pair'."
            )
        if not has_teacher and (name := find_loss_name(loss, DISTILLATION_LOSSES)):
            raise ValueError(
                f"{name} needs a score for each mined negative. Pass the callback a model that scores them, as in "
                "teacher='cross-encoder/ms-marco-MiniLM-L6-v2'."
            )
    if has_teacher and not any(map(accepts_teacher_scores, losses)):
        raise ValueError(
            f"{find_loss_name(losses[0], LABEL_FREE_LOSSES)} would ignore the teacher's scores. Train with "
            "MarginMSELoss or DistillKLDivLoss, or pass the model as cross_encoder= to have it veto candidates."
        )
