import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from st_hardneg.corpus import vector_store
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.distributed import ProcessGroup
from st_hardneg.retrieval import top_k
from st_hardneg.retrieval.bm25 import BM25Index
from st_hardneg.retrieval.exact import ExactIndex
from st_hardneg.retrieval.faiss_index import FaissIndex
from st_hardneg.retrieval.fusion import fuse_rankings
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.index import DenseIndex


def make_vectors(count, seed, dim=32):
    return torch.randn(count, dim, generator=torch.Generator().manual_seed(seed))


DISTRIBUTIONS = {
    "spread": lambda x: x,
    "narrow": lambda x: torch.nn.functional.normalize(1 + 0.02 * x),
    "uneven": lambda x: x * x[:, :1].exp(),
    "ties": lambda x: x.sign()[:, :3],
    "sorted": lambda x: x[x[:, 0].argsort()] * torch.tensor([30.0] + [1] * 31),
}


@pytest.mark.parametrize("uses_float16", [False, True])
@given(st.integers(1, 3000), st.integers(1, 40), st.sampled_from(list(DISTRIBUTIONS)), st.booleans())
def test_exact_search_equals_full_product(uses_float16, size, k, distribution, on_disk):
    documents, queries = (
        DISTRIBUTIONS[distribution](make_vectors(size, size)),
        DISTRIBUTIONS[distribution](make_vectors(17, k)),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vector_store, "MEMORY_BYTES", 0 if on_disk else 2**30)
        vectors = VectorStore(range(size), ProcessGroup())
        for block in documents.split(512):
            vectors.append(block)
        index = ExactIndex(vectors)
        index.uses_float16 = uses_float16
        hits = index.search(queries, k)
    all_scores, hit_count = queries @ documents.T, min(k, size)
    tolerances = {"rtol": 1e-5, "atol": 1e-6 * all_scores.abs().max().item()}
    np.testing.assert_allclose(hits.scores[:, :hit_count], all_scores.topk(hit_count).values, **tolerances)
    np.testing.assert_allclose(
        np.take_along_axis(all_scores.numpy(), hits.ids[:, :hit_count], 1), hits.scores[:, :hit_count], **tolerances
    )
    assert all(len(set(row)) == hit_count for row in hits.ids[:, :hit_count].tolist())
    assert (hits.ids[:, hit_count:] == -1).all()


def test_search_retries_with_smaller_blocks(monkeypatch):
    select_top_k = top_k.select_top_k

    def select_with_memory_limit(scores, k):
        if scores.numel() > 1000:
            raise torch.OutOfMemoryError
        return select_top_k(scores, k)

    monkeypatch.setattr(top_k, "select_top_k", select_with_memory_limit)
    documents, queries = make_vectors(300, 0), make_vectors(20, 1)
    hits = ExactIndex(VectorStore.from_tensor(documents)).search(queries, 3)
    assert hits.ids.tolist() == (queries @ documents.T).topk(3).indices.tolist()


@pytest.mark.parametrize("noise", [0.6, 100.0])
def test_faiss_reaches_target_recall_or_falls_back_to_exact_search(noise):
    topics = make_vectors(60, 0)
    documents, queries = (topics[torch.arange(n) % 60] + noise * make_vectors(n, n) for n in (6000, 600))
    index = DenseIndex(VectorStore.from_tensor(documents), len(queries), "faiss", torch.device("cpu"))
    actual, expected = index.search(queries, 10), (queries @ documents.T).topk(10).indices.numpy()
    recall = np.mean([np.isin(ids, row).mean() for ids, row in zip(expected, actual.ids, strict=True)])
    assert isinstance(index.engine, FaissIndex)
    assert recall >= 0.95
    assert index.engine.recall == pytest.approx(recall, abs=0.02)


def test_auto_engine_depends_on_job_size(monkeypatch):
    monkeypatch.setattr("st_hardneg.retrieval.index.MIN_FAISS_DOCUMENTS", 3000)
    engines = [
        DenseIndex(VectorStore.from_tensor(make_vectors(3000, 0)), n, "auto", torch.device("cpu")).engine
        for n in (100, 10**5)
    ]
    assert [type(engine) for engine in engines] == [ExactIndex, FaissIndex]


def test_bm25_ranks_by_stemmed_terms_and_handles_unknown_terms():
    hits = BM25Index(["a lost card", "cards and cards", "my flight", "?"]).search(["Card", "zebra", "!"], 5)
    assert hits.ids[0].tolist() == [1, 0, 2, 3, -1]
    assert sorted(hits.ids[1].tolist()) == sorted(hits.ids[2].tolist()) == [-1, 0, 1, 2, 3]


@given(st.lists(st.lists(st.integers(0, 9), unique=True, min_size=3, max_size=3), min_size=2, max_size=3))
def test_fusion_sums_reciprocal_ranks(rankings):
    expected = {d: sum(1 / (61 + ids.index(d)) for ids in rankings if d in ids) for ids in rankings for d in ids}
    fused = fuse_rankings([Hits(np.zeros((2, 4)), np.array([[*ids, -1]] * 2)) for ids in rankings], 10)
    assert dict(zip(fused.ids[1, : len(expected)].tolist(), fused.scores[1], strict=False)) == pytest.approx(expected)
    assert (np.diff(fused.scores[1, : len(expected)]) <= 0).all() and (fused.ids[:, len(expected) :] == -1).all()
