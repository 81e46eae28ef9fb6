"""Cutting a conformed volume into the 2-D inputs of a network, and joining its outputs again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

Plane = Literal["sagittal", "coronal", "axial"]
Network = Callable[[np.ndarray], np.ndarray]
Map = Callable[..., Iterable[np.ndarray]]
AXIS: dict[Plane, int] = {"sagittal": 0, "coronal": 1, "axial": 2}


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """What a network sees of a volume.

    A slab's channels are `context` slices, the slice to label and `context` more, each with all its
    `sequences`. With `position` there follows each pixel's place in the brain: distance from the midline,
    back to front, and bottom to top. Its sides are multiples of `stride`.
    With `mirrored`, predictions are also averaged over the volume's four mirror images in X and Y.
    """

    planes: Sequence[Plane]
    context: int = 0
    position: bool = False
    sequences: Sequence[str] = ("t1",)
    stride: int = 8
    mirrored: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From the top-level keys of a bundle's config."""
        return cls(
            sequences=list(config["channels"]),
            **{k: config[k] for k in ("planes", "context", "position", "stride", "mirrored")},
        )

    @property
    def channel_names(self) -> list[str]:
        offsets = range(-self.context, self.context + 1)
        slices = [f"{name}, slice {offset:+}" if offset else name for offset in offsets for name in self.sequences]
        return slices + ["distance from the midline", "back to front", "bottom to top"] * self.position

    @property
    def channels(self) -> int:
        return (2 * self.context + 1) * len(self.sequences) + 3 * self.position

    @property
    def centre(self) -> slice:
        """The channels that hold the slice to label."""
        return slice(self.context * len(self.sequences), (self.context + 1) * len(self.sequences))

    def count(self, shape: Sequence[int]) -> int:
        """The number of slices in a volume of this shape."""
        return sum(shape[AXIS[plane]] for plane in self.planes)

    def slab(self, image: np.ndarray, plane: Plane, index: int) -> np.ndarray:
        """The input for one slice of (channel, X, Y, Z), zero-padded at the end to the stride."""
        stack = stacked(image, plane)
        depth, count, height, width = stack.shape
        slab = np.zeros((self.channels, height + -height % self.stride, width + -width % self.stride), np.float32)
        for channel, neighbour in enumerate(range(index - self.context, index + self.context + 1)):
            if 0 <= neighbour < depth:
                slab[channel * count : (channel + 1) * count, :height, :width] = stack[neighbour]
        if self.position:
            places = [np.arange(slab.shape[1])[:, None], np.arange(slab.shape[2])]
            places.insert(AXIS[plane], np.array(index))
            right, front, top = (
                (2 * place + 1) / size - 1 for place, size in zip(places, image.shape[1:], strict=True)
            )
            slab[-3], slab[-2], slab[-1] = np.abs(right), front, top
        return slab

    def predict(
        self,
        image: np.ndarray,
        network: Network,
        *,
        batch: int,
        map_: Map = map,
    ) -> np.ndarray:
        """Run `network` on every slab, and return its mean over the planes as (class, X, Y, Z).

        Pass a pool's `map` to run batches side by side.
        """
        total = self._over_planes(image, network, batch, map_)
        mirrors = ((1,), (2,), (1, 2)) if self.mirrored else ()
        for axes in mirrors:
            total += np.flip(self._over_planes(np.flip(image, axes), network, batch, map_), axes)
        total /= len(self.planes) * (1 + len(mirrors))
        return total

    def _over_planes(self, image: np.ndarray, network: Network, batch: int, map_: Map) -> np.ndarray:
        batches = [(plane, start) for plane in self.planes for start in range(0, image.shape[1 + AXIS[plane]], batch)]

        def run(job: tuple[Plane, int]) -> np.ndarray:
            plane, start = job
            depth, _, height, width = stacked(image, plane).shape
            slabs = [self.slab(image, plane, index) for index in range(start, min(start + batch, depth))]
            return network(np.stack(slabs))[:, :, :height, :width]

        total = np.empty(0, np.float32)
        for (plane, start), output in zip(batches, map_(run, batches), strict=True):
            if not total.size:
                total = np.zeros((output.shape[1], *image.shape[1:]), np.float32)
            stacked(total, plane)[start : start + batch] += output
        return total


def stacked(volume: np.ndarray, plane: Plane) -> np.ndarray:
    """A view of (..., X, Y, Z) whose first axis runs over the slices of `plane`."""
    return np.moveaxis(volume, AXIS[plane] - 3, 0)
