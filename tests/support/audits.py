"""Datasets and logs to audit."""

import numpy as np
from datasets import Dataset

from st_hardneg import audit
from support.training import make_lookup_model

MARKUP = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'> {{ 7*7 }} &amp; \"<!--"


LOGS = [
    {"step": 0, "hardneg/refresh": 0, "hardneg/seconds": 10, "hardneg/age_steps": 0},
    {"step": 50, "hardneg/probe_overlap": 0.8, "hardneg/interval": 50},
    {"step": 100, "hardneg/seconds": 10, "hardneg/age_steps": 0, "hardneg/overlap": 0.6, "hardneg/interval": 100},
    {"step": 200, "train_runtime": 220},
]


def make_topic_dataset(topic_count, documents_per_topic, queries_per_topic, suffix=""):
    """Return a model, pairs with one positive per query, a corpus and the full labels of `topic_count` topics."""
    rng = np.random.default_rng(0)
    vectors, rows, full_labels, corpus = {}, [], [], []
    for topic, centroid in enumerate(rng.normal(size=(topic_count, 32))):
        documents = [f"answer {topic}.{n}{suffix}" for n in range(documents_per_topic)]
        queries = [f"question {topic}.{n}{suffix}" for n in range(queries_per_topic)]
        vectors |= {text: np.float32(centroid + 0.3 * rng.normal(size=32)) for text in documents + queries}
        rows += [{"anchor": query, "positive": documents[rng.integers(documents_per_topic)]} for query in queries]
        full_labels += [{"anchor": query, "positive": document} for query in queries for document in documents]
        corpus += documents
    return make_lookup_model(vectors), Dataset.from_list(rows), corpus, Dataset.from_list(full_labels)


def run_audit(model, pairs, corpus, **options):
    return audit(model, pairs, corpus, **{"show_progress_bar": False} | options)
