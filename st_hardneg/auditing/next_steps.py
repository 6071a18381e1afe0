"""The Python code that an audit recommends running next."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from st_hardneg.config.settings import Prompts
from st_hardneg.mining.job import MiningJob
from st_hardneg.mining.offline import get_prompt_arguments
from st_hardneg.retrieval.dense import DenseEmbedder

SHEET_NAME = "review.csv"  # the file name under which the audit page saves the review sheet
_MINER_ONLY = {*Prompts.model_fields, "router_mapping", "output_scores", "include_positives", "distributed"}


@dataclass(frozen=True)
class NextSteps:
    """A shell command or Python code to run `now`, and its variant that is `calibrated` with the review sheet."""

    now: str
    calibrated: str
    is_command: bool


def build_python_steps(recipe: str, arguments: Mapping[str, Any], job: MiningJob) -> NextSteps:
    """Return code that applies `recipe` with the `arguments` that were passed to `audit`, which created `job`."""
    keywords = {name: _format_argument(name, arguments[name]) for name in arguments if name != "show_progress_bar"}
    model_code, _, corpus_code = (keywords.pop(name) for name in ("model", "pairs", "corpus"))
    header = f"from st_hardneg import Recipe\n\nrecipe = Recipe.from_pretrained({recipe!r})\n"

    def build_code(keywords: dict[str, str]) -> str:
        if not isinstance(job.model, DenseEmbedder) or job.model.model_encoders is None:  # not trainable
            call = f"recipe.build_miner({model_code}, pairs, {corpus_code}{_join_keywords(keywords)})"
            return f"{header}miner = {call}\nmined = pairs.map(miner, batched=True)"
        # The trainer takes every other column for negatives and has its own prompts, so both are made explicit.
        names = job.labels.columns.names
        keywords = {name: code for name, code in keywords.items() if name not in _MINER_ONLY}
        if names != list(arguments["pairs"].column_names or ()):
            keywords |= {"anchor_column": repr(names[0]), "positive_column": repr(names[1])}
            keywords |= {"negative_columns": repr(names[2:])}
        prompts = {name: repr(value) for name, value in get_prompt_arguments(job, names).items() if value}
        load_model = f"model = recipe.build_model({model_code})\n" if isinstance(arguments["model"], str) else ""
        return (
            f"from sentence_transformers import SentenceTransformerTrainer\n{header}{load_model}"
            f"args = recipe.build_training_arguments('trained'{_join_keywords(prompts)})\n"
            "trainer = SentenceTransformerTrainer(model, args, pairs, loss=recipe.build_loss(model))\n"
            f"trainer.add_callback(recipe.build_callback({corpus_code}{_join_keywords(keywords)}))\n"
            "trainer.train()"
        )

    return NextSteps(build_code(keywords), build_code(keywords | {"calibration": repr(SHEET_NAME)}), is_command=False)


def _format_argument(name: str, value: Any) -> str:
    """Return `value` as a Python literal, or the parameter's `name` if the value is an object or a list of texts."""
    if isinstance(value, str | int | float | Path | None):
        return repr(str(value) if isinstance(value, Path) else value)
    is_sequence = isinstance(value, list | tuple) and name not in ("corpus", "exclude")
    if is_sequence and name not in (elements := [_format_argument(name, element) for element in value]):
        return f"[{', '.join(elements)}]"
    return name


def _join_keywords(keywords: Mapping[str, str]) -> str:
    return "".join(f", {name}={code}" for name, code in keywords.items())
