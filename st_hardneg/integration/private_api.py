"""Private attributes and patches of the trainer, its collator and its data loader."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from st_hardneg.upstream.models import Batch
from st_hardneg.upstream.stack import iter_stack_frames


def get_column_format(collator: Any, dataset_name: str | None, column: str) -> tuple[str | None, str | None]:
    """Return the prompt and the router task that the default `collator` applies to `column` of `dataset_name`."""
    batch = {} if dataset_name is None else {"dataset_name": dataset_name}
    prompt = collator._get_prompt_for_column(collator._resolve_prompts(batch), column)
    return prompt, collator._resolve_router_mapping(batch).get(column)


class TrainingRun:
    """The `trainer.train()` call in progress, as seen from one of its callbacks.

    A callback receives neither the trainer nor the checkpoint that it resumes from. No event precedes the fetching of
    a step's batches, and `on_save` fires after the checkpoint is pushed and older ones are deleted, or not at all.
    This class therefore finds the call on the stack and patches the trainer's methods until it returns.
    """

    def __init__(self) -> None:
        train_code = inspect.unwrap(Trainer.train).__code__
        train_frame = next((frame for frame in iter_stack_frames(sys._getframe()) if frame.f_code is train_code), None)
        if train_frame is None:
            raise RuntimeError(
                "The callback cannot reach the trainer's batches, so it would train without negatives. "
                "Add it to a trainer of sentence-transformers and call trainer.train()."
            )
        self.trainer = train_frame.f_locals["self"]
        self.resumed_from: str | None = train_frame.f_locals["resume_from_checkpoint"]
        self._train_frame, self._thread_id = train_frame, threading.get_ident()
        self._originals: dict[str, Any] = {}

    def is_running(self) -> bool:
        """Return False once `train()` has returned or raised. No callback event reports an exception."""
        return self._train_frame in iter_stack_frames(sys._current_frames().get(self._thread_id))

    def _patch_method(self, name: str, patch: Callable[..., Any]) -> None:
        """Route the trainer's method `name` to `patch(original, ...)`. If `train()` raises, it remains but is inert."""
        original = getattr(self.trainer, name)
        self._originals[name] = vars(self.trainer).get(name)

        def dispatch_call(*args: Any, **kwargs: Any) -> Any:
            is_active = self._originals and self.is_running()
            return patch(original, *args, **kwargs) if is_active else original(*args, **kwargs)

        setattr(self.trainer, name, dispatch_call)

    def patch_batch_fetching(self, before_step: Callable[[], None], transform_batch: Callable[[Batch], Batch]) -> None:
        """Call `before_step` before each optimizer step fetches its batches, and apply `transform_batch` to them."""

        def get_transformed_batches(original: Any, batches: Iterator[Batch], *args: Any) -> Any:
            before_step()
            return original(map(transform_batch, batches), *args)

        self._patch_method("get_batch_samples", get_transformed_batches)

    def patch_checkpoint_saving(self, save_state: Callable[[str], None], entry_name: str) -> None:
        """Call `save_state(directory)` for each checkpoint, and exclude its output `entry_name` from the Hub model."""

        def save_model_and_state(original: Any, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
            original(output_dir, *args, **kwargs)
            if output_dir and Path(output_dir).name == f"{PREFIX_CHECKPOINT_DIR}-{self.trainer.state.global_step}":
                save_state(output_dir)

        def exclude_state_from_push(original: Any, checkpoint_directory: str) -> set[str]:
            return original(checkpoint_directory) | {entry_name}

        self._patch_method("save_model", save_model_and_state)
        self._patch_method("_checkpoint_push_skip_names", exclude_state_from_push)

    def remove_patches(self) -> None:
        """Remove all patches from the trainer."""
        for name, original in self._originals.items():
            delattr(self.trainer, name) if original is None else setattr(self.trainer, name, original)
        self._originals = {}


def log_without_console(trainer: Any, logs: dict[str, float]) -> None:
    """Send `logs` to the history and the integrations of `trainer`, such as TensorBoard, but not to the console."""
    handler, should_log = trainer.callback_handler, trainer.control.should_log  # logging resets it
    callbacks = handler.callbacks  # the trainer may be iterating over this list
    handler.callbacks = [
        callback for callback in callbacks if type(callback) not in (PrinterCallback, ProgressCallback)
    ]
    try:
        trainer.log(logs)
    finally:
        handler.callbacks, trainer.control.should_log = callbacks, should_log


def get_inner_loader(loader: Any) -> Any:
    """Return the torch data loader that accelerate's `loader` wraps. Setting `collate_fn` on the wrapper is a no-op."""
    if (inner_loader := getattr(loader, "base_dataloader", None)) is None:
        raise RuntimeError(
            f"The callback cannot reach the batches of a {type(loader).__name__}, so it would train without "
            "negatives. Use the default get_train_dataloader(), or mine offline with HardNegativeMiner."
        )
    return inner_loader
