"""Interpretation of an audit's metrics: a false-negative level, an explanation and a recommended recipe."""

from dataclasses import dataclass
from typing import Literal

from st_hardneg.mining.report import format_estimate

HIGH_FALSE_NEGATIVE_RATE = 0.3  # among the top candidates; from here, mining without denoising is unsafe
MODERATE_FALSE_NEGATIVE_RATE = 0.1  # from here, denoising is recommended
NEGLIGIBLE_FALSE_NEGATIVE_RATE = 0.01  # below this, the labels are treated as complete
MIN_RECALL_AT_100 = 0.5  # below this, the model's ranks say little about the labels
LARGE_CORPUS_SIZE = 1_000_000  # from here, re-encoding every document makes refreshes expensive
HIGH_NEAR_DUPLICATE_FRACTION = 0.2  # of the queries; from here, the near-duplicate filter is worth its cost

Level = Literal["few", "unproven", "some", "many", "unclear"]
HEADLINES = {
    "many": "Many false negatives: raw hard negatives are not safe",
    "some": "Some false negatives: mine with denoising",
    "unproven": "Ranks show few false negatives, but cannot rule them out",
    "few": "Few false negatives: hard negatives look safe",
    "unclear": "The model rarely retrieves the labeled positives, so the labels cannot be assessed",
}


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if 0 < fraction < 0.1 else f"{fraction:.0%}"


def format_quantity(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Findings:
    """An audit's main metrics. A rate is the false-negative fraction of a query's top `depth` unlabeled documents."""

    depth: int
    estimated_rate: float
    true_rate: float | None  # the `true_*` fields come from the full labels
    estimated_per_query: float  # unlabeled positives per query
    true_per_query: float | None
    top1: float
    recall: float  # recall@100 of the labeled positives
    near_duplicates: float  # the fraction of queries whose top candidate nearly duplicates the positive
    documents: int  # that training mines from, which the audited corpus may exceed
    doubtful_per_query: float = 0.0  # unconfirmed suspects per query
    verdicts: int = 0
    is_reviewed: bool = False  # whether the verdicts are the marks of a review sheet
    calibrated_rate: tuple[float, float, float] | None = None  # from the verdicts, with its 95% interval

    @property
    def level(self) -> Level:
        """Classify the false-negative rate. Ranks alone can show that it is high, but never that it is low."""
        if self.true_rate is not None:
            rate = upper_bound = self.true_rate
        elif self.calibrated_rate is not None:
            rate, _, upper_bound = self.calibrated_rate
        elif self.recall < MIN_RECALL_AT_100:
            return "unclear"
        elif self.estimated_rate < MODERATE_FALSE_NEGATIVE_RATE:
            return "unproven"
        else:
            rate = upper_bound = self.estimated_rate
        if rate >= HIGH_FALSE_NEGATIVE_RATE:
            return "many"
        return "some" if upper_bound >= MODERATE_FALSE_NEGATIVE_RATE else "few"

    @property
    def explanation(self) -> str:
        sentences = [self._explain_verdicts(*self.calibrated_rate) if self.calibrated_rate else self._explain_ranks()]
        if self.true_rate is not None:
            count = format_estimate(self.true_per_query or 0, "unlabeled positive")
            sentences.append(f"By the full labels it is {format_percent(self.true_rate)}, and a query has {count}.")
        if self.level in ("some", "many"):
            sentences.append(
                "Taking the top ranks as negatives would train the model to rank relevant documents lower."
            )
        if self.true_rate is None and self.calibrated_rate is None:
            sentences.append(
                "Ranks cannot reveal a false negative that ranks below the labeled positive, and most do if the labels "
                "came from a search or repeat their query's words. A review of 200 pairs would settle it."
            )
        return " ".join(sentences)

    def _explain_verdicts(self, rate: float, low: float, high: float) -> str:
        source = format_quantity(self.verdicts, "mark" if self.is_reviewed else "judged pair")
        return (
            f"By {source}, {format_percent(rate)} of each query's top {self.depth} unlabeled "
            f"documents are false negatives (95% interval: {format_percent(low)} to {format_percent(high)}), and a "
            f"query has {format_estimate(self.estimated_per_query, 'probable unlabeled positive')}."
        )

    def _explain_ranks(self) -> str:
        if self.level == "unclear":
            return (
                f"Only {self.recall:.0%} of the labeled positives are in their query's top 100. Either the model does "
                "not know this domain, or many labels are wrong, or each query has hundreds of positives."
            )
        count = format_estimate(self.estimated_per_query, "suspected unlabeled positive")
        unconfirmed_count = format_estimate(self.doubtful_per_query)
        caveat = f" It may have {unconfirmed_count} more, which the ranks neither confirm nor rule out."
        return (
            f"By the labels' ranks, {format_percent(self.estimated_rate)} of each query's top {self.depth} unlabeled "
            f"documents are false negatives, and a query has {count}."
        ) + (caveat if self.doubtful_per_query >= 1 else "")

    @property
    def recipe(self) -> tuple[str, str]:
        """Return the name of the recommended bundled recipe and the reason for it."""
        if self.documents >= LARGE_CORPUS_SIZE:
            return "large-corpus", f"It denoises, and keeps refreshes of {self.documents:,} documents affordable."
        if self.recall < MIN_RECALL_AT_100:
            return "bm25-dense", "BM25 finds hard negatives while the model cannot."
        if self.near_duplicates >= HIGH_NEAR_DUPLICATE_FRACTION:
            return "near-duplicates", f"{self.near_duplicates:.0%} of the top candidates nearly duplicate a positive."
        if self.true_rate is not None and self.true_rate < NEGLIGIBLE_FALSE_NEGATIVE_RATE:
            return "trusted-labels", "The full labels add almost nothing, so the hardest documents are safe to use."
        if self.level in ("few", "unproven"):
            return "balanced", "It mines the top ranks, and ranks unconfirmed suspects just below the positive."
        return "balanced", "It keeps the suspects out of the negatives and masks them in the batch."
