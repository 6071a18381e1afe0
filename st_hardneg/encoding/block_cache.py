"""The disk cache of encoded blocks: dense vectors in .npy files, and ragged ones in .npz files.

Each file ends in a checksum of its contents, which NumPy ignores.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_digest

from st_hardneg.corpus.keys import compute_digest
from st_hardneg.corpus.ragged import RaggedArray
from st_hardneg.corpus.text_table import TextTable
from st_hardneg.files import durable_write
from st_hardneg.log import logger

CACHE_FORMAT = 2
CHECKSUM_BYTES = 8


def get_block_path(directory: Path | None, encoder: Any, texts: TextTable, ids: np.ndarray, suffix: str) -> Path | None:
    """Return the file in `directory` for the vectors that `encoder` gives the texts `ids`, or None if not cached.

    A damaged file is deleted, so that the file is intact if it exists.
    """
    if directory is None or (key := encoder.get_cache_key(block := texts[ids])) is None:
        return None
    path = directory / f"v{CACHE_FORMAT}-{key}-{compute_digest(block)}{suffix}"
    if path.exists():
        content = memoryview(path.read_bytes())
        if xxh3_64_digest(content[:-CHECKSUM_BYTES]) != content[-CHECKSUM_BYTES:]:
            logger.warning(f"The cache file {path} is truncated or damaged, so its texts are encoded again.")
            path.unlink(missing_ok=True)
    return path


def load_or_encode(path: Path | None, encode: Callable[[], Any]) -> Any:
    """Return the block at `path`, saving `encode()` there if it is missing. For a .npy file, return `path` to map."""
    if path is None:
        return encode()
    if not path.exists():
        block = encode().to("cpu")
        with durable_write(path) as temporary_path:
            if isinstance(block, RaggedArray):
                np.savez(temporary_path, values=block.values.numpy(), lengths=block.lengths)
            else:
                np.save(temporary_path, block.numpy())
            with temporary_path.open("rb+") as file:
                file.write(xxh3_64_digest(file.read()))
    if path.suffix == ".npy":
        return path
    with np.load(path) as arrays:
        return RaggedArray(torch.from_numpy(arrays["values"]), arrays["lengths"])
