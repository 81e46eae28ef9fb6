"""Bringing a scan to the form that the networks see, and a prediction back to the scan's grid.

Training, `segment` and the bundles all call `conform` and `restore`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from nibabel import orientations

from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume
from fedpipeline.preprocessing.brain_extraction import find_brain
from fedpipeline.preprocessing.class_maps import ClassMaps, Map
from fedpipeline.preprocessing.common_grid import on_first_grid
from fedpipeline.preprocessing.intensities import scale_for_network, scale_t1
from fedpipeline.preprocessing.resampling import Box, bounding_box, resample, sides
from fedpipeline.preprocessing.shading import levelled
from fedpipeline.tasks import Task

RAS = orientations.axcodes2ornt("RAS")
MAX_CONFORMED_VOXELS = 640**3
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
    scan_voxel_ml: float
    scan_extent: np.ndarray  # the sides, in mm, of all that the scan shows, a skull included
    blank_slices: int  # inside what the scan shows

    @property
    def extent(self) -> np.ndarray:
        """The sides of the conformed grid, in mm."""
        return np.asarray(self.spacing * sides(self.box))

    @property
    def conformed_spacing(self) -> np.ndarray:
        return np.asarray(self.extent / self.shape)

    @property
    def voxel_ml(self) -> float:
        """The volume of a conformed voxel."""
        return float(np.prod(self.conformed_spacing) / 1000)

    def crop(self, voxels: np.ndarray) -> np.ndarray:
        return np.asarray(orientations.apply_orientation(voxels, self.orientation))[self.box]

    def uncrop(self, cropped: np.ndarray) -> np.ndarray:
        """On the scan's grid, and in the memory order of image files, so that writing it copies nothing."""
        voxels = np.zeros(np.take(self.ras_shape, self.orientation[:, 0].astype(int)), cropped.dtype, order="F")
        self.crop(voxels)[:] = cropped
        return voxels


def conform(scans: Sequence[Volume], task: Task, map_: Map = map) -> tuple[np.ndarray, Geometry]:
    """Turn a case's sequences to RAS, strip and crop them to the brain, and even out their scales.

    The result is float32 (channel, X, Y, Z), with 0 for background. The first sequence gives the grid.
    Pass a pool's `map` to strip a head on two cores.
    """
    scan = scans[0]
    orientation = orientations.io_orientation(scan.affine)
    along_ras = np.argsort(orientation[:, 0])
    spacing, found = scan.spacing[along_ras], find_brain(scan, task, map_)
    brain = orientations.apply_orientation(found.mask, orientation)
    box = bounding_box(brain, MARGIN)
    shape = conformed_shape(box, spacing, task)
    if np.prod(shape, dtype=float) > MAX_CONFORMED_VOXELS:
        raise InputError(
            f"{scan} would have {' × '.join(map(str, shape))} voxels at this model's voxel size, and the limit is "
            f"{MAX_CONFORMED_VOXELS:,}. Crop it to what the model was trained on."
        )
    geometry = Geometry(
        *(orientation, brain.shape, box, shape, spacing),
        *(found.extracted, scan.voxel_ml, found.scan_extent[along_ras], found.blank_slices),
    )
    if task.level_shading:
        channels = [levelled(geometry.crop(scan.voxels), brain[box], found.background, spacing)]
    elif task.scale_to_white_matter:
        channels = [scale_t1(geometry.crop(scan.voxels), brain[box], found.background, task.scale_floor)]
    else:
        sequences = on_first_grid(task, scans, found.mask).items()
        channels = [scale_for_network(task.scaling_of(name), geometry.crop(voxels)) for name, voxels in sequences]
    return np.array([resample(channel, shape) for channel in channels], np.float32, order="C"), geometry


def conformed_shape(box: Box, spacing: np.ndarray, task: Task) -> tuple[int, ...]:
    """The number of voxels along R, A and S that a box of a scan with this voxel size is resampled to."""
    extent = (spacing * sides(box)).round(2)  # formats round voxel sizes differently
    sizes = [task.voxel_size_for(axis, size) for axis, size in enumerate(spacing)]
    shape = tuple(
        max(round(mm / size), 1) if size else int(count)
        for size, mm, count in zip(sizes, extent, sides(box), strict=True)
    )
    return (task.slice_size, task.slice_size, shape[2]) if task.slice_size else shape


def conform_label(label: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Bring a label map on the scan's grid to the conformed grid."""
    cropped = geometry.crop(label)
    if cropped.shape == geometry.shape:
        return np.array(cropped, np.uint8, order="C")
    return ClassMaps.of_label(cropped).most_likely(geometry.shape)


def restore(
    probabilities: ClassMaps, geometry: Geometry, values: np.ndarray | None = None, map_: Map = map
) -> np.ndarray:
    """Turn conformed probabilities into a uint8 mask on the scan's own grid.

    It holds each class's entry of `values`, or else its output channel.
    """
    winners = probabilities.most_likely(tuple(sides(geometry.box)), map_)
    return geometry.uncrop(winners if values is None else values[winners])


def restore_map(conformed: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Bring one class's probabilities, or any other smooth map, back to the scan's grid."""
    return geometry.uncrop(resample(conformed, tuple(sides(geometry.box))))
