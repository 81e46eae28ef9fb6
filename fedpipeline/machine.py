"""What this installation and this computer offer."""

import ctypes
import os
import platform
from pathlib import Path

from fedpipeline.errors import UsageError

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def shipped_bundle(name: str) -> Path:
    """A bundle's folder: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return (package if (package / "bundles").is_dir() else package.parent) / "bundles" / name


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Have glibc reuse freed arrays. It hands them back otherwise, and each step pays for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(M_TRIM_THRESHOLD, 2**28)
        mallopt(M_TOP_PAD, 2**26)


def usable_threads(asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise UsageError(f"threads is {asked}, but must be at least 1.")
    return min(asked or cores(), cores())
