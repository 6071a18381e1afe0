"""A demo without a data download: retrieve a function of Python's standard library from its docstring."""

import ast
import sysconfig
import tempfile
import tokenize
import warnings
from pathlib import Path

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer

from st_hardneg.evaluation.evaluator import HardNegativeEvaluator
from st_hardneg.integration.callback import ANCERefreshCallback
from st_hardneg.integration.recipe import Recipe
from st_hardneg.losses.denoised import DenoisedMultipleNegativesRankingLoss

_EXCLUDED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings"}


def _extract_functions(path: Path) -> list[dict[str, str]]:
    """Return the summary, and the code without the docstring, of each documented function in `path`."""
    with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
        tree = ast.parse(file.read())
    pairs = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and len(node.body) > 1:
            summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
            if 4 <= len(summary.split()) <= 40:
                node.body = node.body[1:]
                pairs.append({"docstring": summary, "code": ast.unparse(node)})
    return pairs


def build_library_pairs(max_pairs: int) -> tuple[Dataset, Dataset]:
    """Return up to `max_pairs` training and held-out pairs each, from disjoint files, so a model must generalize."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path.parent for path in root.glob("*/__init__.py") if path.parent.name not in _EXCLUDED]
    files = sorted([*root.glob("*.py"), *(path for package in packages for path in package.glob("*.py"))])
    train: list[dict[str, str]] = []
    held_out: list[dict[str, str]] = []
    for file_index in np.random.default_rng(0).permutation(len(files)):
        (held_out if 3 * len(held_out) < len(train) else train).extend(_extract_functions(files[file_index]))
        if len(train) >= max_pairs and held_out:
            break
    return Dataset.from_list(train[:max_pairs]).shuffle(seed=0), Dataset.from_list(held_out[:max_pairs]).shuffle(seed=0)


def run_demo_command(model_name: str, max_pairs: int, max_steps: int | None) -> None:
    """Fine-tune `model_name` for one epoch or `max_steps` steps, and print the held-out scores before and after."""
    train, held_out = build_library_pairs(max_pairs)
    print(f"{len(train):,} docstring and code pairs to train on; {len(held_out):,} held out, from other files.")
    model = SentenceTransformer(model_name)
    model.max_seq_length = min(model.max_seq_length, 128)
    evaluator = HardNegativeEvaluator(held_out)
    scores = {"before": evaluator(model)}

    training = {"max_steps": max_steps, "per_device_train_batch_size": 32, "learning_rate": 5e-5}
    recipe = Recipe.parse({"training": training})
    with tempfile.TemporaryDirectory() as directory:
        options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": False}
        args = recipe.build_training_arguments(directory, dataloader_pin_memory=model.device.type == "cuda", **options)
        trainer = SentenceTransformerTrainer(model, args, train, loss=DenoisedMultipleNegativesRankingLoss(model))
        trainer.add_callback(ANCERefreshCallback(num_negatives=2))
        trainer.train()

    scores["after"] = evaluator(model)
    print(f"\n{'held out':10}{'nDCG@10':>9}{'top-1':>9}")
    for stage, metrics in scores.items():
        print(f"{stage:10}{100 * metrics['ndcg@10']:9.1f}{100 * metrics['top1']:9.1f}")
