"""The statistics and warnings of a mining round."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csr_array

from st_hardneg.corpus.grades import is_unconfirmed
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.mining.sampler import Selection

HIGH_REJECTION_RATE = 0.6  # from this rate on, the labels are incomplete or a filter is too strict
NOT_ESTIMATED = "False negatives were not estimated and may be among the negatives; rank_window='auto' looks for them."
_FILTER_ADVICE = {
    "alpha": "raise alpha, or set it to None",
    "absolute_margin": "lower absolute_margin; it is on the scale of the model's scores",
    "max_score": "raise max_score; it is on the scale of the model's scores",
    "min_score": "lower min_score; it is on the scale of the model's scores",
    "suspects": "rank_window='auto' excludes them from training; run an audit to see them",
    "match_column": "mine each of its values separately, or unset match_column",
    "near_duplicates": "raise near_duplicates, or remove the duplicates from the corpus",
    "veto_overlap": "split the chunks with less overlap, or set veto_overlap=False",
}


def format_estimate(count: float, noun: str = "") -> str:
    """Return an estimated mean `count` of `noun` in words, rounded to the precision of the estimate."""
    rounded = round(count) if count < 20 else 5 * round(count / 5) if count < 100 else round(count, -1)
    words = "no" if count == 0 else "less than one" if count < 1 else f"about {rounded:.0f}"
    suffix = " on average" if 0 < count < 1 else "" if 1 <= count < 1.5 else "s"
    return f"{words} {noun}{suffix}" if noun else words


@dataclass
class MiningReport:
    """The statistics of a mining round. Each filter sees only the candidates that passed the filters before it."""

    rows: int = 0
    queries: int = 0
    documents: int = 0
    seen: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    labeled: int = 0  # skipped hits: positives, their duplicates and groups, the query's text and dataset negatives
    deeper_rows: int = 0  # rows with a negative from past their window
    short_rows: int = 0  # rows that repeat a negative
    empty_rows: int = 0  # rows without a negative
    # These three estimates are NaN if the round did not look for suspects.
    suspects_per_query: float = math.nan  # confirmed suspects, which are masked
    doubtful_per_query: float = math.nan  # unconfirmed suspects, which only the labeled positive must outrank
    tau_plus: float = math.nan  # probability that a random document is relevant to a query
    verdicts: int = 0  # used for calibration
    recall: float = 1.0  # measured recall of the search
    seconds: float = 0.0
    training: str = ""  # the columns and prompts to train with

    @classmethod
    def from_selection(cls, labels: RelevanceIndex, selection: Selection, suspects: csr_array | None) -> "MiningReport":
        """Return the report of `selection`. `suspects` is None if the round did not look for any."""
        rows, query_count = labels.row_queries, labels.num_queries
        report = cls(len(rows), query_count, labels.num_documents, selection.seen, selection.rejected)
        counts = (selection.negatives[rows] >= 0).sum(1)
        report.labeled, report.deeper_rows = selection.labeled, int(selection.past_window[rows].sum())
        report.short_rows = int(((counts > 0) & (counts < selection.negatives.shape[1])).sum())
        report.empty_rows = int((counts == 0).sum())
        if suspects is None:
            return report
        unconfirmed_count = int(is_unconfirmed(suspects.data).sum())
        report.suspects_per_query = (suspects.nnz - unconfirmed_count) / query_count
        report.doubtful_per_query = unconfirmed_count / query_count
        # A document enters batches in proportion to the number of rows in which it is the positive.
        frequency = np.bincount(labels.row_positives, minlength=len(labels.texts))
        labeled_fraction = ((labels.positives @ frequency)[rows] - 1).mean() / len(rows)
        report.tau_plus = float(min(labeled_fraction + report.suspects_per_query / labels.num_documents, 1))
        return report

    def get_rate(self, name: str) -> float:
        """Return the fraction of its candidates that the filter `name` rejected."""
        return self.rejected[name] / max(self.seen[name], 1)

    def _compute_joint_rate(self, names: list[str]) -> float:
        return 1.0 - math.prod(1 - self.get_rate(name) for name in names)

    @property
    def rejection_rate(self) -> float:
        """The fraction of candidates that some filter rejected as a probable false negative."""
        return self._compute_joint_rate([name for name in self.seen if name not in ("match_column", "min_score")])

    @property
    def warnings(self) -> list[str]:
        messages = []
        if self.rejection_rate >= HIGH_REJECTION_RATE and not self.doubtful_per_query > self.suspects_per_query:
            messages.append(
                f"{self.rejection_rate:.0%} of the candidates were rejected. At that rate the labels are the problem: "
                "many relevant documents seem to be unlabeled, unless a filter is too strict."
            )
        strictest = max(self.seen, key=self.get_rate, default="")
        if self._compute_joint_rate(list(self.seen)) >= HIGH_REJECTION_RATE and (messages or strictest != "suspects"):
            advice = _FILTER_ADVICE.get(strictest, "check its verdicts on a few rows, or start rank_window deeper")
            messages.append(f"The strictest filter is {strictest} ({self.get_rate(strictest):.0%}): {advice}.")
        if self.short_rows:
            messages.append(f"{self.short_rows:,} rows repeat a negative: add documents, or lower num_negatives.")
        if self.empty_rows:
            messages.append(
                f"{self.empty_rows:,} rows got no negative, since every candidate was labeled or rejected. "
                "They are kept, with empty texts as negatives. A wrong label is a common cause."
            )
        return messages

    def _format_suspects(self) -> str:
        if math.isnan(self.suspects_per_query):
            return f"  {NOT_ESTIMATED}" if self.seconds else ""  # without a round, no negative was mined
        return (
            f"  suspects per query: {self.suspects_per_query:.1f} confirmed and {self.doubtful_per_query:.1f} "
            f"unconfirmed, from {self.verdicts or 'no'} verdicts; estimated τ⁺: {self.tau_plus:.2g}"
        )

    def __str__(self) -> str:
        lines = [
            f"Mined {self.rows:,} rows ({self.queries:,} queries) from {self.documents:,} documents "
            f"in {self.seconds:.1f} s.",
            f"  skipped as labeled: {self.labeled:,}",
            *(
                f"  rejected by {name}: {self.rejected[name]:,} of {seen:,} ({self.get_rate(name):.1%})"
                for name, seen in self.seen.items()
            ),
            f"  rows that needed a deeper search: {self.deeper_rows:,}; that repeat a negative: {self.short_rows:,}",
            self._format_suspects(),
            *([f"  measured recall of the approximate search: {self.recall:.3f}"] if self.recall < 1 else []),
        ]
        return "\n".join(filter(None, [*lines, *self.warnings, self.training]))
