"""Other skull strips of a training slice, so that a network finds the brain's edge by its look and not by the strip."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

WIDEST_RIM = 8  # pixels


def with_rim(slices: np.ndarray, tissue: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Surround neighbouring `slices` (n, H, W) with CSF, dura and vessels, as a generous strip leaves them.

    The `tissue`, a mask of the same shape, stays as it is but for a little noise.
    """
    inside = slices > 0
    if not inside.any():
        return slices

    def field(knots: int, depth: int = 1) -> np.ndarray:
        noise = torch.from_numpy(random.standard_normal((depth, 1, knots, knots)).astype(np.float32))
        return np.asarray(F.interpolate(noise, slices.shape[1:], mode="bilinear")[:, 0])

    distance = ndimage.distance_transform_edt(~inside.any(0)).astype(np.float32)
    fluid = random.uniform(0.06, 0.36) * np.exp(0.25 * field(12))
    gap = distance - random.uniform(1, 5) - 1.5 * field(7)
    dura = np.exp(-(gap**2) / random.uniform(0.7, 2.5)) * (random.uniform(-0.1, 0.4) + 0.15 * field(12)).clip(0)
    vessels = (field(28) - random.uniform(0.8, 2.5)).clip(0, 0.3) * random.uniform(1, 2.5) * (distance > 1)
    around = np.where(gap > 1, fluid * random.uniform(0.3, 1), fluid) + dura + vessels + 0.03 * field(48, len(slices))

    kept = tissue if random.random() < 0.3 else inside
    joined = np.where(kept, slices, around).astype(np.float32)
    blurred = joined.copy()  # the partial volume at the edge
    blurred[:, 1:-1, 1:-1] += joined[:, 2:, 1:-1] + joined[:, :-2, 1:-1] + joined[:, 1:-1, 2:] + joined[:, 1:-1, :-2]
    noise = torch.randn(slices.shape, generator=torch.Generator().manual_seed(random.randint(2**31))).numpy()
    rimmed = np.where(kept, slices, blurred / 5) + noise * random.uniform(0, 0.2) ** 2
    return np.asarray(np.abs(rimmed) * (inside | (distance < random.uniform(1, WIDEST_RIM) + field(6))), np.float32)
