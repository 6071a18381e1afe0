"""Retrieval with a `MultiVectorEncoder`. A text's entries are its token vectors, and every score is an exact MaxSim."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from st_hardneg.corpus.ragged import RaggedArray
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.devices import to_device
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.encoding.model_encoder import ModelEncoder
from st_hardneg.retrieval.first_pass import TwoPassRetriever
from st_hardneg.retrieval.ragged import RaggedEmbedder, RaggedRetriever


class MultiVectorEmbedder(RaggedEmbedder):
    """The embedder for a `MultiVectorEncoder`. Its scores equal the model's `similarity`."""

    def encode(self, encoder: ModelEncoder, texts: list[str]) -> RaggedArray:
        rows = [tokens if len(tokens) else tokens.new_zeros(1, tokens.shape[1]) for tokens in encoder.encode(texts)]
        return RaggedArray(torch.cat(rows).float(), np.array([len(tokens) for tokens in rows]))

    def _get_divisors(self, queries: RaggedArray) -> np.ndarray:
        is_mean = self.encoders[0].model.similarity_fn_name == "meanmaxsim"
        return (queries.lengths if is_mean else np.ones(len(queries))).astype(np.float32)

    def score_all(self, queries: RaggedArray, documents: RaggedArray) -> Tensor:
        tokens, segment_ids = queries.values, queries.segment_ids
        tile_size = 1024 if tokens.is_cpu else 2**14  # query tokens, and document tokens, per product
        scores = tokens.new_empty(len(queries), len(documents))
        for columns in _group_by_length(documents.lengths, tile_size):
            padded = documents.take_padded(columns)  # [documents, tokens, dim]
            maxima = [(padded @ chunk.T).amax(1) for chunk in tokens.split(tile_size)]  # [documents, query tokens]
            sums = tokens.new_zeros(len(queries), len(columns)).index_add_(0, segment_ids, torch.cat(maxima, 1).T)
            scores[:, to_device(columns, tokens.device)] = sums
        return scores / to_device(self._get_divisors(queries), tokens.device)[:, None]

    def score_pairs(
        self, queries: RaggedArray, documents: RaggedArray, rows: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        scores, device = np.empty(len(rows), np.float32), queries.values.device
        for pairs in _group_by_length(documents.lengths[columns], 4096 if device.type == "cpu" else 2**19):
            with torch.autocast(device.type, enabled=False):
                maxima = (queries.take_padded(rows[pairs]) @ documents.take_padded(columns[pairs]).mT).amax(2)
            is_token = np.arange(maxima.shape[1]) < queries.lengths[rows[pairs], None]
            scores[pairs] = maxima.cpu().numpy().sum(1, where=is_token)
        return scores / self._get_divisors(queries)[rows]

    def pool_vectors(self, texts: RaggedArray) -> Tensor:
        sums = texts.values.new_zeros(len(texts), texts.values.shape[1]).index_add_(0, texts.segment_ids, texts.values)
        return normalize(sums).cpu()

    def create_retriever(self, labels: RelevanceIndex, context: ExecutionContext, engine: str) -> RaggedRetriever:
        return TwoPassRetriever(self, labels, context, engine)


def _group_by_length(lengths: np.ndarray, token_count: int) -> list[np.ndarray]:
    """Return index groups of texts with similar `lengths`, each with about `token_count` tokens."""
    order = np.argsort(lengths, kind="stable")
    return np.split(order, 1 + np.flatnonzero(np.diff(lengths[order].cumsum() // token_count)))
