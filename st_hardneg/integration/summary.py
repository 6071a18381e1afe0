"""Text summaries of a run's mining: a log line per refresh, a final paragraph, and a model card section."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from st_hardneg.config.settings import CallbackSettings, PromptedModel
from st_hardneg.corpus.grades import is_unconfirmed
from st_hardneg.mining.job import MiningJob
from st_hardneg.mining.report import NOT_ESTIMATED, format_estimate
from st_hardneg.mining.result import MiningResult
from st_hardneg.upstream.model_card import add_card_section
from st_hardneg.upstream.models import get_public_name

_MODEL_SETTINGS = ("proposers", "guide", "cross_encoder", "teacher")


@dataclass(frozen=True)
class MiningSummary:
    """The counts of the latest mining round, without any dataset text. The field names are keys of results.json."""

    num_negatives: int
    queries: int
    documents: int
    rounds: int
    suspects_per_query: float | None  # None if the run did not look for suspects
    doubtful_per_query: float | None  # unconfirmed suspects
    verdicts: int

    @classmethod
    def from_result(cls, job: MiningJob, result: MiningResult) -> "MiningSummary":
        query_count, num_negatives = result.negatives.shape
        unconfirmed_count, verdict_count = int(is_unconfirmed(result.suspects.data).sum()), len(result.verdicts.keys)
        confirmed, unconfirmed = (
            count / query_count if job.estimates_suspects else None
            for count in (result.suspects.nnz - unconfirmed_count, unconfirmed_count)
        )
        document_count = job.labels.num_documents
        return cls(num_negatives, query_count, document_count, result.round + 1, confirmed, unconfirmed, verdict_count)

    @property
    def _negatives_phrase(self) -> str:
        return f"{self.num_negatives} hard negative{'s' * (self.num_negatives > 1)}"

    def format_log_line(self, step: int, seconds: float, overlap: float | None) -> str:
        """Format a round at `step` that took `seconds` and shares the fraction `overlap` of the previous top 10."""
        count = self.suspects_per_query
        clauses = [
            f"{self._negatives_phrase} for each of {self.queries:,} queries in {seconds:.1f} s",
            "suspects not estimated" if count is None else f"{format_estimate(count, 'suspect')} per query excluded",
            *([] if overlap is None else [f"{1 - overlap:.0%} of the top 10 is new"]),
        ]
        return f"Mining round {self.rounds}, step {step:,}: {'; '.join(clauses)}."

    def __str__(self) -> str:
        phrases = {1: "never refreshed", 2: "refreshed once", 3: "refreshed twice"}
        refreshes = phrases.get(self.rounds, f"refreshed {self.rounds - 1:,} times")
        source = f"{self.verdicts:,} verdicts" if self.verdicts else "the model's ranks"
        text = (
            f"Each of {self.queries:,} queries got {self._negatives_phrase} from "
            f"{self.documents:,} documents, {refreshes} during training. "
        )
        if self.suspects_per_query is None or self.doubtful_per_query is None:
            return text + NOT_ESTIMATED
        text += (
            f"Estimated from {source}, a query has {format_estimate(self.suspects_per_query, 'unlabeled positive')}"
            + (". Such false negatives were excluded." if self.suspects_per_query else ", so no false negatives.")
        )
        if self.doubtful_per_query >= 1:
            unconfirmed_count = format_estimate(self.doubtful_per_query)
            text += f" It may have {unconfirmed_count} more, which were trained to rank just below its positive."
        return text


def add_mining_card_section(
    model: Any, settings: CallbackSettings, summaries: Mapping[str | None, MiningSummary], judges: list[str]
) -> None:
    """Add `summaries`, `settings` and the names of `judges` to the model card of `model`."""
    values = {name: _format_model_name(value) if name in _MODEL_SETTINGS else value for name, value in settings}
    values["judges"] = ", ".join(judges) or None
    paragraphs = [f"{name}: {summary}" if name else str(summary) for name, summary in summaries.items()]
    settings_list = "\n".join(f"- `{name}`: {value}" for name, value in values.items() if value is not None)
    add_card_section(model, "Hard Negatives", "\n\n".join([*paragraphs, settings_list]))


def _format_model_name(model: Any) -> str | None:
    """Return a name for `model` that reveals no local path."""
    if isinstance(model, tuple):
        return ", ".join(str(_format_model_name(member)) for member in model)
    if isinstance(model, PromptedModel):
        return _format_model_name(model.model)
    return None if model is None else get_public_name(model)
