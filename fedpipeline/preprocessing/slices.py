"""Cutting a conformed volume into the 2-D inputs of a network, and joining its outputs again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from fedpipeline.bundle_config import task_of
from fedpipeline.preprocessing.class_maps import ClassMaps, Map, Part

Plane = Literal["sagittal", "coronal", "axial"]
Network = Callable[[np.ndarray], np.ndarray]
Window = tuple[slice, slice]  # rows and columns; where they run past a slice's end, it is padded with zeros
GROUP = 4  # neighbouring slices that share a cropped window, and so make a batch
MARGIN = 2  # pixels that such a window keeps around the brain
NEGLIGIBLE = 0.005  # a class is kept only in the box where its probability is higher
AXIS: dict[Plane, int] = {"sagittal": 0, "coronal": 1, "axial": 2}


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """What a network sees of a volume.

    A slab's channels are `context` slices, the slice to label and `context` more, each with all its
    `sequences`. With `position` there follows each pixel's place in the brain: distance from the midline,
    back to front, and bottom to top. Its sides are multiples of `stride`.
    With `sided`, the network must tell left from right: it is always given the position, whose first channel then runs
    from left to right.
    With `mirrored`, predictions are averaged over the volume's four mirror images in X and Y. If it is `sided`, only
    the left-right one counts, with its classes exchanged by `mirror_channels`, and none where those are None.
    With `cropped`, a slab covers only the box around the brain in that slice, and all else is background.
    With `smoothing`, each probability gives this share to its neighbour on either side, along each axis. That evens out
    the differences between slices, which the network labels one by one.
    """

    planes: Sequence[Plane]
    context: int = 0
    position: bool = False
    sequences: Sequence[str] = ("t1",)
    stride: int = 8
    mirrored: bool = False
    cropped: bool = False
    sided: bool = False
    smoothing: float = 0.0
    mirror_channels: Sequence[int] | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From the top-level keys of a bundle's config."""
        keys = ("planes", "context", "position", "stride", "mirrored", "cropped", "sided", "smoothing")
        given = {key: config[key] for key in keys if key in config}
        return cls(sequences=list(config["channels"]), mirror_channels=task_of(config).mirror_channels, **given)

    @property
    def channel_names(self) -> list[str]:
        offsets = range(-self.context, self.context + 1)
        slices = [f"{name}, slice {offset:+}" if offset else name for offset in offsets for name in self.sequences]
        if not self.has_position:
            return slices
        return [
            *slices,
            "left to right" if self.sided else "distance from the midline",
            "back to front",
            "bottom to top",
        ]

    @property
    def has_position(self) -> bool:
        return self.position or self.sided

    @property
    def image_channels(self) -> int:
        """How many of a slab's channels hold slices. The position follows them."""
        return (2 * self.context + 1) * len(self.sequences)

    @property
    def channels(self) -> int:
        return self.image_channels + (3 if self.has_position else 0)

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
        if self.has_position:
            places = [np.arange(rows.start, rows.stop)[:, None], np.arange(columns.start, columns.stop)]
            places.insert(AXIS[plane], np.array(index))
            right, front, top = (
                (2 * place + 1) / size - 1 for place, size in zip(places, image.shape[1:], strict=True)
            )
            slab[-3], slab[-2], slab[-1] = right if self.sided else np.abs(right), front, top
        return slab

    @property
    def _mirrors(self) -> list[tuple[int, ...]]:
        """The axes that are flipped for each pass over the volume."""
        if not self.mirrored or (self.sided and not self.mirror_channels):
            return [()]
        return [(), (0,)] if self.sided else [(), (0,), (1,), (0, 1)]

    def predict(self, image: np.ndarray, network: Network, *, batch: int, map_: Map = map) -> ClassMaps:
        """Run `network` on every slab of (channel, X, Y, Z), and return its mean over the planes and mirror images.

        Pass a pool's `map` to run batches side by side. `cropped` slabs come in batches of their own size.
        """
        batch, shape = GROUP if self.cropped else batch, image.shape[1:]

        def run(job: tuple[tuple[int, ...], Plane, int]) -> list[Part | None]:
            axes, plane, start = job
            seen = np.flip(image, tuple(1 + axis for axis in axes))
            window, indices = self.window(seen, plane, start), range(shape[AXIS[plane]])[start : start + batch]
            output = network(np.stack([self.slab(seen, plane, index, window) for index in indices]))
            parts = [part and _mirrored(part, axes, shape) for part in _parts_of(output, plane, start, window, shape)]
            if self.sided and axes and self.mirror_channels:
                return [parts[channel - 1] for channel in self.mirror_channels[1:]]
            return parts

        jobs = [(a, p, start) for a in self._mirrors for p in self.planes for start in range(0, shape[AXIS[p]], batch)]
        pieces = [[part for part in parts if part] for parts in zip(*map_(run, jobs), strict=True)]
        return ClassMaps.mean_of(shape, pieces, len(self._mirrors) * len(self.planes), self.smoothing, map_)


def _parts_of(output: np.ndarray, plane: Plane, start: int, window: Window, shape: Sequence[int]) -> list[Part | None]:
    """Each class's part of the volume, from a network's `output` for a `window` of the slices from `start` on."""
    height, width = (size - side.start for size, side in zip(np.delete(shape, AXIS[plane]), window, strict=True))
    output = output[:, 1:, :height, :width]
    likely = output.max(0) > NEGLIGIBLE
    parts: list[Part | None] = [None] * len(likely)
    for index in np.flatnonzero(likely.any((1, 2))):
        rows, columns = (
            slice(ends[0], ends[-1] + 1) for ends in (np.flatnonzero(likely[index].any(a)) for a in (1, 0))
        )
        box = [
            slice(side.start + own.start, side.start + own.stop)
            for side, own in zip(window, (rows, columns), strict=True)
        ]
        box.insert(AXIS[plane], slice(start, start + len(output)))
        parts[index] = Part(tuple(box), np.moveaxis(output[:, index, rows, columns].copy(), 0, AXIS[plane]))
    return parts


def _mirrored(part: Part, axes: tuple[int, ...], shape: Sequence[int]) -> Part:
    box = list(part.box)
    for axis in axes:
        box[axis] = slice(shape[axis] - box[axis].stop, shape[axis] - box[axis].start)
    return Part(tuple(box), np.flip(part.values, axes))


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
