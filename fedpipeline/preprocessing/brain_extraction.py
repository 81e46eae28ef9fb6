"""Finding the brain in a scan: its whole foreground if it is stripped, or else what a small 3-D network says."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations

from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume
from fedpipeline.preprocessing.class_maps import Map
from fedpipeline.preprocessing.intensities import foreground
from fedpipeline.preprocessing.onnx_session import session
from fedpipeline.preprocessing.resampling import bounding_box, resample, sides
from fedpipeline.tasks import Task

VOXEL_MM = 2.5
STRIDE = 16
BRIDGE = 2  # half the width, in voxels, of a bridge that does not count
AIR = 8  # voxels put around the scan: the network has only seen heads with room around them
SMALLEST_HEAD_ML = 200  # of foreground; a head at half its size has more
# A foreground with less than these, and so no skull or air, is a stripped brain without asking the network.
PLAIN_ML, PLAIN_DARK_SHARE = 1800, 0.1
MOST_OUTSIDE = 0.3  # the share of a stripped brain's foreground that the network may leave out
LEAST_BRAIN_ML = 100
LEAST_SECTION_MM2 = 1500  # a smaller part of a slice may be an ear, or the tip of a lobe


@dataclass(frozen=True, eq=False)
class Brain:
    """Where the brain is on a scan's own grid, the value of the air around it, and whether a skull was removed.

    `scan_extent` gives the sides, in mm, of all that the scan shows, and `blank_slices` counts those inside it.
    """

    mask: np.ndarray
    background: float
    scan_extent: np.ndarray
    blank_slices: int
    extracted: bool = False


def find_brain(scan: Volume, task: Task, map_: Map = map) -> Brain:
    """The brain or, where the task keeps the skull or takes a part of a head, all that the scan shows."""
    (shortest, longest), least_head = task.checks.extent_mm, task.checks.least_head_mm
    filled, background = foreground(scan.voxels)
    if not filled.any():
        raise InputError(f"{scan} is blank: every voxel has the same value. Export the scan again.")
    box = bounding_box(filled)
    extent = (scan.spacing * sides(box)).round(2)
    if extent.min() < shortest or extent.max() > longest:
        raise InputError(
            f"{scan} shows something of {_in_words(extent)}, but each side must be "
            f"{shortest} to {longest} mm. Check the voxel size in its header."
        )
    unchanged = Brain(filled, background, extent, _blank_slices(filled[box], scan.spacing))
    if not task.remove_skull:
        return unchanged
    filled_ml = np.count_nonzero(filled) * scan.voxel_ml
    if filled_ml < SMALLEST_HEAD_ML or (filled_ml < PLAIN_ML and _dark_share(scan, filled) < PLAIN_DARK_SHARE):
        return unchanged

    coarse = normalised(_coarse_copy(scan.voxels[box], filled[box], background, np.round(extent / VOXEL_MM)))
    mask = np.zeros_like(filled)
    _mark_positive(mask[box], _logits(coarse, orientations.io_orientation(scan.affine), map_))
    inside = 0
    for marked, voxels, kept in zip(mask.T, scan.voxels.T, filled.T, strict=True):
        marked &= np.isfinite(voxels)
        inside += int(np.count_nonzero(marked & kept))
    if inside > (1 - MOST_OUTSIDE) * np.count_nonzero(filled):
        return unchanged
    head = VOXEL_MM * sides(bounding_box(coarse > 0.55)) if coarse.max() > 0.55 else extent
    if least_head and head.max() < least_head:
        raise InputError(
            f"{scan} shows a head of {_in_words(head)}, which is too small: an adult's is about 190 mm long. "
            "Correct the voxel size in its header."
        )
    if np.count_nonzero(mask) * scan.voxel_ml < LEAST_BRAIN_ML:
        if not least_head:
            return unchanged
        raise InputError(f"{scan} shows no brain. Check that it is an MRI of the head, and its voxel size.")
    return replace(unchanged, mask=mask, extracted=True)


def normalised(coarse: np.ndarray) -> np.ndarray:
    """0 for air, and about 1 for bright tissue, however much air the field of view holds.

    The square root keeps a brain visible beside fat or a coil that is many times as bright.
    """
    dark, brightest = np.percentile(coarse[::2, ::2, ::2], [2, 99.5]).tolist()
    bright = float(np.percentile(coarse[coarse >= min(dark + 0.2 * (brightest - dark), brightest)], 85))
    return np.asarray(np.sqrt(((coarse - dark) / (bright - dark or 1)).clip(0, 2)))


def _coarse_copy(voxels: np.ndarray, filled: np.ndarray, background: float, shape: np.ndarray) -> np.ndarray:
    """It shrinks a slice at a time, since a fine head in floating point would take hundreds of MiB."""
    columns, rows, count = map(int, shape)
    slices = (np.where(kept, each, np.float32(background)) for kept, each in zip(filled.T, voxels.T, strict=True))
    return resample(np.stack([resample(each, (rows, columns)) for each in slices]), (count, rows, columns)).T


def _mark_positive(mask: np.ndarray, logits: np.ndarray) -> None:
    """Fill `mask` with where the enlarged `logits` are positive, a slice at a time too."""
    for marked, each in zip(mask.T, resample(logits.T, (mask.shape[2], *logits.T.shape[1:])), strict=True):
        if each.max() > 0:
            np.greater(resample(each, marked.shape), 0, out=marked)


def _blank_slices(filled: np.ndarray, spacing: np.ndarray) -> int:
    """The number of empty slices that lie between sections through the head, along the axis that has most."""
    counts = []
    for axis in range(3):
        sample = filled[tuple(slice(None, None, 1 if each == axis else 3) for each in range(3))]
        areas = np.count_nonzero(sample, axis=tuple({0, 1, 2} - {axis})) * 9 * np.delete(spacing, axis).prod()
        sections = np.flatnonzero(areas > LEAST_SECTION_MM2)
        counts.append(np.count_nonzero(areas[sections[0] : sections[-1]] == 0) if sections.size else 0)
    return int(max(counts))


def _dark_share(scan: Volume, filled: np.ndarray) -> float:
    """The share of the foreground that is about as dark as bone or air."""
    sample = scan.voxels.T[::2, ::2, ::2][filled.T[::2, ::2, ::2]].astype(np.float32)
    if not sample.size or sample.min() < -0.2 * (bright := np.percentile(sample, 90)):  # a signed map has no such level
        return 0.0
    return float(np.mean(sample < 0.15 * bright))


def _logits(coarse: np.ndarray, orientation: np.ndarray, map_: Map) -> np.ndarray:
    """The network's mean logits for the head and its mirror image.

    They are positive in the largest connected component of its answer, with the holes filled, and nowhere else.
    What hangs on it by a thin bridge is left out.
    """
    ras = orientations.apply_orientation(coarse, orientation)
    spare = [2 * AIR + -(size + 2 * AIR) % STRIDE for size in ras.shape]
    padding = [(each // 2, each - each // 2) for each in spare]
    padded = np.pad(ras, padding)[None, None]
    network = _network()
    answers = map_(lambda each: network.run(None, {"image": each.copy()})[0][0, 0], (padded, padded[:, :, ::-1]))
    from scipy import ndimage  # stripped scans are spared this import, and heads do it while a pool runs the network

    plain, mirrored = answers
    inner = tuple(slice(before, before + size) for (before, _), size in zip(padding, ras.shape, strict=True))
    logits = (plain + mirrored[::-1])[inner] / 2
    pieces, count = ndimage.label(ndimage.binary_erosion(logits > 0, iterations=BRIDGE, border_value=1))
    if count:
        core = pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()
        solid = ndimage.binary_fill_holes(ndimage.binary_dilation(core, iterations=2 * BRIDGE + 2, mask=logits > 0))
        logits = np.where(solid, 1, -1).astype(np.float32) * np.abs(logits)
    back = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), orientation)
    return np.asarray(orientations.apply_orientation(logits, back))


@cache
def _network() -> Any:
    return session(Path(__file__).with_name("extractor.onnx"), keep_memory=False)


def _in_words(extent: np.ndarray) -> str:
    return f"{' × '.join(f'{mm:.3g}' for mm in extent)} mm"
