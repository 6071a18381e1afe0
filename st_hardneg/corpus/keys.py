"""64-bit hash keys: a text has the same key in every process and dataset."""

import unicodedata
from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

NO_KEY = 0  # the key of a blank or non-text input, which matches no other input
_NON_ALPHANUMERIC = bytes(code for code in range(128) if not chr(code).isalnum())


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, stripped, with each run of whitespace replaced by one space."""
    text = unicodedata.normalize("NFKC", text)
    is_single_spaced = text.isprintable() and "  " not in text  # U+0020 is the only printable whitespace
    return text.strip() if is_single_spaced else " ".join(text.split())


def casefold_text(text: str) -> str:
    """Return `text` without case, accents, whitespace and control characters, which an uncased tokenizer ignores."""
    characters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(character for character in characters if unicodedata.category(character)[0] not in "MZC")


def hash_bytes(values: Iterable[bytes]) -> np.ndarray:
    """Return an int64 key for each of `values`, or `NO_KEY` for an empty one."""
    return np.fromiter((xxh3_64_intdigest(value) if value else NO_KEY for value in values), np.uint64).view(np.int64)


def hash_texts(texts: Iterable[str | None]) -> np.ndarray:
    """Return the keys of `texts` after `normalize_text`."""
    return hash_bytes(normalize_text(text or "").encode(errors="surrogatepass") for text in texts)


def hash_exact_texts(texts: Iterable[str | None]) -> np.ndarray:
    """Return the keys of the unnormalized `texts`, since a tokenizer may distinguish what `hash_texts` merges."""
    return hash_bytes((text or "").encode(errors="surrogatepass") for text in texts)


def hash_text_prefixes(texts: Iterable[str]) -> np.ndarray:
    """Return keys of the first 24 ASCII alphanumerics of `texts`. Texts with equal tokens collide; few others do."""
    prefixes = (unicodedata.normalize("NFKD", text.lstrip()[:96]).encode("ascii", "ignore").lower() for text in texts)
    return hash_bytes(prefix.translate(None, _NON_ALPHANUMERIC)[:24] for prefix in prefixes)


def mix_splitmix64(values: np.ndarray) -> np.ndarray:
    """Hash the integers `values` to uniformly distributed uint64 with SplitMix64's stateless finalizer."""
    x = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def sample_indices(size: int, count: int, seed: int = 0) -> np.ndarray:
    """Return up to `count` distinct, sorted indices below `size`. Equal `seed`s agree across processes."""
    return np.sort(np.random.default_rng(seed).choice(size, min(size, count), replace=False))


def compute_digest(*values: object) -> str:
    """Return a hexadecimal digest of `values`: the bytes of each array, and the `repr` of any other value."""
    items = [xxh3_64_hexdigest(value.tobytes()) if isinstance(value, np.ndarray) else value for value in values]
    return xxh3_64_hexdigest(repr(items).encode())
