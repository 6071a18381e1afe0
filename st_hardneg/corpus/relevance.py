"""The relevance index: labeled pairs and their corpus as ids, and the documents that the labels mask for a query."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from datasets import Dataset
from scipy.sparse import csr_array, vstack

from st_hardneg.config.settings import MAX_NEGATIVES
from st_hardneg.corpus import adjacency
from st_hardneg.corpus.adjacency import IndexPairs, build_adjacency_matrix, concatenate_pairs, get_csr_neighbors
from st_hardneg.corpus.columns import Columns, is_list, is_text_column, require_columns, to_list
from st_hardneg.corpus.datasets import Corpus, get_corpus_column, sample_columns
from st_hardneg.corpus.fields import iter_field_values
from st_hardneg.corpus.groups import IN_GROUP, MASKS_GROUP, MAX_SMALL_FRACTION, MAX_SMALL_SIZE, GroupMask
from st_hardneg.corpus.keys import compute_digest, hash_texts, mix_splitmix64
from st_hardneg.corpus.names import get_parent_column
from st_hardneg.corpus.overlaps import find_overlaps
from st_hardneg.corpus.text_table import TextColumn, TextTable, Tokenizer, create_transform_error
from st_hardneg.log import logger


def require_found(indices: np.ndarray, texts: Sequence[str]) -> np.ndarray:
    """Return `indices`, the result of a lookup of `texts`, or raise if one of them is -1."""
    if (indices < 0).any():
        raise ValueError(
            f"{texts[int(np.argmax(indices < 0))]!r:.80} is not among the pairs that were mined. "
            "Mine the rows that you map or train on, with no transform that changes them at random."
        )
    return indices


def blank_excluded_texts(value: Any, excluded_keys: np.ndarray) -> Any:
    """Replace the texts of `excluded_keys` in `value` with "", so that the negatives stay aligned with their scores."""
    if is_list(value):
        return [blank_excluded_texts(text, excluded_keys) for text in value]
    return "" if isinstance(value, str) and adjacency.find_sorted(excluded_keys, hash_texts([value]))[0] >= 0 else value


class RelevanceIndex:
    """The labels of `dataset` as sparse matrices over the ids of `texts`.

    The minable documents have the ids below `num_documents`. A *query* is an index into `anchors`, the distinct anchor
    texts. With `positives_are="searched"`, positives that `corpus` lacks are added to it. With `"mined"`, mining also
    does not skip them. If `dataset` has at least `min_pair_documents` documents, they replace `corpus`, of which only
    the texts with `judged_keys` stay searchable, as `judged_only`.
    With `masks_overlaps`, a batch masks the chunks that overlap a positive.
    """

    def __init__(
        self,
        dataset: Dataset,
        columns: Columns,
        tokenizer: Tokenizer[Any] | None = None,
        corpus: Corpus = None,
        exclude: Corpus = None,
        group_column: str | None = None,
        match_column: str | None = None,
        keep_negatives: bool = True,
        positives_are: Literal["masked", "searched", "mined"] = "masked",
        *,
        min_pair_documents: float = np.inf,
        judged_keys: Sequence[int] | np.ndarray = (),
        masks_overlaps: bool = False,
    ) -> None:
        self._mines_positives = positives_are == "mined"
        self.columns = columns if keep_negatives else replace(columns, negatives=())
        metadata, sample = (group_column, match_column), sample_columns(dataset)
        self._column_names = list(sample)
        negatives = [_flatten_column(name, dataset) for name in columns.negatives if is_text_column(sample[name])]
        # The corpus comes first, so that a mined text has the corpus's spelling.
        sources = [get_corpus_column([] if corpus is None else corpus, "corpus", columns.positive, metadata)]
        sources += [TextColumn(columns.positive, dataset), *(column for column, _ in negatives)]
        self._has_transform = sources[1].has_transform
        excluded = get_corpus_column([] if exclude is None else exclude, "exclude", columns.positive, metadata)
        self.texts = TextTable([*sources, TextColumn(columns.anchor, dataset), excluded], tokenizer)

        corpus_ids, positive_ids, *negative_ids, anchor_ids, excluded_ids = self.texts.source_ids
        for name, ids in ((columns.anchor, anchor_ids), (columns.positive, positive_ids)):
            if (ids < 0).any():
                raise ValueError(f"Row {np.argmax(ids < 0)} has an empty {name!r}. Fill it in or drop the row.")
        pair_ids = np.setdiff1d(np.concatenate([positive_ids, *negative_ids]), np.append(excluded_ids, -1))
        self.uses_corpus = corpus is not None and len(pair_ids) < min_pair_documents
        judged_ids = np.intersect1d(self.texts.find_ids(np.asarray(judged_keys, np.int64)), corpus_ids)
        pool = corpus_ids if self.uses_corpus else np.append(pair_ids, judged_ids)
        pool = np.append(pool, positive_ids) if positives_are in ("searched", "mined") else pool
        documents = np.setdiff1d(pool, np.append(excluded_ids, -1))
        self.num_documents = len(documents)
        self.texts.move_to_front(documents)

        corpus_ids, self.row_positives, *negative_ids, anchor_ids, excluded_ids = self.texts.source_ids
        pair_ids = np.concatenate([self.row_positives, *negative_ids])
        self.judged_only = np.setdiff1d(np.arange(0 if self.uses_corpus else self.num_documents), pair_ids)
        all_documents = np.append(corpus_ids, pair_ids)
        self.excluded = np.intersect1d(excluded_ids[excluded_ids >= 0], all_documents)
        self._excludes_nothing = exclude is not None and not len(self.excluded)
        self.anchors, self.row_queries = np.unique(anchor_ids, return_inverse=True)
        self.num_queries = len(self.anchors)
        shape = (self.num_queries, len(self.texts))
        self.positives = build_adjacency_matrix(self.row_queries, self.row_positives, shape)
        negative_ids = [np.where(np.isin(ids, self.excluded), -1, ids) for ids in negative_ids]
        self.has_missing_negatives = any((ids < 0).any() for ids in negative_ids)
        self.dataset_negatives = csr_array(shape, dtype=bool)
        if negatives and keep_negatives:
            queries = self.row_queries[np.concatenate([rows for _, rows in negatives])]
            self.dataset_negatives = build_adjacency_matrix(queries, np.concatenate(negative_ids), shape)
        self._key_matrix = self.texts.build_key_matrix()
        self._query_by_id = np.full(len(self.texts) + 1, -1)
        self._query_by_id[self.anchors] = np.arange(self.num_queries)

        tables = [(dataset, self.row_positives)] + ([(corpus, corpus_ids)] if corpus is not None else [])
        self.groups = self._index_metadata(group_column, tables) if group_column else None
        self._index_groups(pair_ids)
        self.match_values = self._index_metadata(match_column, tables) if match_column else None
        if self.match_values is not None and not (counts := self.match_values.sum(1)[self.row_positives]).all():
            raise ValueError(f"The positive of row {counts.argmin()} has no {match_column!r}. Add it to the pairs.")
        self._batch_masks = self.positives + self.overlaps if masks_overlaps else self.positives
        if self._has_transform:
            _warn_of_unused_positives(dataset, sample[columns.positive])

    def _index_groups(self, pair_ids: np.ndarray) -> None:
        """Index the groups' members among the minable documents and `pair_ids`. An unmined corpus does not count."""
        groups = csr_array((len(self.texts), 0), dtype=bool) if self.groups is None else self.groups
        members = np.union1d(np.arange(self.num_documents), pair_ids[pair_ids >= 0])
        positions, group_ids = get_csr_neighbors(groups, members)
        self._group_members = build_adjacency_matrix(group_ids, members[positions], groups.shape[::-1])
        self._query_groups, self._group_sizes = self.positives @ groups, groups[: self.num_documents].sum(0)
        max_small_size = max(MAX_SMALL_SIZE, MAX_SMALL_FRACTION * self.num_documents)
        self._is_large_group = np.diff(self._group_members.indptr) > max_small_size
        large = groups[:, np.flatnonzero(self._is_large_group)]
        positives = vstack([self.positives, csr_array((1, len(self.texts)), dtype=bool)], "csr")  # for query -1
        self._large_groups = GroupMask(positives @ large, positives, large)

    @cached_property
    def overlaps(self) -> csr_array:
        """The [queries, texts] matrix of the chunks that overlap, contain or lie within a positive of the query."""
        documents = np.unique(np.r_[: self.num_documents, self.outside_positives, self.dataset_negatives.indices])
        pairs = find_overlaps(self.texts, np.unique(self.row_positives), documents)
        overlaps = self.positives @ build_adjacency_matrix(*pairs, (len(self.texts), len(self.texts)))
        overlaps.sort_indices()
        return overlaps

    def log_summary(self, caller: str) -> None:
        """Log what `caller` read, and warn of problems. Raise if the model cannot distinguish most of the texts."""
        counts = f"{len(self.row_queries):,} rows, {self.num_queries:,} queries and {self.num_documents:,} documents"
        excluded = f" ({len(self.excluded):,} more excluded)" if len(self.excluded) else ""
        logger.info(f"{caller} took {counts}{excluded}: {self.columns.describe(self._column_names)}.")
        if self._excludes_nothing:
            logger.warning("No text of exclude is among the documents, so nothing was excluded. Check its contents.")
        for cause, count in self.texts.collision_counts.items():
            total = len(self.texts.all_keys)
            message = f"The model cannot tell {count:,} of the {total:,} distinct texts from another one: {cause}."
            if 2 * count > total:
                raise ValueError(f"{message} Use a model that can tokenize these texts, or remove their common part.")
            logger.warning(f"{message} They count as one text.")

    @cached_property
    def excluded_keys(self) -> np.ndarray:
        return np.sort(self.get_keys(self.excluded)[1])

    def _index_metadata(self, column: str, tables: list[tuple[Any, np.ndarray]]) -> csr_array:
        """Return the adjacency matrix from texts to their values in `column`. `tables` has (dataset, text ids)."""

        def has_column(table: Any) -> bool:
            return isinstance(table, Dataset) and get_parent_column(column, names := sample_columns(table)) in names

        if self.uses_corpus or not has_column(tables[0][0]):
            if not isinstance(table := tables[-1][0], Dataset):
                raise ValueError(f"To use the column {column!r}, give the corpus as a Dataset that has it.")
            require_columns([get_parent_column(column, names := list(sample_columns(table)))], names)
        codes: dict[str, int] = {}
        pairs = []
        for table, ids in tables:
            if has_column(table):
                values = iter_field_values(table, column)
                row_codes = [-1 if v in (None, "") else codes.setdefault(str(v), len(codes)) for v in values]
                pairs.append((ids, np.array(row_codes)))
        return build_adjacency_matrix(*concatenate_pairs(*pairs), (len(self.texts), len(codes)))

    def pretokenize(self, query_tokenizer: Tokenizer[Any], document_tokenizer: Tokenizer[Any], corpus: range) -> None:
        """Cache the token ids of the dataset's texts and of the documents with ids in `corpus`."""
        documents = [self.row_positives, self.dataset_negatives.indices, np.arange(corpus.start, corpus.stop)]
        self.texts.pretokenize(self.anchors, query_tokenizer)
        self.texts.pretokenize(np.unique(np.concatenate(documents)), document_tokenizer)

    def get_query_texts(self, queries: np.ndarray) -> list[str]:
        return self.texts[self.anchors[queries]]

    def get_first_positives(self, queries: np.ndarray) -> np.ndarray:
        return self.positives.indices[self.positives.indptr[queries]]

    def find_queries(self, keys: np.ndarray) -> np.ndarray:
        """Return the query of each of the anchor `keys`, or -1."""
        return self._query_by_id[self.texts.find_ids(keys)]

    def get_masked_pairs(self, queries: np.ndarray) -> IndexPairs:
        """Return (position in `queries`, text id) for the positives, their small groups and the query text.

        The pairs of a large group would be quadratic in number, so `get_group_mask` has those.
        """
        rows, groups = get_csr_neighbors(self._query_groups, queries)
        is_listed = ~self._is_large_group[groups]
        positions, members = get_csr_neighbors(self._group_members, groups[is_listed])
        own_texts = get_csr_neighbors(self.positives, queries), (np.arange(len(queries)), self.anchors[queries])
        return concatenate_pairs(*own_texts, (rows[is_listed][positions], members))

    def get_skipped_pairs(self, queries: np.ndarray) -> IndexPairs:
        """Return the pairs that mining skips for `queries`: the masked pairs and the dataset's negatives."""
        negatives = get_csr_neighbors(self.dataset_negatives, queries)
        rows, ids = concatenate_pairs(self.get_masked_pairs(queries), negatives)
        if not self._mines_positives:
            return rows, ids
        is_positive = adjacency.gather_csr_values(self.positives, queries[rows], ids[:, None])[:, 0]
        return rows[~is_positive], ids[~is_positive]

    def get_group_mask(self, queries: np.ndarray) -> GroupMask:
        """Return the members of the large groups of `queries`, which a search leaves out. The query -1 has none."""
        return self._large_groups[queries]

    def is_skipped(self, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return whether mining skips each of `ids` [queries, k] for its query."""
        is_listed = adjacency.contains_pairs(self.get_skipped_pairs(queries), ids)
        return is_listed | self.get_group_mask(queries).contains(ids)

    def get_batch_pairs(self, queries: np.ndarray) -> IndexPairs:
        """Return (position in `queries`, text id) that a batch masks apart from groups: see `get_group_links`."""
        own_texts = np.arange(len(queries)), self.anchors[queries]
        return concatenate_pairs(get_csr_neighbors(self._batch_masks, queries), own_texts)

    def get_group_links(self, keys: np.ndarray) -> np.ndarray:
        """Return the links [links, 3] from a batch's `keys` [columns, rows] to the groups that they mask or are in."""
        links = [np.empty((0, 3), np.int64)]
        if self.groups is not None:
            anchors, texts = np.unique(keys[0]), np.unique(keys)
            for kind, matrix, sources, ids in (
                (MASKS_GROUP, self._query_groups, anchors, self.find_queries(anchors)),
                (IN_GROUP, self.groups, texts, self.texts.find_ids(texts)),
            ):
                positions, groups = get_csr_neighbors(matrix, ids[ids >= 0])
                # The digest distinguishes the groups of several datasets.
                group_keys = mix_splitmix64(groups + int(self.digest[:15], 16)).view(np.int64)
                links.append(np.column_stack([sources[ids >= 0][positions], group_keys, np.full(len(groups), kind)]))
        return np.concatenate(links)

    def require_labeled_pairs(self, keys: np.ndarray) -> None:
        """Raise if a transform gave an anchor of a batch's `keys` [columns, rows] a positive that was not indexed."""
        if self._has_transform:
            queries, ids = self.find_queries(keys[0]), self.texts.find_ids(keys[1])
            if not adjacency.gather_csr_values(self.positives, queries, ids[:, None]).all():
                raise create_transform_error(self.columns.positive, "a batch has one that it did not give for mining")

    def get_keys(self, ids: np.ndarray) -> IndexPairs:
        """Return (position in `ids`, key) for every key under which one of the texts occurs."""
        positions, key_indices = get_csr_neighbors(self._key_matrix, ids)
        return positions, self.texts.all_keys[key_indices]

    @cached_property
    def skipped_counts(self) -> np.ndarray:
        """An upper bound on each query's number of minable documents for which `is_skipped` is true."""
        return self.skipped_hit_counts + self._query_groups @ (self._group_sizes * self._is_large_group)

    @cached_property
    def skipped_hit_counts(self) -> np.ndarray:
        """An upper bound on each query's number of skipped documents that a search returns."""
        counts = np.diff(self.positives.indptr) + np.diff(self.dataset_negatives.indptr) + 1
        return counts.astype(np.int64) + self._query_groups @ (self._group_sizes * ~self._is_large_group)

    @cached_property
    def outside_positives(self) -> np.ndarray:
        """The sorted ids of the positives that are not minable documents."""
        return np.unique(self.row_positives[self.row_positives >= self.num_documents])

    def has_matching_value(self, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return whether each of `ids` [queries, k] shares a `match_column` value with a positive of its query."""
        assert self.match_values is not None
        query_values = self.positives[queries] @ self.match_values
        shared = query_values[np.repeat(np.arange(len(ids)), ids.shape[1])].multiply(self.match_values[ids.ravel()])
        return (shared.sum(1) > 0).reshape(ids.shape)

    @cached_property
    def digest(self) -> str:
        matrices = (self.positives, self.dataset_negatives, self.groups, self.match_values)
        indices = (axis.astype(np.int64) for matrix in matrices if matrix is not None for axis in matrix.nonzero())
        return compute_digest(self.texts.keys, self.num_documents, self.anchors, *indices)


def _warn_of_unused_positives(dataset: Dataset, positives: list[Any]) -> None:
    """Warn if the transform of `dataset` selected its first `positives` from lists of several texts."""
    for name, cells in dataset.with_format(None)[: len(positives)].items():
        if any(is_list(cell) and len(cell) > 1 and text in cell for cell, text in zip(cells, positives, strict=True)):
            logger.warning(
                f"The dataset's transform selects each positive from several texts in {name!r}. If the others are "
                "positives too, they can become negatives of their own query: give each a row of its own."
            )


def _flatten_column(name: str, dataset: Dataset) -> tuple[TextColumn, np.ndarray]:
    """Return the negatives in the column `name` of `dataset` as single texts, and the row index of each."""
    column = TextColumn(name, dataset)
    if column.has_transform:  # it may draw negatives at random, but an id must keep its text
        column = TextColumn(name, [value for block in column.iter_blocks() for value in block])
    if not any(is_list(value) for block in column.iter_blocks() for value in block):
        return column, np.arange(len(column))
    lists = [to_list(value) for block in column.iter_blocks() for value in block]
    sizes = np.array([len(texts) for texts in lists])
    if (size := sizes.max()) > MAX_NEGATIVES:
        raise ValueError(
            f"Row {sizes.argmax()} of {name!r} has {size:,} negatives; the limit is {MAX_NEGATIVES:,}. Shorten the "
            "list, or set negative_columns=[] (--negative-columns '') to use the rows without their negatives."
        )
    return TextColumn(name, [text for texts in lists for text in texts]), np.repeat(np.arange(len(lists)), sizes)
