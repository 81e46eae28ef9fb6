"""Whether a conformed scan is one that its task reads. No model is needed to tell."""

import numpy as np

from fedpipeline.preprocessing.conform import Geometry
from fedpipeline.tasks import Task

BRAIN_ML = (700, 2400)  # from a child's brain to a large adult's with a rim of CSF
MOST_CUT_CM2 = 40  # such a cut takes about 1% of a brain; a tight crop only touches it
LEAST_SMOOTHNESS = 0.3
LEAST_CONTRAST = 1.045
LEAST_WHITE = 0.7  # in conformed intensity
MOST_EVEN = 0.85  # of white matter: the darkest tenth of the core, which on a T1 is ventricles and sulci
EXTENT_LEEWAY = 1.4  # a factor
DARK = 0.4  # of white matter: CSF


def brain_ml(image: np.ndarray, geometry: Geometry) -> float:
    """The volume of a conformed image's first channel."""
    return np.count_nonzero(image[0]) * geometry.voxel_ml


def size_problem(ml: float) -> str | None:
    """Why a brain cannot have this volume, or None."""
    low, high = BRAIN_ML
    if low <= ml <= high:
        return None
    return f"the brain measures {ml:.0f} mL, but must have {low} to {high}. Check the voxel size in the header."


def t1_problem(image: np.ndarray, geometry: Geometry) -> str | None:
    """Why this is not a T1 of a whole brain, or None."""
    return size_problem(brain_ml(image, geometry)) or _contrast_problem(image[0]) or _coverage_problem(image, geometry)


def field_of_view_problem(geometry: Geometry, task: Task) -> str | None:
    """Why the scan shows another part of the head than the model's training scans did, or None."""
    if not task.field_of_view:
        return None
    least, most = np.array(task.field_of_view)
    if (geometry.extent >= least / EXTENT_LEEWAY).all() and (geometry.extent <= most * EXTENT_LEEWAY).all():
        return None
    shown, low, high = (" × ".join(f"{mm:.0f}" for mm in each) for each in (geometry.extent, least, most))
    return f"it shows {shown} mm, but the model was trained on {low} to {high} mm. Give a scan of the same region."


def _coverage_problem(image: np.ndarray, geometry: Geometry) -> str | None:
    """A conformed brain has a margin around it, unless the field of view ends there."""
    for axis in range(3):
        pixels = max(np.count_nonzero(image[0].take(end, axis)) for end in (0, -1))
        if (area := pixels * np.delete(geometry.conformed_spacing, axis).prod() / 100) > MOST_CUT_CM2:
            return f"the scan ends inside the brain, across {area:.0f} cm². Slices are missing: export all of them."
    return None


def _contrast_problem(t1: np.ndarray) -> str | None:
    if _smoothness(t1) < LEAST_SMOOTHNESS:
        return "it shows noise, not anatomy. Check that it is a T1."
    outer, deep, core = _layers(t1)
    if not (outer.size and core.size):
        return "it is too thin to be a whole brain."
    if (white := np.percentile(deep, 75)) < LEAST_WHITE:
        return "what lies under the cortex is dark, as on a T2 or an ADC map but not on a T1. Check the sequence."
    if np.percentile(core, 10) > MOST_EVEN * np.percentile(core, 75):
        return "the brain is of one even grey, as on a CT but not on a T1. Check the modality."
    if white < LEAST_CONTRAST * np.percentile(outer, 75):
        return "what lies under the cortex is no brighter than the cortex, as it would be on a T1. Check the sequence."
    return None


def _smoothness(t1: np.ndarray) -> float:
    """The correlation between voxels of the brain that lie two apart, along the axis where it is least."""
    correlations = []
    for axis in range(3):
        coarse = np.moveaxis(t1[::2, ::2, ::2], axis, 0)
        pairs = (coarse[1:] > 0) & (coarse[:-1] > 0)
        with np.errstate(all="ignore"):
            correlations.append(np.corrcoef(coarse[1:][pairs], coarse[:-1][pairs])[0, 1] if pairs.sum() > 1 else 0)
    return float(np.nan_to_num(correlations).min())


def _layers(t1: np.ndarray) -> list[np.ndarray]:
    """The tissue 3 to 9 voxels deep, mostly grey; all that is 12 to 24 deep, mostly white; and the core under that."""
    coarse = t1[::3, ::3, ::3]
    inside, depth = coarse > 0, np.zeros(coarse.shape, int)
    for _ in range(9):  # peel it; importing SciPy would take longer
        depth += inside
        padded = np.pad(inside, 1)
        inside = np.all([np.roll(padded, step, axis) for axis in range(3) for step in (-1, 0, 1)], 0)[1:-1, 1:-1, 1:-1]
    layers = (depth >= 2) & (depth <= 3) & (coarse > DARK), (depth >= 5) & (depth <= 8), depth > 8
    return [coarse[layer] for layer in layers]
