"""The random choices that a scan is made of."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedpipeline.preprocessing.resampling import resample


class Chance:
    """A seeded source of chances, ranges and smooth fields."""

    def __init__(self, *seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def of(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def between(self, low: float, high: float) -> float:
        return float(self.random.uniform(low, high))

    def pick[Option](self, weights: Mapping[Option, float]) -> Option:
        shares = np.array(list(weights.values()))
        return list(weights)[self.random.choice(len(shares), p=shares / shares.sum())]

    def noise(self, shape: Sequence[int]) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def field(self, shape: Sequence[int], spacing: np.ndarray, grain_mm: float) -> np.ndarray:
        """Smooth noise with a standard deviation of about 1, which changes over `grain_mm`."""
        knots = np.clip(np.ceil(shape * spacing / grain_mm).astype(int), 2, shape)
        return resample(1.8 * self.noise(knots.tolist()), tuple(shape))
