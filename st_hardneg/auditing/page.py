"""Rendering of an audit as one self-contained HTML page."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from st_hardneg.auditing.findings import (
    HEADLINES,
    HIGH_FALSE_NEGATIVE_RATE,
    MODERATE_FALSE_NEGATIVE_RATE,
    format_percent,
    format_quantity,
)
from st_hardneg.auditing.next_steps import SHEET_NAME
from st_hardneg.corpus.keys import compute_digest
from st_hardneg.io.review_sheet import build_sheet_rows, truncate_text
from st_hardneg.mining.report import format_estimate
from st_hardneg.suspects.calibration import TOP_RANK_COUNT

if TYPE_CHECKING:
    from st_hardneg.auditing.audit import Audit

MAX_DISPLAYED_CHARS = 320  # per text in a table
MAX_REVIEW_PAIRS, MAX_REVIEW_CHARS = 200, 8_000_000  # the limit on their total length bounds the page's size
MAX_SHEET_CELL_CHARS = 120  # the row's key holds the full texts; changing this changes the ids of stored marks
WINDOW_FILTERS = {
    "suspects": "Probable false negatives, by the automatic window",
    "match_column": "Differs from the positive in that column",
    "alpha": "Scored too close to the positive",
    "absolute_margin": "Scored too close to the positive",
    "max_score": "Scored too high",
    "min_score": "Scored too low",
}
JUDGES = {
    "veto_overlap": "Overlapping chunks of a positive",
    "near_duplicates": "Near-duplicate of a positive",
    "guide": "Scored above the positive by the guide model",
    "cross_encoder": "Scored above the positive by the cross-encoder",
}


def render_page(audit: "Audit") -> str:
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "shorten": lambda text: truncate_text(text, MAX_DISPLAYED_CHARS),
        "format_percent": format_percent,
        "format_estimate": format_estimate,
        "format_quantity": format_quantity,
        "format_count": "{:,}".format,
    }
    return environment.get_template("audit.html").render(
        **vars(audit),
        headline=HEADLINES[audit.findings.level],
        window_filters={name: WINDOW_FILTERS[name] for name in audit.report.seen if name in WINDOW_FILTERS},
        judges={name: JUDGES.get(name, "Custom judge") for name in audit.report.seen if name not in WINDOW_FILTERS},
        review=_build_review(audit),
    )


def _build_review(audit: "Audit") -> dict[str, Any]:
    """Return the review sheet of `audit`. The page decodes the texts from the rows' keys and fills in the marks."""
    lengths = (sum(map(len, (query, text, *positives))) for query, text, positives in audit.review_pairs)
    count = min(MAX_REVIEW_PAIRS, sum(total <= MAX_REVIEW_CHARS for total in accumulate(lengths)))
    questions = audit.review_pairs[:count]
    # A saved sheet replaces the one that calibrated this audit, so it must also hold all of that sheet's marks.
    marks = {pair[:2]: "yes" if is_relevant else "no" for pair, is_relevant in audit.marks.items()}
    question_texts = {pair[:2] for pair in questions}
    pairs = questions + [pair for pair in audit.marks if pair[:2] not in question_texts]
    header, *rows = build_sheet_rows(pairs, MAX_SHEET_CELL_CHARS)
    findings = audit.findings
    calibrated_rate = findings.calibrated_rate and findings.calibrated_rate[0]
    return {
        "id": compute_digest(build_sheet_rows(questions, MAX_SHEET_CELL_CHARS)[1:]),
        "file_name": SHEET_NAME,
        "header": header,
        "rows": rows,
        "initial_marks": [marks.get(pair[:2], "") for pair in pairs],
        "question_count": count,  # the rows after the questions are only saved
        "is_top_ranked": audit.is_top_ranked[:count],
        "top_rank_count": TOP_RANK_COUNT,
        "thresholds": {"some": MODERATE_FALSE_NEGATIVE_RATE, "many": HIGH_FALSE_NEGATIVE_RATE},
        "headlines": HEADLINES,
        "level": findings.level,
        "true_rate": findings.true_rate,
        "calibrated_rate": calibrated_rate,
    }
