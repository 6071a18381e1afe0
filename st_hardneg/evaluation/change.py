"""The difference between two models' metrics on the same queries, as a table and a verdict."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from st_hardneg.evaluation.intervals import DEFAULT_TAILS, Interval, compute_paired_interval
from st_hardneg.evaluation.metrics import RANKING_METRICS, QueryMetrics, average_metrics

METRIC_TITLES = {"top1": "top-1", "ndcg@10": "nDCG@10", "recall@100": "recall@100"}


def format_table(rows: list[tuple[str, list[str]]]) -> str:
    """Align `rows`, each a title and one value per ranking metric, under a header."""
    rows = [("", list(METRIC_TITLES.values())), *rows]
    title_width, width = max(len(title) for title, _ in rows), max(len(text) for _, row in rows for text in row) + 3
    return "\n".join(title.ljust(title_width) + "".join(text.rjust(width) for text in row) for title, row in rows)


def format_scores(per_query: QueryMetrics) -> list[str]:
    """Return the mean of each ranking metric in `per_query`, in points."""
    return [f"{100 * per_query[name].mean():.1f}" for name in RANKING_METRICS]


@dataclass(frozen=True)
class MetricChange:
    """The change of the per-query metrics from `before` to `after`.

    `clusters` and `tails` are those of `compute_paired_interval`. A model that was trained on the queries has inflated
    scores, so `is_before_trained` rules out the verdict "worse", and `is_after_trained` rules out "better".
    """

    before: QueryMetrics
    after: QueryMetrics
    clusters: np.ndarray | None = None
    tails: tuple[float, float] = DEFAULT_TAILS
    is_before_trained: bool = False
    is_after_trained: bool = False

    def _compute_interval(self, name: str, tails: tuple[float, float]) -> Interval:
        interval = compute_paired_interval(self.after[name], self.before[name], self.clusters, tails)
        return Interval(*np.clip(interval, -1, 1).tolist())

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """Each metric's mean change, with its 95% confidence interval over the queries."""
        return {name: self._compute_interval(name, self.tails) for name in RANKING_METRICS}

    @property
    def is_testable(self) -> bool:
        """Whether there are enough independent queries to bound the change of nDCG@10."""
        return self.intervals["ndcg@10"][1:] != (-1, 1)

    @cached_property
    def _veto(self) -> str | None:
        """The reason why a significant change of nDCG@10 gives no verdict, if there is one."""
        _, low, high = self.intervals["ndcg@10"]
        if (low > 0 and self.is_after_trained) or (high < 0 and self.is_before_trained):
            return "The model with the higher score was trained on these queries."
        # No safety margin applies here, since it would make the veto less strict.
        if low > 0 and (top1 := self._compute_interval("top1", (0.025, 0.025))).high < 0:
            return f"But top-1 clearly fell, by {-100 * top1.mean:.1f} points."
        return None

    @property
    def verdict(self) -> Literal["better", "worse", "unclear"]:
        _, low, high = self.intervals["ndcg@10"]
        return "unclear" if self._veto or low <= 0 <= high else "better" if low > 0 else "worse"

    def format_intervals(self) -> list[str]:
        """Return each metric's change in points, as a row for `format_table`."""
        intervals = self.intervals.values()
        return [f"{100 * mean:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]" for mean, low, high in intervals]

    def format_verdict(self, after_name: str, before_name: str) -> str:
        """Return a sentence that compares the model `after_name` with `before_name`."""
        mean, low, high = (100 * value for value in self.intervals["ndcg@10"])
        relation = "neither clearly better nor clearly worse" if self.verdict == "unclear" else self.verdict
        change = f"changed by {mean:+.1f} points (95% interval: {low:+.1f} to {high:+.1f})"
        reason = self._veto if self.is_testable else "Too few queries have distinct positives for a test."
        return f"{after_name} is {relation} than {before_name}: nDCG@10 {change}. {reason or ''}".rstrip()

    def to_dict(self) -> dict[str, Any]:
        change = {name: interval._asdict() for name, interval in self.intervals.items()}
        scores = {"before": average_metrics(self.before), "after": average_metrics(self.after)}
        return scores | {"change": change, "verdict": self.verdict}
