import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss as Upstream
from sentence_transformers.sentence_transformer.modules import CNN, Pooling, Router, StaticEmbedding
from support.training import assert_same_loss_and_gradient, compute_loss_and_gradient, preprocess_columns

from st_hardneg import CachedDenoisedMultipleNegativesRankingLoss as Cached
from st_hardneg import DenoisedMultipleNegativesRankingLoss as Denoised
from st_hardneg.encoding.backends.base import PackingBackend, UpstreamBackend
from st_hardneg.encoding.backends.length_groups import CostModel, group_by_length
from st_hardneg.encoding.backends.selection import select_backend
from st_hardneg.encoding.tokenizer import ModelTokenizer, TokenRows

LENGTHS = st.lists(st.integers(1, 200), min_size=1, max_size=9).map(lambda lengths: np.sort(lengths)[::-1])


def compute_cost(lengths, boundaries, cost):
    spans = itertools.pairwise(boundaries)
    return sum(cost.call + (b - a) * lengths[a] * (1 + cost.attention * lengths[a]) for a, b in spans)


@given(LENGTHS, st.sampled_from([1, 50, 5000]))
def test_chunk_plan_has_minimal_cost(lengths, call):
    cost, size = CostModel(call, 0.01), len(lengths)
    partitions = ([0, *inner, size] for n in range(size) for inner in itertools.combinations(range(1, size), n))
    boundaries = [0, *(group[-1] + 1 for group in group_by_length(lengths, cost))]
    assert compute_cost(lengths, boundaries, cost) == pytest.approx(
        min(compute_cost(lengths, partition, cost) for partition in partitions)
    )


@given(LENGTHS, st.integers(1, 600))
def test_groups_cover_the_texts_within_the_budget(lengths, budget):
    groups = group_by_length(lengths, CostModel(50, 0), budget)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all(len(group) == 1 or len(group) * lengths[group].max() <= budget for group in groups)


def test_gpu_plan_has_fewer_chunks_than_cpu_plan():
    lengths = np.arange(256, 0, -1)
    cpu, gpu = (group_by_length(lengths, CostModel.from_device(torch.device(name), 384)) for name in ("cpu", "cuda"))
    assert len(cpu) > 3 * len(gpu)


def test_cpu_plan_splits_equal_lengths_at_max_tokens():
    lengths, cost = np.full(64, 256), CostModel.from_device(torch.device("cpu"), 384)
    for budget in (None, 10**6):
        assert (
            max(lengths[group].sum() for group in group_by_length(lengths, cost, budget)) <= cost.max_tokens < 64 * 256
        )


@given(st.lists(st.tuples(*[st.integers(0, 60)] * 3), min_size=2, max_size=5))
def test_packed_loss_equals_upstream_loss(shared_model, sizes):
    columns = [[f"{'abc'[c]} {r} " + "word " * row[c] for r, row in enumerate(sizes)] for c in range(3)]
    features = preprocess_columns(shared_model, *columns)
    with torch.no_grad():
        actual = Denoised(shared_model, alpha=None)(features, None)
        torch.testing.assert_close(actual, Upstream(shared_model)(features, None), atol=1e-4, rtol=1e-4)


@pytest.fixture
def columns(pairs):
    return pairs["anchor"][:16], pairs["positive"][:16], ["short one"] * 15 + ["long " * 60]


def record_chunks(model, loss, features):
    """Return the text count and the token count, padding included, of each call of `model`."""
    chunks = []
    model.register_forward_pre_hook(lambda _, inputs: chunks.append(dict(inputs[0])))
    loss(features, None)
    return np.array([(len(TokenRows.from_features(chunk)), chunk["input_ids"].numel()) for chunk in chunks])


@pytest.mark.parametrize("unpad_inputs", [None, False])
def test_packing_drops_duplicate_documents_and_padding(model, columns, unpad_inputs):
    model[0].unpad_inputs = unpad_inputs
    text_count, token_count = record_chunks(model, Denoised(model), preprocess_columns(model, *columns)).sum(0)
    unpadded_count = len(ModelTokenizer(model).tokenize(list({text for texts in columns for text in texts})).ids)
    assert text_count == 16 + 16 + 2
    assert token_count == unpadded_count if unpad_inputs is None else unpadded_count < token_count < 34 * 62 / 3


@pytest.mark.parametrize("unpad_inputs", [None, False])
@pytest.mark.parametrize(("options", "budget"), [({"mini_batch_size": 2}, 2 * 62), ({"mini_batch_num_tokens": 70}, 70)])
def test_cached_chunks_stay_within_upstream_token_budget(model, columns, options, budget, unpad_inputs):
    model[0].unpad_inputs, loss = unpad_inputs, Cached(model, **options)
    assert record_chunks(model, loss, preprocess_columns(model, *columns))[:, 1].max() <= budget
    assert options.items() <= loss.get_config_dict().items()


def make_model_variant(model, variant):
    if variant == "left padding":
        model.tokenizer.padding_side = "left"
    elif variant == "prompt outside the pooling":
        model[1].include_prompt = False
    elif variant == "convolution":
        return SentenceTransformer(modules=[model[0], CNN(384, 8, [3]), Pooling(8)], device="cpu")
    elif variant == "static":
        return SentenceTransformer(modules=[StaticEmbedding(model.tokenizer, embedding_dim=8)], device="cpu")
    elif variant == "router":
        routes = [[model[0], Pooling(384, mode)] for mode in ("cls", "mean")]
        return SentenceTransformer(modules=[Router.for_query_document(*routes)], device="cpu")
    return model


@pytest.mark.parametrize("variant", ["left padding", "prompt outside the pooling", "convolution", "static", "router"])
def test_model_variants_match_upstream_loss(model, columns, variant):
    torch.manual_seed(0)
    model = make_model_variant(model, variant)
    formats = [("query", "query: "), ("document", "a passage: "), ("document", "a passage: ")]
    features = [dict(model.preprocess(c, prompt=p, task=t)) for c, (t, p) in zip(columns, formats, strict=True)]
    assert_same_loss_and_gradient(
        *(compute_loss_and_gradient(model, loss(model), features) for loss in (Denoised, Upstream))
    )


@pytest.mark.parametrize("padding", [{"padding": "max_length"}, {"pad_to_multiple_of": 64}])
def test_padding_dependence_is_detected_with_fixed_length_padding(model, columns, padding, caplog):
    def pool_including_padding(_, __, output):
        return output | {"sentence_embedding": output["token_embeddings"].mean(1)}

    model[1].register_forward_hook(pool_including_padding)
    model[0].processing_kwargs = {"text": padding}
    features = preprocess_columns(model, *columns)
    assert features[0]["input_ids"].shape[1] == 64
    assert_same_loss_and_gradient(
        *(compute_loss_and_gradient(model, loss(model), features) for loss in (Denoised, Upstream))
    )
    assert "because the model's embeddings depend on their padding" in caplog.text


@pytest.mark.parametrize("loss", [Denoised, Cached])
def test_building_the_loss_does_not_run_the_model(model, loss):
    assert loss(model.to("meta")).model is model


@pytest.mark.parametrize(
    ("wrap_model", "reason"),
    [
        (torch.nn.DataParallel, "the model is a DataParallel"),
        (lambda model: model.append(torch.nn.BatchNorm1d(384)), "batch normalization"),
    ],
)
def test_unsupported_model_selects_upstream_backend_with_reason(model, wrap_model, reason):
    assert isinstance(select_backend(model), PackingBackend)
    backend = select_backend(wrap_model(model))
    assert isinstance(backend, UpstreamBackend) and reason in backend.describe()


def test_token_rows_parse_unpadded_inputs_and_reject_media():
    flat = {"input_ids": torch.tensor([[1, 2, 3, 1, 2]]), "cu_seq_lens_q": torch.tensor([0, 2, 3, 5])}
    assert [row.tolist() for row in TokenRows.from_features(flat)] == [[1, 2], [3], [1, 2]]
    assert TokenRows.from_features({"input_ids": torch.ones(2, 3), "pixel_values": torch.rand(2, 4)}) is None


def test_non_text_inputs_match_upstream_loss():
    class Pixels(torch.nn.Linear):
        def forward(self, features):
            return {"sentence_embedding": super().forward(features["pixel_values"])}

    model = Pixels(4, 4)
    features = [{"pixel_values": torch.rand(5, 4), "input_ids": torch.ones(5, 2, dtype=int)} for _ in range(3)]
    assert_same_loss_and_gradient(
        *(compute_loss_and_gradient(model, loss(model), features) for loss in (Denoised, Upstream))
    )
