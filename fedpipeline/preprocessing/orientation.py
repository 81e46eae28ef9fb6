"""Whether a brain lies as its header says. A small network tells its top and its front from a coarse copy."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedpipeline.preprocessing.onnx_session import session
from fedpipeline.preprocessing.resampling import resample

VOXEL_MM, SIDE = 8, 24
DIRECTIONS = ("right", "front", "top", "left", "back", "bottom")  # of the grid: +X, +Y, +Z, -X, -Y and -Z
LEAST_UPRIGHT = 0.1  # the probability that both lie where they should


def coarse_brain(brain: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """A stripped brain with sides of `extent` mm, in the middle of the network's cube and with a median of 1."""
    coarse = resample(brain, tuple(np.clip(np.round(extent / VOXEL_MM), 1, SIDE).astype(int)))
    padding = [((SIDE - size) // 2, (SIDE - size + 1) // 2) for size in coarse.shape]
    level = np.median(coarse[coarse > 0]) if coarse.any() else 1
    return np.pad(coarse / level, padding).clip(0, 3).astype(np.float32)


def orientation_problem(brain: np.ndarray, extent: np.ndarray) -> str | None:
    """How a conformed brain is turned against its header, or None. Left and right look alike, and cannot be checked."""
    odds = np.exp(
        _network().run(None, {"image": coarse_brain(brain, extent)[None, None]})[0].reshape(2, -1).astype(float)
    )
    front, top = odds / odds.sum(1, keepdims=True)
    if front[DIRECTIONS.index("front")] * top[DIRECTIONS.index("top")] >= LEAST_UPRIGHT:
        return None
    return (
        f"the orientation in its header does not fit the anatomy: the forehead seems to point to the header's "
        f"{DIRECTIONS[front.argmax()]}, and the crown to its {DIRECTIONS[top.argmax()]}. "
        "Convert the scan from DICOM again."
    )


@cache
def _network() -> Any:
    return session(Path(__file__).with_name("orientation.onnx"))
