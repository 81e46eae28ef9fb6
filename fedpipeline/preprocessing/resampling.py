"""Cropping and resizing volumes along their own axes."""

import math
from collections.abc import Iterable

import numpy as np

Box = tuple[slice, ...]
ROWS = 8


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    box = []
    for axis in range(3):
        areas = np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis}))
        filled = np.flatnonzero(areas > areas.max() / 1000)  # stray voxels must not widen the box
        box.append(slice(max(int(filled[0]) - margin, 0), min(int(filled[-1]) + 1 + margin, len(areas))))
    return tuple(box)


def sides(box: Box) -> np.ndarray:
    return np.array([side.stop - side.start for side in box])


def most_likely(scores: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The index of the highest score at each voxel of `shape`. It resamples a few rows at a time, to spare memory."""
    scores, winner = list(scores), np.zeros(shape, np.uint8)
    for rows in (slice(start, start + ROWS) for start in range(0, shape[0], ROWS)):
        best, won = np.zeros(winner[rows].shape, np.float32), winner[rows]
        for index, score in enumerate(scores):
            resampled = resample(score, shape, rows)
            np.maximum(won, (resampled > best) * np.uint8(index), out=won)
            np.maximum(best, resampled, out=best)
    return winner


def resample(voxels: np.ndarray, shape: tuple[int, ...], rows: slice = slice(None)) -> np.ndarray:
    """Interpolate linearly along an axis that grows, and average along one that shrinks.

    One matrix product per axis does both. `scipy.ndimage.zoom` aliases when it shrinks.
    It returns only `rows` of the first axis.
    """
    for axis, (old, new) in enumerate(zip(voxels.shape, shape, strict=True)):
        wanted = rows if axis == 0 else slice(None)
        if old == new:
            voxels = voxels[wanted]
            continue
        centres = (np.arange(new)[wanted, None] + 0.5) * old / new
        reach, starts = max(old / new, 1) / 2, np.arange(old)
        overlap = (np.minimum(centres + reach, starts + 1) - np.maximum(centres - reach, starts)).clip(0)
        weights = (overlap / overlap.sum(1, keepdims=True)).astype(np.float32)
        if axis == 0:  # only the rows that count are read
            first, last = np.flatnonzero(weights.any(0))[[0, -1]]
            weights, voxels = weights[:, first : last + 1], voxels[first : last + 1]
        before, after = voxels.shape[:axis], voxels.shape[axis + 1 :]
        flat = np.ascontiguousarray(voxels, np.float32).reshape(math.prod(before), weights.shape[1], -1)
        voxels = (weights @ flat if after else flat[..., 0] @ weights.T).reshape(*before, -1, *after)
    return voxels
