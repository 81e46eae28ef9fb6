"""Imitating other scanners' contrast, bias fields and slice thickness."""

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable, Transform

from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.tasks import Task
from fedpipeline.training.transforms.whole_scans import Item


class RandScannerd(Randomizable, Transform):
    """Imitate another scanner. A share `thick` gets thick slices; the rest are standard deviations of logarithms.

    Each weighted sequence of the `task` gets a contrast of its own, and its quantitative ones are left alone.
    ThreshNet's `view`, if there is one, gets the same contrast as the T1.
    """

    def __init__(
        self, slicing: Slicing, *, gamma: float, gain: float, bias: float, thick: float = 0.0, task: Task | None = None
    ) -> None:
        self.thick, self.spreads = thick, (gamma, gain, bias, bias)
        self.weighted = [
            slice(number, slicing.image_channels, len(slicing.sequences))
            for number, name in enumerate(slicing.sequences)
            if task is None or task.scaling_of(name) == "weighted"
        ]

    def __call__(self, data: Item) -> Item:
        for channels in self.weighted:
            gamma, gain, down, across = np.exp(self.R.normal(0, self.spreads)).tolist()
            slices = data["image"][channels]
            rows, columns = (np.arange(size, dtype=np.float32) * (2 / size) - 1 for size in slices.shape[1:])
            np.multiply(_to_the_power(slices, gamma), gain * down ** rows[:, None] * across**columns, out=slices)
            if self.thick and self.R.random() < self.thick:
                slices[:] = self._thickened(slices)
            if "view" in data:
                view = _to_the_power(data["view"] * data["maximum"], gamma) * (gain / data["maximum"])
                data = {**data, "view": view}
        return data

    def _thickened(self, slices: np.ndarray) -> np.ndarray:
        """As if acquired 2 to 5 times as thick along one axis, and conformed again."""
        shape, axis = list(slices.shape), self.R.randint(3)
        shape[axis] = max(round(shape[axis] / self.R.uniform(2, 5)), min(shape[axis], 2))
        thinned = F.interpolate(torch.from_numpy(slices)[None, None], shape, mode="area")
        return F.interpolate(thinned, slices.shape, mode="trilinear")[0, 0].numpy()


def _to_the_power(intensities: np.ndarray, exponent: float) -> np.ndarray:
    """Several times faster than `**`, which NumPy vectorises only on AVX-512."""
    powers = np.maximum(np.abs(intensities), np.float32(1e-6))
    np.log(powers, out=powers)
    powers *= exponent - 1
    np.exp(powers, out=powers)
    powers *= intensities
    return np.asarray(powers)
