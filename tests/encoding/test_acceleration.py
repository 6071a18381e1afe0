"""Compiled layers, CUDA graphs and half precision: on CUDA if it is available, and else on an emulation."""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss as Upstream
from support.backbones import DEVICES, generate_columns, generate_features, make_random_backbone
from support.gpu_emulation import emulate_gpu
from support.training import assert_same_loss_and_gradient, compute_loss_and_gradient, make_trainer

from st_hardneg import ANCERefreshCallback, HardNegativeEvaluator, HardNegativeMiner
from st_hardneg import CachedDenoisedMultipleNegativesRankingLoss as Cached
from st_hardneg import DenoisedMultipleNegativesRankingLoss as Denoised
from st_hardneg.encoding import dense_encoder, job
from st_hardneg.encoding.backends import acceleration, compilation, cuda_graphs
from st_hardneg.encoding.backends.attention import LAYOUT_NAME, FlatLayout
from st_hardneg.encoding.backends.selection import select_backend
from st_hardneg.encoding.job import preserves_neighbors

DEVICE = DEVICES[-1]
HALF_TOLERANCE = 3e-3  # `assert_same_loss_and_gradient` allows ten times this for the gradient
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
# The emulation traces a layer in a few seconds, but generates no kernels, so one architecture suffices there.
CUDA_ONLY = pytest.mark.skipif(DEVICE == "cpu", reason="needs CUDA")
VARIANTS = [(name, False) for name in ("BERT", "ModernBERT", "Qwen3", "LoRA")] + [("LoRA", True)]
VARIANTS += [pytest.param(name, False, marks=CUDA_ONLY) for name in ("XLM-R", "EmbeddingGemma", "EmbeddingGemma 2")]
VARIANTS += [pytest.param(name, True, marks=CUDA_ONLY) for name in ("ModernBERT", "Qwen3", "EmbeddingGemma 2")]


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Capture graphs in jobs of any length, and return a list that counts their replays."""
    monkeypatch.setenv("ST_HARDNEG_EXPERIMENTAL_CUDA", "1")
    if DEVICE == "cpu":
        emulate_gpu(monkeypatch)
    monkeypatch.setattr(acceleration, "MIN_GRAPHED_TOKENS", 0)
    monkeypatch.setattr(cuda_graphs, "CALLS_BEFORE_CAPTURE", 1)
    calls, replay = [], cuda_graphs._Capture.replay_forward
    monkeypatch.setattr(cuda_graphs._Capture, "replay_forward", lambda *args: calls.append(1) or replay(*args))
    yield calls
    AcceleratorState._reset_state(reset_partial_state=True)
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]


def make_model(name, directory, **settings):
    model = make_random_backbone(name.replace("LoRA", "BERT"), directory, DEVICE, initializer_range=0.05, **settings)
    if name == "LoRA":
        model.add_adapter(LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    return model.train()


def compute_in_half(model, loss, features, accumulation_steps=1):
    """Return the loss and gradient with autocast around the model only, as the trainer sets it."""
    with torch.autocast(DEVICE, torch.float16):
        getattr(loss, "loss", loss).prepare_batch(features)  # the trainer would tell the selection its precision
    model.forward = torch.autocast(DEVICE, torch.float16)(partial(type(model).forward, model))
    model.zero_grad()
    for _ in range(accumulation_steps):
        value = loss([dict(column) for column in features], None)
        (value / accumulation_steps).backward()
    del model.forward
    return value.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@given(st.lists(st.integers(1, 128), min_size=1, max_size=300))
def test_padding_keeps_the_texts_and_covers_every_token(lengths):
    lengths = np.array(lengths)
    ids = torch.arange(1, lengths.sum() + 1)[None]
    padded = cuda_graphs.pad_inputs({"input_ids": ids, "max_length_q": 128, LAYOUT_NAME: FlatLayout(lengths, True)})
    padded_lengths, token_count = padded["cu_seq_lens_q"].diff().numpy(), padded["input_ids"].shape[1]
    assert np.array_equal(padded_lengths[: len(lengths)], lengths) and padded["input_ids"][:, : ids.shape[1]].equal(ids)
    assert padded_lengths.min() >= 0 and padded_lengths.max() <= 128
    assert padded_lengths.sum() == token_count <= max(256, 1.125 * lengths.sum())


@pytest.mark.parametrize(("name", "compiles"), VARIANTS)
def test_replays_match_upstream_as_inputs_and_weights_change(name, compiles, replays, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(acceleration, "MIN_COMPILED_ACTIVATIONS", 0 if compiles else 1)
    model = make_model(name, tmp_path)
    losses, tolerance = [Denoised(model), Cached(model, mini_batch_size=3)], 0.02 if "2" in name else HALF_TOLERANCE
    for seed in (0, 0, 1):
        features = generate_features(model, seed)
        expected = compute_loss_and_gradient(model, Upstream(model), features)
        for loss in losses:
            assert_same_loss_and_gradient(compute_in_half(model, loss, features, 2), expected, tolerance)
        for parameter in model.parameters():
            parameter.data *= 1.1
    assert len(replays) > 10 and ("compiled layers" in caplog.text) == compiles and "failed" not in caplog.text
    assert not any("forward" in vars(module) for module in model.modules())
    assert not copy.deepcopy(losses[0])._backends


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=CUDA_ONLY)])
def test_dropout_is_redrawn_in_replays_and_repeated_by_gradcache(compiles, replays, tmp_path, monkeypatch):
    monkeypatch.setattr(acceleration, "MIN_COMPILED_ACTIVATIONS", 0 if compiles else 1)
    model, outputs = make_model("BERT", tmp_path, **DROPOUT), []
    loss, features = Cached(model, mini_batch_size=99), generate_features(model)
    model.register_forward_hook(lambda _, __, output: outputs.append(output["sentence_embedding"].detach()))
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        compute_in_half(model, loss, features)
    assert len(outputs) == 6 and len(replays) >= 4
    for index in (1, 2, 3):  # the first call ran eagerly
        torch.testing.assert_close(outputs[index], outputs[0], atol=1e-3, rtol=0)
    torch.testing.assert_close(outputs[5], outputs[4], atol=1e-3, rtol=0)
    assert (outputs[4] - outputs[0]).abs().max() > 0.05


def test_overlapping_passes_and_frozen_parameters_get_their_own_gradients(replays, tmp_path):
    model = make_model("BERT", tmp_path)
    loss, batches = Denoised(model), [generate_features(model), generate_features(model)[::-1]]

    def sum_losses(loss):
        return lambda *_: sum(loss([dict(column) for column in batch], None) for batch in batches)

    for is_frozen in (False, False, True, False):
        model[0].model.encoder.layer[0].requires_grad_(not is_frozen)
        expected = compute_loss_and_gradient(model, sum_losses(Upstream(model)), [])
        summed = sum_losses(loss)
        summed.prepare_batch = lambda _: loss.prepare_batch(batches[0])
        assert_same_loss_and_gradient(compute_in_half(model, summed, []), expected, HALF_TOLERANCE)
    assert len(replays) == 4  # one of each step's two calls

    with torch.autocast(DEVICE, torch.float16):
        (value := loss(batches[0], None)).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        value.backward()


@pytest.mark.parametrize("obstacle", ["memory", pytest.param("synchronizes", marks=CUDA_ONLY), "torch.compile failed"])
def test_obstacle_falls_back_to_eager_pass_and_is_logged(obstacle, replays, tmp_path, monkeypatch, caplog):
    model = make_model("BERT", tmp_path)
    if obstacle == "memory":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (-(2**50), 0))
    elif obstacle == "synchronizes":
        model[0].model.embeddings.register_forward_hook(lambda _, __, output: output + 0 * output.sum().item())
    else:
        monkeypatch.setattr(acceleration, "MIN_COMPILED_ACTIVATIONS", 0)
        monkeypatch.setattr(compilation.torch, "compile", lambda *_, **__: lambda *_, **__: 1 / 0)
    loss, features = Denoised(model), generate_features(model)
    expected = compute_loss_and_gradient(model, Upstream(model), features)
    assert_same_loss_and_gradient(compute_in_half(model, loss, features, 3), expected, HALF_TOLERANCE)
    assert caplog.text.count(obstacle) == 1 and bool(replays) == ("compile" in obstacle)


@pytest.mark.parametrize(
    ("job_tokens", "dtype", "settings", "is_compiled", "expected"),
    [
        (10**5, torch.bfloat16, {}, False, ""),
        (10**6, torch.bfloat16, {}, False, ", with CUDA graphs for small calls"),
        (10**11, torch.bfloat16, {}, False, ", with compiled layers, with CUDA graphs for small calls"),
        (10**5, torch.bfloat16, {}, True, ", with compiled layers"),
        (10**11, None, {}, False, ""),
        (10**11, torch.bfloat16, {"num_attention_heads": 8}, False, ""),  # heads too small for the kernel
    ],
)
def test_job_length_decides_on_acceleration(job_tokens, dtype, settings, is_compiled, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(acceleration, "MIN_GRAPHED_TOKENS", 200_000)
    backend = select_backend(make_model("BERT", tmp_path, **settings))
    with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
        description = acceleration.accelerate_backend(backend, job_tokens, is_compiled).describe()
    assert description == f"the packed forward pass: one unpadded sequence{expected}"


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=CUDA_ONLY)])
def test_ddp_receives_the_gradients_of_replays(compiles, replays, tmp_path, monkeypatch):
    monkeypatch.setattr(acceleration, "MIN_COMPILED_ACTIVATIONS", 0 if compiles else 1)
    model = make_model("BERT", tmp_path)
    features = generate_features(model)
    value, gradient = compute_loss_and_gradient(model, Upstream(model), features)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)
        wrapped.register_comm_hook(None, double_gradients)
        cached = Cached(model, mini_batch_size=3)
        cached.model = cached.loss.model = wrapped
        for loss in (cached.loss, cached) * 2:
            assert_same_loss_and_gradient(compute_in_half(model, loss, features), (value, 2 * gradient), HALF_TOLERANCE)
    finally:
        torch.distributed.destroy_process_group()
    assert len(replays) > 4


def double_gradients(_, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer() * 2)
    return future


@pytest.mark.parametrize(
    "mode",
    [
        "matryoshka",
        "gradient_checkpointing",
        *(pytest.param(mode, marks=CUDA_ONLY) for mode in ("fp16", "cached", "asynchronous", "torch_compile")),
    ],
)
def test_trainer_reaches_the_weights_of_the_eager_pass(mode, replays, tmp_path, monkeypatch, caplog):
    _, positives, _ = generate_columns(row_count=24)
    pairs = Dataset.from_dict({"anchor": [text[:9] for text in positives], "positive": positives})
    options = {
        "bf16": mode != "fp16",
        "use_cpu": DEVICE == "cpu",
        "optim": "sgd",
        "learning_rate": 0.01,
        "max_steps": 6,
    }
    options |= {mode: True} if mode in ("fp16", "gradient_checkpointing", "torch_compile") else {}

    def compute_update(**arguments):
        model = make_model("BERT", tmp_path)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        loss = Cached(model, mini_batch_size=8) if mode == "cached" else Denoised(model)
        loss = MatryoshkaLoss(model, loss, [32, 16]) if mode == "matryoshka" else loss
        proposer = lambda texts: np.array([[len(text), 9.0] for text in texts])  # noqa: E731
        refresh = {"every": 1, "asynchronous": True} if mode == "asynchronous" else {"proposers": [proposer]}
        callback = ANCERefreshCallback(num_negatives=1, rank_window=(0, 4), **refresh)
        make_trainer(model, pairs, tmp_path, loss, [callback], per_device_train_batch_size=4, **arguments).train()
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before

    actual = compute_update(**options)
    assert bool(replays) == (mode != "gradient_checkpointing") != ("because of gradient checkpointing" in caplog.text)
    assert ("compiled layers" in caplog.text) == (mode == "torch_compile") and "failed" not in caplog.text
    monkeypatch.setattr("st_hardneg.losses.denoised.accelerate_backend", lambda backend, *_: backend)
    expected = compute_update(**options)
    assert (actual - expected).norm() < (1 if mode == "asynchronous" else 0.1) * expected.norm()


def test_neighbor_comparison_accepts_rounding_but_not_noise():
    vectors = torch.nn.functional.normalize(torch.randn(200, 32, generator=torch.Generator().manual_seed(0)))
    assert preserves_neighbors(vectors, vectors.half().float())
    assert preserves_neighbors(vectors[:1].expand(20, -1), vectors[:1].expand(20, -1).half().float())  # ties
    assert not preserves_neighbors(vectors, vectors + 0.03 * vectors.flip(0))


@pytest.mark.parametrize("fault", [None, "noise", "late overflow"])
def test_offline_mining_uses_half_precision_only_if_it_keeps_the_negatives(fault, replays, tmp_path, monkeypatch):
    model, precisions = make_model("BERT", tmp_path), []
    _, corpus, _ = generate_columns(row_count=60)
    pairs = Dataset.from_dict({"anchor": [text[:9] for text in corpus[:20]], "positive": corpus[:20]})
    options = {"rank_window": (0, 4), "sampling": "top", "output_scores": True, "batch_size": 1}
    expected = HardNegativeMiner(model, pairs, corpus, **options)(pairs[:])

    def corrupt_half_precision(_, __, output):
        precisions.append(is_half := torch.is_autocast_enabled(DEVICE))
        if is_half and (fault == "noise" or (fault and sum(precisions) > 2)):
            output["sentence_embedding"] += torch.randn_like(output["sentence_embedding"]) * (
                fault == "noise" or np.inf
            )

    model.register_forward_hook(corrupt_half_precision)
    monkeypatch.setattr(job, "MIN_HALF_PRECISION_TEXTS", 30)
    monkeypatch.setattr(job, "is_half_precision_faster", lambda _: True)
    monkeypatch.setattr(dense_encoder, "MAX_TOKENS_PER_TEXT", 256 if fault is None else 2048)
    monkeypatch.setattr("st_hardneg.encoding.context.BLOCK_SIZE", 30)
    actual = HardNegativeMiner(model, pairs, corpus, **options)(pairs[:])
    assert any(precisions) and precisions[-1] == (fault is None) and (fault or replays)
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-3)
    precisions.clear()
    HardNegativeEvaluator(pairs, corpus)(model)
    assert precisions and not any(precisions)
