"""CPU stand-ins for the variable-length kernel, the flash attention package and CUDA graphs."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import modeling_flash_attention_utils

from st_hardneg.encoding.backends import attention, selection


def attend_naively(states, offsets, max_length, dropout, is_causal, scale, window_size_left=-1, window_size_right=-1):
    """Compute what the variable-length kernel does, by one mask over the whole sequence."""
    positions = torch.arange(len(states[0]), device=offsets.device)
    texts, distances = (positions[:, None] >= offsets).sum(1), positions[:, None] - positions
    mask = (texts[:, None] == texts) & (distances >= 0 if is_causal else True)
    if window_size_left >= 0:
        mask = mask & (distances <= window_size_left) & (-distances <= window_size_right)
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in states)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, dropout, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def emulate_flash_attention(model, monkeypatch, version):
    """Configure `model` for flash attention and upstream's unpadding. Return a list that counts the kernel's calls."""

    def attend_unpadded(
        query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, max_seqlen_q, max_seqlen_k
    ):
        calls.append(len(query))
        return attend_naively((query, key, value), cu_seqlens_q, max_seqlen_q, 0.0, causal, softmax_scale)

    def attend_one_text(query, key, value, softmax_scale, causal):
        offsets = torch.tensor([0, query.shape[1]])
        return attend_naively((query[0], key[0], value[0]), offsets, None, 0.0, causal, softmax_scale)[None]

    calls, utils = [], modeling_flash_attention_utils
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: (attend_one_text, attend_unpadded, None, None, None))
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    model[0].config._attn_implementation = f"flash_attention_{version}"
    model[0].unpad_inputs = True
    return calls


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, repeats the recorded operators on the recorded memory, and runs none of the model's Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.operations.append((operator, args, kwargs or {}, output))
        return output

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, output in self.operations:
                for recorded, new in zip(tree_leaves(output), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(recorded, torch.Tensor):
                        recorded.data.copy_(new)


def emulate_gpu(monkeypatch):
    """Make the CPU take a GPU's path: the variable-length kernel in half precision, tracing, and CUDA graphs."""
    fork_rng = torch.random.fork_rng

    @contextmanager
    def capture_graph(graph, *args, **kwargs):
        with fork_rng([]), graph:
            yield

    monkeypatch.setattr(selection, "has_varlen_kernel", lambda _: True)
    monkeypatch.setattr(attention, "run_flash_attention", attend_naively)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch.random, "fork_rng", lambda *args, **kwargs: fork_rng([]))
    functions = {"CUDAGraph": RecordedGraph, "graph": capture_graph, "device": nullcontext}
    names = ["graph_pool_handle", "current_device", "memory_allocated", "memory_reserved"]
    functions |= dict.fromkeys([*names, "get_sync_debug_mode", "set_sync_debug_mode"], lambda *args: 0)
    for name, function in (functions | {"mem_get_info": lambda: (1, 1)}).items():
        monkeypatch.setattr(torch.cuda, name, function)
