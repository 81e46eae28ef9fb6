"""Other skull strips of a training slice, so that a network finds the brain's edge by its look and not by the strip."""

from functools import cache

import numpy as np
from scipy import ndimage

WIDEST_RIM = 8  # pixels
SHEET = 512  # side of the noise that fields are cut from


def with_rim(slices: np.ndarray, tissue: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Surround neighbouring `slices` (n, H, W) with CSF, dura and vessels, as a generous strip leaves them.

    The `tissue`, a mask of the same shape, stays as it is but for a little noise.
    """
    inside = slices > 0
    if not inside.any():
        return slices

    def field(grain: int) -> np.ndarray:
        sheet = _noise(grain, max(SHEET, *slices.shape))
        top, left = (random.randint(len(sheet) - size + 1) for size in slices.shape[1:])
        return sheet[top : top + slices.shape[1], left : left + slices.shape[2]]

    distance = ndimage.distance_transform_edt(~inside.any(0)).astype(np.float32)
    fluid = random.uniform(0.06, 0.36) * np.exp(0.25 * field(12))
    gap = distance - random.uniform(1, 5) - 1.5 * field(20)
    sheath = np.exp(-np.minimum(gap**2 / random.uniform(0.7, 2.5), 20))  # smaller numbers are slow
    dura = sheath * np.maximum(random.uniform(-0.1, 0.4) + 0.15 * field(12), 0)
    vessels = (field(5) - random.uniform(0.8, 2.5)).clip(0, 0.3) * random.uniform(1, 2.5) * (distance > 1)
    around = np.where(gap > 1, fluid * random.uniform(0.3, 1), fluid) + dura + vessels + 0.03 * field(3)

    kept = (tissue if random.random() < 0.3 else inside).astype(np.float32)
    added = 1 - kept
    joined = slices * kept + around * added
    blurred = joined.copy()  # the partial volume at the edge
    blurred[:, 1:-1, 1:-1] += joined[:, 2:, 1:-1] + joined[:, :-2, 1:-1] + joined[:, 1:-1, 2:] + joined[:, 1:-1, :-2]
    noise = np.stack([field(1) for _ in slices]) * random.uniform(0, 0.2) ** 2
    rimmed = slices * kept + blurred * (added / 5) + noise
    return np.asarray(np.abs(rimmed) * (inside | (distance < random.uniform(1, WIDEST_RIM) + field(24))))


@cache
def _noise(grain: int, side: int) -> np.ndarray:
    """Standard normal values every `grain` pixels, and linear between them. Cutting from it is faster than drawing."""
    knots = np.random.default_rng(grain).standard_normal((side // grain,) * 2, np.float32)
    # Not `resample`: BLAS rounds differently with each number of threads.
    return np.asarray(ndimage.zoom(knots, side / len(knots), order=1, mode="nearest", grid_mode=True))
