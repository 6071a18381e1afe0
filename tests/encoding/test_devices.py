"""The optimizations for accelerators. Each test runs on the CPU, and also on CUDA if it is available."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator
from sentence_transformers.util import batch_to_device
from support.backbones import DEVICES, generate_columns, make_random_backbone
from support.training import (
    collect_features,
    get_logged_values,
    make_trainer,
    preprocess_columns,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from st_hardneg import ANCERefreshCallback, HardNegativeDataCollator, HardNegativeEvaluator, HardNegativeMiner
from st_hardneg import CachedDenoisedMultipleNegativesRankingLoss as Cached
from st_hardneg import DenoisedMultipleNegativesRankingLoss as Denoised
from st_hardneg.corpus.text_table import TextColumn, TextTable
from st_hardneg.encoding import token_cache
from st_hardneg.encoding.backends import selection
from st_hardneg.encoding.tokenizer import ModelTokenizer


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.mark.parametrize("unpad_inputs", [None, False])
@pytest.mark.parametrize("use", ["loss", "miner"])
def test_cudnn_attention_is_excluded_only_during_our_calls(model, pairs, use, unpad_inputs, monkeypatch):
    def record_cudnn_states(*kernels):
        states.clear()
        with sdpa_kernel([SDPBackend.MATH, *kernels]):
            if use == "loss":
                Denoised(model)(preprocess_columns(model, pairs["anchor"][:2], pairs["positive"][:2]), None)
            else:
                HardNegativeMiner(model, pairs.select(range(8)), rank_window=(0, 4))
            assert torch.backends.cuda.cudnn_sdp_enabled()
        return states

    def record_attention(*args, **kwargs):
        states.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    states, attend, model[0].unpad_inputs = set(), torch.nn.functional.scaled_dot_product_attention, unpad_inputs
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_attention)
    assert record_cudnn_states(SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION) == {False}
    assert record_cudnn_states(SDPBackend.CUDNN_ATTENTION) == {True}  # it is the user's only fused kernel


class SynchronizationCounter(TorchFunctionMode):
    """Counts the calls that would synchronize the CPU with an accelerator."""

    NAMES = frozenset(
        ["cpu", "item", "tolist", "nonzero", "bincount", "unique", "__bool__", "__int__", "__float__", "__array__"]
    )

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.update({function.__name__} & self.NAMES)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("loss_type", [Denoised, Cached])
@pytest.mark.parametrize("with_collator", [True, False])
def test_loss_synchronizes_never_with_collator_and_once_without(model, pairs, device, loss_type, with_collator):
    model, rows = model.to(device).train(), pairs.add_column("negative", list(pairs["positive"])[::-1])
    collator = (
        HardNegativeDataCollator(model, rows) if with_collator else SentenceTransformerDataCollator(model.preprocess)
    )
    features = collect_features(batch_to_device(collator(rows.to_list()), model.device))
    loss = loss_type(model, directions=("query_to_doc", "doc_to_query"))
    loss(features, None)  # the first call selects the backend
    for _ in range(3):
        with SynchronizationCounter() as counter:
            loss(features, None).backward()
        assert counter.calls == ({} if with_collator else {"cpu": 1})


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 0.9, "directions": ("query_to_doc", "doc_to_doc", "query_to_query")}]
)
def test_training_step_reads_no_device_value(model, pairs, monkeypatch, options):
    """Meta tensors have no values, and cannot be mixed with CPU tensors."""
    rows = pairs.add_column("negative", list(pairs["positive"])[::-1])
    backend, batch = selection.select_backend(model), HardNegativeDataCollator(model, rows)(rows.to_list())
    monkeypatch.setattr("st_hardneg.losses.denoised.select_backend", lambda _: backend)
    Denoised(model)(collect_features(batch), None)  # checks the longest text, which reads its embedding
    loss = Denoised(model.train().to("meta"), **options)
    loss(collect_features(batch_to_device(batch, "meta")), None).backward()
    assert "unpadded" in backend.describe() and model[0].auto_model.embeddings.LayerNorm.weight.grad.is_meta


@given(
    st.lists(st.text(max_size=200).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from([None, "ask: "]),
    st.booleans(),
)
def test_token_cache_matches_model_preprocessing(shared_model, texts, prompt, on_disk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_cache, "MEMORY_BYTES", 0 if on_disk else 2**20)
        tokenizer, table = ModelTokenizer(shared_model, prompt), TextTable([TextColumn("text", texts)], None)
        table.get_text_tokens(texts[:1], tokenizer)
        for requested in (texts, [*texts, "one that it lacks"]):
            actual, expected = (
                tokenizer.build_features(table.get_text_tokens(requested, tokenizer)),
                tokenizer(requested),
            )
            assert {name: np.asarray(value).tolist() for name, value in actual.items()} == {
                name: np.asarray(value).tolist() for name, value in expected.items()
            }


def test_token_cache_survives_pickling(shared_model, corpus, monkeypatch):
    monkeypatch.setattr(token_cache, "MEMORY_BYTES", 0)
    tokenizer, table = ModelTokenizer(shared_model), TextTable([TextColumn("text", corpus)], None)
    ids = table.get_text_tokens(corpus, tokenizer).ids
    assert np.array_equal(pickle.loads(pickle.dumps(table)).get_text_tokens(corpus, tokenizer).ids, ids)


def test_each_text_is_tokenized_once_per_run(model, pairs, corpus, tmp_path, monkeypatch):
    callback, evaluator = ANCERefreshCallback(corpus, every=1), HardNegativeEvaluator(pairs, corpus)
    trainer = make_trainer(model, pairs, tmp_path, callbacks=[callback], num_train_epochs=2)
    recorded = Counter()
    for name in ("__call__", "_tokenize_with_backend"):
        method = getattr(ModelTokenizer, name)
        monkeypatch.setattr(
            ModelTokenizer, name, lambda self, texts, method=method: recorded.update(texts) or method(self, texts)
        )
    monkeypatch.setattr(
        "st_hardneg.integration.tokenization.BatchTokenizer._call_collator", lambda *_: pytest.fail("Cache miss.")
    )
    trainer.train()
    assert {recorded[text] for text in [*corpus, *pairs["anchor"]]} == {1}
    assert evaluator(model) == evaluator(model)
    assert {recorded[text] for text in [*corpus, *pairs["anchor"]]} == {2}


def test_worker_sends_the_same_batch_in_one_storage(shared_model, pairs, monkeypatch):
    collator = HardNegativeDataCollator(shared_model, pairs)
    expected = {name: value for name, value in collator(pairs.to_list()).items() if torch.is_tensor(value)}
    monkeypatch.setattr("st_hardneg.integration.collator.get_worker_info", lambda: "worker")
    actual = collator(pairs.to_list())
    torch.testing.assert_close({name: actual[name] for name in expected}, expected)
    assert len({actual[name].untyped_storage().data_ptr() for name in expected}) == 1 < len(expected)


def test_custom_collator_receives_every_text(model, pairs, tmp_path):
    class RecordingCollator(SentenceTransformerDataCollator):
        def __call__(self, features):
            recorded.extend(features)
            return super().__call__(features)

    recorded = []
    make_trainer(
        model,
        pairs,
        tmp_path,
        callbacks=[ANCERefreshCallback()],
        collator=RecordingCollator(model.preprocess),
        max_steps=1,
    ).train()
    assert len(recorded[-1]) == 6 and all(isinstance(text, str) for text in recorded[-1].values())


@pytest.mark.parametrize("mode", ["fp16", "bf16", "checkpointing", "cached", "asynchronous", "resume"])
def test_training_updates_model_on_device(tmp_path, device, mode):
    if mode == "fp16" and device == "cpu":
        pytest.skip("the trainer has no fp16 on a CPU")

    model = make_random_backbone("BERT", tmp_path / "model", initializer_range=0.05)
    _, corpus, _ = generate_columns(row_count=40)
    pairs = Dataset.from_dict({"anchor": [text[:9] for text in corpus[:24]], "positive": corpus[:24]})

    def train_model(model, checkpoint=None):
        callback = ANCERefreshCallback(corpus, every=1, asynchronous=mode == "asynchronous", reencode=0.5)
        loss = Cached(model, mini_batch_size=8) if mode == "cached" else Denoised(model)
        options = {mode: True} if mode.endswith("16") else {}
        options |= {"bf16": True, "activation_checkpointing": True} if mode == "checkpointing" else {}
        options |= {"per_device_train_batch_size": 8, "learning_rate": 5e-3}
        options |= {"save_strategy": "steps", "save_steps": 2} if mode == "resume" and not checkpoint else {}
        trainer = make_trainer(model, pairs, tmp_path, loss, [callback], use_cpu=device == "cpu", **options)
        assert 0 < trainer.train(checkpoint).training_loss < 10 and get_logged_values(trainer, "refresh")
        return model.encode(corpus)

    before, after = model.encode(corpus), train_model(copy.deepcopy(model).to(device))
    assert np.isfinite(after).all() and not np.allclose(before, after, atol=1e-3)
    if mode == "resume":
        np.testing.assert_allclose(train_model(model.to(device), str(tmp_path / "checkpoint-2")), after, atol=1e-3)


def test_mining_on_device_matches_cpu(model, pairs, corpus, device):
    documents = [*corpus, *(f"{text} on day {day}" for text in corpus[48:] for day in range(12))]
    options = {"rank_window": (0, 4), "sampling": "top", "output_scores": True}
    expected = HardNegativeMiner(model, pairs, documents, **options)(pairs[:])
    actual = HardNegativeMiner(model.to(device), pairs, documents, **options)(pairs[:])
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-4)


@pytest.mark.parametrize("model_type", ["sparse", "multi"])
def test_device_ranking_matches_sparse_and_multi_vector_similarity(model_type, load_model, pairs, corpus, device):
    model = load_model(model_type).to(device)
    options = {"rank_window": (0, 4), "veto_overlap": False, "output_scores": True}
    actual = np.array(HardNegativeMiner(model, pairs, corpus, **options)(pairs[:])["scores"])
    scores = model.similarity(model.encode_query(pairs["anchor"][:]), model.encode_document(corpus)).cpu()
    np.testing.assert_allclose(actual[:, 1:], scores.fill_diagonal_(-np.inf).topk(4).values, rtol=1e-3)
