"""Detection of pairs whose positives are paraphrases of their queries, as opposed to passages that answer them.

Paraphrase is transitive, so a query often has dozens of unlabeled ones. Few passages answer the same question.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from st_hardneg.retrieval.embeddings import Embeddings

MAX_MEAN_GAP = 0.005  # squared distance of two samples' means over their total variance, beyond the sampling noise


def has_paraphrase_positives(embeddings: Embeddings, queries: np.ndarray) -> bool:
    """Return whether `queries` and their positives look like two samples of one distribution of texts.

    Prompts and routes separate the embeddings of equal texts, so matching byte frequencies suffice too.
    """
    labels = embeddings.labels
    positives = labels.get_first_positives(queries)
    if _have_equal_means(embeddings.queries[queries], embeddings.get_document_vectors(positives)):
        return True
    return _have_equal_means(_count_bytes(labels.get_query_texts(queries)), _count_bytes(labels.texts[positives]))


def _count_bytes(texts: list[str]) -> Tensor:
    """Return the square root of each text's byte counts [texts, 256], so that rare bytes matter too."""
    arrays = (np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts)
    return torch.from_numpy(np.sqrt([np.bincount(array, minlength=256) for array in arrays]))


def _have_equal_means(first: Tensor, second: Tensor) -> bool:
    first, second = normalize(first.double()), normalize(second.double())
    gap = (first.mean(0) - second.mean(0)).square().sum() / (first.var(0) + second.var(0)).sum()
    return bool(gap < MAX_MEAN_GAP + 3 / len(first))  # equal distributions give 1 / len(first) on average
