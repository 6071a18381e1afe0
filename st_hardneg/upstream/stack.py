"""Call stack inspection, for objects that sentence-transformers does not pass to its extension points."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from transformers import Trainer


def iter_stack_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_running_trainer() -> Any:
    """Return the trainer on the call stack, or None. Losses, callbacks and collators receive no reference to it."""
    methods = (frame for frame in iter_stack_frames(sys._getframe()) if frame.f_code.co_varnames[:1] == ("self",))
    return next((trainer for frame in methods if isinstance(trainer := frame.f_locals.get("self"), Trainer)), None)
