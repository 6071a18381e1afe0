"""Splitting the queries into a training set and a held-out set that have no text in common."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.sparse.csgraph import connected_components

from st_hardneg.corpus.adjacency import build_adjacency_matrix
from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.keys import hash_bytes, hash_texts
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import TOKENIZER_BATCH_SIZE, TextColumn
from st_hardneg.encoding.prompts import get_default_formats
from st_hardneg.encoding.tokenizer import ModelTokenizer

MAX_HELD_OUT_QUERIES = 2000  # more would barely narrow the confidence intervals
MAX_GROUP_SIZE = 25  # a positive with more queries is a class, which the model must see in training
MIN_GROUP_COUNT = 8  # fewer independent groups rarely give a clear verdict
SPLIT_SEED = (0, 1)  # with the review sample's seed, 0, the reviewed queries would be the ones that are held out


@dataclass(frozen=True)
class QuerySplit:
    """The `training` and `held_out` rows. `shares_positives` is set if both have rows with the same positive."""

    training: Dataset
    held_out: Dataset
    shares_positives: bool


def hash_queries(queries: Iterable[str], model: Any = None) -> np.ndarray:
    """Return [queries, 2] keys: of each casefolded text, and of its tokens as a query of `model`, if there is one."""
    tokenizer, blocks = None if model is None else _create_tokenizers(model)[0], []
    for texts in batched(queries, TOKENIZER_BATCH_SIZE):
        text_keys = hash_texts(text.casefold() for text in texts)
        rows = None if tokenizer is None else tokenizer.tokenize(texts)
        token_keys = text_keys if rows is None else hash_bytes(row.astype(np.int64).tobytes() for row in rows)
        blocks.append(np.stack([text_keys, token_keys], 1))
    return np.concatenate(blocks)


def hash_training_queries(dataset: Dataset, anchor_column: str, model: Any = None) -> np.ndarray:
    """Return the distinct `hash_queries` keys of the `anchor_column` of `dataset`."""
    blocks = TextColumn(anchor_column, dataset).iter_blocks()
    return np.unique(hash_queries((text for block in blocks for text in block), model))


def find_training_queries(queries: list[str], training_keys: np.ndarray, model: Any = None) -> np.ndarray:
    """Return a mask of the `queries` that have one of `training_keys`, which `hash_training_queries` returned."""
    return np.isin(hash_queries(queries, model), training_keys).any(1)


def split_queries(dataset: Dataset, columns: Columns, model: Any, count: int) -> QuerySplit:
    """Hold out about `count` queries of `dataset`, together with all that `model` cannot distinguish from them.

    Queries that share a positive are held out together too, unless that leaves too few groups to choose from.
    """
    relevance = RelevanceIndex(dataset, columns, _create_tokenizers(model)[1], keep_negatives=False)
    anchors, text_count, count = relevance.anchors, len(relevance.texts), min(count, MAX_HELD_OUT_QUERIES)
    count = math.ceil(
        count * len(anchors) / len(relevance.get_keys(anchors)[1])
    )  # an anchor can have several spellings
    keys = hash_queries(relevance.texts[anchors], model)
    # The graph has a node for each text id, followed by one for each query key.
    key_edges = np.stack([anchors.repeat(2), text_count + np.unique(keys.ravel(), return_inverse=True)[1]])
    row_anchors = anchors[relevance.row_queries]
    row_edges = np.stack([row_anchors, relevance.row_positives])

    def find_groups(edges: np.ndarray) -> np.ndarray:
        graph = build_adjacency_matrix(edges[0], edges[1], (text_count + keys.size,) * 2)
        return np.unique(connected_components(graph, directed=False)[1][anchors], return_inverse=True)[1]

    is_held_out = _sample_independent_groups(find_groups(np.hstack([key_edges, row_edges])), count)
    if is_held_out is None:
        is_held_out = _sample_groups(find_groups(key_edges), count, max_size=count, min_group_count=1)
    is_held_out_row = is_held_out[relevance.row_queries]
    # With symmetric pairs, a held-out query can also be another query's positive.
    is_training_row = ~is_held_out_row & ~np.isin(relevance.row_positives, anchors[is_held_out])
    if not is_held_out_row.any() or not is_training_row.any():
        raise ValueError(
            f"No queries can be held out: the model distinguishes only {len(np.unique(keys[:, 1])):,} of them. "
            "Use a model that can tokenize these texts, or a larger max_seq_length."
        )
    is_shared = np.isin(relevance.row_positives[is_held_out_row], relevance.row_positives[is_training_row])
    training, held_out = (dataset.select(np.flatnonzero(mask)) for mask in (is_training_row, is_held_out_row))
    return QuerySplit(training, held_out, bool(is_shared.any()))


def _create_tokenizers(model: Any) -> list[ModelTokenizer]:
    return [ModelTokenizer(model, text_format.prompt, text_format.task) for text_format in get_default_formats(model)]


def _sample_independent_groups(groups: np.ndarray, count: int) -> np.ndarray | None:
    """Return the mask of `_sample_groups`, or None if small groups are untypical, or too few to spare."""
    if (np.bincount(groups)[groups] <= MAX_GROUP_SIZE).mean() < 0.5:
        return None
    min_group_count = min(count, MIN_GROUP_COUNT)
    is_held_out = _sample_groups(groups, count, MAX_GROUP_SIZE, min_group_count)
    has_enough_groups = len(np.unique(groups[is_held_out])) >= min_group_count
    max_count = min(max(1.25 * count, len(groups) / 3), len(groups) - 2)
    return is_held_out if has_enough_groups and count <= is_held_out.sum() <= max_count else None


def _sample_groups(groups: np.ndarray, count: int, max_size: int, min_group_count: int) -> np.ndarray:
    """Return a mask of the queries in random `groups` of up to `max_size`, drawn until there are `count` queries."""
    sizes = np.bincount(groups)
    candidates = np.random.default_rng(SPLIT_SEED).permutation(np.flatnonzero(sizes <= max_size))
    group_count = max(min_group_count, int(np.searchsorted(sizes[candidates].cumsum(), count)) + 1)
    return np.isin(groups, candidates[:group_count])
