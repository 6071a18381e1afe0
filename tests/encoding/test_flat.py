"""The flat backend and its attention, against the upstream forward pass and a naive recomputation."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss as Upstream
from support.backbones import ARCHITECTURES, DEVICES, generate_columns, generate_features, make_random_backbone
from support.gpu_emulation import attend_naively, emulate_flash_attention, emulate_gpu
from support.training import assert_same_loss_and_gradient, collect_features, compute_loss_and_gradient

from st_hardneg import CachedDenoisedMultipleNegativesRankingLoss as Cached
from st_hardneg import DenoisedMultipleNegativesRankingLoss as Denoised
from st_hardneg import HardNegativeDataCollator
from st_hardneg.encoding.backends.attention import FlatLayout, attend_within_texts
from st_hardneg.encoding.backends.base import FlatTokens
from st_hardneg.encoding.backends.selection import select_backend
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.encoding.tokenizer import ModelTokenizer

PRECISIONS = [("cpu", torch.float32), *([("cuda", torch.float32), ("cuda", torch.float16)] * ("cuda" in DEVICES))]


def attend_flat(states, lengths, **options):
    offsets = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32, device=states[0].device)
    options |= {"flat_layout": FlatLayout(np.array(lengths), states[0].is_cuda)}
    inputs = (tensor.transpose(0, 1)[None] for tensor in states)
    return attend_within_texts(None, *inputs, None, cu_seq_lens_q=offsets, max_length_q=256, **options)[0][0], offsets


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@given(st.lists(st.integers(1, 140), min_size=1, max_size=5), st.sampled_from([None, 1, 17]), st.booleans())
def test_attention_matches_one_mask_over_the_sequence(device, dtype, lengths, window, is_causal):
    torch.manual_seed(0)
    states = [
        torch.randn(sum(lengths), heads, 8, device=device, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)
    ]
    actual, offsets = attend_flat(states, lengths, sliding_window=window, is_causal=is_causal, scaling=0.3)
    radii = () if window is None else (window - 1, window - 1)
    expected = attend_naively([tensor.float() for tensor in states], offsets, None, 0.0, is_causal, 0.3, *radii)
    results = [(out.float(), *torch.autograd.grad(out.float().sin().sum(), states)) for out in (actual, expected)]
    torch.testing.assert_close(*results, atol=1e-4 if dtype == torch.float32 else 2e-2, rtol=1e-2)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
def test_dropout_drops_and_rescales_attention_weights(device, dtype):
    """With equal scores and one-hot values, the output is the matrix of attention weights."""
    torch.manual_seed(0)
    lengths, values = [16] * 20 + [8] * 20, torch.cat([torch.eye(16)] * 20 + [torch.eye(8, 16)] * 20)[:, None]
    values = values.to(device, dtype).requires_grad_()
    weights = attend_flat([values.detach() * 0, values.detach() * 0, values], lengths, dropout=0.25, is_causal=False)[0]
    scaled = (
        weights[:, 0].float()
        * torch.tensor(lengths, device=device).repeat_interleave(torch.tensor(lengths, device=device))[:, None]
    )
    assert set((scaled * 0.75).round(decimals=2).unique().tolist()) == {0, 1}
    assert (scaled[:320] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    weights.sum().backward()  # the backward pass must use the same mask
    torch.testing.assert_close(values.grad[:16, 0, 0], weights[:16, 0].sum(0), atol=1e-2, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_gradients_and_vectors_match_upstream_past_the_window(name, device, tmp_path, caplog):
    model = make_random_backbone(name, tmp_path, device)
    features, texts = generate_features(model), generate_columns()[2]
    configs = [module.config for module in model[0].model.modules() if hasattr(module, "config")]
    implementations = [config._attn_implementation for config in configs]
    expected = compute_loss_and_gradient(model, Upstream(model), features)
    for loss in (Denoised(model), Cached(model, mini_batch_size=2)):
        assert_same_loss_and_gradient(compute_loss_and_gradient(model, loss, features), expected)
    # MPNet lacks the attention interface. T5Gemma's mask is one token wider than the window that its layers pass on.
    assert ("chunks" in caplog.text) == (name in ("MPNet", "T5Gemma")) != ("pass: one unpadded" in caplog.text)
    vectors = model.encode(texts, convert_to_tensor=True, normalize_embeddings=True)
    torch.testing.assert_close(DenseEncoder.create_pair(model, 32)[1](texts), vectors, atol=1e-4, rtol=1e-3)
    assert [config._attn_implementation for config in configs] == implementations


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("name", ["BERT", "EmbeddingGemma 2"])
def test_gradient_checkpointing_recomputes_with_flat_attention(name, use_reentrant, tmp_path, caplog):
    model = make_random_backbone(name, tmp_path, DEVICES[-1])
    features = generate_features(model)
    expected = compute_loss_and_gradient(model, Upstream(model), features)
    model[0].model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_loss_and_gradient(compute_loss_and_gradient(model, Denoised(model), features), expected)
    assert "chunks" not in caplog.text


def test_window_that_only_the_mask_has_is_detected_at_the_lengths_in_use(tmp_path, caplog):
    model = make_random_backbone("ModernBERT", tmp_path, local_attention=80)
    model[0].model.layers[1].attn.sliding_window = None
    loss, features = Denoised(model), generate_features(model)
    loss([dict(column) for column in features[:2]], None)
    assert "one unpadded sequence" in caplog.text and "chunks" not in caplog.text
    expected = compute_loss_and_gradient(model, Upstream(model), features)
    assert_same_loss_and_gradient(compute_loss_and_gradient(model, loss, features), expected)
    assert "chunks, because unpadding changes a text of 74 tokens" in caplog.text


def test_unsupported_attention_option_selects_chunks(tmp_path):
    model = make_random_backbone("BERT", tmp_path)
    add_softcap = lambda _, args, kwargs: (args, kwargs | {"softcap": 5.0})  # noqa: E731
    model[0].config._attn_implementation = "eager"
    model[0].model.encoder.layer[0].register_forward_pre_hook(add_softcap, with_kwargs=True)
    assert "chunks" in select_backend(model).describe()


def test_text_without_tokens_selects_chunks_for_its_batch_only(tmp_path):
    backend = select_backend(make_random_backbone("Qwen3", tmp_path))
    tokens = FlatTokens({"input_ids": torch.tensor([5, 6, 7])}, np.array([0, 3]), np.array([3, 0]), {})
    assert "a text has no tokens" in backend.resolve_for(tokens).describe()
    assert backend.resolve_for(tokens.select_texts(np.array([0]))) is backend


@pytest.mark.parametrize("variant", ["flash attention", "compiled"])
def test_user_optimizations_keep_token_cache_shared_documents_and_masks(variant, tmp_path, monkeypatch):
    model, reference = (make_random_backbone("XLM-R", tmp_path) for _ in range(2))
    anchors, positives, negatives = generate_columns()
    rows = Dataset.from_dict({"anchor": anchors, "positive": positives, "negative": [negatives[0], *positives[:3]]})
    features = collect_features(HardNegativeDataCollator(reference, rows)(rows.to_list()))
    expected = compute_loss_and_gradient(reference, Denoised(reference), features)
    assert (
        abs(expected[0] - Upstream(reference)([dict(reference.preprocess(rows[n][:])) for n in rows.features], None))
        > 0.01
    )

    calls = [] if variant == "compiled" else emulate_flash_attention(model, monkeypatch, 2)
    collator = HardNegativeDataCollator(model, rows)
    collator(rows.to_list())
    with monkeypatch.context() as patch:
        patch.setattr(ModelTokenizer, "__call__", lambda *_: pytest.fail("Cache miss."))
        features = collect_features(collator(rows.to_list()))
    for name, value in model.preprocess(positives).items():
        assert np.array_equal(features[1][name], value)
    loss = Denoised(model)
    (chunk,) = loss.prepare_batch(features).packed.chunks
    assert len(chunk["cu_seq_lens_q"]) - 1 == 4 + 4 + 1
    calls.clear()
    if variant == "compiled":
        model[0].model.encoder.layer[0].output.compile(backend=lambda graph, _: calls.append(graph) or graph)
        loss = Denoised(model)
    assert_same_loss_and_gradient(compute_loss_and_gradient(model, loss, features), expected)
    assert calls


@pytest.mark.parametrize("version", [2, 3])
def test_variable_length_kernel_replaces_only_flash_attention_2(version, tmp_path, monkeypatch):
    model = make_random_backbone("BERT", tmp_path)
    emulate_flash_attention(model, monkeypatch, version)
    emulate_gpu(monkeypatch)
    assert bool(select_backend(model).attention_overrides) == (version == 2)
