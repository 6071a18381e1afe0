"""The audit: an estimate of a dataset's false negatives, as a summary and an HTML page."""

import datetime
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from st_hardneg.auditing.findings import HEADLINES, Findings
from st_hardneg.auditing.next_steps import NextSteps, build_python_steps
from st_hardneg.auditing.page import render_page
from st_hardneg.auditing.panels import build_debias_panel, build_depth_panel, build_gap_panel, build_gradient_panel
from st_hardneg.auditing.refreshes import Logs, build_staleness_panel, read_logs
from st_hardneg.auditing.sample import QuerySample, SuspectExample, build_relevance_matrix
from st_hardneg.config.settings import suggest_name
from st_hardneg.corpus.columns import ColumnRule
from st_hardneg.corpus.datasets import Corpus, choose_columns, sample_columns, to_dataset
from st_hardneg.corpus.grades import SuspectGrade, set_grades
from st_hardneg.evaluation.metrics import compute_query_metrics
from st_hardneg.files import atomic_write
from st_hardneg.io.review_sheet import ReviewPair, write_sheet
from st_hardneg.losses.objective import DEFAULT_SETTINGS
from st_hardneg.mining.miner import HardNegativeMiner
from st_hardneg.mining.offline import create_offline_job
from st_hardneg.mining.report import MiningReport
from st_hardneg.retrieval.factory import Model
from st_hardneg.retrieval.fusion import FusedRetriever
from st_hardneg.suspects.calibration import VerdictEstimator, sample_review_pairs
from st_hardneg.suspects.candidates import CandidateRanking
from st_hardneg.suspects.fixed import NullEstimator
from st_hardneg.suspects.ranks import RankEstimator
from st_hardneg.upstream.models import get_public_name

MAX_SUSPECTS, MAX_REVIEW_PAIRS, MAX_EXAMPLES = 1000, 1000, 25  # these bound the size of the page


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. It holds statistics and a few texts, but no vectors."""

    findings: Findings
    report: MiningReport = field(repr=False)
    panels: dict[str, Any] = field(repr=False)
    suspects: list[tuple[ReviewPair, bool | None]] = field(repr=False)  # as `get_top_suspects`, with the true label
    review_pairs: list[ReviewPair] = field(repr=False)  # every prefix is a valid sample for calibration
    is_top_ranked: list[bool] = field(repr=False)  # whether each was sampled from the model's top ranks
    examples: list[SuspectExample] = field(repr=False)  # the first of `suspects` for each query
    marks: Mapping[ReviewPair, bool] = field(repr=False)  # of the review sheet that was passed as `calibration`
    sampled_query_count: int
    data_name: str
    model_name: str
    next_steps: NextSteps = field(repr=False)
    date: datetime.date = field(default_factory=datetime.date.today)

    @property
    def verdict(self) -> str:
        return f"{HEADLINES[self.findings.level]}. {self.findings.explanation}"

    @property
    def recipe(self) -> str:
        """The name of the bundled recipe to use."""
        return self.findings.recipe[0]

    def __str__(self) -> str:
        return f"{self.verdict}\nUse the recipe {self.recipe!r}. {self.findings.recipe[1]}"

    def to_html(self) -> str:
        return render_page(self)

    def _repr_html_(self) -> str:
        """Return an iframe, which isolates the page's styles and script from the notebook's."""
        frame = 'title="Audit" sandbox="allow-scripts allow-downloads" style="width:100%;height:900px;border:0"'
        return f'<iframe {frame} srcdoc="{escape(self.to_html())}"></iframe>'

    def save(self, path: str | Path) -> None:
        """Write the page to `path` as one self-contained HTML file."""
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(self.to_html(), encoding="utf-8")

    def export_review(self, path: str | Path, count: int = 200) -> int:
        """Write up to `count` pairs to the CSV file `path`, for `calibration=` or `read_review`. Return how many."""
        if not 1 <= count <= MAX_REVIEW_PAIRS:
            raise ValueError(f"count={count!r} is not between 1 and {MAX_REVIEW_PAIRS:,}. Review in several rounds.")
        write_sheet(self.review_pairs[:count], path)
        return len(self.review_pairs[:count])


def audit(
    model: Model,
    pairs: Dataset,
    corpus: Corpus = None,
    *,
    full_labels: Dataset | None = None,
    log_history: Logs | str | Path | None = None,
    **options: Any,
) -> Audit:
    """Mine once, and estimate the false negatives: the relevant documents that `pairs` leave unlabeled.

    Args:
        model, pairs, corpus: As for `HardNegativeMiner`.
        full_labels: Pairs that list every positive of some or all queries. The page then shows the true rates.
        log_history: `trainer.state.log_history` of a run with the callback, or the path of its trainer_state.json.
        **options: Arguments of `HardNegativeMiner`, such as `calibration`.

    Example::

        result = audit(model, pairs, corpus)
        print(result.verdict, result.recipe)
        result.save("audit.html")
    """
    staleness = build_staleness_panel(read_logs(log_history))  # validated before any encoding, like `full_labels`
    if full_labels is not None:
        full_labels = to_dataset(full_labels)
        rule = ColumnRule(options.get("anchor_column"), options.get("positive_column"))
        columns = choose_columns(full_labels, rule.restrict_to(sample_columns(full_labels)))
    defaults = {name: parameter.default for name, parameter in inspect.signature(HardNegativeMiner).parameters.items()}
    for name in options.keys() - defaults.keys():
        raise ValueError(f"Unknown setting {name!r}. {suggest_name(name, defaults)}")
    options.pop("teacher", None)  # an audit does not use its scores
    arguments = {"model": model, "pairs": pairs, "corpus": corpus, **options}

    # The default loss settings give the suspects that the callback would find.
    job = create_offline_job(defaults | arguments, loss_settings=DEFAULT_SETTINGS)
    labels, (result, _, retriever) = job.labels, job.run_round(job.model, None)
    assert retriever is not None
    suspects, counts, verdicts = result.suspect_estimate
    if isinstance(job.estimator, NullEstimator):  # the round's only suspects are the judges' vetoes
        estimator = RankEstimator(job.config.loss_settings)
        grades, counts, _ = estimator.find_suspects(labels, retriever, result.suspect_estimate)
        suspects = set_grades(grades, suspects.nonzero(), SuspectGrade.CONFIRMED)
    ranking = CandidateRanking(retriever.dense, counts)
    retriever = retriever.scorer if isinstance(retriever, FusedRetriever) else retriever

    relevance = None if full_labels is None else build_relevance_matrix(labels, full_labels, columns)
    is_unconfirmed = suspects >= SuspectGrade.UNCONFIRMED
    sample = QuerySample(retriever, set_grades(suspects, is_unconfirmed.nonzero(), SuspectGrade.NONE), relevance)
    queries, negatives = ranking.get_queries(sample.queries), result.negatives[sample.queries]
    metrics, rates = compute_query_metrics(labels, retriever, sample.queries), build_depth_panel(sample, negatives)
    depth, calibrated_rate = min(negatives.shape[1], sample.nearest_ids.shape[1]), None
    if isinstance(job.estimator, VerdictEstimator) and len(verdicts.keys):
        calibrated_rate = job.estimator.estimate_top_rate(ranking, verdicts, queries, depth)
    # Recall@100 cannot reach 1 for a query with more than 100 positives.
    max_recall = np.minimum(1, 100 / np.diff(labels.positives.indptr)[sample.queries])
    marks = job.config.calibration if isinstance(job.config.calibration, Mapping) else {}
    pair_document_count = len(np.union1d(labels.row_positives, labels.dataset_negatives.indices))
    trains_on_pairs = pair_document_count >= replace(job.config, prefers_pairs=True).min_pair_documents
    findings = Findings(
        depth=depth,
        estimated_rate=rates["estimated"]["by_depth"][depth - 1],
        true_rate=rates["true"] and rates["true"]["by_depth"][depth - 1],
        estimated_per_query=rates["estimated"]["per_query"],
        true_per_query=rates["true"] and rates["true"]["per_query"],
        doubtful_per_query=sample.count_unlabeled_per_query(is_unconfirmed),
        verdicts=result.report.verdicts,
        is_reviewed=bool(marks),
        calibrated_rate=calibrated_rate,
        top1=float(metrics["top1"].mean()),
        recall=float((metrics["recall@100"] / max_recall).mean()),
        near_duplicates=sample.compute_near_duplicate_fraction(),
        documents=pair_document_count if trains_on_pairs else labels.num_documents,
    )
    panels: dict[str, Any] = {"gradient": build_gradient_panel(sample, negatives), "depth": rates}
    panels |= {"debias": build_debias_panel(sample), "staleness": staleness, "gaps": build_gap_panel(metrics["gap"])}
    top_suspects = sample.get_top_suspects(MAX_SUSPECTS)
    first_per_query: dict[str, SuspectExample] = {}
    for example in top_suspects:
        first_per_query.setdefault(example.pair.query, example)
    rows, documents, is_top_ranked = sample_review_pairs(ranking, queries, MAX_REVIEW_PAIRS)
    return Audit(
        findings,
        result.report,
        panels,
        suspects=[(example.pair, example.is_confirmed) for example in top_suspects],
        review_pairs=list(map(sample.to_review_pair, sample.queries[rows], documents)),
        is_top_ranked=is_top_ranked.tolist(),
        examples=list(first_per_query.values())[:MAX_EXAMPLES],
        marks=marks,
        sampled_query_count=len(sample.queries),
        data_name=pairs.info.dataset_name or f"columns {labels.columns.anchor!r} and {labels.columns.positive!r}",
        model_name=get_public_name(model),
        next_steps=build_python_steps(findings.recipe[0], arguments, job),
    )
