"""Whether a conformed scan is one that its task reads. No model is needed to tell."""

import numpy as np

from fedpipeline.preprocessing.conform import Geometry
from fedpipeline.preprocessing.coverage import cut_problem, hole_problem
from fedpipeline.preprocessing.orientation import orientation_problem
from fedpipeline.preprocessing.resampling import eroded
from fedpipeline.tasks import Task

BRAIN_ML = (700, 2400)  # from a child's brain to a large adult's with a rim of CSF
LEAST_ML_OF_A_PART = 350  # a brain that is cut off has more, and one whose header halves its size has less
LEAST_SMOOTHNESS = 0.2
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


def brain_problem(image: np.ndarray, geometry: Geometry, task: Task) -> str | None:
    """Why this is not a whole brain that the task reads, or None. A cause comes before those that it may look like."""
    brain, ml = image[0], brain_ml(image, geometry)
    if count := geometry.blank_slices:
        return f"it has {count} blank slice{'s' * (count > 1)} inside the brain. Export all slices again."
    if not LEAST_ML_OF_A_PART <= ml <= BRAIN_ML[1]:
        return size_problem(ml)
    if _smoothness(brain) < LEAST_SMOOTHNESS:
        return "it shows more noise than anatomy. Check the sequence, or repeat the scan."
    return (
        orientation_problem(brain, geometry.extent)
        or cut_problem(brain, geometry)
        or hole_problem(brain, geometry)
        or size_problem(ml)
        or (_t1_problem(brain) if task.scale_to_white_matter else None)
    )


def field_of_view_problem(geometry: Geometry, task: Task) -> str | None:
    """Why the scan shows another part of the head than the model's training scans did, or None."""
    if not task.field_of_view:
        return None
    least, most = np.array(task.field_of_view)
    if (geometry.extent >= least / EXTENT_LEEWAY).all() and (geometry.extent <= most * EXTENT_LEEWAY).all():
        return None
    shown, low, high = (" × ".join(f"{mm:.0f}" for mm in each) for each in (geometry.extent, least, most))
    return f"it shows {shown} mm, but the model was trained on {low} to {high} mm. Give a scan of the same region."


def _t1_problem(t1: np.ndarray) -> str | None:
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


def _smoothness(brain: np.ndarray) -> float:
    """The correlation between voxels of the brain that lie two apart, along the axis where it is least."""
    correlations = []
    for axis in range(3):
        rows = np.moveaxis(brain, axis, 0)[::2, ::4, ::4]
        pairs = (rows[1:] > 0) & (rows[:-1] > 0)
        with np.errstate(all="ignore"):
            correlations.append(np.corrcoef(rows[1:][pairs], rows[:-1][pairs])[0, 1] if pairs.sum() > 1 else 0)
    return float(np.nan_to_num(correlations).min())


def _layers(t1: np.ndarray) -> list[np.ndarray]:
    """The tissue 3 to 9 voxels deep, mostly grey; all that is 12 to 24 deep, mostly white; and the core under that."""
    coarse = np.pad(t1[::3, ::3, ::3], 1)
    inside, depth = coarse > 0, np.zeros(coarse.shape, int)
    for _ in range(9):
        depth += inside
        inside = eroded(inside)
    layers = (depth >= 2) & (depth <= 3) & (coarse > DARK), (depth >= 5) & (depth <= 8), depth > 8
    return [coarse[layer] for layer in layers]
