"""Tests of each retriever type against a brute-force ranking by the model's similarity."""

import sys
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
import Stemmer
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import random_array
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import cos_sim, maxsim, mine_hard_negatives
from support.topics import is_same_topic, make_full_labels, make_synthetic_dataset, mine_negatives
from support.training import make_random_model
from transformers import AutoModel, AutoTokenizer

from st_hardneg import HardNegativeEvaluator, HardNegativeMiner, StoredVectors, audit
from st_hardneg.corpus.ragged import RaggedArray
from st_hardneg.encoding.loading import load_model
from st_hardneg.encoding.model_encoder import ModelEncoder
from st_hardneg.encoding.prompts import InputFormat
from st_hardneg.retrieval.bm25 import BM25Index, import_bm25s
from st_hardneg.retrieval.multi_vector import MultiVectorEmbedder
from st_hardneg.retrieval.sketch import compute_sketch
from st_hardneg.retrieval.sparse import SparseEmbedder

TOP_5_OPTIONS = {"rank_window": (0, 5), "num_negatives": 5, "veto_overlap": False, "show_progress_bar": False}


class LangChainEmbedder:
    """An object with the method names of LangChain's embedders."""

    def __init__(self, model):
        self.model = model

    def embed_query(self, text):
        return self.model.encode(text).tolist()

    def embed_documents(self, texts):
        assert "" not in texts
        return self.model.encode(texts).tolist()


def compute_bm25_scores(queries, documents):
    bm25s = import_bm25s()

    def tokenize(texts):
        options = {"stopwords": None, "stemmer": Stemmer.Stemmer("english"), "return_ids": False}
        return bm25s.tokenize(texts, token_pattern=r"\w+", show_progress=False, **options)

    index = bm25s.BM25()
    index.index(tokenize(documents), show_progress=False)
    return np.stack([index.get_scores(query) for query in tokenize(queries)])


MODEL_TYPES = [
    "function",
    "object",
    "stored",
    "dict",
    "bm25",
    "sparse",
    "sparse cosine",
    "multi",
    "multi mean",
    "by name",
]


@pytest.fixture(params=MODEL_TYPES)
def model_and_scorer(request, load_model, model_paths, pairs, corpus, monkeypatch):
    """Return the `model` argument, and a function that computes its score matrix by brute force."""
    monkeypatch.setattr("st_hardneg.encoding.context.RAGGED_BLOCK_SIZE", 17)
    monkeypatch.setattr("st_hardneg.corpus.vector_store.MEMORY_BYTES", 20_000)  # so that blocks spill
    name, texts = request.param, [*corpus, *pairs["anchor"]]
    if name == "bm25":
        return name, compute_bm25_scores
    model = load_model({"sparse": "sparse", "by": "sparse", "multi": "multi"}.get(name.split()[0], "dense"))
    if similarity := {"sparse cosine": "cosine", "multi mean": "meanmaxsim"}.get(name):
        model.similarity_fn_name = similarity
    model_argument = {
        "function": lambda: lambda batch: (3 * vector for vector in model.encode(batch)),
        "object": lambda: LangChainEmbedder(model),
        "stored": lambda: StoredVectors(corpus, model.encode(corpus), pairs["anchor"], model.encode(texts[-48:])),
        "dict": lambda: dict(zip(texts, model.encode(texts), strict=True)),
        "by name": lambda: model_paths["sparse"],
    }.get(name, lambda: model)()
    return model_argument, lambda q, d: model.similarity(model.encode_query(q), model.encode_document(d)).numpy()


def get_negatives(miner, pairs):
    rows = miner(pairs[:])
    return list(zip(*(rows[name] for name in miner.negative_columns), strict=True))


def test_negatives_and_scores_match_brute_force_ranking(model_and_scorer, pairs, corpus):
    (model, brute_force), searched_corpus = model_and_scorer, corpus[3:]  # three positives lie outside the corpus
    matrix = brute_force(list(pairs["anchor"]), corpus)
    miner = HardNegativeMiner(model, pairs, searched_corpus, output_scores=True, **TOP_5_OPTIONS)
    for row, (negatives, scores) in enumerate(zip(get_negatives(miner, pairs), miner(pairs[:])["scores"], strict=True)):
        best = sorted((matrix[row, column] for column in range(3, len(corpus)) if column != row), reverse=True)[:5]
        assert len(set(negatives) - {corpus[row]}) == 5
        assert [matrix[row, corpus.index(text)] for text in negatives] == pytest.approx(best, rel=1e-3, abs=1e-4)
        assert scores == pytest.approx([matrix[row, row], *best], rel=1e-3, abs=1e-4)

    ranks = (
        (matrix > matrix.diagonal()[:, None] + 1e-4).sum(1),
        (matrix >= matrix.diagonal()[:, None] - 1e-4).sum(1) - 1,
    )
    top1 = HardNegativeEvaluator(pairs, searched_corpus)(model)["top1"]
    assert np.mean(ranks[1] == 0) - 1e-9 <= top1 <= np.mean(ranks[0] == 0) + 1e-9


def test_model_type_works_as_proposer_and_guide(model_and_scorer, pairs, corpus):
    (model, brute_force), ranker = model_and_scorer, make_random_model([*corpus, *pairs["anchor"]])
    pairs = pairs.remove_columns("positive").add_column("positive", [*corpus[1:48], corpus[0]])  # some are outscored
    matrix = brute_force(list(pairs["anchor"]), corpus)
    if model != "bm25":
        expected = get_negatives(HardNegativeMiner(model, pairs, corpus, **TOP_5_OPTIONS), pairs)
        assert (
            get_negatives(HardNegativeMiner(ranker, pairs, corpus, proposers=model, **TOP_5_OPTIONS), pairs) == expected
        )

    miner = HardNegativeMiner(ranker, pairs, corpus, guide=model, proposers=["model", model], **TOP_5_OPTIONS)
    assert miner.report.rejected["guide"] > 0
    for row, negatives in enumerate(get_negatives(miner, pairs)):
        assert all(matrix[row, corpus.index(text)] <= matrix[row, (row + 1) % 48] + 1e-3 for text in negatives if text)


def make_lexical_dataset():
    """Return pairs, a corpus and further queries, in which each topic has a separate vocabulary."""
    rng, topics = np.random.default_rng(0), range(24)
    vocabularies = [[f"word{number}x{n}" for n in range(12)] for number in topics]

    def make_text(name, number):
        return f"{name} {number} " + " ".join(
            [*rng.choice(vocabularies[number], 4), *rng.choice(np.ravel(vocabularies), 3)]
        )

    corpus = [make_text(f"d{n}", number) for number in topics for n in range(20)]
    rows = [
        {"anchor": make_text(f"q{n}", k), "positive": corpus[20 * k + rng.integers(20)]}
        for k in topics
        for n in range(12)
    ]
    return Dataset.from_list(rows), corpus, [make_text("other", number) for number in topics for _ in range(3)]


def test_suspects_and_calibration_work_with_bm25_alone():
    pairs, corpus, other_queries = make_lexical_dataset()
    assert mine_negatives("bm25", pairs, corpus, rank_window=(0, 4))[0] > 0.6
    assert mine_negatives("bm25", pairs, corpus)[0] < 0.2
    assert mine_negatives("bm25", pairs, corpus, calibration=is_same_topic)[0] < 0.1
    assert mine_negatives("bm25", pairs, corpus, calibration=make_full_labels(other_queries, corpus))[0] < 0.1
    assert audit("bm25", pairs, corpus, show_progress_bar=False).findings.level == "many"


@pytest.mark.parametrize("name", ["sparse", "multi"])
def test_suspects_and_calibration_work_with_ragged_embeddings(name, load_model, monkeypatch):
    """The model's output is replaced with synthetic vectors: as term weights, or as two tokens per text."""
    lookup_model, pairs, corpus = make_synthetic_dataset([20] * 12)
    model = load_model(name)

    def encode(texts, **_):
        vectors = lookup_model.encode(texts, convert_to_tensor=True, normalize_embeddings=True)
        return vectors.to_sparse() if name == "sparse" else list(torch.stack([vectors, 0.9 * vectors], 1))

    monkeypatch.setattr(model, "encode", encode)
    assert mine_negatives(model, pairs, corpus, rank_window=(0, 4))[0] > 0.9
    assert mine_negatives(model, pairs, corpus, calibration=is_same_topic)[0] < 0.1
    others = [f"q{n} {number}" for n in (12, 13) for number in range(12)]
    assert mine_negatives(model, pairs, corpus, calibration=make_full_labels(others, corpus))[0] < 0.15


def test_first_pass_depth_reaches_target_recall(load_model, monkeypatch):
    rng, model = np.random.default_rng(0), load_model("multi")
    centroids = rng.normal(size=(100, 1, 16))
    texts = [f"{role}{n}" for role, count in (("d", 3000), ("q", 200)) for n in range(count)]
    tokens = {
        t: torch.tensor(centroids[int(t[1:]) % 100] + 0.6 * rng.normal(size=(rng.integers(2, 6), 16))) for t in texts
    }
    tokens = {text: torch.nn.functional.normalize(vectors.float()) for text, vectors in tokens.items()}
    monkeypatch.setattr(model, "encode", lambda batch, **_: [tokens[text] for text in batch])
    monkeypatch.setattr("st_hardneg.retrieval.first_pass.MAX_EXHAUSTIVE_CPU", 0)
    pairs = Dataset.from_dict({"q": texts[3000:], "d": texts[:200]})
    exact, approximate = (
        HardNegativeMiner(model, pairs, texts[:3000], engine=name, **TOP_5_OPTIONS) for name in ("exact", "auto")
    )
    shared = [
        len({*a} & {*b}) / 5
        for a, b in zip(get_negatives(exact, pairs), get_negatives(approximate, pairs), strict=True)
    ]
    assert exact.report.recall == 1 > approximate.report.recall >= 0.95 <= np.mean(shared)


lengths = st.lists(st.integers(1, 9), min_size=1, max_size=12)


@given(lengths, lengths, st.integers(0, 99))
def test_maxsim_equals_upstream(left, right, seed):
    generator = torch.Generator().manual_seed(seed)
    queries, documents = ([torch.randn(n, 4, generator=generator) for n in role] for role in (left, right))
    model = type("Model", (), {"similarity_fn_name": "maxsim"})
    embedder = MultiVectorEmbedder((ModelEncoder(model, InputFormat()),) * 2)
    arrays = RaggedArray(torch.cat(queries), np.array(left)), RaggedArray(torch.cat(documents), np.array(right))
    expected = maxsim(queries, documents)
    torch.testing.assert_close(embedder.score_all(*arrays), expected)
    pairs = np.indices(expected.shape).reshape(2, -1)
    np.testing.assert_allclose(embedder.score_pairs(*arrays, *pairs), expected.ravel(), atol=1e-5)


@given(st.integers(1, 9), st.sampled_from([1, 5, 300]), st.sampled_from([0, 0.02, 0.5]), st.integers(0, 99))
def test_sparse_scores_equal_the_dense_product_also_for_texts_without_terms(rows, columns, density, seed):
    matrices = [random_array((n, 40), density=density, rng=seed + n, format="csr") for n in (rows, columns)]
    arrays = [RaggedArray(torch.tensor(np.stack([t.indices, t.data], 1)).float(), np.diff(t.indptr)) for t in matrices]
    embedder, expected = SparseEmbedder((None, None)), (matrices[0] @ matrices[1].T).toarray()
    np.testing.assert_allclose(embedder.score_all(*arrays), expected, atol=1e-5)
    pairs = np.indices(expected.shape).reshape(2, -1)
    np.testing.assert_allclose(embedder.score_pairs(*arrays, *pairs), expected.ravel(), atol=1e-5)


def test_sketch_preserves_cosines():
    matrix = random_array((60, 300), density=0.2, rng=0, format="csr")
    errors = cos_sim(compute_sketch(matrix), compute_sketch(matrix)) - cos_sim(
        *[matrix.toarray().astype(np.float32)] * 2
    )
    assert errors.std() < 0.05 > errors.mean().abs()


@pytest.mark.parametrize("name", ["sparse", "multi"])
def test_second_job_reads_block_cache(name, load_model, pairs, corpus, tmp_path, monkeypatch):
    model = load_model(name)
    first = HardNegativeMiner(model, pairs, corpus, cache_dir=tmp_path, **TOP_5_OPTIONS)(pairs[:])
    monkeypatch.setattr(ModelEncoder, "encode", None)
    assert HardNegativeMiner(model, pairs, corpus, cache_dir=tmp_path, **TOP_5_OPTIONS)(pairs[:]) == first


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda texts: np.ones(len(texts)), r"shape \(32,\) for 32 texts"),
        (lambda texts: np.ones((3, 4)), r"shape \(3, 4\)"),
        (lambda texts: [[1.0] * len(text) for text in texts], "all of one length"),
        (lambda texts: {"data": []}, "not a numeric matrix"),
        (lambda texts: np.full((len(texts), 2), np.nan), "NaN or infinity for 'how do I"),
        (np.ones((4, 4)), "StoredVectors"),
        (None, "cannot rank"),
        ({"a text": [1.0, 0.0]}, "no stored vector for 'how do I"),
        ({"model": "bm25", "query_prompt_name": "query"}, "Leave it out"),
    ],
)
def test_invalid_embedder_raises_descriptive_error(model, message, pairs):
    with pytest.raises((ValueError, TypeError), match=message):
        HardNegativeMiner(model, pairs)


def test_cross_encoder_and_mismatched_stored_vectors_are_rejected(model_paths, pairs):
    with pytest.raises(TypeError, match="cannot search a corpus"):
        HardNegativeMiner(model_paths["reranker"], pairs)
    with pytest.raises(ValueError, match=r"2 texts, but their vectors have the shape \(3, 4\)"):
        StoredVectors(["a", "b"], np.ones((3, 4)))


def test_load_model_detects_type_of_third_party_checkpoint(model_path, tmp_path):
    """Neither has a sentence-transformers config, so upstream would load both as dense models."""
    backbone = AutoModel.from_pretrained(model_path)
    backbone.linear = torch.nn.Linear(384, 16, bias=False)
    backbone.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(model_path).save_pretrained(tmp_path)
    assert type(load_model(str(tmp_path))) is SentenceTransformer

    backbone.config.architectures = ["HF_ColBERT"]
    backbone.config.save_pretrained(tmp_path)
    colbert = load_model(str(tmp_path), max_seq_length=40)
    assert colbert.encode_document("word " * 100).shape == (40, 16)
    with pytest.raises(TypeError, match="cannot search a corpus"):
        HardNegativeMiner("cross-encoder/ms-marco-MiniLM-L6-v2", Dataset.from_dict({"q": ["a"], "d": ["b"]}))


@pytest.mark.parametrize(
    "options",
    [
        {"max_score": 0.6},
        {"min_score": 0.66},
        {"absolute_margin": 0.08},
        {"include_positives": True},
        {"query_prompt_name": "ask", "corpus_prompt_name": "tell"},
    ],
    ids=str,
)
def test_upstream_miner_options_produce_upstream_negatives(options, model, pairs, corpus):
    model.prompts |= {"ask": "find a flight: ", "tell": "a printed card: "}
    shared = {"num_negatives": 2, **options}
    upstream = mine_hard_negatives(
        pairs, model, corpus=corpus, range_max=70, output_format="n-tuple", verbose=False, **shared
    )
    window = {} if "include_positives" in options else {"rank_window": (0, 70), "sampling": "top"}
    miner = HardNegativeMiner(model, pairs, corpus, show_progress_bar=False, **shared, **window)
    actual = dict(zip(pairs["anchor"], get_negatives(miner, pairs), strict=True))
    unfiltered = get_negatives(HardNegativeMiner(model, pairs, corpus, **TOP_5_OPTIONS), pairs)
    assert len(upstream) > 10 and list(actual.values()) != [row[:2] for row in unfiltered]
    assert [actual[row["anchor"]] for row in upstream] == [(row["negative_1"], row["negative_2"]) for row in upstream]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_prompt_name": "qeury"}, "Did you mean 'query'"),
        ({"min_score": 0.5, "max_score": 0.1}, "no score can pass"),
        ({"relative_margin": 0.05}, "alpha = 1 − relative_margin"),
        ({"include_positives": True, "calibration": is_same_topic}, "Choose one"),
    ],
)
def test_invalid_option_raises_descriptive_error(options, message, shared_model, pairs):
    with pytest.raises(ValueError, match=message):
        HardNegativeMiner(shared_model, pairs, **options)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_bm25_never_starts_jax_and_leaves_it_importable(pairs, tmp_path, monkeypatch, is_loaded):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax/lax.py").write_text("calls = []\ndef top_k(*arguments): calls.append(arguments)")
    (tmp_path / "jax/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    import_bm25s()  # so that its dependencies stay loaded
    with patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.split(".")[0] in ("bm25s", "jax")]:
            del sys.modules[name]
        before = import_module("jax.lax") if is_loaded else None
        BM25Index(pairs["positive"])
        assert sys.modules.get("jax.lax") is before and not import_module("jax.lax").calls
