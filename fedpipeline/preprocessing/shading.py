"""Removing coil shading, in any contrast, by a quadratic fitted to the logarithm of the tissue's brightness."""

from itertools import combinations_with_replacement

import numpy as np

from fedpipeline.preprocessing.intensities import T1_CEILING, zero_and_bright
from fedpipeline.preprocessing.resampling import eroded, resample

TISSUE_LEVEL = 0.7  # of grey and white matter together; it leaves room for a T2's CSF under the ceiling
LEAST_LEVEL = 0.01  # inside the brain, so that 0 means background alone
SAMPLE_MM = 3
FEWEST_SAMPLES = 100
# Each fit ignores voxels that lie this far under and over the last one, in logarithms. That leaves out the CSF, first
# where it is dark, since it can then be further from the tissue.
REACHES = ((np.inf, np.inf), (1.5, np.inf), (1.0, 3.0), (0.7, 2.0), (0.7, 1.0), (0.7, 0.7), (0.7, 0.7), (0.7, 0.7))


def levelled(voxels: np.ndarray, brain: np.ndarray, background: float, spacing: np.ndarray) -> np.ndarray:
    """0 for background, and about `TISSUE_LEVEL` for the tissue in every part of the brain."""
    image, brain = voxels.astype(np.float32, order="C"), np.ascontiguousarray(brain)
    sample = tuple(slice(step // 2, None, step) for step in np.maximum(SAMPLE_MM / spacing, 1).round().astype(int))
    inside = brain[sample]
    deep = inside & eroded(eroded(~eroded(~inside)))  # the fit must not depend on how much rim a strip has left
    if np.count_nonzero(deep) < FEWEST_SAMPLES:
        zero, bright = zero_and_bright(image[brain], background)
        field = np.zeros((1, 1, 1))
    else:
        zero, bright = zero_and_bright(image[sample][inside], background)
        terms = _terms([np.arange(size)[each] for size, each in zip(image.shape, sample, strict=True)], image.shape)
        logs = np.log(np.maximum((image[sample][deep] - zero) / (bright - zero or 1), LEAST_LEVEL))
        field = _terms([np.arange(size) for size in inside.shape], inside.shape) @ _fitted(terms[deep], logs)
        field = field.clip(*np.percentile(field[inside], [0.5, 99.5]))  # it says nothing of places far from the brain
    image -= zero
    factors = np.exp(-field, dtype=np.float32) * (TISSUE_LEVEL / (bright - zero or 1))
    for section, coarse in zip(image, resample(factors, (len(image), *factors.shape[1:])), strict=True):
        section *= resample(coarse, section.shape)  # one at a time, to spare memory
    image.clip(LEAST_LEVEL, T1_CEILING, out=image)
    image[~brain] = 0
    return image


def _terms(indices: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The ten terms of a quadratic (X, Y, Z, 10), at these indices of a grid."""
    places = ((2 * each.astype(np.float32) + 1) / size - 1 for each, size in zip(indices, shape, strict=True))
    axes = np.meshgrid(*places, indexing="ij")
    return np.stack([a * b for a, b in combinations_with_replacement([np.ones_like(axes[0]), *axes], 2)], -1)


def _fitted(terms: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Least squares with Tukey's weights, made narrower from fit to fit."""
    terms, weights = terms.astype(float), np.zeros(terms.shape[1])
    for under, over in REACHES:
        errors = logs - terms @ weights
        weighted = terms.T * (1 - (errors / np.where(errors < 0, under, over)) ** 2).clip(0) ** 2
        weights = np.linalg.lstsq(weighted @ terms, weighted @ logs)[0]
    return weights
