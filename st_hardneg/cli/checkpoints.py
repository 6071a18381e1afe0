"""The directory that --checkpoints names, and resuming from it."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from st_hardneg.cli.manifest import Manifest, check_same_run, describe_inputs, read_manifest
from st_hardneg.config.sections import TrainingSettings
from st_hardneg.encoding.loading import load_model
from st_hardneg.evaluation.best_weights import is_intact_archive
from st_hardneg.integration.checkpoint import DIRECTORY_NAME
from st_hardneg.log import logger

RUN_FILE_NAME = "run.json"  # the manifest; in commit 54326f3 only its "eval_share", and absent in release 0.1
_REQUIRED_PATTERNS = ("trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state*.pth", "modules.json")


class Checkpoints:
    """A run's checkpoint `directory`, if any.

    With `resume`, `resume_path` is the latest intact checkpoint, and `manifest` is that of its run. Both are None if
    the run was interrupted before its first checkpoint.
    """

    def __init__(self, directory: Path | None, save_steps: int, resume: bool) -> None:
        self.directory, self.save_steps = directory, save_steps
        self.resume_path: str | None = None
        self.manifest: Manifest | None = None
        if directory is None:
            if resume:
                raise FileNotFoundError("--resume found no checkpoint. Pass the earlier run's --checkpoints directory.")
            return
        paths = [path for path in directory.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
        paths.sort(key=lambda path: int(path.name.removeprefix("checkpoint-")), reverse=True)
        # The trainer writes trainer_state.json last, so a checkpoint without its content was interrupted.
        finished_paths = [path for path in paths if any(f.stat().st_size for f in path.glob("trainer_state.json"))]
        if finished_paths and not resume:
            raise FileExistsError(f"{directory} contains checkpoints. Add --resume, or choose another directory.")
        if finished_paths:
            self.resume_path = str(_find_intact_checkpoint(paths))
            run_path = directory / RUN_FILE_NAME
            self.manifest = read_manifest(run_path) if run_path.exists() else {"eval_share": 0.0}
        elif resume:
            logger.warning(f"--resume found no checkpoint in {directory}, so the run starts from step 0.")

    def check_resumable(self, manifest: Manifest, training: TrainingSettings, trust_remote_code: bool) -> None:
        """Raise if the run that `manifest` and `training` describe does not continue the stored one."""
        if self.directory is None or self.resume_path is None or self.manifest is None:
            return
        _check_training_settings(self.resume_path, training)
        stored = self.manifest
        if "base_model" not in stored:
            logger.warning(f"{self.directory} does not record its base model. The verdict assumes that it is --model.")
            model = load_model(self.resume_path, device="cpu", trust_remote_code=trust_remote_code)
            stored = {"model": describe_inputs(model)}
        check_same_run(stored, manifest, self.directory)


def _find_intact_checkpoint(paths: list[Path]) -> Path:
    """Return the first of `paths`, which are ordered from the newest, whose files are all present and readable."""
    for path, older_path in zip(paths, [*paths[1:], paths[-1]], strict=True):
        missing = [pattern for pattern in _REQUIRED_PATTERNS if not any(path.glob(pattern))]
        older_names = (file.relative_to(older_path) for file in _list_files(older_path))
        # The files of the mined negatives vary between steps, and the callback can mine them again.
        missing += [str(name) for name in older_names if _is_required(name) and not (path / name).exists()]
        damaged = (file for file in _list_files(path) if not _is_readable(file))
        cause = f"{missing[0]} is missing" if missing else next((f"{file} is damaged" for file in damaged), None)
        if cause is None:
            return path
        logger.warning(f"Skipped {path}: {cause}.")
    raise ValueError(f"{paths[0].parent} has no intact checkpoint: {cause}. Start a new run in another directory.")


def _list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def _is_required(name: Path) -> bool:
    is_resume_input = name.suffix in (".json", ".safetensors", ".pt", ".bin") and name.name != "training_args.bin"
    return is_resume_input and name.parts[0] != DIRECTORY_NAME and not name.parts[0].startswith(".")


def _is_readable(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".npy":
            np.load(path, mmap_mode="r")
        elif path.suffix == ".safetensors" and path.parent.name != DIRECTORY_NAME:
            safe_open(path, "pt")
        elif path.suffix in (".pt", ".pth"):
            return is_intact_archive(path)
    except (OSError, ValueError, EOFError, SafetensorError):
        return False
    return True


def _check_training_settings(checkpoint: str, training: TrainingSettings) -> None:
    """Reject `training` settings that the optimizer state and the data position in `checkpoint` would override."""
    state = json.loads(Path(checkpoint, "trainer_state.json").read_bytes())
    groups = torch.load(Path(checkpoint, "optimizer.pt"), "cpu", weights_only=True, mmap=True)["param_groups"]
    stored = {"learning_rate": groups[0]["initial_lr"], "weight_decay": max(group["weight_decay"] for group in groups)}
    device_count = 1 if torch.distributed.is_initialized() else max(1, torch.cuda.device_count())
    stored["per_device_train_batch_size"] = state["train_batch_size"] // device_count
    for name, value in stored.items():
        if value != getattr(training, name):
            raise ValueError(
                f"{checkpoint} was trained with --{name.replace('_', '-')} {value}, which a resumed run must keep. "
                f"To change it to {getattr(training, name)}, start a new run with --model {checkpoint}."
            )
