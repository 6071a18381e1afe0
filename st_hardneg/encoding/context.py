"""Bulk encoding, with sharding across processes, caching, progress bars and cancellation."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from st_hardneg.corpus.ragged import RAGGED_BLOCK_SIZE, RaggedArray, RaggedStore
from st_hardneg.corpus.text_table import BLOCK_SIZE, TextTable, split_into_batches
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.devices import to_device
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.block_cache import get_block_path, load_or_encode
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.encoding.job import EncodingJob
from st_hardneg.encoding.tokenizer import ModelTokenizer, TokenRows


class VectorEncoder(Protocol):
    """Encodes queries, or documents, as one vector each."""

    @property
    def batch_size(self) -> int: ...

    @property
    def device(self) -> torch.device:
        """The device on which the vectors are searched."""

    @property
    def cached_tokenizer(self) -> ModelTokenizer | None:
        """The tokenizer whose `TokenRows` the encoder accepts instead of texts, if any."""

    def get_cache_key(self, texts: list[str]) -> str | None:
        """Return a key that changes whenever the vectors of the block `texts` would, or None to disable caching."""

    def __call__(self, inputs: Any, /) -> Tensor:
        """Return float32 vectors [texts, dim] for `inputs`: a list of texts, or `TokenRows` of `cached_tokenizer`."""


Encoders = tuple[VectorEncoder, VectorEncoder]  # for queries, for documents


@dataclass(frozen=True)
class ExecutionContext:
    """The processes, cache directory, progress display and cancellation hook of a mining job."""

    processes: ProcessGroup = field(default_factory=ProcessGroup)
    cache: Path | None = None
    progress: bool = False
    check_canceled: Callable[[], None] = lambda: None  # called between blocks; raises to stop the job
    allows_half_precision: bool = False  # whether a float32 model may encode in float16; see `EncodingJob`

    def create_progress_bar(self, total: int, title: str, delay: float = 0) -> tqdm:
        """Return a progress bar that appears on rank 0 after `delay` seconds."""
        is_hidden = not self.progress or self.processes.rank > 0
        return tqdm(total=total, desc=title, disable=is_hidden, leave=False, delay=delay)

    def encode(
        self, encoder: VectorEncoder, texts: TextTable, ids: np.ndarray, title: str, shard: range | None = None
    ) -> VectorStore:
        """Encode this process's `shard` of `ids`. Each block is cached as it completes, so that a job can resume."""
        shard = self.processes.get_shard_range(len(ids)) if shard is None else shard
        store, tokenizer = VectorStore(shard, self.processes), encoder.cached_tokenizer

        def prepare_block(block: np.ndarray) -> tuple[int, Path | None, Any]:
            path = get_block_path(self.cache, encoder, texts, block, ".npy")
            if path is not None and path.exists():
                return len(block), path, None
            return 0, path, texts[block] if tokenizer is None else texts.get_tokens(block, tokenizer)

        blocks = split_into_batches(ids[shard.start : shard.stop], BLOCK_SIZE)
        encode: Callable[[Any], Tensor] = encoder
        if isinstance(encoder, DenseEncoder):
            encode = EncodingJob(encoder, len(shard), self.allows_half_precision)
        with self.create_progress_bar(len(shard), f"Encoding {title}") as bar:
            for cached_count, path, inputs in _prefetch_blocks(prepare_block, blocks):
                store.append(load_or_encode(path, partial(self._encode_block, encoder, encode, inputs, bar)))
                bar.update(cached_count)
        return store

    def _encode_block(self, encoder: VectorEncoder, encode: Callable[[Any], Tensor], inputs: Any, bar: tqdm) -> Tensor:
        """Encode `inputs`. On a CPU, use chunks of similar length, so that `bar` advances without extra padding."""
        lengths = inputs.lengths if isinstance(inputs, TokenRows) else np.array([len(text) for text in inputs])
        is_cpu, chunks = encoder.device.type == "cpu", []
        order = np.argsort(-lengths, kind="stable") if is_cpu else np.arange(len(lengths))
        for rows in split_into_batches(order, 32 * encoder.batch_size if is_cpu else len(order)):
            self.check_canceled()
            chunks.append(encode(inputs.take(rows) if isinstance(inputs, TokenRows) else [inputs[r] for r in rows]))
            bar.update(len(rows))
        return torch.cat(chunks)[to_device(np.argsort(order), chunks[0].device)]

    def encode_all(self, encoder: VectorEncoder, texts: TextTable, ids: np.ndarray, title: str) -> Tensor:
        """Encode `ids` across all processes, and return all the vectors to each process, on the CPU."""
        return self.encode(encoder, texts, ids, title).take(np.arange(len(ids)))

    def encode_ragged(
        self, encoder: Any, encode: Callable[..., Any], texts: TextTable, ids: np.ndarray, is_sharded: bool = False
    ) -> RaggedStore:
        """Store `encode(encoder, texts)` for this process's shard of `ids` if `is_sharded`, or else for all `ids`."""
        shard = self.processes.get_shard_range(len(ids)) if is_sharded else range(len(ids))
        store, processes = RaggedStore(shard.start), ProcessGroup() if is_sharded else self.processes

        def encode_chunk(chunk: np.ndarray) -> list[RaggedArray]:
            path = get_block_path(self.cache, encoder, texts, chunk, ".npz")
            return [load_or_encode(path, lambda: encode(encoder, texts[chunk]).to("cpu"))]

        with self.create_progress_bar(len(shard), "Encoding corpus" if is_sharded else "Encoding pairs") as bar:
            for block in split_into_batches(ids[shard.start : shard.stop], RAGGED_BLOCK_SIZE):
                self.check_canceled()
                chunks = processes.map(encode_chunk, block)
                store.append(chunks[0] if len(chunks) == 1 else RaggedArray.concatenate(chunks))
                bar.update(len(block))
        return store


def _prefetch_blocks[T](prepare: Callable[[np.ndarray], T], blocks: list[np.ndarray]) -> Iterator[T]:
    """Yield `prepare` of each of `blocks`, running one ahead in a thread. Tokenizers and devices release the GIL."""
    if not blocks:
        return
    current = prepare(blocks[0])
    with ThreadPoolExecutor(1) as pool:
        for block in blocks[1:]:
            future = pool.submit(prepare, block)
            yield current
            current = future.result()
    yield current
