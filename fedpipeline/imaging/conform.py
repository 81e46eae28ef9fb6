"""Bringing a scan to the form that the networks see, and a prediction back to the scan's grid.

Training, `segment` and the bundles all call `conform` and `restore`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel import orientations

from fedpipeline.errors import InputError
from fedpipeline.imaging.intensities import foreground, scale_for_network, scale_t1
from fedpipeline.imaging.sequences import on_first_grid
from fedpipeline.imaging.volume import Volume
from fedpipeline.tasks import Task

RAS = orientations.axcodes2ornt("RAS")
# Interpolation blurs boundaries, so an axis (R, A, S) whose voxel size in mm lies in its range is
# left alone. Any other is resampled to the task's usual size.
KEPT_SPACING = {"tissue": ((0.8, 1.2), (0.8, 1.6), (0.8, 1.2)), "stroke": ((0.9, 2.5), (0.9, 2.5), (0.9, np.inf))}
USUAL_SPACING = {"tissue": 1.0, "stroke": 1.5}
EXTENT_MM = (16, 512)
MARGIN = 2  # voxels kept around the brain


@dataclass(frozen=True, eq=False)
class Geometry:
    """How a scan's grid maps to its conformed one."""

    orientation: np.ndarray
    ras_shape: tuple[int, ...]
    box: tuple[slice, ...]
    shape: tuple[int, ...]

    def crop(self, voxels: np.ndarray) -> np.ndarray:
        return np.asarray(orientations.apply_orientation(voxels, self.orientation))[self.box]


def conform(scans: Sequence[Volume], task: Task) -> tuple[np.ndarray, Geometry]:
    """Turn a case's skull-stripped sequences to RAS, crop them to the brain, and even out their scales.

    The result is float32 (channel, X, Y, Z), with 0 for background. The first sequence gives the grid.
    """
    scan = scans[0]
    orientation = orientations.io_orientation(scan.affine)
    spacing = scan.spacing[np.argsort(orientation[:, 0])]
    stored_brain, background = foreground(scan.voxels)
    brain = orientations.apply_orientation(stored_brain, orientation)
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
        side.stop - side.start if low <= round(size, 3) <= high else round(mm / USUAL_SPACING[task.name])
        for side, size, mm, (low, high) in zip(box, spacing, extent, KEPT_SPACING[task.name], strict=True)
    )
    if task.slice_size:
        shape = (task.slice_size, task.slice_size, shape[2])
    geometry = Geometry(orientation, brain.shape, box, shape)
    if task.name == "tissue":
        channels = [scale_t1(geometry.crop(scan.voxels), brain[box], background)]
    else:
        sequences = on_first_grid(list(task.channels), scans, stored_brain)
        channels = [scale_for_network(name, geometry.crop(voxels)) for name, voxels in sequences.items()]
    return np.array([_resample(channel, shape) for channel in channels], np.float32, order="C"), geometry


def conform_label(label: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Bring a label map on the scan's grid to the conformed grid."""
    cropped = geometry.crop(label)
    return _most_likely((cropped == value for value in range(int(cropped.max()) + 1)), geometry.shape)


def restore(probabilities: Iterable[np.ndarray], geometry: Geometry, values: np.ndarray | None = None) -> np.ndarray:
    """Turn conformed probabilities (class, X, Y, Z) into a uint8 mask on the scan's own grid.

    It holds each class's entry of `values`, or else its index.
    """
    mask = np.zeros(geometry.ras_shape, np.uint8, order="F")
    winners = _most_likely(probabilities, mask[geometry.box].shape)
    mask[geometry.box] = winners if values is None else values[winners]
    return orientations.apply_orientation(mask, orientations.ornt_transform(RAS, geometry.orientation))


def _bounding_box(brain: np.ndarray) -> tuple[slice, ...]:
    box = []
    for axis in range(3):
        areas = np.count_nonzero(brain, axis=tuple({0, 1, 2} - {axis}))
        filled = np.flatnonzero(areas > areas.max() / 1000)  # stray voxels must not widen the box
        box.append(slice(max(int(filled[0]) - MARGIN, 0), min(int(filled[-1]) + 1 + MARGIN, len(areas))))
    return tuple(box)


def _most_likely(scores: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The index of the highest score at each voxel of `shape`. It resamples a few rows at a time, to spare memory."""
    scores, winner = list(scores), np.zeros(shape, np.uint8)
    for rows in (slice(start, start + 32) for start in range(0, shape[0], 32)):
        best = np.zeros(winner[rows].shape, np.float32)
        for index, score in enumerate(scores):
            resampled = _resample(score, shape, rows)
            np.putmask(winner[rows], resampled > best, index)
            np.maximum(best, resampled, out=best)
    return winner


def _resample(voxels: np.ndarray, shape: tuple[int, ...], rows: slice = slice(None)) -> np.ndarray:
    """Interpolate linearly along an axis that grows, and average along one that shrinks.

    One matrix product per axis does both. `scipy.ndimage.zoom` aliases when it shrinks.
    It returns only `rows` of the first axis.
    """
    for axis, (old, new) in enumerate(zip(voxels.shape, shape, strict=True)):
        wanted = rows if axis == 0 else slice(None)
        if old == new:
            voxels = voxels[wanted]
        else:
            centres = (np.arange(new)[wanted, None] + 0.5) * old / new
            reach, starts = max(old / new, 1) / 2, np.arange(old)
            overlap = (np.minimum(centres + reach, starts + 1) - np.maximum(centres - reach, starts)).clip(0)
            weights = (overlap / overlap.sum(1, keepdims=True)).astype(np.float32)
            voxels = np.moveaxis(np.tensordot(weights, voxels, (1, axis)), 0, axis)
    return voxels
