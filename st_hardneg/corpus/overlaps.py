"""Detection of chunks that overlap: hashes propose pairs in linear time, and string comparison confirms them.

In two overlapping windows of one text, the start or the end of one occurs in the other. So the first and last
`MIN_OVERLAP_CHARS` of each text are looked up among the others' n-grams. Since they are hashed at `STRIDE` consecutive
offsets, the others need only one n-gram every `STRIDE` bytes.
"""

import re
from bisect import bisect
from enum import IntEnum

import numpy as np

from st_hardneg.corpus.adjacency import IndexPairs, concatenate_ranges
from st_hardneg.corpus.keys import mix_splitmix64, normalize_text
from st_hardneg.corpus.text_table import BLOCK_SIZE, TextTable, split_into_batches

MIN_OVERLAP_CHARS = 48  # a shorter common substring is too often a boilerplate phrase
MAX_TITLE_CHARS = 256
MAX_MATCH_ATTEMPTS = 32  # keeps the time linear on repetitive text
MAX_SHARED_COUNT = 64  # a phrase that more texts share is boilerplate
STRIDE, NGRAM_BYTES = 16, 32  # their sum is at most `MIN_OVERLAP_CHARS`
_MULTIPLIERS = mix_splitmix64(np.arange(NGRAM_BYTES // 8)) | np.uint64(1)
_JOIN_WORDS = {"sep", "s", "title", "text", "passage", "content"}  # as in "[SEP]", "</s>" and "title: … | text: …"


class Overlap(IntEnum):
    """The evidence that two texts are windows of one text."""

    NONE = 0
    TITLED = 1  # the texts overlap apart from what seems to be a title
    EXACT = 2


def _get_title_words(title: str) -> list[str]:
    return [word for word in re.findall(r"\w+", title.casefold()) if word not in _JOIN_WORDS]


def _differ_by_title(short: str, long: str, shared_length: int) -> bool:
    """Return whether the prefix `short` of a common ending is a title, and not a template's value or a small edit."""
    if len(long) - len(short) >= MIN_OVERLAP_CHARS // 2 and long.startswith(short.rstrip()):
        return True  # both have the title, and one text lies within the other
    if len(long) > MAX_TITLE_CHARS:
        return len(short) <= min(MAX_TITLE_CHARS, shared_length // 2)  # only the contained text has a title
    return _get_title_words(short) == _get_title_words(long)  # one title, joined in two ways


def _count_common_suffix(first: str, second: str) -> int:
    return bisect(range(1, len(first) + 1), False, key=lambda count: not second.endswith(first[-count:]))


def _match_end(first: str, second: str, is_forward: bool) -> Overlap:
    """Return how the end of `first` occurs in `second`, judged by what precedes it in both."""
    start, result = -1, Overlap.NONE
    for _ in range(MAX_MATCH_ATTEMPTS):
        if (start := second.find(first[-MIN_OVERLAP_CHARS:], start + 1)) < 0:
            break
        head = second[: start + MIN_OVERLAP_CHARS]
        if first.endswith(head) or head.endswith(first):
            return Overlap.EXACT
        length = _count_common_suffix(first, head)
        short, long = sorted((first[:-length], head[:-length]), key=len)
        # Reversed, a short remainder is the markup before a common title.
        if len(second) - len(head) >= (1 if is_forward else MIN_OVERLAP_CHARS // 2):
            is_title = len(short) <= MAX_TITLE_CHARS or long.startswith(short.rstrip())
        else:
            is_title = is_forward and _differ_by_title(short, long, length)
        result = Overlap.TITLED if is_title else result
    return result


def _classify_overlap(first: str, second: str) -> Overlap:
    """Compare two normalized texts. Reversing them matches their starts, and titles that follow the text."""
    if min(len(first), len(second)) < MIN_OVERLAP_CHARS:
        return Overlap.NONE
    if (forward := max(_match_end(first, second, True), _match_end(second, first, True))) == Overlap.EXACT:
        return forward
    first, second = first[::-1], second[::-1]
    return max(forward, _match_end(first, second, False), _match_end(second, first, False))


def is_overlapping_chunk(first: str, second: str) -> bool:
    """Return whether two texts are overlapping windows of one text, titled or not. A common template is not enough."""
    return _classify_overlap(normalize_text(first), normalize_text(second)) > Overlap.NONE


def _hash_ngrams(texts: list[str], ids: np.ndarray, id_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the n-grams at both ends of `texts` and those at strided offsets, as sorted hashes.

    The last `id_bits` of a hash are its text's id, followed by a bit that is set for an n-gram at the text's end.
    """
    encoded = [text.encode(errors="surrogatepass") for text in texts]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    ngrams = np.ndarray(lengths.sum(), f"V{NGRAM_BYTES}", b"".join(encoded) + bytes(NGRAM_BYTES), strides=(1,))
    is_long = lengths >= MIN_OVERLAP_CHARS
    starts, lengths, ids = (lengths.cumsum() - lengths)[is_long], lengths[is_long], 2 * ids[is_long].astype(np.uint64)

    def pack_hashes(offsets: np.ndarray, owners: np.ndarray) -> np.ndarray:
        words = ngrams[offsets].view(np.uint64).reshape(-1, len(_MULTIPLIERS))
        hashes = mix_splitmix64((words ^ (words >> np.uint64(32))) @ _MULTIPLIERS)
        packed = np.sort(hashes >> np.uint64(id_bits) << np.uint64(id_bits) | owners)
        return packed[np.diff(packed, prepend=np.uint64(0)) > 0]  # several times faster than `np.unique`

    ends = np.stack([starts, starts + lengths - NGRAM_BYTES - STRIDE + 1], 1)[:, :, None] + np.arange(STRIDE)
    # The strided n-grams start at `STRIDE`. One at 0 would match only a common start, which is a title or a template.
    counts = (lengths - NGRAM_BYTES) // STRIDE
    strided = starts.repeat(counts) + STRIDE * concatenate_ranges(np.ones_like(counts), counts)
    end_ids = np.stack([ids, ids + 1], 1).repeat(STRIDE)
    return pack_hashes(ends.ravel(), end_ids), pack_hashes(strided, ids.repeat(counts))


def _join_ngrams(index: np.ndarray, probes: np.ndarray, id_bits: int, is_index_strided: bool) -> np.ndarray:
    """Return `index id << 32 | probe id` for equal n-grams, except for those that are boilerplate in `index`."""
    id_mask = np.uint64(2**id_bits - 1)
    starts = np.searchsorted(index, probes & ~id_mask)
    is_found = (np.take(index, starts, mode="clip") ^ probes) <= id_mask if len(index) else starts < 0
    starts, probes = starts[is_found], probes[is_found]
    counts = np.searchsorted(index, probes | id_mask, side="right") - starts
    # In a strided index, the texts that share a phrase are divided among the `STRIDE` n-grams of a probe's end.
    phrases = np.unique(probes & id_mask, return_inverse=True)[1] if is_index_strided else np.arange(len(probes))
    counts[np.bincount(phrases, counts)[phrases] > MAX_SHARED_COUNT] = 0
    index_ids, probe_ids = index[concatenate_ranges(starts, counts)] & id_mask, (probes & id_mask).repeat(counts)
    return index_ids >> 1 << 32 | probe_ids >> 1


def find_overlaps(texts: TextTable, positives: np.ndarray, documents: np.ndarray) -> IndexPairs:
    """Return the pairs of one of `positives` and another of `documents` that overlap. Both are ids in `texts`."""
    id_bits = len(texts).bit_length() + 1

    def hash_block(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _hash_ngrams(texts.read_untitled(ids), ids, id_bits)

    blocks = map(hash_block, split_into_batches(positives, BLOCK_SIZE))
    positive_ends, positive_ngrams = (np.sort(np.concatenate(arrays)) for arrays in zip(*blocks, strict=True))
    matches = [np.empty((0, 3), np.int64)]  # positive, document, `Overlap`
    for ends, ngrams in map(hash_block, split_into_batches(documents, BLOCK_SIZE)):
        joins = _join_ngrams(positive_ends, ngrams, id_bits, False), _join_ngrams(positive_ngrams, ends, id_bits, True)
        packed = np.union1d(*joins)
        candidates = np.stack(np.divmod(packed.astype(np.int64), 2**32), 1)
        for pairs in split_into_batches(candidates[candidates[:, 0] != candidates[:, 1]], 4 * BLOCK_SIZE):
            ids, indices = np.unique(pairs, return_inverse=True)
            bodies = texts.read_untitled(ids)
            kinds = np.array([_classify_overlap(bodies[i], bodies[j]) for i, j in indices.tolist()])
            matches.append(np.column_stack([pairs, kinds])[kinds > Overlap.NONE])
    rows, columns, kinds = np.concatenate(matches).T
    is_titled = kinds == Overlap.TITLED
    counts = np.maximum(*(np.bincount(ids, is_titled)[ids] for ids in (rows, columns)))
    is_kept = ~is_titled | (counts <= MAX_SHARED_COUNT)
    return rows[is_kept], columns[is_kept]
