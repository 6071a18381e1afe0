"""The cases of the quality benchmark: seven public sets, and variants whose labels are made as real ones are.

A case is named SET or SET-VARIANT. A variant changes the training labels or the relevance.
"""

import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import MODEL, RetrievalData, group_by_query, load_dataset
from sentence_transformers import SentenceTransformer

# The defaults were chosen on the dev splits of sets other than wordnet and banking77.
FAMILIES = {
    "natural": ["squad", "codenn", "wordnet", "medquad", "scifact"],
    "many positives": [
        *("clinc150", "clinc150-words", "clinc150-few"),
        *("banking77", "banking77-words", "banking77-easy30"),
    ],
}
MAX_TRAINING_QUERIES = 6000
MIN_SEEN_QUERIES = 200


def load_base_model(name: str = MODEL, tokens: int = 128, **config) -> SentenceTransformer:
    model = SentenceTransformer(name, config_kwargs=config)
    model.max_seq_length = tokens
    return model


def limit_training_queries(data: RetrievalData) -> RetrievalData:
    """Keep `MAX_TRAINING_QUERIES` rows. Other rows whose positive stays labeled become the test split `seen`."""
    rows = random.Random(0).sample(data.train, len(data.train))
    train, unused = rows[:MAX_TRAINING_QUERIES], rows[MAX_TRAINING_QUERIES:]
    queries, positives = map(set, zip(*train, strict=True))
    seen = [(query, text) for query, text in unused if text in positives and query not in queries]
    full = [(query, text) for query, text in data.full if query in queries]
    return replace(data, train=train, full=full, seen=seen * (len(seen) >= MIN_SEEN_QUERIES)) if unused else data


def relabel_queries(data: RetrievalData, choose_label) -> RetrievalData:
    """Each training query gets the label `choose(query, its relevant documents, its present label)`."""
    relevant = group_by_query(data.full)
    return replace(
        data, train=[(query, choose_label(query, sorted(relevant[query]), label)) for query, label in data.train]
    )


def label_top_ranked(data: RetrievalData, vectors, fraction: float, depth: int) -> RetrievalData:
    """For `share` of the queries, the label is one of the base model's `depth` best relevant documents."""
    rng = random.Random(0)

    def choose_label(query, relevant, label):
        best = sorted(relevant, key=lambda text: -vectors[query] @ vectors[text])[:depth]
        return rng.choice(best) if rng.random() < fraction else label

    return relabel_queries(data, choose_label)


def label_by_word_overlap(data: RetrievalData) -> RetrievalData:
    """The label is the relevant document that shares most words with the query, as a keyword search would find it."""

    def split_words(text):
        return set(re.findall(r"\w+", text.lower()))

    def compute_jaccard(a, b):
        return len(split_words(a) & split_words(b)) / len(split_words(a) | split_words(b))

    return relabel_queries(
        data, lambda query, relevant, _: max(relevant, key=lambda text: compute_jaccard(query, text))
    )


def replace_relevance(data: RetrievalData, corpus: list[str], map_relevant) -> RetrievalData:
    """Another relevance: `answers_of` maps a query's relevant documents to its new ones. Labels are drawn evenly."""
    rng = random.Random(0)

    def map_rows(rows):
        return [
            (query, text) for query, texts in group_by_query(rows).items() for text in map_relevant(frozenset(texts))
        ]

    changed_data = RetrievalData(corpus, data.train, map_rows(data.full), map_rows(data.dev), map_rows(data.test))
    return relabel_queries(changed_data, lambda _, relevant, __: rng.choice(relevant))


def list_classes(data: RetrievalData) -> list[frozenset[str]]:
    return sorted({frozenset(texts) for texts in group_by_query(data.full + data.dev + data.test).values()}, key=sorted)


def subsample_classes(data: RetrievalData) -> RetrievalData:
    """Each class keeps 2 to 5 of its documents."""
    rng = random.Random(0)
    subsampled = {texts: rng.sample(sorted(texts), min(len(texts), rng.randint(2, 5))) for texts in list_classes(data)}
    return replace_relevance(data, sorted({text for texts in subsampled.values() for text in texts}), subsampled.get)


def split_documents(data: RetrievalData) -> RetrievalData:
    """Each document is cut into 2 to 5 parts, all of which answer its queries."""
    rng, cut = random.Random(0), {}
    for text in data.corpus:
        pieces = np.array_split(text.split()[:100], rng.randint(2, 5))
        cut[text] = [" ".join(piece) for piece in pieces if len(piece)]
    corpus = list(dict.fromkeys(part for pieces in cut.values() for part in pieces))
    return replace_relevance(data, corpus, lambda texts: sorted({part for text in texts for part in cut[text]}))


def merge_classes(data: RetrievalData) -> RetrievalData:
    """Four unrelated classes count as one, so that most relevant documents rank far down."""
    classes = list_classes(data)
    random.Random(0).shuffle(classes)
    groups = [classes[start : start + 4] for start in range(0, len(classes), 4)]
    merged = {texts: sorted(frozenset().union(*group)) for group in groups for texts in group}
    return replace_relevance(data, data.corpus, merged.get)


def join_documents(data: RetrievalData) -> RetrievalData:
    """Each document is joined with two others of its class, so that it is longer than a query."""
    rng = random.Random(0)
    joined = {
        texts: [" ".join([text, *rng.sample(sorted(texts), 2)]) for text in sorted(texts)]
        for texts in list_classes(data)
    }
    return replace_relevance(data, [text for texts in joined.values() for text in texts], joined.get)


def load_case(directory: Path, case: str, model: SentenceTransformer) -> RetrievalData:
    """Load `case`. The ranking of `model` selects the labels of the variants easy30, easy100 and top10."""
    name, _, variant = case.partition("-")
    data = limit_training_queries(load_dataset(directory, name))

    def embed_texts():
        texts = [*data.corpus, *(query for query, _ in data.train)]
        return dict(zip(texts, model.encode(texts, normalize_embeddings=True), strict=True))

    variants = {
        "": lambda: data,
        "easy30": lambda: label_top_ranked(data, embed_texts(), 0.3, 1),
        "easy100": lambda: label_top_ranked(data, embed_texts(), 1.0, 1),
        "top10": lambda: label_top_ranked(data, embed_texts(), 1.0, 10),
        "words": lambda: label_by_word_overlap(data),
        "passages": lambda: label_by_word_overlap(join_documents(data)),
        "few": lambda: subsample_classes(data),
        "parts": lambda: split_documents(data),
        "diffuse": lambda: merge_classes(data),
    }
    return variants[variant]()
