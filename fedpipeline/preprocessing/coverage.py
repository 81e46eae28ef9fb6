"""Whether a conformed scan holds all of its brain."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from fedpipeline.preprocessing.conform import Geometry
from fedpipeline.preprocessing.orientation import DIRECTIONS
from fedpipeline.preprocessing.resampling import eroded
from fedpipeline.preprocessing.shading import LEAST_LEVEL

Face = tuple[np.ndarray, float]  # its outward normal, and its cm² of tissue
# In each of the `DIRECTIONS`, a cut of this size takes about 4% of the grey matter.
MOST_CUT_CM2 = np.array([56, 38, 60, 56, 38, 44])
TISSUE = (0.6, 1.6)  # of the brain's median: neither CSF, nor the edge that resampling blurs
MOST_HOLES_ML = 10
STEP = 2  # every second voxel
FACE_MM = 4  # the thickness of an oblique cut's face, which voxels make uneven
STRAIGHT = 0.999  # the cosine of 2.5°: a face that is nearer to a slice is measured as one
STRAY = 12  # sampled voxels that may lie beyond such a face


def cut_problem(brain: np.ndarray, geometry: Geometry) -> str | None:
    """Where the brain ends in a flat face of tissue, whether or not blank slices follow, or None."""
    sample = brain[::4, ::4, ::4]
    low, high = np.multiply(TISSUE, np.median(sample[sample > 0]))
    faces = [*_straight_faces(brain, low, high, geometry), *_oblique_faces(brain, low, high, geometry)]

    def excess(face: Face) -> float:
        return float(face[1] / (_shares(face[0]) @ MOST_CUT_CM2))

    normal, cm2 = worst = max(faces, key=excess)
    if excess(worst) <= 1:
        return None
    return (
        f"the brain is cut off at its {DIRECTIONS[_shares(normal).argmax()]}, across {cm2:.0f} cm². "
        "Slices are missing or blank: export all of them."
    )


def _shares(normal: np.ndarray) -> np.ndarray:
    """How much a unit vector points in each of the `DIRECTIONS`."""
    return np.asarray(np.concatenate([normal, -normal]).clip(0) ** 2)


def _straight_faces(brain: np.ndarray, low: float, high: float, geometry: Geometry) -> Iterator[Face]:
    """The last slice at each side."""
    for axis, normal in enumerate(np.eye(3)):
        rows = np.moveaxis(brain, axis, 0)[:, ::STEP, ::STEP]
        pixel_cm2 = STEP**2 * np.delete(geometry.conformed_spacing, axis).prod() / 100
        cm2 = np.count_nonzero((rows > low) & (rows < high), axis=(1, 2)) * pixel_cm2
        # A thick slice is spread over several, and the first may be only partly filled.
        reach = max(round(geometry.spacing[axis] / geometry.conformed_spacing[axis]), 1)
        for sign, profile in ((-1, cm2), (1, cm2[::-1])):
            yield sign * normal, float(profile[np.argmax(profile > 1) :][: reach + 1].max())


def _oblique_faces(brain: np.ndarray, low: float, high: float, geometry: Geometry) -> Iterator[Face]:
    """From each of 26 directions, a plane is fitted to ever less of the brain's end, and so settles on a flat face."""
    coarse = np.pad(brain[::3, ::3, ::3], 1)
    filled = coarse > LEAST_LEVEL
    surface, bright = filled & ~eroded(filled), (coarse > low) & (coarse < high)
    edge, tissue = (
        (np.argwhere(each) * 3 * geometry.conformed_spacing).astype(np.float32) for each in (surface, bright)
    )
    if len(edge) <= STRAY:
        return
    normals = np.array([each for each in product((-1, 0, 1), repeat=3) if any(each)], np.float32)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    products = (edge[:, :, None] * edge[:, None]).reshape(-1, 9)
    # Thick slices turn the face into stairs, and the extractor rounds it off.
    rough = 0.6 * np.clip(geometry.spacing.max() - 1, 0, 3) + 2 * geometry.extracted
    for mm in np.add((25, 18, 12, 9, 6, 5, FACE_MM, FACE_MM), rough).tolist():
        heights = normals @ edge.T
        near = (heights > np.partition(heights, -STRAY, axis=1)[:, [-STRAY]] - mm).astype(np.float32)
        near /= near.sum(1, keepdims=True)
        centres = near @ edge
        flattest = np.linalg.eigh((near @ products).reshape(-1, 3, 3) - centres[:, :, None] * centres[:, None])[1][
            ..., 0
        ]
        normals = flattest * np.where((flattest * normals).sum(1, keepdims=True) < 0, -1, 1).astype(np.float32)
    ends = np.partition(normals @ edge.T, -STRAY, axis=1)[:, [-STRAY]]
    depths = ends - rough - normals @ tissue.T
    cm2 = np.count_nonzero((depths > 0) & (depths < FACE_MM), axis=1) * 27 * geometry.voxel_ml * 10 / FACE_MM
    yield from ((normal, area) for normal, area in zip(normals, cm2, strict=True) if np.abs(normal).max() < STRAIGHT)


def holes_ml(brain: np.ndarray, geometry: Geometry) -> float:
    """The volume of the blank spaces, over about 5 mm across, that have brain on all six sides."""
    blank = brain[::STEP, ::STEP, ::STEP] <= LEAST_LEVEL
    enclosed = blank.copy()
    for axis in range(3):
        enclosed &= ~np.logical_and.accumulate(blank, axis)
        enclosed &= ~np.flip(np.logical_and.accumulate(np.flip(blank, axis), axis), axis)
    return np.count_nonzero(~eroded(~eroded(enclosed))) * STEP**3 * geometry.voxel_ml


def hole_problem(brain: np.ndarray, geometry: Geometry) -> str | None:
    if (ml := holes_ml(brain, geometry)) <= MOST_HOLES_ML:
        return None
    return f"it has blank holes of {ml:.0f} mL inside the brain. Give the scan as it was before any masking."
