"""What the benchmarks share: data sets, a quiet trainer, and saving each result as it comes."""

import argparse
import json
import logging
import random
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import transformers
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
logging.disable(logging.WARNING)
warnings.filterwarnings("ignore")


@dataclass
class RetrievalData:
    corpus: list[str]
    train: list[tuple[str, str]]  # one labeled positive a query
    full: list[tuple[str, str]]  # every positive of the training queries
    dev: list[tuple[str, str]]
    test: list[tuple[str, str]]
    negatives: list[str] | None = None  # written for each training row
    seen: list[tuple[str, str]] = field(default_factory=list)  # test queries whose positive has a training query

    def pairs(self) -> Dataset:
        pairs = to_pairs(self.train)
        return pairs if self.negatives is None else pairs.add_column("negative", self.negatives)


def to_pairs(rows) -> Dataset:
    return Dataset.from_dict(dict(zip(("anchor", "positive"), map(list, zip(*rows, strict=True)), strict=True)))


def group_by_query(rows) -> dict[str, set[str]]:
    relevant = defaultdict(set)
    for query, document in rows:
        relevant[query].add(document)
    return relevant


def load_dataset(directory: Path, name: str) -> RetrievalData:
    """Load a BEIR directory with the qrels train, train_full, dev and test, or build a dataset derived from one."""
    if name in DERIVED:
        return DERIVED[name](directory)

    def read_texts(file):
        rows = map(json.loads, (directory / name / file).read_text("utf-8").splitlines())
        return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}

    def read_qrels(split):
        rows = (line.split("\t") for line in (directory / name / "qrels" / f"{split}.tsv").read_text().splitlines()[1:])
        return [(queries[query], corpus[document]) for query, document, score in rows if float(score) > 0]

    corpus, queries = read_texts("corpus.jsonl"), read_texts("queries.jsonl")
    return RetrievalData(list(dict.fromkeys(corpus.values())), *map(read_qrels, ("train", "train_full", "dev", "test")))


def build_chunks_dataset(directory: Path) -> RetrievalData:
    """SciFact abstracts in windows of 48 words, 16 apart. A query is a run of their words with some left out.

    So a query echoes its chunk, as a generated question does, and every window that holds the run answers it.
    """
    rng, corpus, splits = random.Random(0), [], {"train": [], "full": [], "dev": [], "test": []}
    for index, abstract in enumerate(load_dataset(directory, "scifact").corpus[:420]):
        words = abstract.split()
        windows = {start: " ".join(words[start : start + 48]) for start in range(0, len(words) - 47, 16)}
        corpus += windows.values()
        for start in windows:
            offset = start + rng.randrange(36)
            query = " ".join(word for word in words[offset : offset + 12] if rng.random() < 0.6) or words[offset]
            relevant = [(query, text) for first, text in windows.items() if first <= offset <= first + 36]
            split = "test" if index % 5 == 0 else "dev" if index % 10 == 1 else "full"
            splits[split] += relevant
            splits["train"] += [(query, windows[start])] if split == "full" else []
    return RetrievalData(list(dict.fromkeys(corpus)), **splits)


def build_negations_dataset(directory: Path) -> RetrievalData:
    """CLINC150 requests, each with a paraphrase as its positive and, made by a template, its negation as a negative."""
    base, rng = load_dataset(directory, "clinc150"), random.Random(0)
    templates = ["never mind, do not do this: {}", "i am not asking {}", "{}, actually no", "don't {}"]

    def negate_queries(queries):
        return [rng.choice(templates).format(query) for query in queries]

    held_out = negate_queries(dict.fromkeys(query for query, _ in base.dev + base.test))
    return RetrievalData(
        base.corpus + held_out, base.train, base.full, base.dev, base.test, negate_queries(q for q, _ in base.train)
    )


DERIVED = {"chunks": build_chunks_dataset, "lookalikes": build_negations_dataset}


def run_trainer(model, data, loss, callbacks=(), collator=None, **arguments):
    """Run the upstream trainer. Returns it, and the seconds that `train()` took."""
    model.model_card_data.generate_widget_examples = False
    with tempfile.TemporaryDirectory() as directory:
        defaults = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
        args = SentenceTransformerTrainingArguments(directory, **defaults | arguments)
        trainer = SentenceTransformerTrainer(
            model, args, data, loss=loss, callbacks=[*callbacks], data_collator=collator
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer, time_call(trainer.train)[1]


def time_call(function, *args, **kwargs):
    start_time = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start_time


def get_peak_gibibytes() -> float:
    import resource  # only here, since Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def create_parser(description: str, sets=None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if sets is not None:
        parser.add_argument("data", type=Path, help="a directory with a BEIR directory for each set")
        parser.add_argument("--sets", nargs="+", default=sets)
    return parser


def print_result(**result) -> None:
    """One JSON line a result, written at once."""
    print(json.dumps({name: round(v, 4) if isinstance(v, float) else v for name, v in result.items()}))
    sys.stdout.flush()
