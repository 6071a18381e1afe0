"""Partitioning texts into groups of similar length, each of which is padded to its longest text."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

MAX_BOUNDARIES = 128  # lengths at which a group may start; if there are more, they are spaced geometrically


@dataclass(frozen=True)
class CostModel:
    """The time of a forward and backward pass, in units of the work that is linear in one token."""

    call: float  # the cost of each further group
    attention: float  # the cost of each pair of a query and a key
    max_tokens: int = 2**40  # in a group

    @classmethod
    def from_device(cls, device: torch.device, hidden_size: int, layer_count: int = 6) -> Self:
        """Return the costs of groups that each go through the whole model."""
        # A layer does 12·hidden_size² multiplications a token in its dense parts and 2·hidden_size a pair in attention.
        if device.type == "cpu":
            # A call writes every weight's gradient once more, which grows with the model as a token does.
            # Python's part of a call, half a millisecond a layer, matters only for a tiny model.
            token_seconds = 72 * layer_count * hidden_size**2 / 1e11 + hidden_size / 1e8
            call = max(60 + 15 * torch.get_num_threads(), 5e-4 * (layer_count + 1) / token_seconds)
            # Attention with dropout has no fused CPU kernel, and costs several times its multiplications.
            # A large chunk's activations leave the cache and get fresh pages each time, so chunks are
            # kept just large enough that calls take 4% of the time.
            return cls(call, attention=min(layer_count, 1) / hidden_size, max_tokens=int(24 * call))
        # Launching a layer's kernels takes about 1 ms, in which an accelerator does about 1e11 operations.
        return cls(call=1e11 / (72 * hidden_size**2), attention=1 / (6 * hidden_size))

    @classmethod
    def from_attention_device(cls, device: torch.device, hidden_size: int) -> Self:
        """Return the costs of groups that each go through one attention kernel. The unit is copying one token."""
        return cls(2e4 / hidden_size, 1 / 32) if device.type == "cpu" else cls(5e6 / hidden_size, 1 / 128)


def group_by_length(lengths: np.ndarray, cost: CostModel, max_tokens: int | None = None) -> list[np.ndarray]:
    """Return the text indices of the cheapest groups, longest text first, found by dynamic programming.

    Args:
        lengths: Each text's token count.
        cost: What to minimize.
        max_tokens: The most padded tokens in a group. A longer text forms a group of its own.
    """
    budget = min(max_tokens or cost.max_tokens, cost.max_tokens)
    order = np.argsort(-lengths, kind="stable")
    lengths = np.maximum(lengths[order], 1)
    starts = np.flatnonzero(np.diff(lengths, prepend=-1))  # a boundary inside a run of equal lengths saves nothing
    if len(starts) > MAX_BOUNDARIES:
        steps = (np.log(lengths[starts]) * MAX_BOUNDARIES / np.log(lengths[0])).astype(int)
        starts = starts[np.diff(steps, prepend=-1) != 0]
    ends, widths = np.append(starts[1:], len(lengths)), lengths[starts, None]
    rows, max_rows = ends - starts[:, None], np.maximum(budget // widths, 1)  # [first run, last run], [first run, 1]
    costs = np.ceil(rows / max_rows) * cost.call + rows * widths * (1 + cost.attention * widths)

    best_costs, last_runs = np.zeros(len(starts) + 1), np.zeros(len(starts), int)
    for run in range(len(starts) - 1, -1, -1):
        totals = costs[run, run:] + best_costs[run + 1 :]
        last_runs[run] = run + totals.argmin()
        best_costs[run] = totals[last_runs[run] - run]

    groups, run = [], 0
    while run < len(starts):
        indices = order[starts[run] : ends[last_runs[run]]]
        groups += np.split(indices, range(max_rows.item(run), len(indices), max_rows.item(run)))
        run = last_runs[run] + 1
    return groups
