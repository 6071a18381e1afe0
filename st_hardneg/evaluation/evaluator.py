"""A sentence-transformers evaluator that requires only pairs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from datasets import Dataset
from sentence_transformers.base.evaluation import BaseEvaluator

from st_hardneg.config.settings import MinerSettings, Prompts
from st_hardneg.corpus.columns import ColumnRule
from st_hardneg.corpus.datasets import Corpus, choose_columns, sample_columns, to_dataset
from st_hardneg.corpus.keys import compute_digest
from st_hardneg.corpus.names import GRADE_COLUMN
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.corpus.text_table import TextColumn
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.evaluation.metrics import QueryMetrics, average_metrics, build_grade_matrix, compute_query_metrics
from st_hardneg.retrieval.factory import Model, create_embedder


class HardNegativeEvaluator(BaseEvaluator):
    """Logs top-1, nDCG@10, recall@100 and the distribution of s(positive) − s(best non-positive).

    Args:
        pairs: Rows of an anchor and a positive. An anchor on several rows has several positives. A numeric
            column `relevance_grade` has their gains for nDCG.
        corpus: Texts or a `Dataset` to search; missing positives are added. Default: the documents in `pairs`.
        name: Prefix of the metric names.
        query_prompt, corpus_prompt: Prefixes of the texts. Default: those of `encode_query` and `encode_document`.
        anchor_column, positive_column, negative_columns, ignore_labels: As for `HardNegativeMiner`.
        batch_size, show_progress_bar: Options of the encoding, as for `HardNegativeMiner`.

    Example::

        evaluator = HardNegativeEvaluator(dev_pairs, corpus, name="dev")
        print(evaluator(model)["dev_ndcg@10"])
    """

    def __init__(
        self,
        pairs: Dataset,
        corpus: Corpus = None,
        *,
        name: str = "",
        query_prompt: str | None = None,
        corpus_prompt: str | None = None,
        anchor_column: str | None = None,
        positive_column: str | None = None,
        negative_columns: Sequence[str] | None = None,
        ignore_labels: bool = False,
        batch_size: int = 32,
        show_progress_bar: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.primary_metric = name, f"{name}_ndcg@10" if name else "ndcg@10"
        self.query_prompt, self.corpus_prompt = query_prompt, corpus_prompt
        self.batch_size = MinerSettings.parse({"batch_size": batch_size}).batch_size
        self.show_progress_bar = show_progress_bar
        dataset = to_dataset(pairs)
        rule = ColumnRule(anchor_column, positive_column, negative_columns, (), ignore_labels)
        columns = choose_columns(dataset, rule)
        self.relevance = RelevanceIndex(dataset, columns, corpus=corpus, positives_are="searched")
        if corpus is not None and not (self.relevance.texts.source_ids[0] >= 0).any():
            raise ValueError("The corpus has no texts. Fill it, or pass corpus=None to search the pairs' documents.")
        self.query_order = np.argsort(np.unique(self.relevance.row_queries, return_index=True)[1])
        row_grades = np.ones(len(dataset))
        if GRADE_COLUMN in sample_columns(dataset):
            row_grades = np.array(TextColumn(GRADE_COLUMN, dataset).take(np.arange(len(dataset))), float)
        self.grades = build_grade_matrix(self.relevance, row_grades)

    @property
    def queries(self) -> list[str]:
        """The distinct anchors, in order of appearance."""
        return self.relevance.texts[self.relevance.anchors[self.query_order]]

    @property
    def num_documents(self) -> int:
        return self.relevance.num_documents

    @property
    def data_digest(self) -> str:
        """A digest of the pairs, their grades and the corpus."""
        is_graded = (self.grades.data != 1).any()
        return compute_digest(self.relevance.digest, self.grades.data) if is_graded else self.relevance.digest

    @cached_property
    def query_clusters(self) -> np.ndarray:
        """For each of `queries`, the id of its positive that the most queries have. Equal ids imply correlated scores.

        Connected components would join nearly all queries of a set with many positives per query.
        """
        positives, text_count = self.relevance.positives, len(self.relevance.texts)
        priorities = np.bincount(positives.indices)[positives.indices] * text_count + positives.indices
        return (np.maximum.reduceat(priorities, positives.indptr[:-1]) % text_count)[self.query_order]

    def per_query(self, model: Model, group: ProcessGroup | None = None) -> QueryMetrics:
        """Return the `top1`, `ndcg@10`, `recall@100` and `gap` of `model` for each of `queries`.

        The trainer evaluates on one process, so the work is sharded only if every process of `group` makes this call.
        """
        prompts = Prompts.parse({"query_prompt": self.query_prompt, "corpus_prompt": self.corpus_prompt})
        context = ExecutionContext(group or ProcessGroup(), progress=self.show_progress_bar)
        embedder = create_embedder(model, self.batch_size, prompts)
        retriever = embedder.create_retriever(self.relevance, context, "exact")
        return compute_query_metrics(self.relevance, retriever, self.query_order, self.grades)

    def __call__(
        self, model: Model, output_path: str | None = None, epoch: int = -1, steps: int = -1
    ) -> dict[str, float]:
        return self.record_metrics(model, self.per_query(model), epoch, steps)

    def record_metrics(self, model: Model, per_query: QueryMetrics, epoch: float, steps: int) -> dict[str, float]:
        """Return the means of `per_query`, and store them in the card of `model` under `epoch` and `steps`."""
        metrics = self.prefix_name_to_metrics(average_metrics(per_query), self.name)
        if hasattr(model, "model_card_data"):
            self.store_metrics_in_model_card_data(model, metrics, epoch, steps)
        return metrics

    def get_config_dict(self) -> dict[str, Any]:
        prompts = {"query_prompt": self.query_prompt, "corpus_prompt": self.corpus_prompt}
        return {name: prompt for name, prompt in prompts.items() if prompt is not None}
