"""Calls that may be billed: each runs at most once, within a budget, and its result is stored when it arrives."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.judges.concurrency import NoResultError, run_calls
from st_hardneg.judges.store import CallKey, ResultStore
from st_hardneg.log import logger

MAX_TRIAL_CALLS = 16  # a function that has no result for any of this many inputs is misconfigured


@dataclass
class CallBudget:
    """The number of calls that remain for all the functions that share this budget."""

    remaining: float = math.inf
    warning: str = ""  # logged the first time that a call is denied

    def reserve_calls(self, requested: int) -> int:
        """Return how many of `requested` calls the budget allows, and deduct them."""
        granted = int(min(requested, self.remaining))
        self.remaining -= granted
        if granted < requested and self.warning:
            logger.warning(self.warning)
            self.warning = ""
        return granted


class CachedFunction[T]:
    """Caches the results of `function` in memory, and in `store` unless it is None.

    A call that raises `NoResultError` is counted and is not repeated. It is not stored, so a later run retries it.

    Args:
        function: A synchronous or `async` function.
        name: Its name in messages.
        result_name: What messages call one result, such as "verdict".
        parse_result: Validates and converts a returned or a stored value.
        store: The results of earlier runs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        result_name: str,
        parse_result: Callable[[Any], T],
        store: ResultStore | None,
    ) -> None:
        self._function, self._name, self._result_name = function, name, result_name
        self._parse_result, self._store = parse_result, store
        stored = {} if store is None else store.load_results()
        self.results = {key: parse_result(value) for key, value in stored.items()}
        self._refused_keys: set[CallKey] = set()
        self._last_refusal, self._success_count = "", 0
        if store is not None and stored:
            logger.info(f"Reusing {len(stored):,} {result_name}s of {name!r} from {store.path}.")

    def run_missing_calls(
        self, calls: Mapping[CallKey, tuple], budget: CallBudget, concurrency: int, context: ExecutionContext
    ) -> None:
        """Add to `results` those of `calls` (the arguments, by key) that have not run and that `budget` allows."""
        keys = [key for key in calls if key not in self.results and key not in self._refused_keys]
        keys, previous_refusal_count = keys[: budget.reserve_calls(len(keys))], len(self._refused_keys)

        # Calls run one at a time until one succeeds, so a faulty function costs few. They are spread over the batch,
        # since adjacent calls often share a text.
        trial_keys = keys[:: max(1, len(keys) // MAX_TRIAL_CALLS)][:MAX_TRIAL_CALLS]
        trials = ((key, calls[key]) for key in trial_keys if not self._success_count)
        run_calls(self._function, trials, self._add_result, 1)
        if trial_keys and not self.results:
            raise ValueError(
                f"{self._name!r} gave no {self._result_name} in any of its first {len(trial_keys)} calls. "
                f"{self._last_refusal}"
            )

        def iter_remaining_calls() -> Iterator[tuple[CallKey, tuple]]:
            with context.create_progress_bar(len(keys), f"Querying {self._name}", delay=1) as progress_bar:
                for key in keys:
                    context.check_canceled()
                    if key not in self.results and key not in self._refused_keys:
                        yield key, calls[key]
                    progress_bar.update()

        run_calls(self._function, iter_remaining_calls(), self._add_result, concurrency)
        if (refusal_count := len(self._refused_keys)) > previous_refusal_count:
            logger.warning(
                f"{self._name!r} gave no {self._result_name} in {refusal_count:,} of its "
                f"{refusal_count + self._success_count:,} calls so far. The latest cause: {self._last_refusal}"
            )

    def _add_result(self, key: CallKey, result: Any) -> None:
        if isinstance(result, NoResultError):
            self._refused_keys.add(key)
            self._last_refusal = str(result)
            return
        self.results[key] = value = self._parse_result(result)
        self._success_count += 1
        if self._store is not None:
            self._store.add_result(key, value)
