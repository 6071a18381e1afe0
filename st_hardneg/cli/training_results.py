"""The scores of a trained model: printed, and as the values of results.json."""

from typing import Any

from st_hardneg.evaluation.best_weights import BestWeightsCallback
from st_hardneg.evaluation.change import MetricChange, format_scores, format_table
from st_hardneg.evaluation.evaluation_set import EvaluationSet
from st_hardneg.evaluation.metrics import QueryMetrics

_GUARD_FAILED_NOTE = "The guard failed. The model is saved but not pushed. Lower --learning-rate or use --lora-rank 16."
_ADVICE = {
    "worse": "It is saved but not pushed. Lower --learning-rate, or check the labels with st-hardneg audit.",
    "unclear": "More training (--num-train-epochs) or more evaluation queries may give a clear verdict.",
}


def report_verdict(eval_set: EvaluationSet, before: QueryMetrics, best: BestWeightsCallback) -> dict[str, Any]:
    """Print and return the change on `eval_set` from `before` to the weights that `best` selected."""
    assert best.scores is not None
    change = eval_set.compare_scores(before, best.scores, best.tails)
    selection = f"Saved the best weights, from step {best.step:,} of {best.final_step:,}."
    notes = [selection * (best.step < best.final_step), eval_set.format_training_overlap(), _ADVICE.get(change.verdict)]
    print("\n".join(filter(None, [f"Scored on {eval_set}:", _format_change(change), *notes])))
    return change.to_dict() | {"best_step": best.step, "evaluation": eval_set.to_dict()}


def report_guard(guard: EvaluationSet, before: QueryMetrics, after: QueryMetrics, tolerance: float) -> dict[str, Any]:
    """Print and return the change on `guard`, which fails if nDCG@10 clearly fell by more than `tolerance` points."""
    change = guard.compare_scores(before, after)
    mean, _, high = change.intervals["ndcg@10"]
    has_fallen = 100 * (high if change.is_testable else mean) < -tolerance  # or a tiny guard could never fail
    print(f"Guarded on {guard}:\n{_format_change(change)}")
    print(f"{_GUARD_FAILED_NOTE if has_fallen else 'The guard passed.'}\n")
    return change.to_dict() | {"evaluation": guard.to_dict(), "has_fallen": has_fallen}


def _format_change(change: MetricChange) -> str:
    rows = [("before", format_scores(change.before)), ("after", format_scores(change.after))]
    table = format_table([*rows, ("change", change.format_intervals())])
    return f"{table}\n{change.format_verdict('The trained model', 'the original')}"
