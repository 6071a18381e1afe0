"""Estimation of the number of suspects per query without verdicts. docs/how-it-works.md gives the reasoning."""

import numpy as np
import torch
from torch.nn.functional import normalize

from st_hardneg.corpus.adjacency import gather_csr_values
from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.retrieval.dense import DenseRetriever
from st_hardneg.retrieval.depth import is_unlabeled
from st_hardneg.retrieval.exact import ExactIndex
from st_hardneg.suspects.base import SuspectCounts
from st_hardneg.suspects.paraphrases import has_paraphrase_positives

MAX_SUSPECTS, MAX_SUSPECT_FRACTION = 256, 0.1  # the fraction is of the documents that could be a query's negatives
MIN_QUERIES, SAMPLE_SIZE, REGION_SIZE = 16, 1024, 128
NEIGHBORHOOD_MARGIN = 0.4  # a neighborhood spans this fraction of the gap from the top score to the mean score
# By the number of suspects from which it applies, the top fraction that are pseudo-positives although unconfirmed.
# Below the lowest number, hedging costs more than training on false negatives, so unconfirmed suspects are dropped.
PARAPHRASE_HEDGE, PASSAGE_HEDGE = {16: 1 / 2, 8: 1 / 4}, {16: 1 / 16}
MIN_RECALL = 0.05  # within the top `MAX_SUSPECTS + 1`; below it the model cannot retrieve


def estimate_suspect_counts(retriever: DenseRetriever, confirms_paraphrases: bool = False) -> SuspectCounts | None:
    """Return each query's counts, or None if the model behind `retriever` cannot retrieve yet.

    With `confirms_paraphrases`, all suspects are confirmed if the positives are paraphrases.
    """
    embeddings, labels, device = retriever.embeddings, retriever.embeddings.labels, retriever.embeddings.device
    limits = (MAX_SUSPECT_FRACTION * (labels.num_documents + 2 - labels.skipped_counts)).clip(0, MAX_SUSPECTS)
    if labels.num_queries < MIN_QUERIES or limits.max() < 2:
        return SuspectCounts.create_constant(labels.num_queries)

    # Keys are hashes, so this sample is random and independent of the row order.
    sample = np.argsort(labels.texts.keys[labels.anchors])[:SAMPLE_SIZE]
    measurements = *_measure_queries(retriever, sample), has_paraphrase_positives(embeddings, sample)
    sizes, ranks, is_paraphrase = embeddings.documents.processes.gather(measurements)[0]  # devices round differently
    is_random = np.quantile(ranks, 0.25) > labels.num_documents / 8  # a random ranking gives a quarter of them
    if is_random or np.mean(ranks < MAX_SUSPECTS) < MIN_RECALL:
        return None

    # A query takes the counts of the whole sample, unless the neighborhoods in its region differ threefold.
    references = normalize(embeddings.queries[sample])
    regions = _find_nearest(references, references, REGION_SIZE, device)  # [sample, neighbors]
    ratios = (np.median(sizes[regions], axis=1) + 1) / (np.median(sizes) + 1)
    is_distinct = np.maximum(ratios, 1 / ratios) >= 3
    local = compute_counts(sizes[regions], ranks[regions], is_paraphrase)
    overall = compute_counts(sizes, ranks, is_paraphrase)
    nearest = _find_nearest(embeddings.queries, references, 1, device)[:, 0]
    counts = np.where(is_distinct, np.array(local), np.array(overall)[:, None])[:, nearest]
    total, confirmed = (np.minimum(values, limits).astype(int) for values in counts)

    hedge = PARAPHRASE_HEDGE if is_paraphrase else PASSAGE_HEDGE
    fractions = np.select([counts[0] >= min_count for min_count in hedge], list(hedge.values()))
    hedged: np.ndarray = np.where(fractions > 0, total, confirmed)
    pseudo_positive = np.maximum(confirmed / 2, fractions * hedged).astype(int)
    return SuspectCounts(hedged, hedged if is_paraphrase and confirms_paraphrases else confirmed, pseudo_positive)


def compute_counts(
    neighborhood_sizes: np.ndarray, ranks: np.ndarray, is_paraphrase: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the total and confirmed counts of a group, from its `neighborhood_sizes` and label `ranks` [..., queries].

    A label sampled uniformly from n relevant documents has a rank with lower quartile n/4 and median n/2, so such ranks
    confirm n suspects. On passages that are clean but hard, the median lies far beyond twice the quartile.
    With `is_paraphrase`, the quartile alone decides.
    """
    total = (2 * np.median(neighborhood_sizes, axis=-1)).astype(int)
    quartile, median = np.quantile(ranks, [0.25, 0.5], axis=-1, method="lower")
    is_uniform = (median + 1 <= 3 * (quartile + 1)) & (median < MAX_SUSPECTS)
    return total, np.minimum(4 * quartile, total) * (is_uniform | is_paraphrase)


def _find_nearest(vectors: torch.Tensor, references: torch.Tensor, k: int, device: torch.device) -> np.ndarray:
    index = ExactIndex(VectorStore.from_tensor(references), device)
    return np.concatenate([index.search(chunk, min(k, len(references))).ids for chunk in vectors.split(2**14)])


def _measure_queries(retriever: DenseRetriever, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of unlabeled documents near each query's top score, and the number above its positive."""
    embeddings, labels = retriever.embeddings, retriever.embeddings.labels
    hits = retriever.search(queries, min(labels.num_documents, MAX_SUSPECTS + 1))
    positives, is_candidate = labels.get_first_positives(queries), is_unlabeled(labels, queries, hits)
    positive_scores = retriever.score(queries, positives[:, None])[:, 0]
    top_scores = np.maximum(hits.scores[:, 0], positive_scores)
    mean_document = embeddings.documents.take(sample_indices(labels.num_documents, 1024)).mean(0)
    thresholds = top_scores - NEIGHBORHOOD_MARGIN * (top_scores - (embeddings.queries[queries] @ mean_document).numpy())
    sizes = (is_candidate & (hits.scores > thresholds[:, None])).sum(1)

    # A chunk that overlaps the positive explains its rank, and implies no other false negatives.
    is_overlap = gather_csr_values(labels.overlaps, queries, hits.ids) > 0
    outranks = is_candidate & ~is_overlap & (hits.scores > positive_scores[:, None])
    return sizes, np.where(positive_scores < hits.scores[:, -1], hits.ids.shape[1], outranks.sum(1))
