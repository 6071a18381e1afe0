"""An append-only array that moves from memory to a temporary file when it exceeds a size limit."""

import os
import tempfile
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import IO, Any

import numpy as np


class SpillArray:
    """A flat array of `dtype` that spills to disk above `max_memory_bytes`.

    Forked workers share the values with their parent. Spawn and forkserver workers map the parent's file.
    """

    def __init__(self, dtype: type, max_memory_bytes: int) -> None:
        self._buffer: np.ndarray = np.empty(0, dtype)
        self._size, self._max_memory_bytes = 0, max_memory_bytes
        self._file: IO[bytes] | None = None
        self._writer_pid = os.getpid()

    @property
    def is_writable(self) -> bool:
        """Whether this process may append. Only the process that created the file writes to it."""
        return self._file is None or os.getpid() == self._writer_pid

    def append(self, values: np.ndarray) -> int:
        """Append the flattened `values`, and return the offset of the first one."""
        values = np.ascontiguousarray(values, self._buffer.dtype).ravel()
        start, end = self._size, self._size + len(values)
        if end * values.itemsize > self._max_memory_bytes:
            self._write_to_file(values)
        else:
            if end > len(self._buffer):
                self._buffer = np.concatenate([self._buffer[:start], np.empty(end + len(values), values.dtype)])
            self._buffer[start:end] = values
        self._size = end
        return start

    def read(self, start: int = 0, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Return the values from offset `start` on, or those that fill `shape`. A file is mapped only while in use."""
        mode: Any = "c" if shape else "r"  # tensors need a writable map, which the whole file may be too large for
        dtype, shape = self._buffer.dtype, shape or (self._size - start,)
        if self._file is None or not self._size:
            return self._buffer[start : start + np.prod(shape)].reshape(shape)
        return np.asarray(np.memmap(self._file, dtype, mode, start * dtype.itemsize, shape))

    def _write_to_file(self, values: np.ndarray) -> IO[bytes]:
        # The file is anonymous, so nothing stays on disk however the process ends.
        file = self._file or tempfile.TemporaryFile(prefix="st-hardneg-")  # noqa: SIM115
        file.seek(0, os.SEEK_END)
        file.writelines([self._buffer[: self._size].data, values.data])
        file.flush()
        if self._file is None:
            self._file, self._writer_pid, self._max_memory_bytes = file, os.getpid(), -1
            self._buffer = self._buffer[:0].copy()
        return file

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None or os.name != "posix":
            return vars(self) | {"_file": None, "_buffer": np.array(self.read())}
        file = self._file or self._write_to_file(self._buffer[:0])
        return vars(self) | {"_file": reduction.DupFd(file.fileno())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _file=state["_file"] and os.fdopen(state["_file"].detach(), "rb"))
