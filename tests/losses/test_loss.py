import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.util import cos_sim, dot_score
from support.training import (
    assert_same_loss_and_gradient,
    collect_features,
    compute_loss_and_gradient,
    make_lookup_model,
    make_random_model,
    preprocess_columns,
)

from st_hardneg import CachedDenoisedMultipleNegativesRankingLoss as Cached
from st_hardneg import DenoisedMultipleNegativesRankingLoss as Denoised
from st_hardneg import HardNegativeDataCollator
from st_hardneg.corpus.grades import SuspectGrade
from st_hardneg.losses import cached, estimators
from st_hardneg.losses.batch_metadata import attach_batch_metadata
from st_hardneg.losses.masks import IS_MINED, BatchKeys, BatchMasks

ALL_DIRECTIONS = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")
UPSTREAM_OPTIONS = [
    {},
    {"scale": 3.0, "similarity_fct": dot_score},
    {"gather_across_devices": True},
    {"directions": ALL_DIRECTIONS},
    {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"},
    *({"hardness_mode": mode, "hardness_strength": 4.0} for mode in ("in_batch_negatives", "hard_negatives")),
    {"hardness_mode": "all_negatives", "hardness_strength": 2.0, "directions": ALL_DIRECTIONS},
]
TEXTS = [f"t{index}" for index in range(12)]
ROWS = st.integers(0, 3).flatmap(
    lambda negatives: st.lists(st.tuples(*[st.sampled_from(TEXTS)] * (2 + negatives)), min_size=1, max_size=7)
)


@pytest.fixture
def features(model, pairs, corpus):
    """Nothing is masked, but a negative repeats and the lengths vary."""
    negatives = [text + " and so on" * (index % 5) ** 2 for index, text in enumerate(corpus[-12:])]
    return preprocess_columns(model, pairs["anchor"][:12], pairs["positive"][:12], negatives, [corpus[-13]] * 12)


@pytest.mark.parametrize("options", UPSTREAM_OPTIONS, ids=lambda options: "-".join(options))
def test_loss_equals_upstream_loss_without_masks(model, features, options):
    model.train()
    expected = compute_loss_and_gradient(model, losses.MultipleNegativesRankingLoss(model, **options), features)
    assert_same_loss_and_gradient(compute_loss_and_gradient(model, Denoised(model, **options), features), expected)
    assert_same_loss_and_gradient(
        compute_loss_and_gradient(model, Cached(model, mini_batch_size=3, **options), features), expected
    )


@pytest.mark.parametrize("wrapper", ["MatryoshkaLoss", "Matryoshka2dLoss", "AdaptiveLayerLoss"])
def test_wrapped_loss_equals_wrapped_upstream_loss(model, features, wrapper):
    def compute_wrapped_loss(inner):
        options = {"n_layers_per_step": -1} if wrapper != "MatryoshkaLoss" else {}
        if "Matryoshka" in wrapper:
            options |= {"matryoshka_dims": [384, 64], "n_dims_per_step": -1}
        return compute_loss_and_gradient(model, getattr(losses, wrapper)(model, inner, **options), features)

    expected = compute_wrapped_loss(losses.MultipleNegativesRankingLoss(model))
    assert_same_loss_and_gradient(compute_wrapped_loss(Denoised(model)), expected)
    if wrapper == "MatryoshkaLoss":
        assert_same_loss_and_gradient(compute_wrapped_loss(Cached(model, mini_batch_size=2)), expected)


def compute_naive_loss(
    model, rows, other_pairs=(), alpha=None, in_batch=True, directions=ALL_DIRECTIONS[:1], debias=0.0, beta=0.0
):
    """Compute the loss with loops over the texts."""
    vector = {text: model[0].table[index] for text, index in model[0].ids.items()}
    labeled = {(row[0], row[1]) for row in [*rows, *other_pairs]}

    def compute_score(a, b):
        return cos_sim(vector[a], vector[b])[0, 0]

    def is_masked(anchor, text):
        return text == anchor or (anchor, text) in labeled

    total = 0
    for i, (anchor, positive, *_) in enumerate(rows):
        positive_score, negatives, other_scores = compute_score(anchor, positive), [], []
        for j, (other, *documents) in enumerate(rows):
            for text in dict.fromkeys(documents):  # a row's duplicates count once
                if is_masked(anchor, text):
                    continue
                exceeds_margin = alpha is not None and compute_score(anchor, text) > positive_score - (1 - alpha) * abs(
                    positive_score
                )
                if (j == i and not exceeds_margin) or (j != i and in_batch):
                    negatives.append(compute_score(anchor, text))
                if "doc_to_doc" in directions and j != i:
                    other_scores.append(compute_score(positive, text))
            is_related = is_masked(anchor, other) or is_masked(anchor, documents[0]) or is_masked(other, positive)
            if "query_to_query" in directions and not is_related:
                other_scores.append(compute_score(anchor, other))
            if "doc_to_query" in directions and (j == i or not is_masked(other, positive)):
                other_scores.append(compute_score(other, positive))
        negative_sum = 0
        if negatives:
            mean = sum(((20 + beta) * s).exp() for s in negatives) / sum((beta * s).exp() for s in negatives)
            negative_sum = len(negatives) * max(
                (mean - debias * (20 * positive_score).exp()) / (1 - debias), math.exp(-20)
            )
        total += (
            (20 * positive_score).exp() + negative_sum + sum((20 * s).exp() for s in other_scores)
        ).log() - 20 * positive_score
    return total / len(rows)


OPTIONS = st.sampled_from(
    [
        {},
        {"directions": ALL_DIRECTIONS},
        {"alpha": 0.9},
        {"alpha": 0.7, "in_batch": False},
        {"debias": 0.1, "beta": 2.0},
    ]
)


@given(ROWS, OPTIONS, st.booleans())
def test_masked_loss_equals_naive_loss(rows, options, use_cache):
    model = make_random_model(TEXTS, dtype=np.float64).train()
    if len(rows[0]) == 2 and not options.get("in_batch", True):
        options = {}
    if len({text for row in rows for text in row[1:]}) < 3:  # alpha masks nothing if all scores are equal
        options = {}
    expected = compute_naive_loss(model, rows, **options)
    (gradient,) = torch.autograd.grad(expected, model[0].table)
    loss = (Cached if use_cache else Denoised)(model, **{"alpha": None} | options)
    value, actual_gradient = compute_loss_and_gradient(model, loss, preprocess_columns(model, *zip(*rows, strict=True)))
    torch.testing.assert_close(value, expected.detach(), atol=1e-9, rtol=1e-9)
    torch.testing.assert_close(actual_gradient, gradient.flatten(), atol=1e-8, rtol=1e-8)


@given(ROWS, st.lists(st.tuples(st.sampled_from(TEXTS), st.sampled_from(TEXTS)), max_size=12), st.randoms())
def test_collator_masks_dataset_positives_in_any_row_order(rows, other_pairs, random):
    model = make_random_model(TEXTS, dtype=np.float64)
    names = ["anchor", "positive", "negative", "negative_1", "negative_2"]
    dataset = Dataset.from_list([dict(zip(names, row[:2], strict=False)) for row in [*rows, *other_pairs]])
    expected = compute_naive_loss(model, rows, other_pairs, directions=ALL_DIRECTIONS)
    random.shuffle(rows)
    batch = HardNegativeDataCollator(model, dataset)([dict(zip(names, row, strict=False)) for row in rows])
    torch.testing.assert_close(
        Denoised(model, alpha=None, directions=ALL_DIRECTIONS)(collect_features(batch), None), expected
    )


def test_cached_loss_applies_masks_in_every_block(monkeypatch):
    monkeypatch.setattr(cached, "MAX_SCORES_PER_BLOCK", 24)
    rows = [tuple(TEXTS[(i * step) % 7] for step in (1, 2, 3)) for i in range(1, 12)]
    model = make_random_model(TEXTS, dtype=np.float64)
    loss = Cached(model, mini_batch_size=2, directions=ALL_DIRECTIONS, alpha=None)
    features = preprocess_columns(model, *zip(*rows, strict=True))
    torch.testing.assert_close(loss(features, None), compute_naive_loss(model, rows, directions=ALL_DIRECTIONS))
    with torch.no_grad():
        torch.testing.assert_close(loss(features, None), compute_naive_loss(model, rows, directions=ALL_DIRECTIONS))


def build_flagged_features(model, rows, flags, links):
    batch = {
        f"c{n}_{k}": v for n, f in enumerate(preprocess_columns(model, *zip(*rows, strict=True))) for k, v in f.items()
    }
    keys = np.array([[TEXTS.index(text) + 1 for text in row] for row in rows]).T
    batch_keys = BatchKeys(0 * keys, keys, np.array(flags), np.array(links, int).reshape(-1, 3))
    attach_batch_metadata(batch, [f"c{n}" for n in range(len(keys))], batch_keys)
    return collect_features(batch)


def test_alpha_skips_mined_negatives_and_evaluation():
    model = make_random_model(TEXTS, dtype=np.float64).train()
    model[0].table.data[2] = model[0].table[0]  # the first row's negative is its best document
    rows = [TEXTS[0:3], TEXTS[3:6], TEXTS[6:9], TEXTS[9:12]]
    loss, unmasked_loss = Denoised(model, alpha=0.9), compute_naive_loss(model, rows)
    assert loss(build_flagged_features(model, rows, [[0] * 4] * 3, []), None) < unmasked_loss - 0.01
    torch.testing.assert_close(
        loss(build_flagged_features(model, rows, [[0] * 4] * 2 + [[IS_MINED] * 4], []), None), unmasked_loss
    )
    model.eval()
    torch.testing.assert_close(loss(build_flagged_features(model, rows, [[0] * 4] * 3, []), None), unmasked_loss)


def test_document_counts_once_in_a_batch_with_mined_negatives():
    model = make_random_model(TEXTS, dtype=np.float64)
    rows = [("t0", "t3", "t6"), ("t1", "t4", "t6"), ("t2", "t5", "t3")]
    scores = 20 * cos_sim(model[0].table[:3], model[0].table[3:7])
    features = build_flagged_features(model, rows, [[0] * 3, [0] * 3, [IS_MINED] * 3], [])
    expected = torch.nn.functional.cross_entropy(scores, torch.arange(3))
    torch.testing.assert_close(Denoised(model)(features, None), expected)


def test_pseudo_positive_is_masked_and_trained_as_positive():
    model = make_random_model(TEXTS, dtype=np.float64)
    rows = [TEXTS[0:3], TEXTS[3:6]]
    scores = 20 * cos_sim(model[0].table[[0, 3]], model[0].table[[1, 4, 2, 5]])
    labeled, pseudo_positive = (-scores[0, [column, 2, 3]].log_softmax(0)[0] for column in (0, 1))
    second = -scores[1].log_softmax(0)[1]
    for weight in (0.0, 0.4):
        value = Denoised(model, suspect_weight=weight)(
            build_flagged_features(model, rows, [[0, 0]] * 3, [[1, 5, SuspectGrade.PSEUDO_POSITIVE]]), None
        )
        torch.testing.assert_close(value, ((labeled + weight * pseudo_positive) / (1 + weight) + second) / 2)


@pytest.mark.parametrize("loss_type", [Denoised, Cached])
def test_unconfirmed_pseudo_positive_ranks_between_label_and_negatives(loss_type):
    model = make_random_model(TEXTS, dtype=np.float64)
    scores = 20 * cos_sim(model[0].table[[0, 3]], model[0].table[[1, 4, 2, 5]])
    labeled, second = -scores.log_softmax(1).diagonal()
    unconfirmed = -scores[0, [2, 1, 3]].log_softmax(0)[0]
    links = [[1, 3, SuspectGrade.UNCONFIRMED_PSEUDO_POSITIVE]]
    value = loss_type(model)(build_flagged_features(model, [TEXTS[0:3], TEXTS[3:6]], [[0, 0]] * 3, links), None)
    torch.testing.assert_close(value, ((labeled + 0.4 * unconfirmed) / 1.4 + second) / 2)


@pytest.mark.parametrize("first", list(SuspectGrade)[1:])
@pytest.mark.parametrize("second", list(SuspectGrade)[1:])
def test_links_to_duplicates_combine_their_grades(first, second):
    token_keys, text_keys = np.array([[1], [2], [3], [3]]), np.array([[1], [2], [3], [4]])
    keys = BatchKeys(token_keys, text_keys, 0 * text_keys, np.array([[1, 3, first], [1, 4, second]]))
    masks = BatchMasks(keys).get_document_masks(slice(0, 1))
    assert masks.is_masked.all()
    assert masks.is_unconfirmed.tolist() == [[False, all("UNCONFIRMED" in g.name for g in (first, second)), False]]
    assert masks.is_pseudo_positive.tolist() == [[False, any("PSEUDO" in g.name for g in (first, second)), False]]


def test_identities_are_transitive_across_token_and_text_keys():
    token_keys, text_keys = np.array([[1, 1, 2], [2, 3, 4]]), np.array([[5, 6, 6], [7, 7, 8]])
    identities = BatchMasks(BatchKeys(token_keys, text_keys, 0 * text_keys, np.empty((0, 3), int))).identities.ravel()
    assert len(set(identities[:5])) == 1 and identities[5] != identities[0]


def compute_alpha_masked_fraction(model, anchors, positives, negatives):
    loss = Denoised(model.train())
    loss(preprocess_columns(model, anchors, positives, negatives), None)
    return loss.pop_statistics()["alpha_masked_share"]


def test_auto_alpha_masks_mined_false_negatives_but_not_written_negatives(model):
    topics = ["card", "order", "flight", "invoice", "account", "booking"]
    anchors = [f"{start} my {topic}" for topic in topics for start in ("please cancel", "I want to cancel")]
    positives = [f"{start} things" for topic in topics for start in (f"ending {topic}", f"stop all {topic}")]
    pooled = [f"{topic} cancel" for topic in topics for _ in range(2)]
    assert compute_alpha_masked_fraction(model, anchors, positives, pooled) == 1
    assert (
        compute_alpha_masked_fraction(model, anchors, positives, [f"{text} {n}" for n, text in enumerate(pooled)]) == 0
    )
    # Negations, even where one is another row's positive.
    negations = [f"never {anchor}" for anchor in anchors]
    assert compute_alpha_masked_fraction(model, anchors, [negations[-1], *positives[1:]], negations) == 0


def test_simcse_preserves_dropout_noise(model, pairs):
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.3
    embeddings, loss = [], Denoised(model)
    model.register_forward_hook(lambda _, __, output: embeddings.append(output["sentence_embedding"]))
    value = loss(preprocess_columns(model, pairs["anchor"][:8], pairs["anchor"][:8]), None)
    assert value > 0
    assert len(torch.cat(embeddings).unique(dim=0)) == 16


@pytest.mark.parametrize("prompt", [None, "passage: "])
def test_empty_negative_is_masked(model, pairs, prompt):
    columns = [pairs["anchor"][:4], pairs["positive"][:4], ["", " ", "", ""]]
    features = [dict(model.preprocess(column, prompt=prompt)) for column in columns]
    torch.testing.assert_close(Denoised(model)(features, None), Denoised(model)(features[:2], None))


def test_texts_with_equal_tokens_are_duplicates(model):
    features = preprocess_columns(model, ["a", "b"], ["Same  Answer", "same answer"])
    assert Denoised(model)(features, None) == 0


@pytest.mark.parametrize("options", [{}, {"alpha": 0.95}, {"alpha": 0.95, "in_batch": False}])
def test_alpha_masks_nothing_for_collapsed_model(options):
    model = make_lookup_model({text: np.ones(4, np.float32) for text in TEXTS}).train()
    value = Denoised(model, **options)(preprocess_columns(model, TEXTS[:4], TEXTS[4:8], TEXTS[8:]), None)
    assert value.item() == pytest.approx(math.log(8 if options.get("in_batch", True) else 2), rel=1e-4)


@given(ROWS, st.sampled_from([torch.float16, torch.bfloat16]), st.sampled_from([None, 0.3, (0.01, 0.5)]), st.booleans())
def test_loss_is_finite_in_half_precision_at_low_temperature(rows, dtype, debias, per_direction):
    model = make_random_model(TEXTS).to(dtype).train()
    options = (
        {"directions": ALL_DIRECTIONS[::2], "partition_mode": "per_direction"}
        if per_direction
        else {"directions": ALL_DIRECTIONS}
    )
    loss = Denoised(model, scale=100, alpha=0.9, debias=debias, beta=100.0 * bool(debias), **options)
    value, gradient = compute_loss_and_gradient(model, loss, preprocess_columns(model, *zip(*rows, strict=True)))
    assert value.isfinite() and gradient.isfinite().all()


def make_logit_pools():
    generator = torch.Generator().manual_seed(0)
    negatives = 5 * torch.rand(900, generator=generator, dtype=torch.float64) - 2
    return negatives, 4 + torch.rand(100, generator=generator, dtype=torch.float64)


def estimate_mean(sample, positives, prior):
    log_positive = positives.exp().mean().log().expand(len(sample))
    negative_sum, _ = estimators.estimate_negative_logsumexp(sample, sample, log_positive, prior, 0.0, -5.0)
    return negative_sum.exp() / sample.shape[1]


def test_debiasing_recovers_the_true_negative_mean():
    negatives, positives = make_logit_pools()
    population, true_mean = torch.cat([negatives, positives]), negatives.exp().mean()
    assert abs(estimate_mean(population[None], positives, 0.1) - true_mean) < 1e-9

    generator = torch.Generator().manual_seed(1)
    samples = [population[torch.randint(1000, (200, size), generator=generator)] for size in (16, 256, 4096)]
    debiased, biased = (
        [(estimate_mean(s, positives, p) - true_mean).abs().mean() for s in samples] for p in (0.1, 0.0)
    )
    assert debiased[0] > 2 * debiased[1] > 4 * debiased[2]
    assert biased[2] > 0.8 * biased[0] and biased[2] > 10 * debiased[2]


def test_beta_interpolates_between_uniform_and_softmax_weights():
    cosines = make_logit_pools()[0][None] / 3
    is_negative = torch.ones_like(cosines, dtype=torch.bool)
    assert (
        estimators.compute_log_weights(cosines, is_negative, 50.0).exp() - (cosines / 0.02).softmax(1)
    ).abs().max() < 1e-12
    negative_sum, _ = estimators.estimate_negative_logsumexp(50 * cosines, cosines, torch.zeros(1), 0.0, 0.0, -50.0)
    assert abs(negative_sum - (50 * cosines).logsumexp(1)) < 1e-12


def test_statistics_report_floor_and_mined_gradient_fractions():
    vectors = {"q": [1, 0], "p": [1, 0], "n": [0.6, 0.8], "q2": [0, 1], "p2": [0.6, 0.7], "n2": [0.1, 1]}
    model = make_lookup_model({text: np.array(v, np.float64) for text, v in vectors.items()}).train()
    features = preprocess_columns(model, ["q", "q2"], ["p", "p2"], ["n", "n2"])
    loss = Denoised(model, debias=0.1)
    loss(features, None)
    assert loss.pop_statistics()["floor_share"] == 0.5
    loss = Denoised(model)
    loss(features, None)
    weights = (20 * cos_sim(model[0].table[[0, 3]], model[0].table[[1, 4, 2, 5]])).softmax(1).detach()
    expected = (weights[0, 2] + weights[1, 3]) / (2 - weights[0, 0] - weights[1, 1])
    assert loss.pop_statistics()["mined_gradient_share"] == pytest.approx(expected.item())
    assert loss.pop_statistics() == {}


@pytest.mark.parametrize("loss", [Denoised, Cached])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1.5}, "alpha=1.5"),
        ({"alpha": True}, "alpha=True"),
        ({"debias": 1.0}, "debias=1.0"),
        ({"beta": math.nan}, "beta=nan"),
        ({"alhpa": 0.9}, "Did you mean 'alpha'"),
        ({"in_batch": False, "directions": ALL_DIRECTIONS}, "in_batch=False"),
    ],
)
def test_invalid_setting_is_named_in_error(loss, options, message):
    with pytest.raises(ValueError, match=message):
        loss(make_random_model(TEXTS), **options)


@pytest.mark.parametrize("loss_type", [Denoised, Cached])
def test_duplicate_negative_in_row_counts_once(loss_type):
    model = make_random_model(TEXTS, dtype=np.float64)
    once = preprocess_columns(model, TEXTS[:4], TEXTS[4:8], TEXTS[8:])
    torch.testing.assert_close(
        loss_type(model)([*once, once[2], once[2]], None), losses.MultipleNegativesRankingLoss(model)(once, None)
    )


@pytest.mark.parametrize(
    ("options", "positive", "cause"),
    [({"alpha": 0.95, "in_batch": False}, -1, "alpha masks all"), ({"debias": 0.5}, 1, "Lower debias"), ({}, -1, None)],
)
def test_zero_gradient_cause_is_logged_once(options, positive, cause, caplog):
    queries = np.eye(4, dtype=np.float32)
    model = make_lookup_model(
        dict(zip(TEXTS, np.vstack([queries, positive * queries, queries + 1]), strict=True))
    ).train()
    loss = Denoised(model, **options)
    for _ in range(9):
        loss(preprocess_columns(model, TEXTS[:4], TEXTS[4:8], TEXTS[8:]), None)
    assert caplog.text.count("100% of the rows have no gradient") == bool(cause)
    assert (cause or "") in caplog.text
