"""Laying a case's sequences on the first, with any movement undone, each in its standard unit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.io.label_grids import on_grid_of
from fedpipeline.io.volume import Volume
from fedpipeline.preprocessing.intensities import in_standard_units
from fedpipeline.tasks import Task

LEAST_OVERLAP = 0.25  # of the brain; a perfusion slab need not cover all of it


def on_first_grid(task: Task, scans: Sequence[Volume], brain: np.ndarray) -> dict[str, np.ndarray]:
    """Each sequence inside `brain`, which lies on the first one's grid."""
    return {
        channel: in_standard_units(
            task.scaling_of(channel),
            scan.voxels if scan is scans[0] else _resampled(scan, scans[0], brain),
            brain,
            scan,
        )
        for channel, scan in zip(task.channels, scans, strict=True)
    }


def _resampled(scan: Volume, first: Volume, brain: np.ndarray) -> np.ndarray:
    from fedpipeline.preprocessing.coregistration import (
        movement,  # it needs SciPy, which one sequence need not wait for
    )

    if (move := movement(scan, first, brain)) is not None:
        scan = replace(scan, affine=np.linalg.inv(move) @ scan.affine_mm, unit="mm")
    try:
        voxels = on_grid_of(scan, first)
    except InputError:
        voxels = _interpolated(scan, first, brain)
    # Stripped sequences can share a field of view, or even a grid, and still miss each other.
    if (overlap := np.mean(np.nan_to_num(voxels[brain]) != 0)) < LEAST_OVERLAP:
        raise InputError(
            f"{scan} does not overlap {first}: it covers {overlap:.0%} of the brain. "
            "Check that both are of one subject, and register them."
        )
    return voxels


def _interpolated(scan: Volume, first: Volume, brain: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    mapping = np.linalg.inv(scan.affine_mm) @ first.affine_mm
    places = mapping[:3, :3] @ np.nonzero(brain) + mapping[:3, 3:]
    covered = ((places >= -0.5) & (places <= np.array(scan.voxels.shape)[:, None] - 0.5)).all(0)
    source = np.nan_to_num(scan.voxels.astype(np.float32), posinf=0, neginf=0)
    voxels = np.zeros(brain.shape, np.float32)
    voxels[brain] = ndimage.map_coordinates(source, places, order=1, mode="nearest") * covered
    return voxels
