"""A table that assigns ids to distinct texts without copying them out of their lists or Arrow tables."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from datasets import Dataset
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from st_hardneg.corpus import keys
from st_hardneg.corpus.adjacency import build_adjacency_matrix, find_sorted

MAX_TEXT_CHARACTERS = 10_000_000  # a longer text is a whole file or book, not a passage
BLOCK_SIZE = 8192  # texts or vectors that are processed together
TOKENIZER_BATCH_SIZE = 2048
MAX_REREAD_COUNT, MAX_REREAD_ROWS = 24, 2**16  # a transform is tested for randomness with this many reads
TITLE_SEPARATORS = (" ", ". ", ": ")
TRUNCATED = "they differ only past its token limit (max_seq_length)"
OUT_OF_VOCABULARY = "they differ only in characters that its vocabulary lacks"


class Tokenizer[Rows](Protocol):
    """What a `TextTable` needs from a `ModelTokenizer`, which documents these members."""

    @property
    def signature(self) -> str: ...

    @property
    def supports_token_cache(self) -> bool: ...

    def tokenize(self, texts: Sequence[str]) -> Rows | None: ...

    def create_cache(self, slot_count: int) -> Any: ...


def split_into_batches(values: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [values[start : start + batch_size] for start in range(0, len(values), batch_size)]


@dataclass
class TextColumn:
    """The column `name` of a dataset, or a sequence of texts, with optional `titles`."""

    name: str
    data: Sequence[Any] | Dataset
    titles: "TextColumn | None" = None

    def __post_init__(self) -> None:
        # A custom transform may build this column from others, so those must stay.
        if isinstance(self.data, Dataset) and not self.has_transform:
            self.data = self.data.select_columns([self.name]).with_format(None)

    @property
    def has_transform(self) -> bool:
        return isinstance(self.data, Dataset) and self.data.format["type"] == "custom"

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: np.ndarray) -> list[Any]:
        if not isinstance(self.data, Dataset):
            return [self.data[row] for row in rows.tolist()]
        first, last = int(rows.min()), int(rows.max())
        if last - first < 4 * len(rows):  # Arrow reads a slice much faster than single rows
            values = self.data[first : last + 1][self.name]
            return [values[row] for row in (rows - first).tolist()]
        return self.data[rows.tolist()][self.name]

    def iter_blocks(self) -> Iterator[list[Any]]:
        for start in range(0, len(self), BLOCK_SIZE):
            yield self.take(np.arange(start, min(start + BLOCK_SIZE, len(self))))


def check_texts(values: Sequence[Any], column: str, first_row: int = 0) -> None:
    """Raise if one of `values`, the rows of `column` from `first_row` on, is not a string or is too long."""
    for row, value in enumerate(values, first_row):
        if value is not None and not isinstance(value, str):
            raise TypeError(
                f"Row {row} of {column!r} holds a {type(value).__name__}, but only text can be mined or keyed. "
                "Convert the column to strings, or use the loss alone for images, audio and other inputs."
            )
        if value and len(value) > MAX_TEXT_CHARACTERS:
            length = f"{len(value):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}"
            raise ValueError(f"Row {row} of {column!r} has {length}. Split it into passages.")


def create_transform_error(column: str, detail: str) -> ValueError:
    return ValueError(
        f"The dataset's transform gives another {column!r} each time: {detail}. The texts that it did not draw "
        "would become negatives of their own query. Remove the transform, and give each positive a row of its own."
    )


def _require_constant(column: TextColumn, exact_keys: np.ndarray) -> None:
    """Raise if reading `column` again gives texts with other keys than `exact_keys`."""
    for _ in range(np.clip(MAX_REREAD_ROWS // max(len(column), 1), 1, MAX_REREAD_COUNT)):
        for index, block in enumerate(column.iter_blocks()):
            start = index * BLOCK_SIZE
            if len(changed := np.flatnonzero(keys.hash_exact_texts(block) != exact_keys[start : start + len(block)])):
                raise create_transform_error(column.name, f"row {start + changed[0]} changed between two reads")


def _split_title(text: str | None, title: Any) -> tuple[list[str], str]:
    """Return `title` with each separator, and `text` without any of those. Both are normalized."""
    text, title = keys.normalize_text(text or ""), keys.normalize_text(str(title or ""))
    prefixes = [title + separator for separator in TITLE_SEPARATORS] if title and text else []
    return prefixes, next((text.removeprefix(prefix) for prefix in prefixes if text.startswith(prefix)), text)


def _build_title_variants(text: str | None, title: Any) -> list[str]:
    """Return `text` without `title`, and prefixed with `title` and each separator."""
    prefixes, body = _split_title(text, title)
    return [body, *(prefix + body for prefix in prefixes)] if prefixes else [""] * (1 + len(TITLE_SEPARATORS))


class TextTable:
    """Assigns one id to all texts of `sources` that have equal keys or tokens, or differ only by a title.

    The empty text has id -1. A *position* is an index into the concatenated sources. `collision_counts` counts, by
    cause, the distinct texts that `tokenizer` merged with another although they differ in more than case and accents.
    """

    def __init__(self, sources: list[TextColumn], tokenizer: Tokenizer[Any] | None) -> None:
        self._sources, self._starts = sources, np.cumsum([0, *map(len, sources)])
        hashes = [np.empty((3, 0), np.int64)]
        for source in sources:
            for block_index, block in enumerate(source.iter_blocks()):
                check_texts(block, source.name, block_index * BLOCK_SIZE)
                prefixes = keys.hash_text_prefixes(text or "" for text in block)
                hashes.append(np.stack([keys.hash_texts(block), keys.hash_exact_texts(block), prefixes]))
        text_keys, exact_keys, prefix_keys = np.hstack(hashes)  # each [positions]
        for source, start in zip(sources, self._starts, strict=False):
            if source.has_transform:
                _require_constant(source, exact_keys[start:])
        self._exact_keys, slots = np.unique(exact_keys, return_inverse=True)
        self._slots = slots.astype(np.int32)  # the token cache slot of each position
        self._token_caches: dict[str, Any] = {}
        self.collision_counts: Counter[str] = Counter()
        non_empty = np.flatnonzero(text_keys != keys.NO_KEY)
        self.all_keys, first_indices = np.unique(text_keys[non_empty], return_index=True)  # distinct and sorted
        positions = non_empty[first_indices]
        if tokenizer is not None:
            self._merge_equal_tokens(positions, prefix_keys[positions], tokenizer)
        # Ids follow the order of first appearance.
        self._positions, self._ids = np.unique(self._merge_title_variants(positions, text_keys), return_inverse=True)
        self.keys = text_keys[self._positions]
        self.source_ids = np.split(self.find_ids(text_keys), self._starts[1:-1])  # the ids of each source's rows

    def _merge_equal_tokens(self, positions: np.ndarray, prefix_keys: np.ndarray, tokenizer: Tokenizer[Any]) -> None:
        """Overwrite each of `positions` with the first position whose text has the same tokens."""
        _, prefix_ids, prefix_counts = np.unique(prefix_keys, return_inverse=True, return_counts=True)
        candidates = np.flatnonzero(prefix_counts[prefix_ids] > 1)
        candidates = candidates[np.argsort(positions[candidates])]
        original, token_keys = positions[candidates], [np.empty(0, np.int64)]
        for batch in split_into_batches(original, TOKENIZER_BATCH_SIZE):
            if (rows := self._tokenize_positions(batch, tokenizer)) is None:
                return
            token_keys.append(keys.hash_bytes(row.tobytes() for row in rows))
        _, first_indices, groups = np.unique(np.concatenate(token_keys), return_index=True, return_inverse=True)
        positions[candidates] = merged = original[first_indices[groups]]
        for pairs in split_into_batches(np.stack([original, merged], 1)[original != merged], 512):
            self._count_collisions(self._read_texts(pairs[:, 0]), self._read_texts(pairs[:, 1]), tokenizer)

    def _count_collisions(self, texts: list[str], duplicates: list[str], tokenizer: Tokenizer[Any]) -> None:
        pairs = zip(texts, duplicates, strict=True)
        if texts := [text for text, duplicate in pairs if keys.casefold_text(text) != keys.casefold_text(duplicate)]:
            # A text is truncated if appending a word does not change its tokens.
            rows, extended = tokenizer.tokenize(texts), tokenizer.tokenize([f"{text} a" for text in texts])
            assert rows is not None and extended is not None
            is_truncated = map(np.array_equal, rows, extended)
            self.collision_counts.update(TRUNCATED if flag else OUT_OF_VOCABULARY for flag in is_truncated)

    def _merge_title_variants(self, positions: np.ndarray, text_keys: np.ndarray) -> np.ndarray:
        """Map each of `positions` to the first position whose text differs from it by at most a title."""
        edges = []  # [2, matches] indices into `all_keys`: a titled text, and a variant of it
        for source, start in zip(self._sources, self._starts, strict=False):
            blocks = zip(source.iter_blocks(), source.titles.iter_blocks(), strict=True) if source.titles else ()
            for block_index, (texts, titles) in enumerate(blocks):
                variants = (variant for row in map(_build_title_variants, texts, titles) for variant in row)
                matches = find_sorted(self.all_keys, keys.hash_texts(variants)).reshape(len(texts), -1)
                rows = start + block_index * BLOCK_SIZE + np.nonzero(matches >= 0)[0]
                edges.append(np.stack([find_sorted(self.all_keys, text_keys[rows]), matches[matches >= 0]]))
        if not edges:
            return positions
        node_positions, nodes = np.unique(positions, return_inverse=True)
        tails, heads = nodes[np.hstack(edges)]
        graph = build_adjacency_matrix(tails, heads, (len(node_positions), len(node_positions)))
        components = connected_components(graph, directed=False)[1]
        return node_positions[np.unique(components, return_index=True)[1]][components][nodes]

    def _get_token_cache(self, tokenizer: Tokenizer[Any]) -> Any:
        if (signature := tokenizer.signature) not in self._token_caches:
            self._token_caches[signature] = tokenizer.create_cache(len(self._exact_keys))
        return self._token_caches[signature]

    def _tokenize_positions(self, positions: np.ndarray, tokenizer: Tokenizer[Any]) -> Any:
        if not tokenizer.supports_token_cache:
            return tokenizer.tokenize(self._read_texts(positions))
        cache = self._get_token_cache(tokenizer)
        return cache.get_rows(self._slots[positions], lambda indices: self._read_texts(positions[indices]))

    def get_tokens[Rows](self, ids: np.ndarray, tokenizer: Tokenizer[Rows]) -> Rows:
        """Return the token ids of the texts `ids`. A `tokenizer` that supports the cache sees each text only once."""
        return self._tokenize_positions(self._positions[ids], tokenizer)

    def get_text_tokens[Rows](self, texts: list[str], tokenizer: Tokenizer[Rows]) -> Rows:
        """Return the token ids of `texts`: from the cache if the table contains all of them verbatim."""
        slots = find_sorted(self._exact_keys, keys.hash_exact_texts(texts))
        return self._get_token_cache(tokenizer).get_rows(slots, lambda indices: [texts[i] for i in indices.tolist()])

    def pretokenize(self, ids: np.ndarray, tokenizer: Tokenizer[Any]) -> None:
        """Cache the token ids of the texts `ids` now, so that loader workers that start later share them."""
        if tokenizer.supports_token_cache:
            self._get_token_cache(tokenizer).fill(self._slots[self._positions[ids]], lambda indices: self[ids[indices]])

    def move_to_front(self, ids: np.ndarray) -> None:
        """Renumber the texts so that `ids` become 0, 1, 2, …"""
        order = np.concatenate([ids, np.setdiff1d(np.arange(len(self)), ids, assume_unique=True)])
        new_ids = np.append(np.argsort(order), -1)  # the last element maps -1 to itself
        self._positions, self.keys, self._ids = self._positions[order], self.keys[order], new_ids[self._ids]
        self.source_ids = [new_ids[ids] for ids in self.source_ids]

    def find_ids(self, text_keys: np.ndarray) -> np.ndarray:
        """Return the id of each of `text_keys`, or -1."""
        indices = find_sorted(self.all_keys, text_keys)
        return np.where(indices >= 0, self._ids[indices], -1) if len(self) else indices

    def build_key_matrix(self) -> csr_array:
        """Return the adjacency matrix from ids to indices into `all_keys`."""
        return build_adjacency_matrix(self._ids, np.arange(len(self._ids)), (len(self), len(self._ids)))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, ids: np.ndarray) -> list[str]:
        texts = np.full(len(ids), "", object)
        texts[ids >= 0] = self._read_texts(self._positions[ids[ids >= 0]])
        return texts.tolist()

    def read_untitled(self, ids: np.ndarray) -> list[str]:
        """Return the normalized texts `ids`, each without the title that its source gives it."""
        if not any(source.titles for source in self._sources):
            return list(map(keys.normalize_text, self[ids]))
        titles = self._read_texts(self._positions[ids], [source.titles for source in self._sources])
        return [body for _, body in map(_split_title, self[ids], titles)]

    def _read_texts(self, positions: np.ndarray, columns: Sequence[TextColumn | None] = ()) -> list[str]:
        """Read `positions` from the sources, or from `columns` that are aligned with them."""
        texts = np.empty(len(positions), object)
        source_indices = np.searchsorted(self._starts, positions, side="right") - 1
        for index in np.unique(source_indices):
            if (column := (columns or self._sources)[index]) is not None:
                in_source = source_indices == index
                texts[in_source] = column.take(positions[in_source] - self._starts[index])
        return texts.tolist()
