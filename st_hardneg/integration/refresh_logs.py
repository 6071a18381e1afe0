"""The values that a refresh adds to the trainer's logs."""

import numpy as np

from st_hardneg.corpus.adjacency import build_adjacency_matrix, concatenate_pairs, get_csr_neighbors
from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.mining.result import MiningResult
from st_hardneg.mining.staleness import OVERLAP_DEPTH, compute_overlap


def compute_refresh_logs(labels: RelevanceIndex, result: MiningResult, last: MiningResult | None) -> dict[str, float]:
    """Return the log values of `result`, with its overlap with the `last` round's if there is one."""
    logs = {"refresh": result.round, "seconds": result.report.seconds, "rejection_rate": result.report.rejection_rate}
    logs["masked_share"] = _estimate_masked_fraction(labels, result)
    if last is not None:
        logs["overlap"] = compute_overlap(last.neighbors[:, :OVERLAP_DEPTH], result.neighbors[:, :OVERLAP_DEPTH])
    return logs


def _estimate_masked_fraction(labels: RelevanceIndex, result: MiningResult) -> float:
    """Return the fraction of in-batch documents that are masked for a row, on a sample of the rows."""
    rows = sample_indices(len(labels.row_queries), 512)
    queries = labels.row_queries[rows]
    documents = np.column_stack([labels.row_positives[rows], result.negatives[queries]]).ravel()
    documents = documents[documents >= 0]
    pairs = concatenate_pairs(labels.get_masked_pairs(queries), get_csr_neighbors(result.suspects, queries))
    masked_count = build_adjacency_matrix(*pairs, (len(rows), len(labels.texts)))[:, documents].nnz - len(rows)
    masked_count += int(labels.get_group_mask(queries).select_texts(documents).to_dense().sum())
    return masked_count / max(len(rows) * (len(documents) - 1), 1)
