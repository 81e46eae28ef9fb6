"""Laying a label on the grid of the image that it belongs to."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
from nibabel import Nifti1Header, affines, orientations

from fedpipeline.errors import InputError
from fedpipeline.io.segmentations import PLACE_TOLERANCE, Layer
from fedpipeline.io.volume import MAX_VOXELS, Volume

GRID_TOLERANCE = 0.1  # voxels; headers of one case differ by rounding


def on_either_grid(label: Volume, reference: Volume) -> np.ndarray:
    """A tool that follows a scan's qform draws its label there, whatever the sform says. ITK also drops any shear."""
    lay = _placed_in if isinstance(label, Layer) else on_grid_of
    (header := Nifti1Header()).set_qform(reference.affine, strip_shears=True)
    for affine in (reference.qform, header.get_qform()):
        if affine is not None:
            with suppress(InputError):
                return lay(label, replace(reference, affine=affine))
    return lay(label, reference)


def on_grid_of(label: Volume, reference: Volume) -> np.ndarray:
    """The label's voxels in the axis order of `reference`, if the two are the same grid."""
    turn = orientations.io_orientation(np.linalg.inv(reference.affine_mm) @ label.affine_mm)
    voxels = orientations.apply_orientation(label.voxels, turn)
    affine = label.affine_mm @ orientations.inv_ornt_aff(turn, label.voxels.shape)
    gap = np.linalg.norm(affines.apply_affine(affine - reference.affine_mm, _corners(voxels)), axis=1).max()
    if voxels.shape != reference.voxels.shape:
        raise _another_grid(label, reference, f"its shape is {label.voxels.shape}, not {reference.voxels.shape}")
    if gap > GRID_TOLERANCE * reference.spacing.min():
        raise _another_grid(label, reference, f"its voxels lie up to {gap:.1f} mm away")
    return np.asarray(voxels)


def grid_around(layers: Sequence[Volume]) -> Volume:
    """The smallest grid that holds all these parts of one scan's grid. Its voxels are 0."""
    marked = [each for each in layers if each.voxels.any()] or layers
    finest = min(marked, key=lambda each: (each.voxels.shape[2] == 1, round(each.voxel_ml, 7)))
    into = np.linalg.inv(finest.affine_mm)
    corners = np.vstack([affines.apply_affine(into @ each.affine_mm, _corners(each.voxels)) for each in marked]).round()
    if np.prod(shape := np.ptp(corners, axis=0) + 1) > MAX_VOXELS:
        raise _another_grid(marked[-1], marked[0], "the two lie far apart")
    affine = finest.affine_mm @ affines.from_matvec(np.eye(3), corners.min(0))
    return Volume(np.zeros(shape.astype(int), np.uint8), affine, finest.path)


def _placed_in(layer: Volume, reference: Volume) -> np.ndarray:
    """A layer's voxels on the grid of `reference`, of which it may cover any part."""
    if sorted(layer.voxels.shape) == sorted(reference.voxels.shape):  # it is not cropped, so it cannot start elsewhere
        return on_grid_of(layer, reference)
    voxels = np.zeros(reference.voxels.shape, layer.voxels.dtype, order="F")
    marked = np.nonzero(layer.voxels)
    if not marked[0].size:
        return voxels
    matrix, start = affines.to_matvec(np.linalg.inv(reference.affine_mm) @ layer.affine_mm)
    steps = np.abs(matrix).sum(0)[: 2 if isinstance(layer, Layer) and layer.sparse else 3]
    if np.abs(steps - 1).max() > 0.01 or (layer.voxels.shape[2] > 1 and np.abs(matrix[:, 2]).max() < 0.9):
        raise _another_grid(layer, reference, "its voxels have another size or direction")
    places = matrix @ marked + start[:, None]
    indices = places.round().astype(int)
    if (gap := np.abs(places - indices).max()) > PLACE_TOLERANCE:
        raise _another_grid(layer, reference, f"its voxels lie {gap:.1f} of a voxel away")
    if indices.min() < 0 or (indices.max(1) >= voxels.shape).any():
        raise _another_grid(layer, reference, "it marks voxels outside it")
    voxels[tuple(indices)] = layer.voxels[marked]
    return voxels


def _corners(voxels: np.ndarray) -> np.ndarray:
    return np.array(list(product(*[(0, size - 1) for size in voxels.shape])))


def _another_grid(label: Volume, reference: Volume, cause: str) -> InputError:
    return InputError(f"{label.path} is on another grid than {reference}: {cause}. Export both on one grid.")
