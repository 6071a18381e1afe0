"""Guards for the package's assumptions about sentence-transformers, transformers and accelerate."""

import inspect

import pytest
import torch
from accelerate import Accelerator
from sentence_transformers import SentenceTransformerTrainer
from sentence_transformers.base.data_collator import BaseDataCollator
from sentence_transformers.base.losses import gradcache, merged_forward
from sentence_transformers.base.model_card import BaseModelCardData
from sentence_transformers.base.modules import Transformer
from torch.utils.data import DataLoader

from st_hardneg.corpus.names import LABEL_COLUMNS
from st_hardneg.integration.private_api import TrainingRun, get_inner_loader
from st_hardneg.upstream.backbones import run_flash_attention
from st_hardneg.upstream.losses import requires_upstream_forward
from st_hardneg.upstream.models import is_compiled, unwrap_compiled
from st_hardneg.upstream.stack import find_running_trainer


@pytest.mark.parametrize(
    ("namespace", "name", "parameters"),
    [
        (merged_forward, "embed_columns", {"model", "features_list"}),
        (gradcache, "RandContext", {"tensors"}),
        (Transformer, "_infer_flatten_position_offset", set()),
        (BaseDataCollator, "_resolve_prompts", {"batch"}),
        (BaseDataCollator, "_resolve_router_mapping", {"batch"}),
        (BaseDataCollator, "_get_prompt_for_column", {"prompts", "column_name"}),
        (SentenceTransformerTrainer, "_checkpoint_push_skip_names", {"checkpoint_folder"}),
        (BaseModelCardData, "compute_dataset_metrics", {"dataset"}),
        (BaseModelCardData, "set_widget_examples", {"dataset"}),
        (SentenceTransformerTrainer, "get_batch_samples", {"epoch_iterator"}),
    ],
)
def test_private_function_keeps_its_name_and_parameters(namespace, name, parameters):
    assert hasattr(namespace, name), (
        f"sentence-transformers moved {name}; update st_hardneg/upstream or private_api.py."
    )
    assert parameters <= set(inspect.signature(getattr(namespace, name)).parameters)


def test_wrappers_signal_that_they_require_upstream_forward():
    with merged_forward.column_merging_disabled():
        assert requires_upstream_forward()
    assert not requires_upstream_forward()


def test_compiled_model_is_detected():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    wrapped = torch.compile(model, backend="eager")
    assert is_compiled(wrapped) and unwrap_compiled(wrapped) is model and not is_compiled(model)
    model[0].compile(backend="eager")
    assert is_compiled(model)


def test_flash_kernel_accepts_our_arguments_and_has_a_backward_pass():
    """On the meta device, torch checks the operator's schema and computes shapes."""
    states = [torch.empty(9, heads, 8, dtype=torch.half, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    offsets, window = torch.empty(3, dtype=torch.int32, device="meta"), {"window_size_left": 3, "window_size_right": 0}
    output = run_flash_attention(states, offsets, 128, 0.1, True, scale=0.5, **window)
    gradients = torch.autograd.grad(output.sum(), states)
    assert [tensor.shape for tensor in (output, *gradients)] == [tensor.shape for tensor in (states[0], *states)]


def test_inner_loader_owns_collate_function():
    loader = Accelerator(cpu=True).prepare(DataLoader([1, 2], batch_size=2))
    get_inner_loader(loader).collate_fn = sum
    assert list(loader) == [3]


def test_label_columns_match_upstream():
    assert list(LABEL_COLUMNS) == BaseDataCollator(print).valid_label_columns


def test_training_run_requires_running_trainer():
    assert find_running_trainer() is None
    with pytest.raises(RuntimeError, match="cannot reach"):
        TrainingRun()
