"""Safe, current and cheap hard negatives for the unmodified sentence-transformers trainer."""

# Imported on first use, so that `st-hardneg --help` does not import torch.
__lazy_modules__ = [
    "st_hardneg.io.readers",
    "st_hardneg.io.writers",
    "st_hardneg.auditing.audit",
    "st_hardneg.evaluation.comparison",
    "st_hardneg.evaluation.evaluator",
    "st_hardneg.io.review",
    "st_hardneg.losses.cached",
    "st_hardneg.losses.cross_encoder",
    "st_hardneg.losses.denoised",
    "st_hardneg.losses.multi_vector",
    "st_hardneg.losses.sparse",
    "st_hardneg.judges.base",
    "st_hardneg.judges.llm",
    "st_hardneg.mining.miner",
    "st_hardneg.integration.recipe",
    "st_hardneg.retrieval.stored",
    "st_hardneg.integration.callback",
    "st_hardneg.integration.collator",
    "st_hardneg.integration.statistics",
]

from st_hardneg.auditing.audit import audit
from st_hardneg.evaluation.comparison import compare
from st_hardneg.evaluation.evaluator import HardNegativeEvaluator
from st_hardneg.integration.callback import ANCERefreshCallback
from st_hardneg.integration.collator import HardNegativeDataCollator
from st_hardneg.integration.recipe import Recipe
from st_hardneg.integration.statistics import LossStatisticsCallback
from st_hardneg.io.readers import read_corpus, read_pairs
from st_hardneg.io.review import read_review
from st_hardneg.io.writers import to_layout, write_mined
from st_hardneg.judges.base import Candidates, Judge
from st_hardneg.judges.llm import LLMJudge
from st_hardneg.losses.cached import CachedDenoisedMultipleNegativesRankingLoss
from st_hardneg.losses.cross_encoder import (
    CachedCrossEncoderDenoisedMultipleNegativesRankingLoss,
    CrossEncoderDenoisedMultipleNegativesRankingLoss,
)
from st_hardneg.losses.denoised import DenoisedMultipleNegativesRankingLoss
from st_hardneg.losses.multi_vector import (
    CachedMultiVectorDenoisedMultipleNegativesRankingLoss,
    MultiVectorDenoisedMultipleNegativesRankingLoss,
)
from st_hardneg.losses.sparse import SparseDenoisedMultipleNegativesRankingLoss
from st_hardneg.mining.miner import HardNegativeMiner
from st_hardneg.retrieval.stored import StoredVectors

__all__ = [
    "ANCERefreshCallback",
    "CachedCrossEncoderDenoisedMultipleNegativesRankingLoss",
    "CachedDenoisedMultipleNegativesRankingLoss",
    "CachedMultiVectorDenoisedMultipleNegativesRankingLoss",
    "Candidates",
    "CrossEncoderDenoisedMultipleNegativesRankingLoss",
    "DenoisedMultipleNegativesRankingLoss",
    "HardNegativeDataCollator",
    "HardNegativeEvaluator",
    "HardNegativeMiner",
    "Judge",
    "LLMJudge",
    "LossStatisticsCallback",
    "MultiVectorDenoisedMultipleNegativesRankingLoss",
    "Recipe",
    "SparseDenoisedMultipleNegativesRankingLoss",
    "StoredVectors",
    "audit",
    "compare",
    "read_corpus",
    "read_pairs",
    "read_review",
    "to_layout",
    "write_mined",
]


def __dir__() -> list[str]:
    return __all__
