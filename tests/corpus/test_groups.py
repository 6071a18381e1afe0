"""A large group is masked like a small one, but its (query, member) pairs are never listed."""

import numpy as np
import pytest
from datasets import Dataset
from support.audits import make_topic_dataset, run_audit
from support.batches import collect_batch_masks
from support.training import make_random_model

from st_hardneg import HardNegativeMiner
from st_hardneg.corpus import relevance
from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.keys import hash_texts
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.integration.lookup import AnchorLookup
from st_hardneg.losses.masks import BatchKeys, BatchMasks
from st_hardneg.retrieval import first_pass
from st_hardneg.retrieval.factory import create_embedder
from st_hardneg.retrieval.hits import Hits


def make_grouped_pairs(size):
    """The even rows form one group, and the others groups of two."""
    rows = range(size)
    texts = {"anchor": [f"ask {n} {n % 7}" for n in rows], "positive": [f"reply {n} {n % 7}" for n in rows]}
    return Dataset.from_dict(texts | {"page": [f"small{n // 4}" if n % 2 else "large" for n in rows]})


@pytest.mark.parametrize("include_positives", [False, True])
@pytest.mark.parametrize("name", ["dense", "bm25", "sparse", "multi"])
def test_masked_search_equals_deeper_search(name, include_positives, load_model, monkeypatch):
    pairs, results = make_grouped_pairs(24), []
    dense = make_random_model([*pairs["anchor"], *pairs["positive"]])
    model = {"dense": dense, "bm25": name}.get(name) or load_model(name)
    options = {"rank_window": (0, 3), "num_negatives": 3, "output_scores": True, "include_positives": include_positives}
    for max_size in (100, 4):
        monkeypatch.setattr(relevance, "MAX_SMALL_SIZE", max_size)
        results.append(HardNegativeMiner(model, pairs, group_column="page", **options)(pairs[:]))
    np.testing.assert_allclose(results[0]["scores"], results[1]["scores"], rtol=1e-5)
    mined = {text for n in range(1, 4) for text in results[1][f"negative_{n}"][::2]}
    assert include_positives or mined <= set(pairs["positive"][1::2])


def test_large_group_does_not_deepen_any_search(monkeypatch):
    """The group's texts are each other's nearest neighbors, so that an unmasked search would have to pass them all."""
    pairs, depths, from_scores = make_grouped_pairs(800), [], Hits.from_scores
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(100, 8))[np.arange(800) // 2 % 100] + np.tile([[4], [0]], (400, 1))
    vectors = {t: centers[n] + rng.normal(0, 0.1, 8) for c in ("anchor", "positive") for n, t in enumerate(pairs[c])}
    monkeypatch.setattr(Hits, "from_scores", lambda scores, ids, k: depths.append(k) or from_scores(scores, ids, k))
    miner = HardNegativeMiner(vectors, pairs, group_column="page", random_negatives=1)
    rows = miner(pairs[:])
    assert miner.report.suspects_per_query > 0 and max(depths) < 400
    assert {text for n in range(1, 5) for text in rows[f"negative_{n}"][::2]} <= set(pairs["positive"][1::2])


@pytest.mark.parametrize("source", ["callback", "collator"])
def test_batch_masks_groups(source, tmp_path):
    pairs = make_grouped_pairs(12)
    expected = {row["anchor"]: {other["positive"] for other in pairs if other["page"] == row["page"]} for row in pairs}
    assert collect_batch_masks(source, pairs, tmp_path, group_column="page") == expected


def test_group_links_are_few_and_span_processes():
    pairs = make_grouped_pairs(400)
    lookup, batches = AnchorLookup(RelevanceIndex(pairs, Columns("anchor", "positive"), group_column="page")), []
    for rows in (pairs[:2], pairs[2:6]):
        keys = np.stack([hash_texts(rows["anchor"]), hash_texts(rows["positive"])])
        batches.append(BatchKeys(0 * keys, keys, 0 * keys, lookup.get_links(keys)))
    assert len(batches[0].links) <= 8
    masks, pages = BatchMasks(BatchKeys.concatenate(batches)), np.array(pairs[:6]["page"])
    assert np.array_equal(masks.get_document_masks(slice(0, 6)).is_masked, pages[:, None] == pages)
    assert np.array_equal(masks.get_doc_to_query_mask(slice(2, 6)), pages[2:, None] == pages)


@pytest.mark.parametrize("unmined_count", [0, 100, 2000])
def test_unmined_group_members_do_not_change_the_result(unmined_count):
    model, pairs, _, _ = make_topic_dataset(20, 20, 10)
    pairs = pairs.map(lambda row: {"page": f"page {int(row['positive'][-1]) % 2}"})
    expected = HardNegativeMiner(model, pairs, group_column="page")
    texts = [*pairs["positive"], *(f"unlabeled {n}" for n in range(unmined_count))]
    pages = [*pairs["page"], *(f"page {n % 2}" for n in range(unmined_count))]
    corpus = Dataset.from_dict({"text": texts, "page": pages}) if unmined_count else texts
    actual = HardNegativeMiner(model, pairs, corpus, group_column="page")
    assert expected.report.suspects_per_query > 0 and actual(pairs[:]) == expected(pairs[:])
    assert actual.report.suspects_per_query == expected.report.suspects_per_query


def test_mined_corpus_must_have_the_group_column():
    pairs = make_grouped_pairs(24)
    with pytest.raises(ValueError, match="corpus as a Dataset that has it"):
        HardNegativeMiner("bm25", pairs, pairs["positive"][:], group_column="page")


def test_audit_of_a_large_group_equals_that_of_a_small_one(monkeypatch):
    model, pairs, corpus, full_labels = make_topic_dataset(10, 10, 5)
    corpus, findings = Dataset.from_dict({"text": corpus, "page": [n % 3 for n in range(len(corpus))]}), []
    for max_size in (100, 4):
        monkeypatch.setattr(relevance, "MAX_SMALL_SIZE", max_size)
        findings.append(run_audit(model, pairs, corpus, full_labels=full_labels, group_column="page").findings)
    assert findings[0].true_per_query == findings[1].true_per_query and 6 <= findings[1].true_per_query <= 7
    assert (findings[0].true_rate, findings[0].top1) == (findings[1].true_rate, findings[1].top1)


def test_two_pass_search_leaves_out_large_groups(load_model, monkeypatch):
    monkeypatch.setattr(relevance, "MAX_SMALL_SIZE", 4)
    monkeypatch.setattr(first_pass, "RECALL_SAMPLE_SIZE", 8)
    monkeypatch.setattr(first_pass, "PAIR_COST", 1)
    pairs = make_grouped_pairs(24)
    labels = RelevanceIndex(pairs, Columns("anchor", "positive"), group_column="page")
    retriever = create_embedder(load_model("multi"), 32).create_retriever(labels, ExecutionContext(), "faiss")
    queries = np.arange(24)
    assert retriever._find_depth(14)
    for query, texts in zip(labels.get_query_texts(queries), retriever.search(queries, 14).ids, strict=True):
        if int(query.split()[1]) % 2 == 0:  # only 13 documents are outside its group, or its positive
            expected = {"", query.replace("ask", "reply"), *pairs["positive"][1::2]}
            assert set(labels.texts[texts]) == expected
