"""Bringing a scan to the form that the networks see, and a prediction back to the scan's grid.

Training, `segment` and the bundles all call `conform` and `restore`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel import orientations

from fedpipeline.io.volume import Volume
from fedpipeline.preprocessing.brain_extraction import find_brain
from fedpipeline.preprocessing.common_grid import on_first_grid
from fedpipeline.preprocessing.intensities import scale_for_network, scale_t1
from fedpipeline.preprocessing.resampling import Box, bounding_box, most_likely, resample, sides
from fedpipeline.tasks import Task

RAS = orientations.axcodes2ornt("RAS")
# Interpolation blurs boundaries, so an axis (R, A, S) whose voxel size in mm lies in its range is
# left alone. Any other is resampled to the task's usual size.
KEPT_SPACING = {"tissue": ((0.8, 1.2), (0.8, 1.6), (0.8, 1.2)), "stroke": ((0.9, 2.5), (0.9, 2.5), (0.9, np.inf))}
USUAL_SPACING = {"tissue": 1.0, "stroke": 1.5}
MARGIN = 2  # voxels kept around the brain


@dataclass(frozen=True, eq=False)
class Geometry:
    """How a scan's grid maps to its conformed one."""

    orientation: np.ndarray
    ras_shape: tuple[int, ...]
    box: Box
    shape: tuple[int, ...]
    spacing: np.ndarray  # of the scan, along R, A and S
    extracted: bool  # whether a skull was removed

    @property
    def conformed_spacing(self) -> np.ndarray:
        return np.asarray(self.spacing * sides(self.box) / self.shape)

    @property
    def voxel_ml(self) -> float:
        """The volume of a conformed voxel."""
        return float(np.prod(self.conformed_spacing) / 1000)

    def crop(self, voxels: np.ndarray) -> np.ndarray:
        return np.asarray(orientations.apply_orientation(voxels, self.orientation))[self.box]

    def uncrop(self, cropped: np.ndarray) -> np.ndarray:
        voxels = np.zeros(self.ras_shape, cropped.dtype, order="F")
        voxels[self.box] = cropped
        return np.asarray(orientations.apply_orientation(voxels, orientations.ornt_transform(RAS, self.orientation)))


def conform(scans: Sequence[Volume], task: Task) -> tuple[np.ndarray, Geometry]:
    """Turn a case's sequences to RAS, strip and crop them to the brain, and even out their scales.

    The result is float32 (channel, X, Y, Z), with 0 for background. The first sequence gives the grid.
    """
    scan = scans[0]
    orientation = orientations.io_orientation(scan.affine)
    spacing = scan.spacing[np.argsort(orientation[:, 0])]
    found = find_brain(scan, task.name)
    brain = orientations.apply_orientation(found.mask, orientation)
    box = bounding_box(brain, MARGIN)
    extent = (spacing * sides(box)).round(2)  # formats round voxel sizes differently
    shape = tuple(
        side.stop - side.start if low <= round(size, 3) <= high else round(mm / USUAL_SPACING[task.name])
        for side, size, mm, (low, high) in zip(box, spacing, extent, KEPT_SPACING[task.name], strict=True)
    )
    if task.slice_size:
        shape = (task.slice_size, task.slice_size, shape[2])
    geometry = Geometry(orientation, brain.shape, box, shape, spacing, found.extracted)
    if task.name == "tissue":
        channels = [scale_t1(geometry.crop(scan.voxels), brain[box], found.background, task.scale_floor)]
    else:
        sequences = on_first_grid(list(task.channels), scans, found.mask)
        channels = [scale_for_network(name, geometry.crop(voxels)) for name, voxels in sequences.items()]
    return np.array([resample(channel, shape) for channel in channels], np.float32, order="C"), geometry


def conform_label(label: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Bring a label map on the scan's grid to the conformed grid."""
    cropped = geometry.crop(label)
    return most_likely((cropped == value for value in range(int(cropped.max()) + 1)), geometry.shape)


def restore(probabilities: Iterable[np.ndarray], geometry: Geometry, values: np.ndarray | None = None) -> np.ndarray:
    """Turn conformed probabilities (class, X, Y, Z) into a uint8 mask on the scan's own grid.

    It holds each class's entry of `values`, or else its index.
    """
    winners = most_likely(probabilities, tuple(sides(geometry.box)))
    return geometry.uncrop(winners if values is None else values[winners])


def restore_map(conformed: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Bring one class's probabilities, or any other smooth map, back to the scan's grid."""
    return geometry.uncrop(resample(conformed, tuple(sides(geometry.box))))
