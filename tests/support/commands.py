"""Helpers for tests of the command line."""

import io
import json
import os
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer

from st_hardneg.cli.commands import app

SHORT_RUN_FLAGS = "--max-steps 4 --per-device-train-batch-size 8 --num-negatives 1"


@cache
def save_small_model(model_path):
    """Save the first layer of the model `model_path`, with 32 of its feed-forward units, and return the new path."""
    model = SentenceTransformer(model_path, config_kwargs={"num_hidden_layers": 1}, device="cpu")
    backbone = model.transformers_model
    first, second = backbone.encoder.layer[0].intermediate.dense, backbone.encoder.layer[0].output.dense
    first.weight.data, first.bias.data = first.weight[:32].clone(), first.bias[:32].clone()
    second.weight.data, backbone.config.intermediate_size = second.weight[:, :32].contiguous(), 32
    model.save(f"{model_path}-small", create_model_card=False)
    return f"{model_path}-small"


def load_small_model(model_path):
    return SentenceTransformer(save_small_model(model_path), device="cpu")


@pytest.fixture(autouse=True)
def use_small_model(working_directory, model_path):
    """In each test of a module that imports this fixture, `--model model` is the small model."""
    (working_directory / "model").unlink()
    (working_directory / "model").symlink_to(save_small_model(model_path))


def run_as_rank(rank, port, line):
    """Run the command `line` as `accelerate launch` runs the process `rank` of two, and return what it printed."""
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "ACCELERATE_USE_CPU": "1"}
    with redirect_stdout(io.StringIO()) as output:
        app(line.split(), standalone_mode=False)
    return output.getvalue()


def load_weights(path):
    return torch.nn.utils.parameters_to_vector(SentenceTransformer(str(path), device="cpu").parameters())


def read_results(directory, name="results.json"):
    return json.loads(Path(directory, name).read_text())
