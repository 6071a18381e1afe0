"""Repeated calls of a function: sequential if it is synchronous, concurrent if it is `async`."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cache
from typing import Any


class NoResultError(Exception):
    """A call has no result for its input, as when a server refuses one text. Other calls may still succeed."""


@cache
def _get_event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return a persistent loop in a background thread: clients are bound to one loop, and a notebook's is running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="st-hardneg-calls", daemon=True).start()
    return loop


async def _await_result(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except NoResultError as error:
        return error


def run_calls[K](
    function: Callable[..., Any], calls: Iterable[tuple[K, tuple]], store: Callable[[K, Any], None], concurrency: int
) -> None:
    """Run `store(key, function(*arguments))` for each of `calls`.

    A `NoResultError` is passed to `store` as the result. Any other error is raised once the pending results are stored.
    """
    pending: dict[Future, K] = {}

    def store_completed() -> None:
        for future in wait(pending, return_when=FIRST_COMPLETED).done:
            store(pending.pop(future), future.result())

    try:
        for key, arguments in calls:
            try:
                result = function(*arguments)
            except NoResultError as error:
                result = error
            if inspect.isawaitable(result):
                pending[asyncio.run_coroutine_threadsafe(_await_result(result), _get_event_loop(os.getpid()))] = key
            else:
                store(key, result)
            if len(pending) >= concurrency:
                store_completed()
        while pending:
            store_completed()
    except Exception:
        while pending:
            with suppress(Exception):  # only the first error is raised
                store_completed()
        raise
    finally:
        for future in pending:  # non-empty only after an interrupt
            future.cancel()
