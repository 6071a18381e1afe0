"""Dense search that leaves out each query's large groups."""

import numpy as np
import torch
from torch import Tensor

from st_hardneg.corpus.groups import GroupMask
from st_hardneg.retrieval.hits import Hits
from st_hardneg.retrieval.index import DenseIndex
from st_hardneg.retrieval.top_k import RunningTopK

MAX_CPU_SCORES, MAX_GPU_SCORES = 2**21, 2**25  # in memory at once


def search_with_mask(index: DenseIndex, queries: Tensor, k: int, mask: GroupMask, device: torch.device) -> Hits:
    """Return the top `k` of `index` that `mask` lacks. `queries` with a group are searched exactly, on `device`."""
    if not (has_group := mask.has_group).any():
        return index.search(queries, k)
    hits = Hits(np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64))
    if len(rows := np.flatnonzero(~has_group)):
        hits.scores[rows], hits.ids[rows] = index.search(queries[rows.tolist()], k)
    rows = np.flatnonzero(has_group)
    queries, mask, top = queries[rows.tolist()].to(device), mask[rows], RunningTopK(len(rows), k, device)
    for start, block in index.engine.vectors.iter_blocks():
        block = block.to(device)
        step = max(1, (MAX_CPU_SCORES if device.type == "cpu" else MAX_GPU_SCORES) // len(block))
        with torch.autocast(device.type, enabled=False):
            for row in range(0, len(rows), step):
                top.merge_block(mask[row : row + step].apply(queries[row : row + step] @ block.T, start), start, row)
    hits.scores[rows], hits.ids[rows] = top.to_hits().merge_shards(index.processes)
    return hits
