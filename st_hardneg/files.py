"""Atomic writes: a file or a directory appears complete or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

_TEMPORARY_PREFIX = ".draft-"


def is_empty_directory(path: Path) -> bool:
    """Return whether the directory `path` has no entries, other than those that a killed `atomic_write` left."""
    return all(entry.name.startswith(_TEMPORARY_PREFIX) for entry in path.iterdir())


@contextmanager
def atomic_write(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` if the block succeeds.

    A symlink is followed. An existing directory may be a mount point or a shell's working directory, so it is not
    replaced: the complete entries are renamed into it. An `OSError` is raised again with `path` in its message.
    """
    target = Path(os.path.realpath(path))
    parent = target if target.is_dir() else target.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=parent) as temporary_directory:
            temporary_path = Path(temporary_directory, os.path.basename(os.path.abspath(path)))
            yield temporary_path
            is_filled = parent == target and temporary_path.is_dir()
            if is_filled and set(os.listdir(target)).isdisjoint(os.listdir(temporary_path)):  # nothing is overwritten
                for entry in temporary_path.iterdir():
                    entry.replace(target / entry.name)
            else:
                temporary_path.replace(target)
    except (OSError, SafetensorError) as error:
        error_number, cause = getattr(error, "errno", None), getattr(error, "strerror", None) or error
        raise OSError(*filter(None, [error_number, f"Cannot write {path}: {cause}"])) from error


@contextmanager
def durable_write(path: str | Path) -> Iterator[Path]:
    """Write one file to `path` like `atomic_write`, and call fsync so that it survives a power failure."""
    with atomic_write(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
