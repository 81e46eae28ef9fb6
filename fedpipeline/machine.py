"""What this installation and this computer offer."""

import os
from pathlib import Path

from fedpipeline.errors import UsageError


def shipped_bundle(name: str) -> Path:
    """A bundle's folder: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return (package if (package / "bundles").is_dir() else package.parent) / "bundles" / name


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_threads(asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise UsageError(f"threads is {asked}, but must be at least 1.")
    return min(asked or cores(), cores())
