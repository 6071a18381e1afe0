"""The `mine` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from st_hardneg.cli.inputs import Inputs
from st_hardneg.cli.models import join_process_group, load_ranking_model
from st_hardneg.io.writers import write_mined


def run_mine_command(inputs: Inputs, model_name: str | None, output: Path, layout: str, **options: Any) -> None:
    """Mine negatives for `inputs`, and write the rows to `output` in `layout`. `options` are passed to the miner."""
    options["output_scores"] |= inputs.recipe.miner.teacher is not None
    pairs, negative_columns, is_replacing = inputs.pairs, inputs.columns.negatives, options["existing"] == "replace"
    score_columns = [name for name in ("scores", "neg_scores") if name in pairs.column_names and negative_columns]
    if score_columns and not (is_replacing or options["output_scores"] or layout == "columns"):
        raise ValueError(
            f"--layout {layout} requires a score for every negative or for none, and the mined negatives would lack "
            f"{score_columns[0]!r}. Add --output-scores to rescore all, or use --layout columns to keep the scores."
        )
    if is_replacing or (options["output_scores"] and layout != "columns"):
        pairs = pairs.remove_columns(score_columns)
    with join_process_group() as state:
        model = None
        if model_name is not None:
            model = load_ranking_model(model_name, inputs.settings, inputs.recipe.model, str(state.device))
        options |= inputs.mining_options | {"show_progress_bar": state.is_main_process}
        miner = inputs.recipe.build_miner(model, pairs, inputs.corpus, **options)
        if state.is_main_process:
            replaced = {*negative_columns, *(f"{name}_ids" for name in negative_columns)} if is_replacing else set()
            rows = pairs.remove_columns(list(replaced & set(pairs.column_names)))
            rows = rows.map(miner, batched=True, keep_in_memory=True)
            anchor, positive, *negatives = miner.columns
            column_options = {"anchor_column": anchor, "positive_column": positive, "negative_columns": negatives}
            write_mined(rows, output, layout, ignore_labels=True, **column_options)
            # The report's advice on training names the miner's columns, which other layouts do not have.
            report = miner.report if layout == "columns" else replace(miner.report, training="")
            print(f"{report}\nWrote {output}")
