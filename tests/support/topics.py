"""A synthetic dataset whose false negatives are known."""

import numpy as np
from datasets import Dataset

from st_hardneg import HardNegativeMiner
from support.training import make_lookup_model


def is_same_topic(query, positive, document):
    return get_topic(query) == get_topic(document)


def make_synthetic_dataset(sizes, queries_per_topic=12):
    """Topic n has `sizes[n]` relevant documents. A query's label is the one that the model ranks first."""
    rng, vectors, rows = np.random.default_rng(0), {}, []
    for topic_index, size in enumerate(sizes):
        centroid = rng.normal(size=32)
        documents = {f"d{n} {topic_index}": centroid + 0.7 * rng.normal(size=32) for n in range(size)}
        queries = {f"q{n} {topic_index}": centroid + 0.7 * rng.normal(size=32) for n in range(queries_per_topic + 2)}
        for query, vector in list(queries.items())[:queries_per_topic]:
            best = max(documents, key=lambda text: vector @ documents[text] / np.linalg.norm(documents[text]))
            rows.append({"anchor": query, "positive": best})
        vectors |= documents | queries
    model = make_lookup_model({text: np.float32(vector) for text, vector in vectors.items()})
    return model, Dataset.from_list(rows), [text for text in vectors if text[0] == "d"]


def make_full_labels(queries, corpus):
    return Dataset.from_list(
        [{"query": q, "document": d} for q in queries for d in corpus if get_topic(q) == get_topic(d)]
    )


def mine_negatives(model, pairs, corpus, **options):
    """Return the false negative rate of the mined negatives, and the report."""
    miner = HardNegativeMiner(model, pairs, corpus, show_progress_bar=False, **options)
    rows = miner(pairs[:]).values()
    return np.mean([list(map(is_same_topic, pairs["anchor"], texts, texts)) for texts in rows]), miner.report


def get_topic(text):
    return text.split()[1]
