"""The `train` command: evaluate, train, evaluate again, and report the change."""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer

from st_hardneg.cli import manifest as manifests
from st_hardneg.cli.checkpoints import RUN_FILE_NAME, Checkpoints
from st_hardneg.cli.hub import PRIVATE_PATTERNS, create_model_repo, upload_model
from st_hardneg.cli.inputs import Inputs
from st_hardneg.cli.manifest import HELD_OUT_DIRECTORY_NAME, MANIFEST_FILE_NAME, Manifest
from st_hardneg.cli.models import join_process_group, load_original_model, load_trainable_model
from st_hardneg.cli.training_results import report_guard, report_verdict
from st_hardneg.config.recipe_yaml import RECIPE_FILE_NAME
from st_hardneg.corpus.keys import compute_digest, sample_indices
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.distributed import ProcessGroup
from st_hardneg.encoding.prompts import build_prompt_arguments, get_default_formats
from st_hardneg.evaluation import held_out
from st_hardneg.evaluation.best_weights import BestWeightsCallback
from st_hardneg.evaluation.evaluation_set import EvaluationSet
from st_hardneg.files import atomic_write
from st_hardneg.integration.adapters import merge_adapters
from st_hardneg.log import logger

MIN_HELD_OUT_QUERIES = 50  # with fewer, the confidence interval is too wide for a verdict
MIN_QUERIES_TO_SPLIT = 4 * MIN_HELD_OUT_QUERIES  # that minimum takes at most a quarter of the queries
_NOISY_LABELS_NOTE = "False negatives count as errors here, so these scores are underestimates. Use full labels.\n"


@dataclass(frozen=True)
class TrainingJob:
    """The options of the `train` command, apart from its `Inputs`."""

    model_name: str
    output: Path
    checkpoints: Checkpoints
    cache_dir: Path | None
    eval_set: EvaluationSet | None  # None holds out `held_out_fraction` of the queries
    held_out_fraction: float
    guard: EvaluationSet | None
    guard_tolerance: float  # in points of nDCG@10
    repo_name: str | None
    is_private: bool
    command: str  # for the manifest


def run_train_command(inputs: Inputs, job: TrainingJob) -> bool:
    """Train on `inputs`, and write the run to `job.output`. Return False if the model is worse or the guard failed."""
    with join_process_group() as state, tempfile.TemporaryDirectory() as temporary_directory:
        group, directory = ProcessGroup.for_mining(), job.checkpoints.directory or Path(temporary_directory)
        # The model stays on the CPU until the original has been scored, so that the device never holds both.
        model = load_trainable_model(job.model_name, inputs, "cpu")
        arguments = _build_arguments(model, inputs, job, directory, use_cpu=state.device.type == "cpu")
        loss = inputs.recipe.build_loss(model)
        callback = inputs.recipe.build_callback(inputs.corpus, cache_dir=job.cache_dir, **inputs.mining_options)
        pairs, held_out_set = _split_held_out_queries(inputs, job, model)
        eval_set, training_keys = job.eval_set or held_out_set, manifests.load_training_keys(job.model_name)
        training_keys = np.union1d(training_keys, held_out.hash_training_queries(pairs, inputs.columns.anchor, model))
        for data in filter(None, (eval_set, job.guard)):
            data.is_trained[1] = held_out.find_training_queries(data.evaluator.queries, training_keys, model)
            if overlap := data.format_training_overlap():
                logger.warning(overlap)

        original = load_original_model(job.model_name, inputs, str(state.device))
        manifest = _build_manifest(inputs, job, pairs, original, model, eval_set, group.size)
        job.checkpoints.check_resumable(manifest, inputs.recipe.training, inputs.settings.trust_remote_code)
        is_output_started = _check_started_output(job.output, manifest)
        repo_id = create_model_repo(job.repo_name, job.is_private) if job.repo_name and not group.rank else None
        before, guard_before = (data and data.evaluator.per_query(original, group) for data in (eval_set, job.guard))
        original = None
        if not group.rank:
            manifests.save_manifest(manifest, training_keys, directory / RUN_FILE_NAME)

        best = eval_set and BestWeightsCallback(model, eval_set, group, directory / "best.pt", eval_set is held_out_set)
        callbacks = [callback, best] if best else [callback]
        trainer = SentenceTransformerTrainer(model.to(state.device), arguments, pairs, loss=loss, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=job.checkpoints.resume_path)
    if group.rank:
        return True

    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # the saved model runs without autocast
    if inputs.recipe.model.lora_rank:
        merge_adapters(model)
    if repo_id is not None:
        model.model_card_data.model_id = repo_id
    recipe = inputs.recipe if repo_id is None else inputs.recipe.remove_local_paths()

    def save_run(destination: AbstractContextManager[Path]) -> None:
        with destination as output:
            (output / "results.json").unlink(missing_ok=True)
            model.save_pretrained(str(output))
            recipe.save_pretrained(output / RECIPE_FILE_NAME)
            trainer.state.save_to_json(str(output / "trainer_state.json"))
            manifests.save_manifest(manifest, training_keys, output / MANIFEST_FILE_NAME)
            (output / ".gitignore").write_text("\n".join(PRIVATE_PATTERNS) + "\n")  # git and the Hub's uploads obey it
            if held_out_set is not None:
                held_out_set.save_beir(output / HELD_OUT_DIRECTORY_NAME)

    # The model is saved before the guard is scored, so that a failure there loses no training.
    try:
        save_run(nullcontext(job.output) if is_output_started else atomic_write(job.output))
    except OSError as error:  # during training, the disk may have filled up or another run may have written there
        logger.error(f"{error}. Saving the model to a temporary directory instead.")
        save_run(atomic_write(fallback_directory := tempfile.mkdtemp(prefix="st-hardneg-")))
        raise OSError(f"{error}. The model is in {fallback_directory}: move it to keep it.") from error

    summary = callback.summaries[None]
    results: dict[str, Any] = {"before": None, "after": None, "steps": trainer.state.global_step}
    results["mining"] = asdict(summary)
    print(f"\n{summary}\n")
    if eval_set and before and best:
        results |= report_verdict(eval_set, before, best)
        print(_NOISY_LABELS_NOTE if held_out_set and (summary.suspects_per_query or 0) >= 1 else "")
    else:
        print(f"Nothing was scored. Pass --eval-pairs, or at least {MIN_QUERIES_TO_SPLIT} queries to hold some out.\n")
    if job.guard and guard_before:
        guard_after = job.guard.evaluator.per_query(model)
        results["guard"] = report_guard(job.guard, guard_before, guard_after, job.guard_tolerance)
    manifests.write_json(results, job.output / "results.json")
    print(f"Wrote {job.output}, with the model and results.json")
    has_failed = results.get("verdict") == "worse" or results.get("guard", {}).get("has_fallen")
    if repo_id is not None and not has_failed:
        upload_model(repo_id, job.output)
    return not has_failed


def _get_split_options(job: TrainingJob) -> dict[str, Any]:
    """Return the manifest's `eval_share` and `split_version`. A resumed run keeps those of its checkpoint."""
    if (stored := job.checkpoints.manifest) is not None:
        return {"eval_share": stored["eval_share"], "split_version": stored.get("split_version", 1)}
    return {"eval_share": job.held_out_fraction if job.eval_set is None else 0.0, "split_version": 2}


def _split_held_out_queries(inputs: Inputs, job: TrainingJob, model: Any) -> tuple[Dataset, EvaluationSet | None]:
    """Return the training rows of `inputs`, and the held-out queries unless there are too few."""
    options, pairs = _get_split_options(job), inputs.pairs
    relevance = RelevanceIndex(pairs, inputs.columns) if options["eval_share"] else None
    if relevance is None or relevance.num_queries < MIN_QUERIES_TO_SPLIT:
        return pairs, None
    count = max(MIN_HELD_OUT_QUERIES, round(options["eval_share"] * relevance.num_queries))
    if options["split_version"] == 1:  # a checkpoint of commit 54326f3, which sampled single queries
        queries = sample_indices(relevance.num_queries, min(count, held_out.MAX_HELD_OUT_QUERIES))
        is_held_out = np.isin(relevance.row_queries, queries)
        training_pairs, held_out_pairs = (pairs.select(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
    else:
        split = held_out.split_queries(pairs, inputs.columns, model, count)
        training_pairs, held_out_pairs = split.training, split.held_out
        if split.shares_positives:
            logger.info("Too few positives can be held out, so the scores are for new queries about known documents.")
    corpus = relevance.texts[np.arange(relevance.num_documents)] if inputs.corpus is None else inputs.corpus
    batch_size = inputs.recipe.miner.batch_size
    return training_pairs, EvaluationSet("held out", held_out_pairs, inputs.columns, corpus, batch_size)


def _build_arguments(model: Any, inputs: Inputs, job: TrainingJob, directory: Path, use_cpu: bool) -> Any:
    return inputs.recipe.build_training_arguments(
        directory,
        save_strategy="steps" if job.checkpoints.directory else "no",
        save_steps=job.checkpoints.save_steps,
        save_total_limit=2,
        logging_steps=0.05,
        report_to="none",
        use_cpu=use_cpu,
        **build_prompt_arguments(model, inputs.columns.names, *get_default_formats(model)),
    )


def _build_manifest(
    inputs: Inputs,
    job: TrainingJob,
    training_pairs: Dataset,
    original: Any,
    model: Any,
    eval_set: EvaluationSet | None,
    process_count: int,
) -> Manifest:
    base_model = manifests.describe_base_model(job.model_name, original)
    values: dict[str, Any] = {"command": job.command, "base_model": base_model}
    values |= {"recipe_digest": compute_digest(inputs.recipe.to_yaml()), "process_count": process_count}
    manifest = manifests.build_manifest(inputs, training_pairs, model, **values, **_get_split_options(job))
    for name, data in {"evaluation": eval_set, "guard": job.guard}.items():
        manifest["data"][name] = data and data.evaluator.data_digest
    return manifest


def _check_started_output(output: Path, manifest: Manifest) -> bool:
    """Return whether an interrupted attempt of this run has written `output`. Raise if another run has."""
    if not (output / MANIFEST_FILE_NAME).exists():
        return False
    stored = manifests.read_manifest(output / MANIFEST_FILE_NAME)
    manifests.check_same_run(stored, manifest, output)
    if stored.get("recipe_digest") != manifest["recipe_digest"]:
        raise FileExistsError(f"{output} has a model that was trained with other settings. Choose another --output.")
    return True
