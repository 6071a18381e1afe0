"""Masks that decide which of a batch's texts may be negatives for which rows. All of them are computed on the CPU."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components

from st_hardneg.corpus.adjacency import build_adjacency_matrix, find_sorted
from st_hardneg.corpus.grades import SuspectGrade, is_pseudo_positive, is_unconfirmed
from st_hardneg.corpus.groups import index_group_links
from st_hardneg.corpus.keys import NO_KEY

IS_PADDING, IS_MINED = 1, 2  # a text's flags: it replaces a missing value or is a duplicate; the miner has filtered it

# Several links can join the same two identities, so their grades form a bit set with one bit per `SuspectGrade`.
_GRADES = np.array(list(SuspectGrade))
_PSEUDO_POSITIVE_BITS = int((1 << _GRADES[is_pseudo_positive(_GRADES)]).sum())
_CONFIRMED_BITS = int((1 << _GRADES[~is_unconfirmed(_GRADES)]).sum())


@dataclass(frozen=True)
class BatchKeys:
    """The hashes of a batch's texts. Column 0 contains the anchors, 1 the positives, and the others negatives."""

    token_keys: np.ndarray  # [columns, rows]: hashes of the token ids
    text_keys: np.ndarray  # [columns, rows]: hashes of the texts, if a collator provided them
    flags: np.ndarray  # [columns, rows]
    links: np.ndarray  # [links, 3]: an anchor's key, the key of a text that is masked for it, and a `SuspectGrade`
    # A link with a negative grade leads to a group instead: see `corpus.groups`.

    @classmethod
    def create_empty(cls, column_count: int, row_count: int) -> "BatchKeys":
        token_keys, text_keys, flags = np.full((3, column_count, row_count), NO_KEY, np.int64)
        return cls(token_keys, text_keys, flags, np.empty((0, 3), np.int64))

    @classmethod
    def concatenate(cls, batches: "list[BatchKeys]") -> "BatchKeys":
        """Concatenate the rows of all processes' `batches`, and pad those that have fewer columns."""
        column_count = max(len(batch.flags) for batch in batches)

        def stack_field(name: str, padding: int) -> np.ndarray:
            arrays = (getattr(batch, name) for batch in batches)
            return np.hstack([np.pad(a, ((0, column_count - len(a)), (0, 0)), constant_values=padding) for a in arrays])

        keys = stack_field("token_keys", NO_KEY), stack_field("text_keys", NO_KEY)
        return cls(*keys, stack_field("flags", IS_PADDING), np.concatenate([batch.links for batch in batches]))


def _compute_identities(batch: BatchKeys) -> np.ndarray:
    """Return an id [columns, rows] per text: its connected component under equal token keys or equal text keys."""
    indices, first_occurrences = np.arange(batch.flags.size), []
    for keys in (batch.token_keys.ravel(), batch.text_keys.ravel()):
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first_occurrences.append(np.where(keys == NO_KEY, indices, first[inverse]))
    sources, targets = np.tile(indices, 2), np.concatenate(first_occurrences)
    if np.array_equal(sources, targets):  # no two keys are equal
        return indices.reshape(batch.flags.shape)
    graph = build_adjacency_matrix(sources, targets, (len(indices), len(indices)))
    return connected_components(graph, directed=False)[1].astype(np.int64).reshape(batch.flags.shape)


def _find_row_duplicates(identities: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return a mask of the documents in `identities` [document columns, rows] that also occur earlier in their row."""
    is_valid = (flags & IS_PADDING == 0).ravel()
    pair_ids = (identities * identities.shape[1] + np.arange(identities.shape[1])).ravel()
    is_duplicate = is_valid.copy()
    is_duplicate[np.flatnonzero(is_valid)[np.unique(pair_ids[is_valid], return_index=True)[1]]] = False
    return is_duplicate.reshape(identities.shape)


@dataclass(frozen=True)
class DocumentMasks:
    """Masks of shape [block rows, documents]. The last two are subsets of the first."""

    is_masked: np.ndarray  # not an ordinary negative; includes the row's labeled positive
    is_unconfirmed: np.ndarray  # the labeled positive must still outrank it
    is_pseudo_positive: np.ndarray  # trained as an unlabeled positive


class BatchMasks:
    """A whole batch's links, which are expanded to masks for one block of rows at a time.

    Documents are indexed column by column: row `i`'s positive is `i`, and its `n`-th negative `i + n × row_count`.
    """

    def __init__(self, batch: BatchKeys) -> None:
        self.row_count = batch.flags.shape[1]
        self.identities = identities = _compute_identities(batch)
        is_duplicate = _find_row_duplicates(identities[1:], batch.flags[1:])
        self.flags = np.where(is_duplicate, IS_PADDING, batch.flags[1:])  # [document columns, rows]
        self.is_padding = self.flags.ravel() & IS_PADDING > 0  # [documents]: not a negative for any row
        self._anchors, self._positives, self._documents = identities[0], identities[1], identities[1:].ravel()

        keys, first = np.unique(batch.text_keys, return_index=True)
        key_identities = np.append(np.where(keys == NO_KEY, -1, identities.ravel()[first]), -1)
        sources, targets = (key_identities[find_sorted(keys, link_keys)] for link_keys in batch.links.T[:2])
        self._groups = index_group_links(batch.links, sources, identities.size)
        in_batch = (sources >= 0) & (targets >= 0)
        # Every row also masks its positive and its anchor.
        self._sources = np.concatenate([sources[in_batch], self._anchors, self._anchors])
        self._targets = np.concatenate([targets[in_batch], self._positives, self._anchors])
        grades = np.append(batch.links[in_batch, 2], np.full(2 * self.row_count, SuspectGrade.CONFIRMED))
        self._grade_bits = (1 << grades).astype(np.uint8)

    def count_copies(self) -> np.ndarray:
        """Return how often each document [documents] occurs in the batch, not counting padding, and at least 1."""
        counts = np.bincount(self._documents[~self.is_padding], minlength=self.identities.size)
        return counts[self._documents].clip(min=1)

    def _get_grade_bits(self, row_ids: np.ndarray, column_ids: np.ndarray, reverse: bool = False) -> np.ndarray:
        """Return the grade bits of the links from `row_ids` to `column_ids` (or the `reverse`), or 0 for no link."""
        sources, targets = (self._targets, self._sources) if reverse else (self._sources, self._targets)
        unique_ids, inverse = np.unique(row_ids, return_inverse=True)
        indices = find_sorted(unique_ids, sources)
        table = np.zeros((len(unique_ids), self.identities.size), np.uint8)
        np.bitwise_or.at(table, (indices[indices >= 0], targets[indices >= 0]), self._grade_bits[indices >= 0])
        if self._groups is not None:
            row_groups, column_groups = self._groups[::-1] if reverse else self._groups
            table[(row_groups[unique_ids] @ column_groups.T).nonzero()] |= 1 << SuspectGrade.CONFIRMED
        return table.take(column_ids, axis=1)[inverse]

    def get_document_masks(self, rows: slice) -> DocumentMasks:
        """Return the masks of `rows`. A confirmed link overrides an unconfirmed link between the same texts."""
        bits = self._get_grade_bits(self._anchors[rows], self._documents)
        is_masked, pseudo_positives = bits > 0, (bits & _PSEUDO_POSITIVE_BITS > 0) & ~self.is_padding
        pseudo_positives[np.arange(len(bits)), np.arange(rows.start, rows.stop)] = False
        return DocumentMasks(is_masked, is_masked & (bits & _CONFIRMED_BITS == 0) & ~self.is_padding, pseudo_positives)

    def get_doc_to_query_mask(self, rows: slice) -> np.ndarray:
        """Return [rows, anchors]: whether the row's positive is masked for that anchor."""
        return self._get_grade_bits(self._positives[rows], self._anchors, reverse=True) > 0

    def get_query_to_query_mask(self, rows: slice) -> np.ndarray:
        """Return [rows, anchors]: whether that anchor is masked for the row, or the two share a positive."""
        anchors = self._anchors[rows]
        bits = self._get_grade_bits(anchors, self._anchors) | self._get_grade_bits(anchors, self._positives)
        return (bits > 0) | self.get_doc_to_query_mask(rows)
