"""The `audit` command, and the follow-up commands that it prints."""

import os
import shlex
import subprocess
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer

from st_hardneg.auditing.audit import audit
from st_hardneg.auditing.next_steps import SHEET_NAME, NextSteps
from st_hardneg.cli.flags import format_flags
from st_hardneg.cli.inputs import Inputs
from st_hardneg.cli.models import load_ranking_model
from st_hardneg.cli.scoring import get_display_name
from st_hardneg.config.recipe import list_bundled_recipes


def run_audit_command(
    source: str, inputs: Inputs, raw_flags: dict[str, Any], output: Path, review: Path | None, **options: Any
) -> None:
    """Audit `inputs`. The follow-up commands repeat `source` and `raw_flags`, which include --model and --recipe."""
    model = load_ranking_model(raw_flags["model"], inputs.settings, inputs.recipe.model)
    result = audit(model, inputs.pairs, inputs.corpus, **dict(inputs.recipe.miner) | inputs.mining_options | options)
    is_trainable = isinstance(model, SentenceTransformer)
    steps = _build_next_steps(source, raw_flags, result.recipe, is_trainable, SHEET_NAME)
    data_name, model_name = get_display_name(source), get_display_name(raw_flags["model"])
    replace(result, data_name=data_name, model_name=model_name, next_steps=steps).save(output)
    print(f"{result}\nWrote {output}")
    instruction = f'open {output}, mark the sample under "Review", and save it here as {SHEET_NAME}'
    if review:
        print(f"Wrote {review}: {result.export_review(review):,} pairs to review")
        steps = _build_next_steps(source, raw_flags, result.recipe, is_trainable, str(review))
        instruction = f"write yes or no in the column is_answer of {review}"
    print(f"\nNext:\n  {steps.now}")
    if inputs.calibration is None and result.review_pairs:
        print(f"Or calibrate first, for a better model: {instruction}. Then:\n  {steps.calibrated}")


def _build_next_steps(source: str, flags: dict[str, Any], recipe: str, is_trainable: bool, sheet: str) -> NextSteps:
    # The recommended `recipe` replaces only a bundled recipe: a custom recipe's settings would be lost.
    flags = flags | {"recipe": recipe if flags["recipe"] in list_bundled_recipes() else flags["recipe"]}
    flags["output"] = _find_unused_name("trained", "") if is_trainable else _find_unused_name("mined", ".jsonl")
    calibrated = flags | {"calibration": sheet}
    if flags.get("llm_role") != "veto":
        calibrated = {name: value for name, value in calibrated.items() if not name.startswith("llm")}
    prefix = ["st-hardneg", "train" if is_trainable else "mine", f"./{source}" if source.startswith("-") else source]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return NextSteps(join(prefix + format_flags(flags)), join(prefix + format_flags(calibrated)), is_command=True)


def _find_unused_name(stem: str, suffix: str) -> str:
    names = (f"{stem}-{index}{suffix}" if index > 1 else stem + suffix for index in count(1))
    return next(name for name in names if not Path(name).exists())
