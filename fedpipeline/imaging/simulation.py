"""Simulated hospitals: the ICBM152 template that nilearn ships, warped and put through imagined scanners."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from nibabel import affines
from scipy import ndimage

from fedpipeline.imaging.cohort import SIMULATED_MARK
from fedpipeline.imaging.volume import Volume, write_volume
from fedpipeline.storage import write_text
from fedpipeline.tissues import VALUES

FIELD_OF_VIEW = np.array([168, 204, 180])  # mm
CENTRE = np.array([0, -18, 5])  # of the template's brain, in MNI mm


@dataclass(frozen=True)
class Hospital:
    subjects: int
    spacing: tuple[float, float, float]
    gamma: float  # above 1, grey matter is darker
    noise: float
    scale: float


HOSPITALS = {
    "north": Hospital(subjects=4, spacing=(1.0, 1.5, 1.0), gamma=1.1, noise=0.02, scale=120),
    "south": Hospital(subjects=3, spacing=(1.2, 1.2, 1.2), gamma=1.7, noise=0.04, scale=900),
    "west": Hospital(subjects=2, spacing=(1.1, 1.6, 1.1), gamma=1.4, noise=0.03, scale=3000),
}


def subject_names(hospital: str) -> list[str]:
    return [f"{hospital}-{number + 1:02}" for number in range(HOSPITALS[hospital].subjects)]


def simulate_hospital(hospital: str, folder: Path) -> Path:
    """Write one of `HOSPITALS` into `folder`, the same every time."""
    write_text(folder / SIMULATED_MARK, "These scans and labels are simulated from the ICBM152 template.\n")
    scanner = HOSPITALS[hospital]
    for name in subject_names(hospital):
        scan, label = (folder / name / f"{name}_{kind}.nii.gz" for kind in ("T1w", "seg"))
        if not label.exists():
            image, tissues, affine = _subject(scanner, np.random.default_rng(list(name.encode())))
            write_volume(Volume(image, affine, scan))
            write_volume(Volume(tissues, affine, label))
    return folder


@cache
def _template() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The T1 with white matter near 1, its tissue labels, and their affine."""
    from nilearn import datasets

    template = datasets.load_mni152_template(resolution=1)
    t1 = template.get_fdata(dtype=np.float32)
    grey = datasets.load_mni152_gm_template(resolution=1).get_fdata(dtype=np.float32)
    white = datasets.load_mni152_wm_template(resolution=1).get_fdata(dtype=np.float32)
    label = np.where(white > grey, VALUES["wm"], VALUES["gm"]).astype(np.uint8) * (grey + white > 0.5)
    # The ventricles are the large pools of fluid deep in the brain; the opening parts them from the sulci.
    deep = ndimage.binary_erosion(t1 > 0, iterations=18) & (label == 0)
    pools, _ = ndimage.label(ndimage.binary_opening(deep, iterations=2))
    large = np.isin(pools, 1 + np.flatnonzero(np.bincount(pools.ravel())[1:] > 3000))
    label[ndimage.binary_dilation(large, iterations=2, mask=deep)] = VALUES["csf"]
    return t1 / np.median(t1[label == VALUES["wm"]]), label, template.affine


def _subject(scanner: Hospital, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    t1, label, template_affine = _template()
    shape = np.round(FIELD_OF_VIEW / scanner.spacing).astype(int)
    affine = affines.from_matvec(np.diag(scanner.spacing), CENTRE - FIELD_OF_VIEW / 2)
    # The template is larger than a real brain, so each subject shrinks it.
    offsets = np.moveaxis(np.indices(shape, dtype=np.float32), 0, -1) * scanner.spacing - FIELD_OF_VIEW / 2
    places = CENTRE + offsets @ (np.diag(random.uniform(1.03, 1.14, 3)) + random.normal(0, 0.03, (3, 3)))
    places += np.stack([2.5 * _smooth_field(shape, 8, random) for _ in range(3)], axis=-1)
    indices = np.moveaxis(affines.apply_affine(np.linalg.inv(template_affine), places), -1, 0)
    clean = ndimage.map_coordinates(t1, indices, order=1)
    image = clean**scanner.gamma * np.exp(0.04 * _smooth_field(shape, 3, random))
    image = np.abs(image + random.normal(0, scanner.noise, shape)) * (clean > 0.1)
    return np.ceil(image * scanner.scale).astype(np.int16), ndimage.map_coordinates(label, indices, order=0), affine


def _smooth_field(shape: np.ndarray, knots: int, random: np.random.Generator) -> np.ndarray:
    """Cubic interpolation between `knots` standard normal values along each axis."""
    field = random.normal(size=(knots,) * 3)
    for size in shape:
        field = np.tensordot(field, ndimage.zoom(np.eye(knots), (1, size / knots), mode="nearest"), (0, 0))
    return field
