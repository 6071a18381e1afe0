"""The `evaluate` command."""

from pathlib import Path
from typing import Any

from st_hardneg.cli.inputs import SearchSettings
from st_hardneg.cli.manifest import find_trained_queries, get_display_name, write_json
from st_hardneg.cli.models import join_process_group, load_ranking_model
from st_hardneg.config.sections import LoadSettings
from st_hardneg.distributed import ProcessGroup
from st_hardneg.evaluation.change import format_scores, format_table
from st_hardneg.evaluation.evaluation_set import EvaluationSet
from st_hardneg.evaluation.metrics import average_metrics
from st_hardneg.io.readers import LoadedData


def create_evaluation_set(data: LoadedData, source: str, split: str | None, batch_size: int = 32) -> EvaluationSet:
    """Return the evaluation set of `data`, which was read from `split` of `source`."""
    return EvaluationSet(get_display_name(source, split), data.pairs, data.column_roles, data.corpus, batch_size)


def run_evaluate_command(
    source: str,
    data: LoadedData,
    names: list[str],
    settings: SearchSettings,
    loading: LoadSettings,
    output: Path | None,
) -> None:
    """Evaluate the models `names` on `data`. Of two models, the first is `before` and the second `after`."""
    eval_set, scores = create_evaluation_set(data, source, settings.split), []
    with join_process_group() as state:
        group, queries = ProcessGroup.for_mining(), eval_set.evaluator.queries
        for index, name in enumerate(names):
            model = load_ranking_model(name, settings, loading, str(state.device))
            if name != "bm25":
                eval_set.is_trained[index] = find_trained_queries(name, model, queries, data.pairs, data.column_roles)
            scores.append(eval_set.evaluator.per_query(model, group))
            del model  # frees the device before the next model is loaded
    if group.rank:
        return
    if overlap := eval_set.format_training_overlap():
        trained_names = [name for name, mask in zip(names, eval_set.is_trained, strict=False) if mask.any()]
        print(f"{' and '.join(trained_names)}: trained on this data. {overlap}")
    rows = [(name, format_scores(eval_set.select_scores(metrics))) for name, metrics in zip(names, scores, strict=True)]
    if len(scores) == 1:
        results: dict[str, Any] = {"metrics": average_metrics(eval_set.select_scores(scores[0]))}
        print(f"Scored on {eval_set}:\n{format_table(rows)}")
    else:
        change = eval_set.compare_scores(scores[0], scores[1])
        results, table = change.to_dict(), format_table([*rows, ("change", change.format_intervals())])
        print(f"Scored on {eval_set}:\n{table}\n{change.format_verdict(names[1], names[0])}")
    if output is not None:
        write_json(results | {"models": list(map(get_display_name, names)), "evaluation": eval_set.to_dict()}, output)
        print(f"Wrote {output}")
