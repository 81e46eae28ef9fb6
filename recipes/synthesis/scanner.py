"""What acquiring a scan does to it: coil shading, blur, motion, thick slices and noise."""

import numpy as np

from fedpipeline.preprocessing.resampling import resample
from recipes.synthesis.anatomy import softened
from recipes.synthesis.chance import Chance

BRAIN_RADIUS_MM = 75
# Where CSF and tissue share a voxel, their signals do not simply add. Above 1, the brighter of the two wins.
MIXING_POWERS = {"t1": (0.7, 1.25), "t1c": (0.7, 1.25), "t2": (0.5, 1.3), "flair": (0.9, 3.0)}


def with_partial_volume(image: np.ndarray, sequence: str, chance: Chance, *, drawn: bool) -> np.ndarray:
    """Blur the borders, twice if they were `drawn` sharp. The last filter may also sharpen them, as scanners do."""
    power = chance.between(*MIXING_POWERS[sequence])
    centre = chance.between(0.5, 0.85) if drawn else chance.between(0.75, 1)
    return softened(softened(image**power, centre) ** (1 / power), chance.between(0.6, 1.25)).clip(0)


def acquired(image: np.ndarray, spacing: np.ndarray, chance: Chance, *, thick: bool, roughness: float) -> np.ndarray:
    """The scan on its own grid, which covers the same space. `roughness` scales its noise and its chance of motion."""
    image = image * _shading(image.shape, spacing, chance)
    if chance.of(0.12 * roughness):
        image = _with_ghosts(image, spacing, chance)
    shape = list(image.shape)
    if thick:
        axis = chance.pick({0: 0.15, 1: 0.15, 2: 0.7})
        mm = chance.pick({chance.between(2, 4): 0.65, chance.between(4, 6.5): 0.35})
        shape[axis] = min(round(shape[axis] * spacing[axis] / mm), shape[axis])
        image = resample(image, tuple(shape))
    spread = roughness * chance.pick({chance.between(0.005, 0.05): 0.85, chance.between(0.05, 0.12): 0.15})
    noise = chance.noise(shape) * spread
    if chance.of(0.4):  # parallel imaging leaves more noise in some places
        noise *= np.exp(chance.between(0, 0.45) * chance.field(shape, spacing * image.shape / shape, 50))
    if chance.of(0.4):  # interpolated or filtered after it was acquired
        noise = 1.6 * softened(noise, 0.6)
    return np.asarray(np.sqrt((image + noise) ** 2 + spread**2))


def with_noisy_air(scan: np.ndarray, tissue: np.ndarray, chance: Chance) -> np.ndarray:
    """A ratio of two images, as MP2RAGE and parametric maps are: where there is no `tissue`, any value may come."""
    top = chance.between(1.1, 1.6) * float(np.percentile(scan[tissue > 0.5], 70))
    wild = (chance.noise(scan.shape) * chance.between(0.15, 0.32) + 0.5).clip(0, 1) * top
    return np.asarray(wild + tissue * (scan.clip(0, top) - wild))


def _shading(shape: tuple[int, ...], spacing: np.ndarray, chance: Chance) -> np.ndarray:
    """A smooth random field, and often the bright rim that a coil of many small elements gives."""
    coarse = tuple(size // 4 for size in shape)
    extent = spacing * np.array(shape)
    log = chance.between(0, 0.4) ** 2 * chance.field(coarse, extent / coarse, chance.between(50, 110))
    if chance.of(0.35):
        axes = np.ix_(*(np.linspace(-mm / 2, mm / 2, size) for mm, size in zip(extent, coarse, strict=True)))
        radius = np.sqrt(sum((along + chance.between(-12, 12)) ** 2 for along in axes)) / BRAIN_RADIUS_MM
        rim = radius.clip(0, chance.between(1.2, 1.6)) ** chance.between(1.7, 2.6) - 0.5
        log = log + chance.pick({chance.between(-0.2, 0.5): 0.65, chance.between(0.5, 1.4): 0.35}) * rim.clip(max=1.4)
    return resample(np.exp(log, dtype=np.float32), shape)


def _with_ghosts(image: np.ndarray, spacing: np.ndarray, chance: Chance) -> np.ndarray:
    """Motion lays faint copies of the head over it, along the direction of the phase encoding."""
    axis, moved = chance.random.integers(3), image.copy()
    for _ in range(3):
        shift = round(chance.random.normal(0, chance.pick({3: 0.6, 20: 0.4})) / spacing[axis])
        moved += chance.between(-0.06, 0.14) * (np.roll(image, shift, axis) - image)
    return np.asarray(np.abs(moved))
