"""A run's manifest: what it was trained from, in a form that reveals no text, path or server of the user."""

import json
import platform
import shlex
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from sentence_transformers.util import load_file_path

from st_hardneg.cli.flags import format_flags
from st_hardneg.cli.inputs import Inputs
from st_hardneg.corpus.columns import Columns
from st_hardneg.corpus.keys import compute_digest, hash_exact_texts
from st_hardneg.corpus.text_table import TextColumn
from st_hardneg.encoding.fingerprint import compute_portable_digest
from st_hardneg.encoding.prompts import get_default_formats
from st_hardneg.evaluation.held_out import find_training_queries
from st_hardneg.files import atomic_write

type Manifest = dict[str, Any]

FORMAT_VERSION = 1
MANIFEST_FILE_NAME = "manifest.json"
TRAINING_KEYS_FILE_NAME = "training_queries.npy"
HELD_OUT_DIRECTORY_NAME = "held_out"
_PACKAGES = ("st-hardneg", "sentence-transformers", "transformers", "tokenizers", "torch", "datasets", "numpy")
_PATH_OPTIONS = ("model", "corpus", "queries", "exclude", "calibration", "eval_pairs", "guard", "llm")
_PRIVATE_OPTIONS = {"llm_url", "llm_options", "llm_cache_key"}  # these may contain a host name or a secret
# The manifest's values that a resumed run must keep, with the argument that sets each.
_RESUME_KEYS = {
    ("base_model", "digest"): "--model",
    ("model", "query_prompt"): "--query-prompt",
    ("model", "corpus_prompt"): "--corpus-prompt",
    ("model", "max_seq_length"): "--max-seq-length",
    **{("weights", name): f"--{name.replace('_', '-')}" for name in ("dtype", "lora_rank", "lora_alpha")},
    ("weights", "lora_modules"): "--lora-modules",
    ("data", "pairs"): "SOURCE",
    ("data", "corpus"): "--corpus",
    ("data", "exclude"): "--exclude",
    ("data", "training_pairs"): "split of the queries",
}


def get_display_name(source: str, split: str | None = None) -> str:
    """Return `source` and `split` without parent directories, since results are published with the model."""
    name = Path(source).resolve().name if Path(source).exists() or Path(source).is_absolute() else source
    return f"{name}, {split}" if split else name


def format_command(source: str, inputs: Inputs, options: dict[str, Any]) -> str:
    """Return the `train` command that repeats a run on `source`. `options` are the flags outside `inputs`."""
    options = options | inputs.settings.model_dump(exclude_defaults=True, exclude=_PRIVATE_OPTIONS)
    options |= {name: get_display_name(options[name]) for name in _PATH_OPTIONS if options.get(name)}
    options |= {name: ",".join(value) for name, value in options.items() if isinstance(value, tuple)}
    flags = format_flags(options | {"recipe": "recipe.yaml"})
    return shlex.join(["st-hardneg", "train", get_display_name(source), *flags])


def describe_inputs(model: Any) -> dict[str, Any]:
    """Return the prompts and the length limit with which `model` encodes."""
    query, document = get_default_formats(model)
    limit = model.max_seq_length if isinstance(model.max_seq_length, int) else None  # infinite in a static model
    return {"query_prompt": query.prompt, "corpus_prompt": document.prompt, "max_seq_length": limit}


def describe_base_model(name: str, model: Any) -> dict[str, Any]:
    """Return the public name of `model`, and a digest that is the same for a copy in another directory."""
    digest = compute_digest(compute_portable_digest(model), inputs := describe_inputs(model))
    revision = getattr(getattr(model.transformers_model, "config", None), "_commit_hash", None)
    revision = revision or (None if Path(name).exists() else model.model_card_data.base_model_revision)
    return {"name": get_display_name(name), "revision": revision, "digest": digest, **inputs}


def compute_table_digest(table: Dataset | None, column_names: Any = ("text",)) -> str | None:
    """Return a digest of the values in `column_names`, which does not depend on the file format of `table`."""
    if table is None:
        return None
    blocks = (block for name in column_names for block in TextColumn(name, table).iter_blocks())
    return compute_digest(np.concatenate([np.empty(0, np.int64), *(hash_exact_texts(map(str, b)) for b in blocks)]))


def build_manifest(inputs: Inputs, training_pairs: Dataset, model: Any, **values: Any) -> Manifest:
    """Describe the training of `model` on `training_pairs`, which are all or some of `inputs`, and add `values`."""
    data = {
        "pairs": compute_table_digest(inputs.pairs, inputs.columns.names),
        "training_pairs": compute_table_digest(training_pairs, inputs.columns.names),
        "corpus": compute_table_digest(inputs.corpus),
        "exclude": compute_table_digest(inputs.exclude),
    }
    versions = {name: next((d.version for d in metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"manifest_version": FORMAT_VERSION, **values} | {
        "model": describe_inputs(model),
        "weights": inputs.recipe.model.model_dump(mode="json", exclude={"max_seq_length"}),
        "data": data,
        "versions": versions | {"python": platform.python_version()},
    }


def write_json(values: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(values, indent=2) + "\n")


def save_manifest(manifest: Manifest, training_keys: np.ndarray, path: Path) -> None:
    """Write `manifest` to `path`, and beside it the `training_keys` that `load_training_keys` returns."""
    with atomic_write(path.with_name(TRAINING_KEYS_FILE_NAME)) as temporary_path:
        np.save(temporary_path, training_keys)
    write_json(manifest, path)


def read_manifest(path: str | Path) -> Manifest:
    """Return the JSON object in `path`, or raise an error that names the file."""
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def check_same_run(stored: Manifest, current: Manifest, location: Path) -> None:
    """Raise if `current` has another model or other data than `stored`, the manifest in `location`."""
    for (section, name), argument in _RESUME_KEYS.items():
        if section in stored and (expected := stored[section][name]) != (actual := current[section][name]):
            base_name = f" It started from {stored[section]['name']}." if section == "base_model" else ""
            raise ValueError(
                f"The run in {location} had another {argument}: its {section}.{name} is {expected!r}, and not "
                f"{actual!r}.{base_name} Resume with the same {argument}, or start a new run in another directory."
            )


def load_training_keys(model_name: str) -> np.ndarray:
    """Return the keys of the queries that `train` trained `model_name` on: an output directory, or a checkpoint."""
    path = Path(model_name).resolve() / TRAINING_KEYS_FILE_NAME
    if path.parent.name.startswith("checkpoint-") and not path.exists():
        path = path.parents[1] / TRAINING_KEYS_FILE_NAME
    try:
        return np.load(path) if path.is_file() else np.empty(0, np.int64)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it from a copy, or delete it.") from None


def find_trained_queries(name: str, model: Any, queries: list[str], pairs: Dataset, columns: Columns) -> np.ndarray:
    """Return a mask of the `queries` of `pairs` on which `model`, loaded from `name`, may have been trained.

    A model from the Hub has only its manifest, which identifies the whole training file but no single query.
    """
    if len(keys := load_training_keys(name)):
        return find_training_queries(queries, keys, model)
    path = load_file_path(name, MANIFEST_FILE_NAME)
    is_manifest = path is not None and b'"manifest_version"' in Path(path).read_bytes()
    digests = read_manifest(str(path))["data"].values() if is_manifest else ()
    return np.full(len(queries), bool(digests) and compute_table_digest(pairs, columns.names) in digests)
