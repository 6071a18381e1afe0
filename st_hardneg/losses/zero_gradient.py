"""Detection of a loss that produces no gradient."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from st_hardneg.log import logger

FIRST_CHECK_BATCH_COUNT = 2  # doubles after each check, because a check can synchronize with the device
MIN_ZERO_GRADIENT_FRACTION = 0.9  # of the rows; a healthy run can have some rows without a gradient


class ZeroGradientMonitor:
    """Warns once if nearly all rows have had no gradient since the last check."""

    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._batch_count, self._next_check = 0, FIRST_CHECK_BATCH_COUNT

    def record_batch(self, sums: Mapping[str, Any]) -> None:
        self._sums.update({name: sums[name] for name in ("rows", "without_negatives", "floored", "margin_masked")})
        self._batch_count += 1
        if self._batch_count != self._next_check:
            return
        sums, self._sums = self._sums, Counter()  # the next two are on the device only with `debias` or no `in_batch`
        fraction = min(int(sums["without_negatives"] + sums["floored"]) / sums["rows"], 1)
        self._next_check = 0 if fraction >= MIN_ZERO_GRADIENT_FRACTION else 2 * self._batch_count
        if not self._next_check:
            logger.warning(f"{fraction:.0%} of the rows have no gradient, because {_describe_cause(sums)}")


def _describe_cause(sums: Mapping[str, int]) -> str:
    if sums["floored"] > sums["without_negatives"]:
        return "the debiased estimate is at its floor. Lower debias; the miner's report.tau_plus estimates it."
    if sums["margin_masked"]:
        return "alpha masks all their negatives, which score above the positives. Raise alpha, or set in_batch=True."
    return (
        "every other text in their batch is one of their positives or has the same tokens. The model cannot "
        "distinguish texts that differ only beyond its token limit, or only in characters that its vocabulary lacks."
    )
