"""Cropping and resizing volumes along their own axes."""

import math
from functools import lru_cache

import numpy as np

Box = tuple[slice, ...]


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    ones, box = mask.astype(bool, copy=False).view(np.uint8), []
    for axis in range(3):
        # Narrow sums across the rows in memory are many times faster than counting along each.
        across = max({0, 1, 2} - {axis}, key=lambda other: abs(ones.strides[other]))
        lines = ones.sum(across, np.min_scalar_type(ones.shape[across]), keepdims=True)
        areas = lines.sum(tuple({0, 1, 2} - {axis}))
        filled = np.flatnonzero(areas > areas.max() / 1000)  # stray voxels must not widen the box
        box.append(slice(max(int(filled[0]) - margin, 0), min(int(filled[-1]) + 1 + margin, len(areas))))
    return tuple(box)


def eroded(mask: np.ndarray) -> np.ndarray:
    """A mask without the voxels that touch its outside. Importing SciPy for this would take longer than it does."""
    inner = mask.copy()
    for axis in range(mask.ndim):
        source, target = np.moveaxis(mask, axis, 0), np.moveaxis(inner, axis, 0)
        target[1:] &= source[:-1]
        target[:-1] &= source[1:]
    return inner


def sides(box: Box) -> np.ndarray:
    return np.array([side.stop - side.start for side in box])


def whole(shape: tuple[int, ...]) -> Box:
    """The box that covers a grid."""
    return tuple(slice(0, size) for size in shape)


def within(box: Box, outer: Box) -> Box:
    """The indices of `box` in an array that covers `outer`."""
    return tuple(slice(side.start - out.start, side.stop - out.start) for side, out in zip(box, outer, strict=True))


def resample(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate linearly along an axis that grows, and average along one that shrinks.

    One matrix product per axis does both. `scipy.ndimage.zoom` aliases when it shrinks.
    """
    return resample_box(voxels, whole(voxels.shape), voxels.shape, whole(shape), shape)


def reach_of(box: Box, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Box:
    """The voxels of `new_shape` that resampling computes from any in `box`, on a grid of `shape`."""
    return tuple(
        _span(_weights(old, new)[:, side].sum(1)) for side, old, new in zip(box, shape, new_shape, strict=True)
    )


def resample_box(
    voxels: np.ndarray, box: Box, shape: tuple[int, ...], new_box: Box, new_shape: tuple[int, ...]
) -> np.ndarray:
    """`new_box` of the resampled volume that holds `voxels` in `box` of `shape`, and 0 elsewhere.

    `new_box` must lie within the reach of `box`.
    """
    for axis, (side, old, new_side, new) in enumerate(zip(box, shape, new_box, new_shape, strict=True)):
        weights = _weights(old, new)[new_side, side]
        used = _span(weights.sum(0))
        voxels = voxels[(slice(None),) * axis + (used,)]
        if old != new:
            weights, before, after = weights[:, used], voxels.shape[:axis], voxels.shape[axis + 1 :]
            flat = np.ascontiguousarray(voxels, np.float32).reshape(math.prod(before), weights.shape[1], -1)
            voxels = (weights @ flat if after else flat[..., 0] @ weights.T).reshape(*before, -1, *after)
    return voxels


@lru_cache(maxsize=16)
def _weights(old: int, new: int) -> np.ndarray:
    """The share (new, old) that each old voxel of an axis has in each new one."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new
    reach, starts = max(old / new, 1) / 2, np.arange(old)
    overlap = (np.minimum(centres + reach, starts + 1) - np.maximum(centres - reach, starts)).clip(0)
    return np.asarray(overlap / overlap.sum(1, keepdims=True), np.float32)


def _span(marked: np.ndarray) -> slice:
    places = np.flatnonzero(marked)
    return slice(int(places[0]), int(places[-1]) + 1)
