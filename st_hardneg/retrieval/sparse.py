"""Retrieval with a `SparseEncoder`. A text's entries are (term, weight), and only query terms are looked up."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

from st_hardneg.corpus.ragged import RaggedArray
from st_hardneg.devices import to_device
from st_hardneg.encoding.model_encoder import ModelEncoder
from st_hardneg.retrieval.ragged import RaggedEmbedder
from st_hardneg.retrieval.sketch import compute_sketch

MAX_TERMS = 2**24  # float32 represents integers exactly up to this
DOCUMENT_BATCH_SIZE = 256  # their postings stay in the CPU cache


def score_sparse_pairs(queries: csr_array, documents: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the pairwise inner products of `queries[rows]` and `documents[columns]`."""
    batches = np.array_split(np.arange(len(rows)), len(rows) // 2048 + 1)
    return np.concatenate([queries[rows[batch]].multiply(documents[columns[batch]]).sum(1) for batch in batches])


def _to_csr(texts: RaggedArray) -> csr_array:
    terms, weights = texts.values.cpu().numpy().T
    return csr_array((weights, terms.astype(np.int32), np.append(texts.starts, len(terms))), (len(texts), MAX_TERMS))


class SparseEmbedder(RaggedEmbedder):
    """The embedder for a `SparseEncoder`. Its scores equal the model's `similarity`."""

    def encode(self, encoder: ModelEncoder, texts: list[str]) -> RaggedArray:
        vectors = encoder.encode(texts, convert_to_sparse_tensor=True, save_to_cpu=True).coalesce()
        (rows, terms), weights = vectors.indices(), vectors.values().float()
        if encoder.model.similarity_fn_name == "cosine":
            weights = weights / torch.zeros(len(texts)).index_add_(0, rows, weights**2).sqrt()[rows]
        return RaggedArray(torch.stack([terms.float(), weights], 1), np.bincount(rows.numpy(), minlength=len(texts)))

    def score_all(self, queries: RaggedArray, documents: RaggedArray) -> Tensor:
        device, query_terms, terms = queries.values.device, queries.values[:, 0].long(), documents.values[:, 0].long()
        weights, starts = queries.values[:, 1].contiguous(), to_device(queries.starts, device)

        # Renumber the terms that occur in both queries and documents from 1. All others map to row 0, which is zero.
        size = 1 + int(torch.cat([query_terms, terms, starts.new_zeros(1)]).max())
        is_shared = (query_terms.bincount(minlength=size) > 0) & (terms.bincount(minlength=size) > 0)
        term_ids = is_shared.cumsum(0) * is_shared
        query_terms, terms, rows = term_ids[query_terms], term_ids[terms], documents.segment_ids

        chunks, postings = [], weights.new_empty(1 + int(is_shared.sum()), DOCUMENT_BATCH_SIZE)
        bounds = np.append(documents.starts[::DOCUMENT_BATCH_SIZE], len(terms))
        for entries in map(slice, bounds, bounds[1:]):
            postings.zero_()[terms[entries], rows[entries] % DOCUMENT_BATCH_SIZE] = documents.values[entries, 1]
            postings[0] = 0
            chunks.append(embedding_bag(query_terms, postings, starts, mode="sum", per_sample_weights=weights))
        return torch.cat(chunks, 1)[:, : len(documents)]

    def score_pairs(
        self, queries: RaggedArray, documents: RaggedArray, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        return score_sparse_pairs(_to_csr(queries), _to_csr(documents), rows, columns)

    def pool_vectors(self, texts: RaggedArray) -> Tensor:
        return compute_sketch(_to_csr(texts))
