"""Staleness as measured in a run's logs, and the refresh interval that balances it against the cost of mining."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from st_hardneg.integration.statistics import LOG_PREFIX

Logs = Sequence[Mapping[str, Any]]

STALENESS_WEIGHTS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]
MAX_POINTS = 200  # measured overlaps to plot


def read_logs(source: Logs | str | Path | None) -> Logs:
    """Return the log history in `source`: a list of entries, a trainer_state.json, or a directory that holds one."""
    logs: Any = [] if source is None else source
    if isinstance(source, str | Path):
        path = Path(source, "trainer_state.json") if Path(source).is_dir() else Path(source)
        try:
            logs = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON ({error}). Pass a run's trainer_state.json.") from None
        logs = logs.get("log_history") if isinstance(logs, dict) else logs
    if not isinstance(logs, Sequence) or not all(isinstance(entry, Mapping) for entry in logs):
        raise ValueError(
            f"log_history={source!r:.80} holds no list of log entries. "
            "Pass trainer.state.log_history, or the path of a trainer_state.json."
        )
    return logs


def _get_metric(entry: Mapping[str, Any], name: str) -> list[float]:
    """Return the finite values of the metric `name` in `entry`, one per mined dataset."""
    values = (value for key, value in entry.items() if key.startswith(LOG_PREFIX) and key.endswith(f"/{name}"))
    return [value for value in values if np.isfinite(value)]


def _compute_refresh_steps(logs: Logs) -> float | None:
    """Return the mean duration of a refresh in training steps, or None if `logs` lacks the end of the run."""
    refreshes = [entry for entry in logs if _get_metric(entry, "seconds")]
    end = next((entry for entry in reversed(logs) if "train_runtime" in entry), None)
    if end is None or not refreshes or not end.get("step"):
        return None
    seconds = np.array([sum(_get_metric(entry, "seconds")) for entry in refreshes])
    is_synchronous = [not any(_get_metric(entry, "age_steps")) for entry in refreshes]
    training_seconds = end["train_runtime"] - seconds[is_synchronous].sum()
    return float(seconds.mean() * end["step"] / training_seconds) if training_seconds > 0 else None


def build_staleness_panel(logs: Logs) -> dict[str, Any] | None:
    """Return the overlaps in `logs` and the cost of each refresh interval up to the longest one measured."""
    points = [  # (age in steps, overlap, whether it is a probe)
        (float(np.mean(entry_ages)), float(np.mean(entry_overlaps)), name == "probe_overlap")
        for entry in logs
        for name in ("overlap", "probe_overlap")
        if (entry_overlaps := _get_metric(entry, name)) and any(entry_ages := _get_metric(entry, "interval"))
    ]
    if not points:
        return None
    ages, groups = np.unique([age for age, _, _ in points], return_inverse=True)
    means = np.bincount(groups, [overlap for _, overlap, _ in points]) / np.bincount(groups)
    intervals = np.unique(np.geomspace(1, ages[-1], 80).round())
    grid = np.unique(np.r_[0, intervals, ages])
    overlaps = np.interp(grid, np.r_[0, ages], np.r_[1, np.minimum.accumulate(means)])
    areas = np.r_[0, np.cumsum(np.diff(grid) * (1 - (overlaps[1:] + overlaps[:-1]) / 2))]
    staleness = np.interp(intervals, grid, areas) / intervals  # the mean over an interval's steps
    refresh_steps = _compute_refresh_steps(logs)
    mining_cost = (ages[-1] if refresh_steps is None else refresh_steps) / intervals
    return {
        "points": points[:: -(-len(points) // MAX_POINTS)],
        "intervals": intervals.tolist(),
        "overlaps": np.interp(intervals, grid, overlaps).tolist(),
        "staleness": staleness.tolist(),
        "mining": mining_cost.tolist(),
        "refresh_steps": refresh_steps,
        "weights": STALENESS_WEIGHTS,
        "knees": [int(np.argmin(mining_cost + weight * staleness)) for weight in STALENESS_WEIGHTS],
    }
