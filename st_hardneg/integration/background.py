"""The thread that runs an asynchronous refresh."""

import atexit
import threading
from collections.abc import Callable
from typing import Any


class CanceledError(Exception):
    """Raised inside a refresh whose training run has ended."""


class BackgroundRefresh(threading.Thread):
    """Runs `refresh` from `step` on. A thread suffices: torch releases the GIL, and a thread ends with its process."""

    def __init__(self, refresh: Callable[[], Any], step: int) -> None:
        super().__init__(name="st-hardneg-refresh", daemon=True)
        self._refresh, self.step, self.is_canceled = refresh, step, False
        self.error: BaseException | None = None
        self.result: Any = None
        atexit.register(self.cancel_and_join)  # torch aborts if the interpreter exits during an operation
        self.start()

    def run(self) -> None:
        try:
            self.result = self._refresh()
        except BaseException as error:  # reported by the training thread
            self.error = error
        finally:
            atexit.unregister(self.cancel_and_join)

    def cancel_and_join(self) -> None:
        self.is_canceled = True
        self.join()
