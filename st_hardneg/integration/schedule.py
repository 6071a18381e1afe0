"""The schedule of refreshes: the steps at which the negatives are mined again."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from st_hardneg.config.settings import RefreshSettings

PROBES_PER_EPOCH = 8  # staleness probes per epoch with every="auto"
SHORT_RUN_ROUNDS = 3  # the default number of mining rounds in a run that crosses no epoch boundary


@dataclass(frozen=True)
class RefreshSchedule:
    """Depends only on the step, so a resumed run follows the same schedule."""

    settings: RefreshSettings
    steps_per_epoch: int
    max_steps: int
    is_cheap: bool = False  # whether the default schedule also refreshes in the middle of each epoch

    @classmethod
    def from_training_state(cls, settings: RefreshSettings, args: Any, state: Any, loader: Sized) -> "RefreshSchedule":
        """Build the schedule from `settings` and the `args`, `state` and `loader` that `on_train_begin` receives."""
        return cls(settings, max(1, -(-len(loader) // args.gradient_accumulation_steps)), state.max_steps)

    def __post_init__(self) -> None:
        if (start := self.settings.start) >= self.max_steps:
            raise ValueError(f"With start={start}, a run of {self.max_steps} steps would never mine. Lower start.")

    def is_due(self, step: int) -> bool:
        """Return whether a refresh, or with `every="auto"` a probe, is due after `step` completed steps."""
        every, start = self.settings.every, self.settings.start
        if every is None:
            has_boundary = (start // self.steps_per_epoch + 1) * self.steps_per_epoch < self.max_steps
            if has_boundary and self.is_cheap and step % self.steps_per_epoch == self.steps_per_epoch // 2:
                return True
            every = "epoch" if has_boundary else -(-(self.max_steps - start) // SHORT_RUN_ROUNDS)
        if every == "epoch":
            return step % self.steps_per_epoch == 0
        if every == "auto":
            every = -(-min(self.steps_per_epoch, self.max_steps) // PROBES_PER_EPOCH)
        return (step - start) % every == 0
