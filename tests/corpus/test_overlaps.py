"""A chunk that overlaps a positive is found whatever its title, and is a negative neither when mined nor in a batch."""

import random

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from support.batches import collect_batch_masks
from support.training import make_random_model

from st_hardneg import HardNegativeMiner
from st_hardneg.corpus import overlaps
from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.overlaps import is_overlapping_chunk
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import TextColumn, TextTable

JOINS = ["{1}", "{} {}", "{}: {}", "{} - {}", "# {}\n\n{}", "{} [SEP] {}", "title: {} | text: {}"]
WINDOW, STEP = 150, 90


def make_text(length, alphabet="abcdefghij  ", seed=0):
    return " ".join("".join(random.Random(seed).choices(alphabet, k=2 * length)).split())[:length]


def make_chunks(count, **options):
    text = make_text(count * STEP + WINDOW, **options)
    return [text[index * STEP :][:WINDOW] for index in range(count)]


def find_overlapping(positives, corpus):
    """Return, for each of `positives`, the indices of the documents of `corpus` that are masked or vetoed for it."""
    pairs = Dataset.from_dict({"q": [f"q{index}" for index in range(len(positives))], "d": positives})
    labels = RelevanceIndex(pairs, Columns("q", "d"), corpus=corpus)
    matrix = (labels.overlaps + labels.positives)[labels.row_queries][:, labels.texts.source_ids[0]]
    return [np.flatnonzero(row).tolist() for row in matrix.toarray()]


@pytest.mark.parametrize("alphabet", ["abcdefghij  ", "山川日月水火木金土，"])
@pytest.mark.parametrize("title", ["Tides", "On the tides of the northern coast, and how they were first measured."])
def test_overlap_is_found_under_any_titles(title, alphabet):
    chunks = make_chunks(5, alphabet=alphabet)
    for corpus_join in JOINS:
        positives = [join.format(title, chunks[2]) for join in JOINS]
        corpus = [corpus_join.format(title, chunk) for chunk in chunks]
        assert find_overlapping(positives, corpus) == [[1, 2, 3]] * len(JOINS), corpus_join


def test_contained_chunks_are_found_under_titles():
    text, title = make_text(900), "Tides"
    chunks = [text[:200], text[300:500], text[700:], make_text(200, seed=1)]
    for positive in (text, f"{title}\n{text}"):
        assert find_overlapping([positive], [f"{title}\n{chunk}" for chunk in chunks]) == [[0, 1, 2]]
    assert find_overlapping([f"{title}\n{chunk}" for chunk in chunks], [text]) == [[0], [0], [0], []]


def test_title_column_allows_a_title_of_any_length():
    chunks, title = make_chunks(5), make_text(400, seed=1)
    corpus = Dataset.from_dict({"title": [title] * 5, "text": [f"{title} {chunk}" for chunk in chunks]})
    assert find_overlapping([chunks[2][2:-2]], corpus) == [[1, 2, 3]]


def test_templates_and_edits_are_not_overlaps():
    phrase = "can be ordered online, and is delivered within three working days."
    for template in (f"{{}} {phrase}", f"{phrase} {{}}", f"Yes: {{0}} {phrase} Ask for {{0}}."):
        texts = [template.format(name) for name in ("A desk", "A lamp", "An oak shelf with five boards")]
        assert find_overlapping(texts, texts) == [[0], [1], [2]]
    assert not is_overlapping_chunk(f"The desk {phrase}", f"The desk never {phrase}")


def test_boilerplate_is_not_compared_pairwise(monkeypatch):
    header, footer, calls = make_text(90, seed=1), make_text(90, seed=2), []
    monkeypatch.setattr(overlaps, "_classify_overlap", lambda *texts: calls.append(texts) or 0)
    texts = [f"{header} item {index:04} {footer}" for index in range(400)]
    assert find_overlapping(texts, texts) == [[index] for index in range(400)]
    assert len(calls) <= len(texts)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 200), st.sampled_from([47, 48, 49, 64, 97, 200])), min_size=2, max_size=12))
def test_hashes_find_every_overlap_of_windows(windows):
    text = make_text(400, "abcdefghijé山")
    texts = [text[start : start + length] for start, length in windows]
    expected = [
        [index for index, (s, n) in enumerate(windows) if min(s + n, a + b) - max(s, a) >= 48 or (s, n) == (a, b)]
        for a, b in windows
    ]
    assert find_overlapping(texts, texts) == expected


def test_miner_vetoes_titled_chunks():
    chunks, queries = make_chunks(6), ["q2", "q5"]
    corpus = Dataset.from_dict({"title": ["Tides"] * 6, "text": [f"Tides {chunk}" for chunk in chunks]})
    pairs = Dataset.from_dict({"anchor": queries, "positive": [chunks[2], chunks[5]]})
    model = make_random_model([*queries, *corpus["text"]])
    rows = HardNegativeMiner(model, pairs, corpus, num_negatives=4, rank_window=(0, 6))(pairs[:])
    mined = [{list(corpus["text"]).index(rows[f"negative_{n}"][row]) for n in range(1, 5)} for row in range(2)]
    assert mined == [{0, 4, 5}, {0, 1, 2, 3}]


@pytest.mark.parametrize("source", ["callback", "collator"])
def test_batch_masks_overlapping_chunks(source, tmp_path):
    chunks = [f"Tides\n{chunk}" for chunk in make_chunks(8)]
    pairs = Dataset.from_dict({"anchor": [f"q{index}" for index in range(8)], "positive": chunks})
    masked = collect_batch_masks(source, pairs, tmp_path)
    assert masked == {f"q{index}": set(chunks[max(index - 1, 0) : index + 2]) for index in range(8)}


def test_footer_is_boilerplate_at_any_offset(monkeypatch):
    """The lengths vary, so fewer than `MAX_SHARED_COUNT` texts have the footer at each offset of the stride."""
    rng, compared, classify = np.random.default_rng(0), [], overlaps._classify_overlap
    footer = " This message is confidential and intended only for the addressee named above."
    bodies = [rng.bytes(rng.integers(60, 90)).hex()[index % 2 :] for index in range(300)]
    texts = [body + footer for body in [*bodies, bodies[0][-60:] + "and so on"]]
    texts[0] = bodies[0]
    monkeypatch.setattr(overlaps, "_classify_overlap", lambda *pair: compared.append(pair) or classify(*pair))
    pairs = overlaps.find_overlaps(TextTable([TextColumn("text", texts)], None), np.arange(300), np.arange(301))
    assert np.transpose(pairs).tolist() == [[0, 300]] and len(compared) == 1
