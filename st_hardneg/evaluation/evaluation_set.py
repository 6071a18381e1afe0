"""A named set of queries on which models are compared, without the queries that they were trained on."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.text_table import BLOCK_SIZE, split_into_batches
from st_hardneg.evaluation.change import MetricChange
from st_hardneg.evaluation.evaluator import HardNegativeEvaluator
from st_hardneg.evaluation.intervals import DEFAULT_TAILS, MIN_SAMPLE_SIZE
from st_hardneg.evaluation.metrics import QueryMetrics


class EvaluationSet:
    """An evaluator of `pairs` and `corpus`, with the `title` that reports show."""

    def __init__(self, title: str, pairs: Dataset, columns: Columns, corpus: Any, batch_size: int = 32) -> None:
        options: dict[str, Any] = {"anchor_column": columns.anchor, "positive_column": columns.positive}
        options |= {"negative_columns": list(columns.negatives), "ignore_labels": True, "batch_size": batch_size}
        self.title, self.evaluator = title, HardNegativeEvaluator(pairs, corpus, show_progress_bar=True, **options)
        # [2, queries]: whether the model before, and the model after, was trained on the query.
        self.is_trained = np.zeros((2, self.evaluator.relevance.num_queries), bool)

    @property
    def is_scored(self) -> np.ndarray:
        """A mask of the queries that no model was trained on, or of all queries if those are too few for a test."""
        is_unseen = ~self.is_trained.any(0)
        return is_unseen if is_unseen.sum() >= MIN_SAMPLE_SIZE else np.ones_like(is_unseen)

    def select_scores(self, per_query: QueryMetrics) -> QueryMetrics:
        """Return the evaluator's metrics `per_query` for the scored queries."""
        return {name: values[self.is_scored] for name, values in per_query.items()}

    def compare_scores(
        self, before: QueryMetrics, after: QueryMetrics, tails: tuple[float, float] = DEFAULT_TAILS
    ) -> MetricChange:
        """Return the change from `before` to `after`, which have the evaluator's metrics for all queries."""
        is_before_trained, is_after_trained = self.is_trained[:, self.is_scored].any(1).tolist()
        scores, clusters = map(self.select_scores, (before, after)), self.evaluator.query_clusters[self.is_scored]
        return MetricChange(next(scores), next(scores), clusters, tails, is_before_trained, is_after_trained)

    def format_training_overlap(self) -> str:
        """Return a sentence about the queries that a model was trained on, or "" if there are none."""
        if not (count := int(self.is_trained.any(0).sum())):
            return ""
        effect = "which inflates the scores" if self.is_scored.all() else "so they are left out of the scores"
        return f"{count:,} of the {self.is_trained.shape[1]:,} queries of {self.title} are trained on too, {effect}."

    def __str__(self) -> str:
        return "{queries:,} queries ({name}) among {documents:,} documents".format(**self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        counts = {"queries": int(self.is_scored.sum()), "documents": self.evaluator.num_documents}
        return {"name": self.title, **counts, "trained_queries": int(self.is_trained.any(0).sum())}

    def save_beir(self, directory: Path) -> None:
        """Write the queries, their grades and the searched documents to the new `directory`, as BEIR's test split."""
        relevance, queries = self.evaluator.relevance, self.evaluator.query_order
        (directory / "qrels").mkdir(parents=True, exist_ok=True)
        text_ids = {"queries": relevance.anchors[queries], "corpus": np.arange(relevance.num_documents)}
        for name, ids in text_ids.items():
            texts = (text for batch in split_into_batches(ids, BLOCK_SIZE) for text in relevance.texts[batch])
            with (directory / f"{name}.jsonl").open("w", encoding="utf-8") as file:
                for index, text in enumerate(texts):
                    print(json.dumps({"_id": f"{name[0]}{index}", "text": text}, ensure_ascii=False), file=file)
        grades = self.evaluator.grades[queries].tocoo()
        rows = (f"q{row}\tc{column}\t{grade}\n" for row, column, grade in zip(*grades.coords, grades.data, strict=True))
        (directory / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
