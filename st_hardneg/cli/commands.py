"""The commands. Each checks its output and reads its input before it imports torch."""

__lazy_modules__ = [
    "st_hardneg.cli",
    "st_hardneg.io.readers",
    "st_hardneg.io.writers",
    "st_hardneg.evaluation.comparison",
    "st_hardneg.io.review",
]

from pathlib import Path
from typing import Annotated, Literal

import typer

from st_hardneg.cli import auditing, checkpoints, demo, manifest, mining, models, scoring, training
from st_hardneg.cli.flags import RAW_FLAGS, Flags, add_setting_flags
from st_hardneg.cli.inputs import Inputs, SearchSettings, load_recipe
from st_hardneg.config.recipe import SECTIONS, RecipeSettings, list_bundled_recipes
from st_hardneg.config.sections import LoadSettings
from st_hardneg.evaluation.comparison import compare
from st_hardneg.io.readers import read_pairs
from st_hardneg.io.review import read_review
from st_hardneg.io.settings import HELD_OUT
from st_hardneg.io.writers import check_data_output, check_layout, check_output, write_mined

WORSE_MODEL_EXIT_CODE = 3

app = typer.Typer(
    help="""Safe hard negatives for sentence-transformers.

    Example: st-hardneg audit pairs.csv --model my-model
    """,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
review_app = typer.Typer(help="Apply a reviewer's verdicts on the suspects that audit exported.", no_args_is_help=True)
app.add_typer(review_app, name="review")

Source = Annotated[str, typer.Argument(help="Labels: a file, a BEIR directory, or a saved or Hub dataset.")]
_RANKER_HELP = "A dense, sparse or multi-vector model's name or directory, or bm25."
Model = Annotated[str, typer.Option(help="A SentenceTransformer's name or directory.")]
_RECIPE_HELP = f"A file, owner/name@revision or one of {', '.join(list_bundled_recipes())}. Flags override it."
RecipeName = Annotated[str, typer.Option(help=_RECIPE_HELP)]
_LAYOUT_HELP = "columns, n-tuple, triplet, labeled-pair, labeled-list or flagembedding."
RowsOutput = Annotated[Path, typer.Option(help="A .jsonl, .json or .parquet file, or a new dataset directory.")]
EvalPairs = Annotated[str | None, typer.Option(help="Pairs to evaluate on. Default: held-out queries.")]
EvalSplit = Annotated[str | None, typer.Option(help="Evaluate on this split, such as dev.")]
CheckpointDirectory = Annotated[Path | None, typer.Option("--checkpoints", help="Save the last two checkpoints here.")]
CacheDirectory = Annotated[Path | None, typer.Option(help="Directory that caches embeddings and a judge's verdicts.")]


@app.command("mine")
@add_setting_flags("data", "loading", "miner")
def mine_negatives(
    source: Source,
    *,
    model: Annotated[str | None, typer.Option(help=_RANKER_HELP + " Not needed with --num-negatives 0.")] = None,
    output: RowsOutput,
    recipe: RecipeName = "balanced",
    layout: Annotated[str, typer.Option(help=_LAYOUT_HELP)] = "columns",
    existing: Annotated[Literal["keep", "replace"], typer.Option(help="Policy for existing negatives.")] = "keep",
    output_scores: Annotated[bool, typer.Option(help="Add the positive's and every negative's score.")] = False,
    cache_dir: CacheDirectory = None,
    flags: Flags,
) -> None:
    """Add hard negatives to pairs.

    Example: st-hardneg mine pairs.jsonl --model my-model --num-negatives 4 --seed 0 --output mined.jsonl
    """
    check_layout(layout)
    _check_no_overwrite([output], source, *_list_other_sources(flags), recipe)
    check_data_output(output)
    if model is None and load_recipe(recipe, flags).miner.num_negatives:
        raise ValueError("--model is required to rank the documents. Pass a model's name or directory, or bm25.")
    inputs = Inputs.from_source(source, recipe, flags)
    options = {"existing": existing, "output_scores": output_scores, "cache_dir": cache_dir}
    mining.run_mine_command(inputs, model, output, layout, **options)


@app.command("train")
@add_setting_flags("data", *SECTIONS, hidden=("teacher",))
def train_model(
    source: Source,
    *,
    model: Model,
    output: Annotated[Path, typer.Option(help="A new directory for the model, its scores and its recipe.")],
    recipe: RecipeName = "balanced",
    eval_pairs: EvalPairs = None,
    eval_split: EvalSplit = None,
    eval_share: Annotated[float, typer.Option(min=0, max=0.5, help="Fraction to hold out; 0 trains on all.")] = 0.1,
    guard: Annotated[str | None, typer.Option(help="Other pairs, on which the model must not get worse.")] = None,
    guard_tolerance: Annotated[float, typer.Option(min=0, help="Allowed decrease of nDCG@10, in points.")] = 0.0,
    push_to_hub: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload the model there.")] = None,
    private: Annotated[bool, typer.Option("--private/--public", help="Only --public pushes to a public repo.")] = True,
    checkpoint_directory: CheckpointDirectory = None,
    save_steps: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 500,
    resume: Annotated[bool, typer.Option(help="Resume from the last intact checkpoint.")] = False,
    cache_dir: CacheDirectory = None,
    flags: Flags,
) -> None:
    """Train a model on safe hard negatives, and report whether it improved.

    Example: st-hardneg train pairs.csv --eval-pairs dev.csv --model my-model --output trained

    On multiple devices: accelerate launch -m st_hardneg.cli train …
    """
    # An interrupted run may have saved its model already. The manifest's content is checked before training.
    if not (resume and (output / manifest.MANIFEST_FILE_NAME).is_file()):
        check_output(output, is_directory=True)
    for flag, directory in {"--checkpoints": checkpoint_directory, "--cache-dir": cache_dir}.items():
        if directory and directory.resolve().is_relative_to(output.resolve()):
            raise ValueError(f"{flag} {directory} is inside --output, which is written last. Choose another path.")
    inputs = _read_training_inputs(source, recipe, flags)

    eval_set, guard_set, batch_size = None, None, inputs.recipe.miner.batch_size
    if data := inputs.read_evaluation_data(source, eval_pairs, eval_split):
        eval_set = scoring.create_evaluation_set(data, eval_pairs or source, eval_split, batch_size)
    if guard is not None:
        try:
            data = read_pairs(guard, split=HELD_OUT)
        except ValueError as error:
            advice = "Flags for reading do not apply to --guard: convert its file with read_pairs and write_mined."
            raise ValueError(f"{error}\n{advice}") from error
        guard_set = scoring.create_evaluation_set(data, guard, None, batch_size)
    checkpoint_state = checkpoints.Checkpoints(checkpoint_directory, save_steps, resume)
    evaluation = eval_set, eval_share, guard_set, guard_tolerance
    options = {"model": model, "eval_pairs": eval_pairs, "eval_split": eval_split, "guard": guard}
    numbers = {"eval_share": (checkpoint_state.manifest or {}).get("eval_share", eval_share)}
    command = manifest.format_command(source, inputs, options | numbers | {"guard_tolerance": guard_tolerance or None})
    job = training.TrainingJob(model, output, checkpoint_state, cache_dir, *evaluation, push_to_hub, private, command)
    if not training.run_train_command(inputs, job):
        raise typer.Exit(WORSE_MODEL_EXIT_CODE)


def _read_training_inputs(source: str, recipe: str, flags: Flags) -> Inputs:
    inputs = Inputs.from_source(source, recipe, flags)
    if inputs.recipe.miner.teacher is not None:
        raise ValueError(
            "This command trains with a ranking loss, which takes no teacher. Score rows with `mine --teacher`, "
            "or distill from Python with ANCERefreshCallback(teacher=...)."
        )
    return inputs


@app.command("evaluate")
@add_setting_flags("search", "loading")
def evaluate_models(
    source: Source,
    *,
    model: Annotated[list[str], typer.Option(help=_RANKER_HELP + " Pass a second to compare it with the first.")],
    output: Annotated[Path | None, typer.Option(help="Also write the scores to this JSON file.")] = None,
    flags: Flags,
) -> None:
    """Evaluate a model on pairs, or compare two. The default split is test, dev or validation.

    Example: st-hardneg evaluate dev.csv --model my-model --model trained
    """
    if len(model) > 2:
        raise ValueError(f"--model was passed {len(model)} times. Compare two models at a time.")
    settings, loading = SearchSettings.parse(flags["search"]), LoadSettings.parse(flags["loading"])
    _check_no_overwrite([output], source, settings.corpus, settings.queries)
    if output is not None:
        check_output(output)
    options = settings.read_options | {"split": settings.split or HELD_OUT}
    data = read_pairs(source, corpus=settings.read_corpus(), **options)
    scoring.run_evaluate_command(source, data, model, settings, loading, output)


@app.command("audit")
@add_setting_flags("data", "loading", "miner")
def audit_labels(
    source: Source,
    *,
    model: Annotated[str, typer.Option(help=_RANKER_HELP)],
    output: Annotated[Path, typer.Option(help="The HTML page to write.")] = Path("audit.html"),
    recipe: RecipeName = "balanced",
    review: Annotated[Path | None, typer.Option(help="Also write a CSV review sheet, for --calibration.")] = None,
    full_labels: Annotated[str | None, typer.Option(help="Full labels, for the true false negative rate.")] = None,
    log_history: Annotated[
        Path | None, typer.Option(exists=True, help="A run's trainer_state.json, for the staleness panel.")
    ] = None,
    cache_dir: CacheDirectory = None,
    flags: Flags,
) -> None:
    """Estimate the number of false negatives in these pairs, and recommend a recipe.

    Example: st-hardneg audit pairs.csv --model my-model --output audit.html --review suspects.csv
    """
    _check_no_overwrite([output, review], source, *_list_other_sources(flags), full_labels, log_history, recipe)
    for path in filter(None, (output, review)):
        check_output(path)
    if review and review.suffix.lower() != ".csv":
        raise ValueError(f"--review {review} will be a CSV file. End its name in .csv.")
    inputs = Inputs.from_source(source, recipe, flags)
    options = {"full_labels": inputs.read_other_pairs(full_labels), "log_history": log_history, "cache_dir": cache_dir}
    raw_flags = {"model": model, **flags[RAW_FLAGS], "cache_dir": cache_dir, "recipe": recipe}
    auditing.run_audit_command(source, inputs, raw_flags, output, review, **options)


def _list_other_sources(flags: Flags) -> list[str | None]:
    return [flags["data"].get(name) for name in ("corpus", "queries", "exclude", "calibration")]


def _check_no_overwrite(outputs: list[Path | None], *inputs: str | Path | None) -> None:
    """Reject any of `outputs` that is one of `inputs`, a file inside one, or another output."""
    paths = [path.resolve() for path in outputs if path is not None]
    if len(set(paths)) < len(paths):
        raise ValueError(f"Two outputs are both {paths[0]}, so one would be overwritten. Choose another name.")
    for output in (path for path in paths if path.exists()):
        for source in (Path(name).resolve() for name in inputs if name is not None and Path(name).exists()):
            directory = source.parent.parent if source.parent.name == "qrels" else source  # a BEIR dataset
            if output.samefile(source) or (output.is_relative_to(directory) and output.suffix != ".html"):
                raise ValueError(f"{output} is part of the input, which would be overwritten. Choose another name.")


@app.command("compare")
@add_setting_flags("data", *SECTIONS, hidden=("teacher", "exclude", "negative_columns", "llm_role"))
def compare_negatives(
    source: Source,
    *,
    model: Model,
    recipe: RecipeName = "balanced",
    eval_pairs: EvalPairs = None,
    eval_split: EvalSplit = None,
    flags: Flags,
) -> None:
    """Train on random, raw-mined and denoised negatives, and evaluate each on held-out queries.

    Example: st-hardneg compare beir/scifact --model my-model --eval-split dev
    """
    for name in ("exclude", "negative_columns"):
        if flags["data"].get(name):
            raise ValueError(f"compare does not use --{name.replace('_', '-')}. Remove it.")
    inputs = _read_training_inputs(source, recipe, flags)
    if inputs.judges:
        raise ValueError("compare takes a language model only for calibration. Remove --llm-role.")
    names = "anchor_column", "positive_column", "ignore_labels", "calibration"
    options = {name: inputs.mining_options[name] for name in names}
    if data := inputs.read_evaluation_data(source, eval_pairs, eval_split):
        options |= {"eval_pairs": inputs.rename_pair_columns(data), "eval_corpus": data.corpus}
    loaded_model = models.load_trainable_model(model, inputs)
    options["baseline"] = models.load_original_model(model, inputs)
    print(compare(loaded_model, inputs.pairs, inputs.corpus, recipe=inputs.recipe, **options))


@app.command("demo")
def run_demo(
    model: Model = "sentence-transformers/all-MiniLM-L6-v2",
    max_pairs: Annotated[int, typer.Option(min=1, help="Train on at most this many pairs.")] = 1400,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Train for only this many steps.")] = None,
) -> None:
    """Train a model to find functions of Python's standard library from their docstrings.

    Example: st-hardneg demo
    """
    demo.run_demo_command(model, max_pairs, max_steps)


@review_app.command("import")
@add_setting_flags("reading")
def import_review(
    sheet: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The marked sheet.")],
    source: Source,
    *,
    output: RowsOutput,
    verified: Annotated[Path | None, typer.Option(help="Also write the marked rows, for the evaluator.")] = None,
    flags: Flags,
) -> None:
    """Add the suspects marked as answers to the pairs as positives.

    Example: st-hardneg review import suspects.csv pairs.jsonl --output reviewed.jsonl
    """
    _check_no_overwrite([output, verified], source, sheet)
    for path in filter(None, (output, verified)):
        check_data_output(path)
    review, data = read_review(sheet), read_pairs(source, **flags["reading"])
    reviewed = review.apply(data.pairs, **data.columns)
    write_mined(reviewed, output)
    print(f"{review}\nWrote {output}: {len(reviewed):,} pairs, from {len(data.pairs):,}")
    if verified:
        write_mined(review.verified, verified)
        print(f"Wrote {verified}")


@app.command("publish-recipes")
def publish_recipes(
    namespace: Annotated[str, typer.Argument(help="Your user or organization on the Hub.")],
    recipes: Annotated[list[str] | None, typer.Argument(help="Paths or bundled names. Default: all bundled.")] = None,
    private: Annotated[bool, typer.Option(help="Create new repos as private.")] = False,
) -> None:
    """Push recipes to the Hub, each as NAMESPACE/st-hardneg-NAME.

    Example: st-hardneg publish-recipes my-team trained
    """
    loaded = {source: RecipeSettings.from_pretrained(source) for source in recipes or list_bundled_recipes()}
    for source, recipe in loaded.items():
        name = Path(source).resolve().name.removesuffix(".yaml").removesuffix(".yml")
        print(recipe.push_to_hub(f"{namespace}/st-hardneg-{name}", private=private or None))
