"""Cutting a conformed volume into the 2-D inputs of a network, and joining its outputs again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

Plane = Literal["sagittal", "coronal", "axial"]
Network = Callable[[np.ndarray], np.ndarray]
Map = Callable[..., Iterable[np.ndarray]]
Window = tuple[slice, slice]  # rows and columns; where they run past a slice's end, it is padded with zeros
GROUP = 4  # neighbouring slices that share a cropped window, and so make a batch
MARGIN = 2  # pixels that such a window keeps around the brain
AXIS: dict[Plane, int] = {"sagittal": 0, "coronal": 1, "axial": 2}


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """What a network sees of a volume.

    A slab's channels are `context` slices, the slice to label and `context` more, each with all its
    `sequences`. With `position` there follows each pixel's place in the brain: distance from the midline,
    back to front, and bottom to top. Its sides are multiples of `stride`.
    With `mirrored`, predictions are also averaged over the volume's four mirror images in X and Y.
    With `cropped`, a slab covers only the box around the brain in that slice, and all else is background.
    """

    planes: Sequence[Plane]
    context: int = 0
    position: bool = False
    sequences: Sequence[str] = ("t1",)
    stride: int = 8
    mirrored: bool = False
    cropped: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From the top-level keys of a bundle's config."""
        keys = ("planes", "context", "position", "stride", "mirrored", "cropped")
        return cls(sequences=list(config["channels"]), **{key: config[key] for key in keys if key in config})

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

    def window(self, image: np.ndarray, plane: Plane, index: int) -> Window:
        """What the network sees of one slice of (channel, X, Y, Z). A blank slice gets its first corner."""
        stack = stacked(image[0], plane)
        spans = [(0, size) for size in stack.shape[1:]]
        if self.cropped:
            first = index - index % GROUP
            brain = (stack[first : first + GROUP] != 0).any(0)
            ends = [np.flatnonzero(brain.any(axis)) for axis in (1, 0)]
            spans = [(max(int(e[0]) - MARGIN, 0), int(e[-1]) + 1 + MARGIN) if e.size else (0, 1) for e in ends]
        rows, columns = (slice(start, stop + (start - stop) % self.stride) for start, stop in spans)
        return rows, columns

    def slab(self, image: np.ndarray, plane: Plane, index: int, window: Window) -> np.ndarray:
        """The input for one slice of (channel, X, Y, Z)."""
        rows, columns = window
        slab = np.empty((self.channels, rows.stop - rows.start, columns.stop - columns.start), np.float32)
        slices = cut(image, plane, index, window, self.context)
        slab[: len(slices) * len(image)] = slices.reshape(-1, *slab.shape[1:])
        if self.position:
            places = [np.arange(rows.start, rows.stop)[:, None], np.arange(columns.start, columns.stop)]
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

        Pass a pool's `map` to run batches side by side. `cropped` slabs come in batches of their own size.
        """
        total = self._over_planes(image, network, batch, map_)
        mirrors = ((1,), (2,), (1, 2)) if self.mirrored else ()
        for axes in mirrors:
            total += np.flip(self._over_planes(np.flip(image, axes), network, batch, map_), axes)
        if (count := len(self.planes) * (1 + len(mirrors))) > 1:
            total /= count
        total[0] += 1
        return total

    def _over_planes(self, image: np.ndarray, network: Network, batch: int, map_: Map) -> np.ndarray:
        """The sum over planes, with 1 taken from the background, so that what no window covers adds nothing."""
        batch = GROUP if self.cropped else batch
        batches = [(plane, start) for plane in self.planes for start in range(0, image.shape[1 + AXIS[plane]], batch)]

        def run(job: tuple[Plane, int]) -> tuple[Window, np.ndarray]:
            plane, start = job
            window, indices = self.window(image, plane, start), range(image.shape[1 + AXIS[plane]])
            return window, network(np.stack([self.slab(image, plane, i, window) for i in indices[start:][:batch]]))

        total = np.empty(0, np.float32)
        for (plane, start), (window, output) in zip(batches, map_(run, batches), strict=True):
            if not total.size:
                total = np.zeros((output.shape[1], *image.shape[1:]), np.float32)
            covered = stacked(total, plane)[start : start + batch, :, *window]
            covered += output[:, :, : covered.shape[2], : covered.shape[3]]
            covered[:, 0] -= 1
        return total


def cut(volume: np.ndarray, plane: Plane, index: int, window: Window, context: int = 0) -> np.ndarray:
    """A `window` of slice `index` of (..., X, Y, Z), and of `context` slices on each side: (slice, ..., H, W)."""
    first, sides = index - context, [side.stop - side.start for side in window]
    inside = stacked(volume, plane)[max(first, 0) : index + context + 1, ..., *window]
    slices = np.zeros((2 * context + 1, *inside.shape[1:-2], *sides), volume.dtype)
    slices[max(-first, 0) :][: len(inside), ..., : inside.shape[-2], : inside.shape[-1]] = inside
    return slices


def stacked(volume: np.ndarray, plane: Plane) -> np.ndarray:
    """A view of (..., X, Y, Z) whose first axis runs over the slices of `plane`."""
    axes = list(range(volume.ndim))
    return volume.transpose(axes.pop(AXIS[plane] - 3), *axes)
