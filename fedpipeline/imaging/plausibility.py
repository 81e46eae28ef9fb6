"""Whether a conformed scan looks like a T1 of a brain. No model is needed to tell."""

import numpy as np

from fedpipeline.imaging.conform import Geometry

BRAIN_ML = (700, 2400)  # from a child's brain to a large adult's with a rim of CSF
LEAST_SMOOTHNESS = 0.3
LEAST_CONTRAST = 1.045
LEAST_WHITE = 0.7  # in conformed intensity
DARK = 0.4  # of white matter: CSF


def brain_ml(image: np.ndarray, geometry: Geometry) -> float:
    """The volume of a conformed image's first channel."""
    return np.count_nonzero(image[0]) * geometry.voxel_ml


def size_doubt(ml: float) -> str | None:
    low, high = BRAIN_ML
    if low <= ml <= high:
        return None
    return f"the brain measures {ml:.0f} mL, but must have {low} to {high}. Check the voxel size in the header."


def contrast_doubt(t1: np.ndarray) -> str | None:
    if smoothness(t1) < LEAST_SMOOTHNESS:
        return "it shows noise, not anatomy. Check that it is a T1."
    outer, deep = layer_levels(t1)
    if deep < LEAST_WHITE:
        return "what lies under the cortex is dark, as on a T2 or an ADC map but not on a T1. Check the sequence."
    if deep / outer < LEAST_CONTRAST:
        return "what lies under the cortex is no brighter than the cortex, as it would be on a T1. Check the sequence."
    return None


def smoothness(t1: np.ndarray) -> float:
    """The correlation between voxels of the brain that lie two apart, along the axis where it is least."""
    correlations = []
    for axis in range(3):
        coarse = np.moveaxis(t1[::2, ::2, ::2], axis, 0)
        pairs = (coarse[1:] > 0) & (coarse[:-1] > 0)
        with np.errstate(all="ignore"):
            correlations.append(np.corrcoef(coarse[1:][pairs], coarse[:-1][pairs])[0, 1] if pairs.sum() > 1 else 0)
    return float(np.nan_to_num(correlations).min())


def layer_levels(t1: np.ndarray) -> tuple[float, float]:
    """The upper quartiles of the tissue 3 to 9 voxels deep, mostly grey, and of all 12 to 24 deep, mostly white."""
    coarse = t1[::3, ::3, ::3]
    inside, depth = coarse > 0, np.zeros(coarse.shape, int)
    for _ in range(9):  # peel it; importing SciPy would take longer
        depth += inside
        padded = np.pad(inside, 1)
        inside = np.all([np.roll(padded, step, axis) for axis in range(3) for step in (-1, 0, 1)], 0)[1:-1, 1:-1, 1:-1]
    outer, deep = coarse[(depth >= 2) & (depth <= 3) & (coarse > DARK)], coarse[(depth >= 5) & (depth <= 8)]
    return (float(np.percentile(outer, 75)), float(np.percentile(deep, 75))) if deep.size and outer.size else (1, 0)
