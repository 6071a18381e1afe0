import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Router
from support.training import make_lookup_model, make_random_model

from st_hardneg import HardNegativeMiner, to_layout
from st_hardneg.corpus import text_table
from st_hardneg.corpus.overlaps import is_overlapping_chunk
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding import context
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.judges.overlap import compute_jaccard
from st_hardneg.retrieval.index import DenseIndex

QUERIES, DOCUMENTS = [f"q{n}" for n in range(6)], [f"d{n}" for n in range(40)]
LABELS = st.lists(
    st.tuples(st.sampled_from(QUERIES + DOCUMENTS[:2]), st.sampled_from(DOCUMENTS)), min_size=1, max_size=9
)


def make_pairs(rows):
    return Dataset.from_list([dict(zip(("anchor", "positive"), row, strict=True)) for row in rows])


def run_miner(model, pairs, corpus=None, **options):
    miner = HardNegativeMiner(model, pairs, corpus, show_progress_bar=False, **options)
    added = miner(pairs[:])
    return [list(row) for row in zip(*(added[name] for name in miner.negative_columns), strict=True)], miner


def rank_documents(model, query, corpus, rows):
    scores = dict(zip(corpus, model.similarity(model.encode([query]), model.encode(corpus))[0].tolist(), strict=True))
    positives = [document for anchor, document in rows if anchor == query]
    others = sorted(set(corpus) - {query, *positives}, key=lambda text: -scores[text])
    return others, scores, min(scores[text] for text in positives)


@given(LABELS, st.integers(0, 8), st.integers(3, 12), st.sampled_from([None, 0.9, 0.3]), st.integers(0, 5))
def test_window_and_alpha_match_naive_loops(rows, lo, window_size, alpha, seed):
    model = make_random_model(QUERIES + DOCUMENTS, seed)
    in_window, allowed = [], []
    for query, _ in rows:
        others, scores, positive = rank_documents(model, query, DOCUMENTS, rows)
        allowed.append([d for d in others[lo:] if alpha is None or scores[d] <= positive - (1 - alpha) * abs(positive)])
        in_window.append([d for d in allowed[-1] if d in others[: lo + window_size]])
    options = {"num_negatives": 3, "rank_window": (lo, lo + window_size), "alpha": alpha}
    if 2 * allowed.count([]) > len(rows):
        with pytest.raises(ValueError, match=f"Row {allowed.index([])} .* no possible negative.*alpha"):
            run_miner(model, make_pairs(rows), DOCUMENTS, **options)
        return
    top, miner = run_miner(model, make_pairs(rows), DOCUMENTS, sampling="top", **options)
    assert top == [((texts or [""]) * 3)[:3] for texts in allowed]
    assert miner.report.short_rows == sum(0 < len(texts) < 3 for texts in allowed)
    assert miner.report.empty_rows == allowed.count([])
    assert miner.report.deeper_rows == sum(len(w) < min(3, len(a)) for w, a in zip(in_window, allowed, strict=True))
    per_query = {query: window for (query, _), window in zip(rows, in_window, strict=True)}
    assert miner.report.rejected["alpha"] == sum(window_size - len(window) for window in per_query.values())
    for sampled, window, best in zip(
        run_miner(model, make_pairs(rows), DOCUMENTS, **options)[0], in_window, top, strict=True
    ):
        assert len(set(sampled) & set(window)) == 3 if len(window) >= 3 else sampled == best


@given(LABELS, st.sampled_from([{}, {"proposers": "bm25"}, {"proposers": ["model", "bm25"]}, {"engine": "faiss"}]))
def test_miner_skips_positives_query_texts_and_excluded_texts(rows, options):
    model = make_random_model(QUERIES + DOCUMENTS)
    corpus = [*DOCUMENTS[:30], *(f" {text}\n" for text in DOCUMENTS[:30]), *QUERIES, "", None]
    for (query, _), negatives in zip(
        rows, run_miner(model, make_pairs(rows), corpus, exclude=["d5 "], **options)[0], strict=True
    ):
        assert set(negatives) <= {*DOCUMENTS[:30], *QUERIES} - {query, "d5", *(d for q, d in rows if q == query)}
        assert len(set(negatives)) == 4


def make_topics(count, size, noise, seed=0):
    """Each topic has `size` documents and as many queries; a query's label is any document of its topic."""
    rng, vectors, rows = np.random.default_rng(seed), {}, []
    for topic in range(count):
        centroid = rng.normal(size=48)
        for name in (f"{role}{seed}-{topic}-{n}" for role in "qd" for n in range(size)):
            vectors[name] = (centroid + noise * rng.normal(size=48)).astype(np.float32)
        rows += [(f"q{seed}-{topic}-{n}", f"d{seed}-{topic}-{rng.integers(size)}") for n in range(size)]
    return vectors, rows


def measure_false_negative_rate(vectors, rows, **options):
    negatives, miner = run_miner(
        make_lookup_model(vectors), make_pairs(rows), [t for t in vectors if t[0] == "d"], **options
    )
    is_false_negative = [
        [q.rsplit("-", 1)[0][1:] == d.rsplit("-", 1)[0][1:] for d in texts]
        for (q, _), texts in zip(rows, negatives, strict=True)
    ]
    return np.mean(is_false_negative), miner.report


def test_auto_window_excludes_and_reports_false_negatives():
    vectors, rows = make_topics(30, 20, noise=1.0)
    rate, report = measure_false_negative_rate(vectors, rows)
    assert measure_false_negative_rate(vectors, rows, rank_window=(0, 4))[0] > 0.95
    assert rate < 0.35
    assert 0.5 < report.tau_plus / (19 / 600) < 2  # the estimate is biased upward
    assert "labels are the problem" in str(report)


def test_features_describe_a_mapped_stream():
    vectors, rows = make_topics(20, 1, noise=0.5)
    pairs = make_pairs(rows)
    miner = HardNegativeMiner(make_lookup_model(vectors), pairs, output_scores=True)
    stream = pairs.to_iterable_dataset().map(miner, batched=True, features=miner.features)
    assert stream.column_names == [*miner.columns, "scores"]
    assert [row["negative_1"] for row in stream] == miner(pairs[:])["negative_1"]


def test_fixed_window_reports_no_estimate():
    report = measure_false_negative_rate(*make_topics(5, 20, noise=1.0), rank_window=(0, 100))[1]
    assert np.isnan([report.suspects_per_query, report.doubtful_per_query, report.tau_plus]).all()
    assert "were not estimated" in str(report) and "suspects per query" not in str(report)


@pytest.mark.parametrize(
    ("row_count", "options", "uses_corpus"),
    [
        (64, {}, False),
        (63, {}, True),
        (64, {"rank_window": (0, 6)}, True),
        (64, {"mine_from": "corpus"}, True),
        (20, {"mine_from": "pairs", "rank_window": (0, 6)}, False),
    ],
)
def test_mine_from_selects_the_documents(row_count, options, uses_corpus):
    vectors, rows = make_topics(200, 1, noise=0.5)
    model, pairs = make_lookup_model(vectors), make_pairs(rows[:row_count])
    negatives, miner = run_miner(model, pairs, [text for text in vectors if text[0] == "d"], **options)
    assert bool(set().union(*negatives) - set(pairs["positive"])) == uses_corpus
    assert model[0].encoded - row_count == miner.report.documents == (200 if uses_corpus else row_count)
    assert uses_corpus or negatives == run_miner(model, pairs, None, **options)[0]


def test_auto_window_finds_no_suspects_in_clean_data_with_wrong_labels():
    vectors, rows = make_topics(300, 1, noise=0.5)
    rows[:100] = [(query, rows[-n - 1][1]) for n, (query, _) in enumerate(rows[:100])]
    assert measure_false_negative_rate(vectors, rows)[1].suspects_per_query == 0


def test_auto_window_estimates_each_region_separately():
    (noisy, noisy_rows), (clean, clean_rows) = make_topics(20, 20, 1.0), make_topics(400, 1, 0.5, seed=1)
    vectors = {
        text: np.append(v, [4.0 if text in noisy else -4.0]).astype(np.float32) for text, v in (noisy | clean).items()
    }
    assert (
        5 < measure_false_negative_rate(vectors, noisy_rows + clean_rows)[1].suspects_per_query <= 16
    )  # 32 for the half with 19


def test_auto_window_handles_a_model_that_memorized_the_pairs():
    vectors, rows = make_topics(30, 20, noise=0.4)
    for query, document in rows:
        vectors[query] = 0.92 * vectors[query] + 0.08 * vectors[document]
    assert (
        measure_false_negative_rate(vectors, rows)[0]
        < 0.6
        < 0.9
        < measure_false_negative_rate(vectors, rows, rank_window=(0, 4))[0]
    )


def test_sampled_queries_are_not_searched_again(monkeypatch):
    vectors, rows = make_topics(600, 1, noise=0.5)
    monkeypatch.setattr("st_hardneg.suspects.counts.SAMPLE_SIZE", 100)
    calls, search = [], DenseIndex.search
    monkeypatch.setattr(DenseIndex, "search", lambda self, batch, k: calls.append(len(batch)) or search(self, batch, k))
    inputs = make_lookup_model(vectors), make_pairs(rows), [text for text in vectors if text[0] == "d"]
    negatives = run_miner(*inputs, sampling="top")[0]
    assert (calls[0], calls[-1]) == (100, 500)
    assert negatives == run_miner(*inputs, sampling="top", rank_window=(0, 4))[0]


def test_map_preserves_rows_and_columns_for_any_batching(model, pairs, corpus):
    pairs = Dataset.from_dict({"query_id": list(map(str, range(48))), **pairs[:], "source": ["faq page"] * 48})
    miner = HardNegativeMiner(model, pairs, corpus, output_scores=True, corpus_prompt="passage: ")
    mined = pairs.map(miner, batched=True)
    assert mined.select_columns(pairs.column_names)[:] == pairs[:]
    assert miner.columns == ["anchor", "positive", *(f"negative_{n}" for n in (1, 2, 3, 4))]
    assert miner.prompts == dict.fromkeys(miner.columns[1:], "passage: ")
    assert mined[:] == pairs.map(miner, batched=True, batch_size=5, num_proc=2)[:] == pairs.map(miner)[:]
    assert mined.to_list() == list(pairs.to_iterable_dataset().map(miner, batched=True))
    assert len(pickle.dumps(miner)) < 50_000
    row = mined[7]
    documents = model.encode([row[name] for name in miner.columns[1:]], prompt="passage: ")
    assert row["scores"] == pytest.approx(
        model.similarity(model.encode(row["anchor"]), documents)[0].tolist(), abs=1e-5
    )
    with pytest.raises(ValueError, match="'unknown' is not among the pairs"):
        miner({"anchor": ["unknown"], "positive": ["x"]})


def test_sample_depends_only_on_the_seed(model, pairs, corpus):
    first = run_miner(model, pairs, corpus, rank_window=(0, 30))[0]
    assert (
        first
        == run_miner(model, pairs.select(range(47, -1, -1)), corpus[::-1], rank_window=(0, 30), batch_size=3)[0][::-1]
    )
    assert first != run_miner(model, pairs, corpus, rank_window=(0, 30), seed=1)[0]
    assert HardNegativeMiner(model, pairs.to_iterable_dataset(), corpus)(pairs[:]) == HardNegativeMiner(
        model, pairs, corpus
    )(pairs[:])


def test_map_fingerprint_distinguishes_miners(model, pairs, tmp_path):
    pairs.save_to_disk(tmp_path)
    stored = Dataset.load_from_disk(tmp_path)
    first, second = (stored.map(HardNegativeMiner(model, stored, seed=seed), batched=True) for seed in (0, 1))
    assert first[:] != second[:]


def test_miner_preserves_existing_negatives(model, pairs):
    pairs = pairs.add_column("negative_1", list(pairs["positive"])[::-1])
    negatives, miner = run_miner(model, pairs, num_negatives=46)
    assert miner.negative_columns[0] == "negative_2"
    assert all(existing not in mined for existing, mined in zip(pairs["negative_1"], negatives, strict=True))


def test_normalized_duplicates_of_a_positive_are_masked(model):
    long = "word " * 80
    rows = [("coffee", "Café AB-1"), ("COFFEE", "tea"), ("words", long + "x")]
    corpus = ["Cafe\u0301  AB-1", "CAFÉ ab-1", "ｔｅａ", "Coffee", long + "y", "other"]
    first, second, third = map(set, run_miner(model, make_pairs(rows), corpus, veto_overlap=False)[0])
    assert first == second == {long + "y", "other"}
    assert long + "y" not in third
    cased = make_random_model(["q", "AB-1", "ab-1"])
    assert run_miner(cased, make_pairs([("q", "AB-1")]), ["AB-1", "ab-1"], num_negatives=1)[0] == [["ab-1"]]


def test_skewed_labels_do_not_deepen_the_search_of_other_rows(monkeypatch):
    documents = [f"d{n}" for n in range(10_050)]
    model = make_random_model([*documents, *(f"q{n}" for n in range(100_001))], width=4)
    monkeypatch.setattr(
        DenseEncoder, "__call__", lambda self, texts: self.model(self.tokenizer(texts))["sentence_embedding"].detach()
    )
    wide = [("q0", document) for document in documents[:10_000]] + [("q1", "d10001")]
    assert set(run_miner(model, make_pairs(wide), documents)[0][0]) <= set(documents[10_000:])
    negatives, _ = run_miner(
        model, make_pairs([(f"q{n}", "d0") for n in range(100_000)]), ["d0", "d1"], num_negatives=1
    )
    assert negatives == [["d1"]] * 100_000


def test_low_scoring_positive_triggers_a_deeper_search():
    vectors = {f"d{n}": np.array([np.cos(n / 1000), np.sin(n / 1000)], np.float32) for n in range(3000)}
    model = make_lookup_model(vectors | {"q": vectors["d0"]})
    (negatives,), miner = run_miner(model, make_pairs([("q", "d2000")]), list(vectors), rank_window=(0, 10), alpha=1.0)
    assert min(int(text[1:]) for text in negatives) > 2000
    assert miner.report.deeper_rows == 1
    assert "strictest filter is alpha" in str(miner.report)


def test_overlapping_chunks_are_vetoed_but_a_shared_template_is_not(model):
    words = [f"word{n}" for n in range(100)]
    chunks = [" ".join(words[start : start + 30]) for start in range(0, 75, 15)]
    assert set(run_miner(model, make_pairs([("word40", chunks[2])]), chunks)[0][0]) == {chunks[0], chunks[4]}
    template = "These resources address the diagnosis or the management of {}, and more can be found in the registry."
    assert not is_overlapping_chunk(template.format("gout"), template.format("acne"))
    assert is_overlapping_chunk(chunks[0], " ".join(words[5:25]))
    copy = template.format("gout!")
    assert compute_jaccard(template.format("gout"), copy) > 0.8
    assert run_miner(model, make_pairs([("q", template.format("gout"))]), [copy, "x"], near_duplicates=0.8)[0] == [
        ["x"] * 4
    ]


def test_group_and_match_columns_restrict_the_candidates():
    corpus = Dataset.from_dict(
        {"id": DOCUMENTS, "text": DOCUMENTS, "page": np.arange(40) // 10, "lang": ["en", "fr"] * 20}
    )
    options = {"group_column": "page", "match_column": "lang", "num_negatives": 15, "rank_window": (0, 15)}
    negatives, _ = run_miner(make_random_model(QUERIES + DOCUMENTS), make_pairs([("q0", "d3")]), corpus, **options)
    assert set(negatives[0]) == set(DOCUMENTS[11::2])


def test_random_negatives_are_found_under_a_selective_match_column():
    documents = [f"d{n}" for n in range(2000)]
    corpus = Dataset.from_dict({"text": documents, "shop": np.arange(2000) % 50})
    rows = make_pairs(zip(QUERIES, documents, strict=False))
    negatives, _ = run_miner(
        make_random_model(QUERIES + documents), rows, corpus, match_column="shop", random_negatives=2
    )
    for shop, row in enumerate(negatives):
        assert len(set(row)) == 4 and set(row) <= set(documents[shop + 50 :: 50])


def test_guide_judge_function_and_other_proposer_match_naive_rankings():
    model, other = (make_random_model(QUERIES + DOCUMENTS, seed) for seed in (0, 1))
    other_ranking = rank_documents(other, "q0", DOCUMENTS, [("q0", "d0")])[0]
    rows, options = [("q0", other_ranking[10])], {"sampling": "top", "rank_window": (0, 30)}
    model_ranking = rank_documents(model, "q0", DOCUMENTS, rows)[0]
    other_ranking, scores, positive = rank_documents(other, "q0", DOCUMENTS, rows)
    assert run_miner(model, make_pairs(rows), DOCUMENTS, proposers=other, **options)[0] == [other_ranking[:4]]
    assert run_miner(model, make_pairs(rows), DOCUMENTS, guide=other, **options)[0] == [
        [d for d in model_ranking if scores[d] <= positive][:4]
    ]
    assert run_miner(model, make_pairs(rows), DOCUMENTS, judges=[lambda q, p, d: d in model_ranking[:2]], **options)[
        0
    ] == [model_ranking[2:6]]


def test_lazy_cross_encoder_matches_exhaustive_scoring(model, pairs, corpus):
    teacher = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    rows = [(pairs[0]["anchor"], pairs[12]["positive"]), (pairs[7]["anchor"], pairs[7]["positive"])]
    expected = []
    for query, positive in rows:
        window = rank_documents(model, query, corpus, rows)[0][:60]
        threshold, *ratings = teacher.predict(
            [(query, d) for d in [positive, *window]], activation_fn=torch.nn.Identity()
        )
        expected.append((threshold, [(d, r) for d, r in zip(window, ratings, strict=True) if r <= threshold][:4]))
    calls, predict = [], teacher.predict
    teacher.predict = lambda texts, **options: calls.extend(texts) or predict(texts, **options)
    options = {"rank_window": (0, 60), "sampling": "top", "output_scores": True}
    negatives, miner = run_miner(model, make_pairs(rows), corpus, cross_encoder=teacher, **options)
    assert negatives == [[d for d, _ in selected] for _, selected in expected]
    assert len(set(calls)) == len(calls) == 2 * 5 + miner.report.rejected["cross_encoder"] > 10
    np.testing.assert_allclose(
        miner(make_pairs(rows)[:])["scores"], [[b, *(r for _, r in k)] for b, k in expected], atol=1e-3
    )


def test_miner_reports_routes_and_prompts(model, pairs):
    router = Router({"ask": [model[0], Pooling(384, "cls")], "tell": [model[0], Pooling(384)]})
    routed = SentenceTransformer(modules=[router], prompts={"query": "q: ", "document": "p: "}, device="cpu")
    _, miner = run_miner(routed, pairs, router_mapping={"anchor": "ask", "positive": "tell"}, num_negatives=1)
    assert miner.router_mapping == {"anchor": "ask", "positive": "tell", "negative_1": "tell"}
    assert miner.prompts == {"anchor": "q: ", "positive": "p: ", "negative_1": "p: "}


def test_mining_preserves_training_mode_and_random_state(model, pairs):
    model.train()[1].eval()
    before = (
        [m.training for m in model.modules()],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
    run_miner(model, pairs)
    assert before == (
        [m.training for m in model.modules()],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )


def test_cache_resumes_and_is_invalidated_by_any_change(model, pairs, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(context, "BLOCK_SIZE", 16)
    counts, encode, save = [], DenseEncoder.__call__, np.save
    monkeypatch.setattr(DenseEncoder, "__call__", lambda self, texts: counts.append(len(texts)) or encode(self, texts))

    def mine_and_count_encoded(corpus=corpus, **options):
        counts.clear()
        return run_miner(model, pairs, corpus, cache_dir=tmp_path, **options)[0], sum(counts)

    def save_to_full_disk(path, array):
        if sum(counts) > 64:
            path.write_bytes(b"\x93NUMPY")
            raise OSError(28, "No space left on device")
        save(path, array)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "save", save_to_full_disk)
        mine_and_count_encoded()
    expected = run_miner(model, pairs, corpus)[0]
    assert mine_and_count_encoded() == (expected, 128 - 64)
    assert mine_and_count_encoded() == (expected, 0)
    assert mine_and_count_encoded(corpus_prompt="p: ")[1] == 80
    assert mine_and_count_encoded([*corpus[:-1], "new"])[1] == 16
    model.max_seq_length = 32
    assert mine_and_count_encoded()[1] == 128
    next(model.parameters()).data[5, 5] += 1
    assert mine_and_count_encoded()[1] == 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_negatives": 9, "rank_window": (2, 6)}, r"num_negatives=9 .* rank_window=\(2, 6\)"),
        ({"num_negatives": 0}, "num_negatives=0"),
        ({"rank_window": (500, 600)}, "48 usable documents"),
        ({"sampling": "best"}, "sampling='best'"),
        ({"num_negative": 2}, "Did you mean 'num_negatives'"),
        ({"anchor_column": "ancor"}, "Did you mean 'anchor'"),
        ({"group_column": "page"}, "no column 'page'"),
        ({"corpus": "one text"}, "list of texts"),
        ({"corpus": []}, "0 usable documents"),
        ({"corpus": ["a", 5]}, "Row 1 of 'corpus' holds a int"),
        ({"corpus": ["x" * 201]}, "limit is 200"),
        ({"judges": ["strict"]}, "A judge is a function"),
        ({"pairs": make_pairs([("a", "b"), (" ", "c")])}, "Row 1 has an empty 'anchor'"),
        ({"pairs": make_pairs([("a", "b"), ("c", None)])}, "Row 1 has an empty 'positive'"),
        ({"pairs": make_pairs([("a", {"bytes": b"", "path": "x.png"})])}, "only text"),
        ({"pairs": Dataset.from_dict({"text": ["a"], "id": ["b"]})}, "anchor and a positive"),
        ({"pairs": DatasetDict({"train": make_pairs([("a", "b")])})}, "Pick one of its sets"),
    ],
)
def test_invalid_input_fails_before_any_encoding(shared_model, pairs, monkeypatch, change, message):
    monkeypatch.setattr(DenseEncoder, "__call__", lambda *_: pytest.fail("encoded"))
    monkeypatch.setattr(text_table, "MAX_TEXT_CHARACTERS", 200)
    with pytest.raises((ValueError, TypeError), match=message):
        HardNegativeMiner(shared_model, **{"pairs": pairs} | change)


def test_importing_the_package_does_not_import_faiss():
    code = "import sys; from st_hardneg import *; print('faiss' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("untitled", ["pairs", "corpus"])
def test_document_matches_with_and_without_its_title(untitled, caplog):
    bodies, titles = [f"Body {n}." for n in range(6)], [f"Title {n}" for n in range(6)]
    titled = [f"{title} {body}" for title, body in zip(titles, bodies, strict=True)]
    positives, texts = (bodies, titled) if untitled == "pairs" else (titled, bodies)
    model, rows = make_random_model(QUERIES + bodies + titled), make_pairs(zip(QUERIES, positives, strict=True))
    corpus = Dataset.from_dict({"title": titles, "text": texts})
    negatives, _ = run_miner(model, rows, corpus, num_negatives=5, rank_window=(0, 5), exclude=positives[:1])
    assert [set(row) for row in negatives] == [set(texts[1:]) - {text} for text in texts]
    assert "nothing was excluded" not in caplog.text
    run_miner(model, rows, corpus, exclude=["another text"])
    assert "nothing was excluded" in caplog.text


def test_row_without_negatives_is_kept_and_counted():
    vectors, rows = make_topics(200, 1, noise=0.1)
    vectors[rows[0][1]] = -vectors[rows[0][0]]
    negatives, miner = run_miner(make_lookup_model(vectors), make_pairs(rows), alpha=0.95)
    assert (negatives[0], miner.report.empty_rows) == ([""] * 4, 1)
    assert all(all(texts) for texts in negatives[1:]) and "1 rows got no negative" in str(miner.report)


def test_rows_that_list_every_other_document_get_no_negative():
    classes = DOCUMENTS[:3]
    rows = make_pairs(zip(QUERIES, classes * 2, strict=True))
    rows = rows.add_column("negatives", [[other for other in classes if other != label] for label in classes * 2])
    assert run_miner(make_random_model(QUERIES + classes), rows)[1].report.empty_rows == 6


def test_scores_cover_every_negative_and_excluded_negatives_are_blanked():
    model = make_random_model([*QUERIES, *DOCUMENTS, "own", ""])
    rows = make_pairs(zip(QUERIES[:2], DOCUMENTS, strict=False)).add_column("negative", ["own", "d9"])
    rows = rows.add_column("negatives", [["d9", "d8"], []])
    miner = HardNegativeMiner(model, rows, DOCUMENTS, exclude=["d9"], output_scores=True, num_negatives=2)
    mined = rows.map(miner, batched=True)
    assert (mined["negative"][:], mined["negatives"][:]) == (["own", ""], [["", "d8"], []])
    for row in mined:
        texts = [row["positive"], row["negative"], *row["negatives"], row["negative_1"], row["negative_2"]]
        expected = model.similarity(model.encode([row["anchor"]]), model.encode(texts))[0]
        assert row["scores"] == pytest.approx(expected.tolist(), abs=1e-5)
    only_mined = to_layout(mined, negative_columns=miner.negative_columns)
    assert only_mined["scores"][:] == [[scores[0], *scores[-2:]] for scores in mined["scores"]]


def test_tokenizer_collisions_are_reported_with_their_cause(model, pairs, corpus, caplog):
    thai = ["ฝฟ" + "ฆฌฏฐฑฒฬฮ"[n // 8] + "ฆฌฏฐฑฒฬฮ"[n % 8] for n in range(64)]
    with pytest.raises(ValueError, match=r"cannot tell 127 of the 128 .* vocabulary lacks"):
        run_miner(model, make_pairs([(text, text * 2) for text in thai]))
    run_miner(model, pairs, [*corpus, *("the same header " * 30 + end for end in "abc"), corpus[0].upper()])
    assert "cannot tell 2 of the 132 distinct texts from another one: they differ only past its token" in caplog.text


@pytest.mark.parametrize(
    "stored", [{"prompts": {"query": "ask: "}, "default_prompt_name": "query"}, {"prompts": {"passage": "text: "}}]
)
def test_embeddings_match_encode_query_and_encode_document(model_path, pairs, stored):
    model, texts = SentenceTransformer(model_path, truncate_dim=64, **stored), list(pairs["positive"])
    for encoder, encode in zip(
        DenseEncoder.create_pair(model, 5), (model.encode_query, model.encode_document), strict=True
    ):
        np.testing.assert_allclose(encoder(texts), encode(texts, normalize_embeddings=True), atol=1e-5)


def test_proposer_accepts_prompts(model, pairs, corpus):
    prompts = {"query_prompt": "about cats: ", "corpus_prompt": "about dogs: "}
    proposed = run_miner(model, pairs, corpus, proposers={"model": model, **prompts})[0]
    assert proposed == run_miner(model, pairs, corpus, **prompts)[0] != run_miner(model, pairs, corpus)[0]


def test_tensor_cached_during_mining_supports_backward(model, pairs):
    cache = {}

    def scale_embeddings(_, __, output):
        return output | {
            "sentence_embedding": output["sentence_embedding"] * cache.setdefault("scale", torch.ones(384))
        }

    model[1].register_forward_hook(scale_embeddings)
    run_miner(model, pairs)
    model(model.preprocess(["a"]))["sentence_embedding"][0, 0].backward()
    assert model[0].auto_model.embeddings.LayerNorm.weight.grad.any()


def test_spilled_vectors_leave_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("st_hardneg.corpus.vector_store.MEMORY_BYTES", 0)
    vectors, store = torch.rand(6, 3), VectorStore(range(6), ProcessGroup())
    for block in vectors.split(4):
        store.append(block)
    assert torch.equal(store.take(np.arange(6)), vectors) and not list(tmp_path.iterdir())
