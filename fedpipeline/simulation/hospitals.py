"""Simulated hospitals: the ICBM152 template that nilearn ships, warped and put through imagined scanners."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from nibabel import affines
from scipy import ndimage

from fedpipeline.datasets.cohort import SIMULATED_MARK
from fedpipeline.errors import UsageError
from fedpipeline.io.volume import Volume, write_volume
from fedpipeline.storage import write_text
from fedpipeline.tasks import TISSUE, Task
from fedpipeline.tasks.classes import is_lesion
from fedpipeline.tasks.sequences import T1, kind_of

Images = dict[str, np.ndarray]  # by the ending of their files, the label last
TISSUES = TISSUE.values
VENTRICLES = ("left_ventricle", "right_ventricle")  # the classes of a demo whose task has none of its own
FIELD_OF_VIEW = np.array([168, 204, 180])  # mm
CENTRE = np.array([0, -18, 5])  # of the template's brain, in MNI mm


@dataclass(frozen=True)
class Hospital:
    subjects: int
    spacing: tuple[float, float, float]
    gamma: float  # above 1, grey matter is darker
    noise: float
    scale: float
    ticks: int  # stored units of Tmax and TTP in a second


HOSPITALS = {
    "north": Hospital(subjects=4, spacing=(1.0, 1.5, 1.0), gamma=1.1, noise=0.02, scale=120, ticks=1),
    "south": Hospital(subjects=3, spacing=(1.2, 1.2, 1.2), gamma=1.7, noise=0.04, scale=900, ticks=10),
    "west": Hospital(subjects=2, spacing=(1.1, 1.6, 1.1), gamma=1.4, noise=0.03, scale=3000, ticks=1),
}


def subject_names(hospital: str, task: Task) -> list[str]:
    """Lesions differ more than brains do, so a stroke has more subjects."""
    count = HOSPITALS[hospital].subjects * (2 if _shows_stroke(task) else 1)
    return [f"{hospital}-{number + 1:02}" for number in range(count)]


def require_simulated(task: Task) -> None:
    """Refuse a task whose channels or classes cannot be simulated."""
    task = task.tissues or task
    stroke, kinds = _shows_stroke(task), {name: kind_of(name) for name in task.channels}
    sequences = ("dwi", "tmax", "ttp") if stroke else (T1.name,)
    unknown = [name for name, kind in kinds.items() if not kind or kind.name not in sequences]
    unknown += [name for name in task.classes if not (is_lesion(name) if stroke else name in (*TISSUES, *VENTRICLES))]
    if unknown:
        raise UsageError(f"No simulated scan has {', '.join(unknown)}. Give a folder of labelled scans.")


def simulate_hospital(hospital: str, folder: Path, task: Task = TISSUE) -> Path:
    """Write one of `HOSPITALS` into `folder`, the same every time: T1s or, for other sequences, strokes."""
    require_simulated(task := task.tissues or task)
    write_text(folder / SIMULATED_MARK, "These scans and labels are simulated from the ICBM152 template.\n")
    scanner, stroke = HOSPITALS[hospital], _shows_stroke(task)
    spacing = np.multiply(scanner.spacing, 2 if stroke else 1)
    for name in subject_names(hospital, task):
        if not (folder / name / f"{name}_seg.nii.gz").exists():
            random = np.random.default_rng(list(name.encode()))
            t1, tissues, affine = _anatomy(spacing, random)
            if stroke:
                images = _stroke(t1, tissues, scanner, random)
            else:
                images = {"T1w": _scanned(t1**scanner.gamma, t1 > 0.1, scanner, random), "seg": _label(tissues, task)}
            for kind, voxels in images.items():
                write_volume(Volume(voxels, affine, folder / name / f"{name}_{kind}.nii.gz"))
    return folder


def _shows_stroke(task: Task) -> bool:
    return kind_of(next(iter(task.channels))) is not T1


@cache
def _template() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The T1 with white matter near 1, its tissue labels, and their affine."""
    from nilearn import datasets

    template = datasets.load_mni152_template(resolution=1)
    t1 = template.get_fdata(dtype=np.float32)
    grey = datasets.load_mni152_gm_template(resolution=1).get_fdata(dtype=np.float32)
    white = datasets.load_mni152_wm_template(resolution=1).get_fdata(dtype=np.float32)
    label = np.where(white > grey, TISSUES["wm"], TISSUES["gm"]).astype(np.uint8) * (grey + white > 0.5)
    # The ventricles are the large pools of fluid deep in the brain; the opening parts them from the sulci.
    deep = ndimage.binary_erosion(t1 > 0, iterations=18) & (label == 0)
    pools, _ = ndimage.label(ndimage.binary_opening(deep, iterations=2))
    large = np.isin(pools, 1 + np.flatnonzero(np.bincount(pools.ravel())[1:] > 3000))
    label[ndimage.binary_dilation(large, iterations=2, mask=deep)] = TISSUES["csf"]
    return t1 / np.median(t1[label == TISSUES["wm"]]), label, template.affine


def _anatomy(spacing: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    t1, label, template_affine = _template()
    shape = np.round(FIELD_OF_VIEW / spacing).astype(int)
    affine = affines.from_matvec(np.diag(spacing), CENTRE - FIELD_OF_VIEW / 2)
    # The template is larger than a real brain, so each subject shrinks it.
    offsets = np.moveaxis(np.indices(shape, dtype=np.float32), 0, -1) * spacing - FIELD_OF_VIEW / 2
    places = CENTRE + offsets @ (np.diag(random.uniform(1.03, 1.14, 3)) + random.normal(0, 0.03, (3, 3)))
    places += np.stack([2.5 * _smooth_field(shape, 8, random) for _ in range(3)], axis=-1)
    indices = np.moveaxis(affines.apply_affine(np.linalg.inv(template_affine), places), -1, 0)
    return ndimage.map_coordinates(t1, indices, order=1), ndimage.map_coordinates(label, indices, order=0), affine


def _label(tissues: np.ndarray, task: Task) -> np.ndarray:
    """The task's classes with their usual values. The middle of the grid divides the ventricles."""
    on_left = (np.arange(len(tissues)) < len(tissues) / 2)[:, None, None]
    masks = {name: tissues == value for name, value in TISSUES.items()}
    masks |= dict(zip(VENTRICLES, (masks["csf"] & on_left, masks["csf"] & ~on_left), strict=True))
    label = np.zeros_like(tissues)
    for name, (value, *_) in task.usual_labels.items():
        label[masks[name]] = value
    return label


def _stroke(t1: np.ndarray, tissues: np.ndarray, scanner: Hospital, random: np.random.Generator) -> Images:
    """A territory on one side is starved of blood, and its worst part has died. Fluid gives false delays."""
    shape, brain, fluid = np.array(t1.shape), t1 > 0.1, tissues <= TISSUES["csf"]
    centre = shape * [0.5 + random.choice([-0.22, 0.22]), random.uniform(0.35, 0.65), random.uniform(0.45, 0.65)]
    offsets = (np.moveaxis(np.indices(t1.shape), 0, -1) - centre) / (shape * random.uniform(0.13, 0.24, 3))
    severity = (1.5 - np.linalg.norm(offsets, axis=-1) + 0.15 * _smooth_field(shape, 10, random)) * ~fluid
    lesion = severity > 0.5
    core = lesion & (severity + 0.15 * _smooth_field(shape, 14, random) > random.uniform(0.8, 1.1))
    dwi = np.where(fluid, 0.35, 1.5 - 0.6 * t1) * (1 + 0.7 * ndimage.gaussian_filter(core.astype(float), 0.6))
    delay = 2 + 8 * severity.clip(0) + 0.6 * _smooth_field(shape, 12, random)
    tmax, ttp = (
        each + random.normal(0, 25 * scanner.noise + 3 * fluid) for each in (delay, random.uniform(15, 25) + delay)
    )
    maps = {
        name: (each.clip(0.1) * scanner.ticks * brain).astype(np.float32)
        for name, each in (("tmax", tmax), ("ttp", ttp))
    }
    return {"dwi": _scanned(dwi, brain, scanner, random), **maps, "seg": lesion.astype(np.uint8) + core}


def _scanned(signal: np.ndarray, brain: np.ndarray, scanner: Hospital, random: np.random.Generator) -> np.ndarray:
    image = signal * np.exp(0.04 * _smooth_field(np.array(signal.shape), 3, random))
    return np.ceil(np.abs(image + random.normal(0, scanner.noise, signal.shape)) * brain * scanner.scale).astype(
        np.int16
    )


def _smooth_field(shape: np.ndarray, knots: int, random: np.random.Generator) -> np.ndarray:
    """Cubic interpolation between `knots` standard normal values along each axis."""
    field = random.normal(size=(knots,) * 3)
    for size in shape:
        field = np.tensordot(field, ndimage.zoom(np.eye(knots), (1, size / knots), mode="nearest"), (0, 0))
    return field
