"""The query and document vectors of one model."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from st_hardneg.corpus.keys import sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.context import Encoders, ExecutionContext
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.encoding.drift import DriftRegressor
from st_hardneg.files import atomic_write

_OUTSIDE_FILE = "strays.npy"  # the name in stored checkpoints


def _get_shard_directory(directory: Path, processes: ProcessGroup) -> Path:
    return directory / f"rank-{processes.rank}-of-{processes.size}"


@dataclass(frozen=True)
class Embeddings:
    """Vectors whose inner product is the model's similarity."""

    labels: RelevanceIndex
    queries: Tensor  # [queries, dim], replicated on every process
    documents: VectorStore  # this process's shard of the corpus
    outside_positives: Tensor  # [len(labels.outside_positives), dim]
    device: torch.device  # the model's device, on which they are searched

    @classmethod
    def encode(cls, labels: RelevanceIndex, encoders: Encoders, context: ExecutionContext) -> "Embeddings":
        query_encoder, document_encoder = encoders
        queries = context.encode_all(query_encoder, labels.texts, labels.anchors, "queries")
        documents = context.encode(document_encoder, labels.texts, np.arange(labels.num_documents), "corpus")
        if any(block.shape[1] != queries.shape[1] for _, block in documents.iter_blocks()):
            raise ValueError(f"The documents' vectors must have {queries.shape[1]} dimensions, as the queries' do.")
        outside = queries[:0]
        if len(labels.outside_positives):
            outside = context.encode_all(document_encoder, labels.texts, labels.outside_positives, "positives")
        return cls(labels, queries, documents, outside, query_encoder.device)

    def reencode(
        self, encoders: tuple[DenseEncoder, DenseEncoder], fraction: float, seed: int, context: ExecutionContext
    ) -> "Embeddings":
        """Re-encode a `fraction` of the texts, sampled with `seed`, and predict the drift of the others from them."""
        labels, (query_encoder, document_encoder) = self.labels, encoders
        queries = sample_indices(labels.num_queries, max(1, round(fraction * labels.num_queries)), seed)
        documents = sample_indices(labels.num_documents, max(1, round(fraction * labels.num_documents)), seed)
        new_queries = context.encode_all(query_encoder, labels.texts, labels.anchors[queries], "queries")
        local_range = range(*np.searchsorted(documents, [self.documents.shard.start, self.documents.shard.stop]))
        new_documents = context.encode(document_encoder, labels.texts, documents, "corpus", local_range)

        examples = sample_indices(len(documents), DriftRegressor.MAX_EXAMPLES)
        query_examples = self.queries[queries], new_queries
        document_examples = self.documents.take(documents[examples]), new_documents.take(examples)
        is_normalized = query_encoder.model.similarity_fn_name == "cosine"
        drift = DriftRegressor([query_examples, document_examples], is_normalized)

        moved_queries = drift(self.queries, role=0)
        moved_queries[queries] = new_queries
        moved_documents = self.documents.map(lambda block: drift(block, role=1), overrides=(documents, new_documents))
        return Embeddings(labels, moved_queries, moved_documents, drift(self.outside_positives, role=1), self.device)

    def get_document_vectors(self, ids: np.ndarray) -> Tensor:
        """Return the vectors of `ids`, which are documents or outside positives."""
        in_corpus = ids < self.labels.num_documents
        vectors = self.queries.new_empty(len(ids), self.queries.shape[1])
        outside_rows = np.searchsorted(self.labels.outside_positives, ids[~in_corpus])
        vectors[torch.from_numpy(~in_corpus)] = self.outside_positives[outside_rows]
        if in_corpus.any():
            vectors[torch.from_numpy(in_corpus)] = self.documents.take(ids[in_corpus])
        return vectors

    def save(self, directory: Path) -> None:
        """Write this process's vectors under `directory`, for a partial refresh after resuming."""
        shard = _get_shard_directory(directory, self.documents.processes)
        shutil.rmtree(shard, ignore_errors=True)  # left by an earlier run at the same step
        with atomic_write(shard) as temporary_path:
            temporary_path.mkdir()
            np.save(temporary_path / "queries.npy", self.queries.numpy())
            np.save(temporary_path / _OUTSIDE_FILE, self.outside_positives.numpy())
            for start, block in self.documents.iter_blocks():
                np.save(temporary_path / f"corpus-{start:012}.npy", block.cpu().numpy())

    @classmethod
    def load(
        cls, directory: Path, labels: RelevanceIndex, device: torch.device, processes: ProcessGroup
    ) -> "Embeddings | None":
        """Load the vectors in `directory`. Return None if they were saved by a different number of `processes`."""
        shard = _get_shard_directory(directory, processes)
        if not all(processes.gather(shard.exists())):
            return None
        documents = VectorStore(processes.get_shard_range(labels.num_documents), processes)
        for path in sorted(shard.glob("corpus-*.npy")):
            documents.append(torch.from_numpy(np.load(path)))
        queries, outside = (torch.from_numpy(np.load(shard / name)) for name in ("queries.npy", _OUTSIDE_FILE))
        return cls(labels, queries, documents, outside, device)
