import numpy as np
import pytest
import torch
from datasets import Dataset
from support.training import make_random_model

from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.mining.staleness import STORED_NEIGHBOR_COUNT, compute_overlap, estimate_overlap
from st_hardneg.retrieval.dense import DenseEmbedder, DenseRetriever
from st_hardneg.retrieval.embeddings import Embeddings

QUERIES, DOCUMENTS = ([f"{role}{n}" for n in range(400)] for role in "qd")
QUERY_IDS = np.arange(400)


@pytest.fixture
def encoded_pairs():
    model = make_random_model(QUERIES + DOCUMENTS, width=16)
    labels, encoders = (
        RelevanceIndex(Dataset.from_dict({"q": QUERIES, "d": DOCUMENTS}), Columns("q", "d")),
        DenseEncoder.create_pair(model, 512),
    )
    return model[0], labels, encoders, Embeddings.encode(labels, encoders, ExecutionContext())


def test_overlap_ignores_an_isometry_and_detects_drift(encoded_pairs):
    module, labels, encoders, embeddings = encoded_pairs
    neighbors, generator = (
        DenseRetriever(embeddings, None, "exact").search(QUERY_IDS, STORED_NEIGHBOR_COUNT).ids,
        torch.Generator().manual_seed(0),
    )
    module.table.data @= torch.linalg.qr(torch.randn(16, 16, generator=generator))[0]
    assert estimate_overlap(labels, neighbors, DenseEmbedder(encoders), ExecutionContext()) == 1
    module.table.data += 0.3 * torch.randn(800, 16, generator=generator)
    expected = compute_overlap(
        neighbors[:, :10],
        DenseEmbedder(encoders).create_retriever(labels, ExecutionContext(), "exact").search(QUERY_IDS, 10).ids,
    )
    assert expected < 0.8
    assert estimate_overlap(labels, neighbors, DenseEmbedder(encoders), ExecutionContext()) == pytest.approx(
        expected, abs=0.1
    )


def test_partial_refresh_encodes_its_fraction_and_corrects_the_rest(encoded_pairs):
    module, labels, encoders, embeddings = encoded_pairs
    module.table.data += module.table.data @ (0.2 * torch.randn(16, 16, generator=torch.Generator().manual_seed(0)))
    fresh = DenseEmbedder(encoders).create_retriever(labels, ExecutionContext(), "exact").search(QUERY_IDS, 20).ids
    module.encoded = 0
    updated = embeddings.reencode(encoders, 0.25, 1, ExecutionContext())
    assert module.encoded == 200
    assert (
        compute_overlap(DenseRetriever(embeddings, None, "exact").search(QUERY_IDS, 20).ids, fresh)
        < 0.7
        < 0.88
        < compute_overlap(DenseRetriever(updated, None, "exact").search(QUERY_IDS, 20).ids, fresh)
    )
