"""Cutting a conformed volume into the 2-D inputs of a network, and joining its outputs again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Plane = Literal["sagittal", "coronal", "axial"]
AXIS: dict[Plane, int] = {"sagittal": 0, "coronal": 1, "axial": 2}
STRIDE = 8  # networks take heights and widths that are multiples of this


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """What a network sees of a volume.

    A slab's channels are `context` slices, the slice to label, `context` more, and, with `position`,
    each pixel's place in the brain: distance from the midline, back to front, and bottom to top.
    """

    planes: Sequence[Plane]
    context: int = 0
    position: bool = False

    @property
    def channels(self) -> int:
        return 2 * self.context + 1 + 3 * self.position

    @property
    def channel_names(self) -> list[str]:
        slices = [f"T1, slice {offset:+}" if offset else "T1" for offset in range(-self.context, self.context + 1)]
        return slices + ["distance from the midline", "back to front", "bottom to top"] * self.position

    def count(self, shape: Sequence[int]) -> int:
        """The number of slices in a volume of this shape."""
        return sum(shape[AXIS[plane]] for plane in self.planes)

    def slab(self, image: np.ndarray, plane: Plane, index: int) -> np.ndarray:
        """The input for one slice: (channels, height, width), zero-padded at the end to the stride."""
        stack = stacked(image, plane)
        depth, height, width = stack.shape
        slab = np.zeros((self.channels, height + -height % STRIDE, width + -width % STRIDE), np.float32)
        for channel, neighbour in enumerate(range(index - self.context, index + self.context + 1)):
            if 0 <= neighbour < depth:
                slab[channel, :height, :width] = stack[neighbour]
        if self.position:
            places = [np.arange(slab.shape[1])[:, None], np.arange(slab.shape[2])]
            places.insert(AXIS[plane], np.array(index))
            right, front, top = ((2 * place + 1) / size - 1 for place, size in zip(places, image.shape, strict=True))
            slab[-3], slab[-2], slab[-1] = np.abs(right), front, top
        return slab

    def predict(
        self,
        image: np.ndarray,
        network: Callable[[np.ndarray], np.ndarray],
        *,
        batch: int,
        map_: Callable[..., Iterable[np.ndarray]] = map,
    ) -> np.ndarray:
        """Run `network` on every slab, and return its mean over the planes as (class, X, Y, Z).

        Pass a pool's `map` to run batches side by side.
        """
        batches = [(plane, start) for plane in self.planes for start in range(0, image.shape[AXIS[plane]], batch)]

        def run(job: tuple[Plane, int]) -> np.ndarray:
            plane, start = job
            depth, height, width = stacked(image, plane).shape
            slabs = [self.slab(image, plane, index) for index in range(start, min(start + batch, depth))]
            return network(np.stack(slabs))[:, :, :height, :width]

        total = np.empty(0, np.float32)
        for (plane, start), output in zip(batches, map_(run, batches), strict=True):
            if not total.size:
                total = np.zeros((output.shape[1], *image.shape), np.float32)
            stacked(total, plane)[start : start + batch] += output
        total /= len(self.planes)
        return total


def stacked(volume: np.ndarray, plane: Plane) -> np.ndarray:
    """A view of (..., X, Y, Z) whose first axis runs over the slices of `plane`."""
    return np.moveaxis(volume, AXIS[plane] - 3, 0)
