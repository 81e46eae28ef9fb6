"""Keeping arrays out of memory, so that a site's size is bounded by its disk."""

import tempfile
from dataclasses import dataclass
from threading import Lock
from typing import IO
from weakref import WeakSet, WeakValueDictionary, finalize

import numpy as np

from fedpipeline.storage import using_temporary_disk

FILE_BYTES = 2**29  # arrays share files of about this size, since a process may open only so many


class _Scratch:
    """A file without a name: nobody else can open it, and it is gone with its last array, or after a crash."""

    def __init__(self) -> None:
        # A buffer would keep what a full disk refused, and fail again at each later use.
        self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.size = 0
        finalize(self, self.file.close)


@dataclass(frozen=True, eq=False)
class Spilled:
    scratch: _Scratch
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def view(self) -> np.ndarray:
        """Only the parts that are read take up memory, and only while the view is held. Holders share it."""
        if not all(self.shape):
            return np.empty(self.shape, self.dtype)
        with _lock:  # mapping moves the file's position
            if (view := _held.get(key := (self.scratch, self.offset))) is None:
                view = _held[key] = np.asarray(np.memmap(self.scratch.file, self.dtype, "c", self.offset, self.shape))
            return view


_lock, _open, _held = Lock(), WeakSet[_Scratch](), WeakValueDictionary[tuple[_Scratch, int], np.ndarray]()


def spill(array: np.ndarray) -> Spilled:
    with _lock, using_temporary_disk():
        scratch = next((each for each in _open if each.size < FILE_BYTES), None) or _Scratch()
        _open.add(scratch)
        offset = scratch.size + -scratch.size % 64
        scratch.file.seek(offset)
        unwritten = memoryview(array.tobytes())
        while unwritten:
            unwritten = unwritten[scratch.file.write(unwritten) :]
        scratch.size = offset + array.nbytes
    return Spilled(scratch, offset, array.dtype, array.shape)
