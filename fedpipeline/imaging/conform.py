"""Bringing a scan to the form that the networks see, and a prediction back to the scan's grid.

Training, `segment` and the bundles all call `conform` and `restore`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from nibabel import orientations

from fedpipeline.errors import InputError
from fedpipeline.imaging.volume import Volume

RAS = orientations.axcodes2ornt("RAS")
# Interpolation blurs boundaries, so an axis (R, A, S) whose voxel size in mm lies in its range is
# left alone. Any other is resampled to 1 mm.
KEPT_SPACING = ((0.8, 1.2), (0.8, 1.6), (0.8, 1.2))
EXTENT_MM = (16, 512)
MARGIN = 2  # voxels kept around the brain
CEILING = 2.0  # conformed intensity at which hot voxels are cut


@dataclass(frozen=True, eq=False)
class Geometry:
    """How a scan's grid maps to its conformed one."""

    orientation: np.ndarray
    ras_shape: tuple[int, ...]
    box: tuple[slice, ...]
    shape: tuple[int, ...]


def conform(scan: Volume) -> tuple[np.ndarray, Geometry]:
    """Turn a skull-stripped scan to RAS, crop it to the brain and bring it near 1 mm.

    The result is float32: 0 for background and 1 at the brain's 90th percentile, about white matter.
    """
    orientation = orientations.io_orientation(scan.affine)
    voxels = orientations.apply_orientation(scan.voxels, orientation)
    spacing = scan.spacing[np.argsort(orientation[:, 0])]
    brain, background = _foreground(voxels)
    if not brain.any():
        raise InputError(f"{scan.path} is blank: every voxel has the same value. Export the scan again.")
    box = _bounding_box(brain)
    extent = spacing * [side.stop - side.start for side in box]
    if extent.min() < EXTENT_MM[0] or extent.max() > EXTENT_MM[1]:
        raise InputError(
            f"{scan.path} shows something of {' × '.join(f'{mm:.3g}' for mm in extent)} mm, but each side must be "
            f"{EXTENT_MM[0]} to {EXTENT_MM[1]} mm. Check the voxel size in its header."
        )
    shape = tuple(
        side.stop - side.start if low <= round(size, 3) <= high else round(mm)
        for side, size, mm, (low, high) in zip(box, spacing, extent, KEPT_SPACING, strict=True)
    )
    image = _resample(_normalise(voxels[box], brain[box], background), shape)
    return np.ascontiguousarray(image), Geometry(orientation, voxels.shape, box, shape)


def conform_label(label: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Bring a label map on the scan's grid to the conformed grid."""
    cropped = orientations.apply_orientation(label, geometry.orientation)[geometry.box]
    return _most_likely((cropped == value for value in range(int(cropped.max()) + 1)), geometry.shape)


def restore(probabilities: Iterable[np.ndarray], geometry: Geometry, values: np.ndarray | None = None) -> np.ndarray:
    """Turn conformed probabilities (class, X, Y, Z) into a uint8 mask on the scan's own grid.

    It holds each class's entry of `values`, or else its index.
    """
    mask = np.zeros(geometry.ras_shape, np.uint8, order="F")
    winners = _most_likely(probabilities, mask[geometry.box].shape)
    mask[geometry.box] = winners if values is None else values[winners]
    return orientations.apply_orientation(mask, orientations.ornt_transform(RAS, geometry.orientation))


def _foreground(voxels: np.ndarray) -> tuple[np.ndarray, float]:
    """Where the brain is, and the value around it. However tight the field of view, corners lie outside."""
    corners = np.nan_to_num(voxels[np.ix_(*[(0, -1)] * 3)], posinf=0, neginf=0)
    background = np.sort(corners, axis=None)[3]
    brain = voxels != background
    if voxels.dtype.kind == "f":
        brain &= np.isfinite(voxels)
    return brain, float(background)


def _bounding_box(brain: np.ndarray) -> tuple[slice, ...]:
    box = []
    for axis in range(3):
        areas = np.count_nonzero(brain, axis=tuple({0, 1, 2} - {axis}))
        filled = np.flatnonzero(areas > areas.max() / 1000)  # stray voxels must not widen the box
        box.append(slice(max(int(filled[0]) - MARGIN, 0), min(int(filled[-1]) + 1 + MARGIN, len(areas))))
    return tuple(box)


def _normalise(voxels: np.ndarray, brain: np.ndarray, background: float) -> np.ndarray:
    image = voxels.astype(np.float32)
    darkest, dark, bright = np.percentile(image[brain], [0, 10, 90]).tolist()
    # An offset or a z-score has moved the scanner's zero; the darkest brain voxel stands in for it.
    zero = 0.0 if (background == 0 and dark > 0) or darkest == bright else darkest
    image -= zero
    image /= bright - zero
    image[~brain] = 0
    return image.clip(0, CEILING, out=image)


def _most_likely(scores: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The index of the highest score at each voxel of `shape`, holding one resampled class at a time."""
    best, winner = np.zeros(shape, np.float32), np.zeros(shape, np.uint8)
    for index, score in enumerate(scores):
        resampled = _resample(score, shape)
        np.putmask(winner, resampled > best, index)
        np.maximum(best, resampled, out=best)
    return winner


def _resample(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate linearly along an axis that grows, and average along one that shrinks.

    One matrix product per axis does both. `scipy.ndimage.zoom` aliases when it shrinks.
    """
    for axis, (old, new) in enumerate(zip(voxels.shape, shape, strict=True)):
        if old != new:
            centres = (np.arange(new)[:, None] + 0.5) * old / new
            reach, starts = max(old / new, 1) / 2, np.arange(old)
            overlap = (np.minimum(centres + reach, starts + 1) - np.maximum(centres - reach, starts)).clip(0)
            weights = (overlap / overlap.sum(1, keepdims=True)).astype(np.float32)
            voxels = np.moveaxis(np.tensordot(weights, voxels, (1, axis)), 0, axis)
    return voxels
