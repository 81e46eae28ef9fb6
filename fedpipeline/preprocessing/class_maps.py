"""Each class's probabilities, stored only where the class occurs, so that 255 small classes fit in memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fedpipeline.preprocessing.resampling import Box, reach_of, resample_box, sides, whole, within

Map = Callable[..., Iterable[Any]]
ROWS = 8  # of a mask that are decided at a time, to spare memory


class Part(NamedTuple):
    """The `values` of one class in a `box`. The class has none outside it."""

    box: Box
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class ClassMaps:
    """For each class, its part of a grid of `shape`, or None. The background has whatever they leave of 1."""

    shape: tuple[int, ...]
    parts: Sequence[Part | None]

    @classmethod
    def of_label(cls, label: np.ndarray) -> Self:
        """The maps of a label that holds output channels."""
        from scipy import ndimage  # `segment` need not wait for it

        boxes = enumerate(ndimage.find_objects(label), 1)
        return cls(label.shape, [box and Part(box, label[box] == channel) for channel, box in boxes])

    @classmethod
    def of_masks(cls, masks: Sequence[np.ndarray]) -> Self:
        """The maps of a whole volume for each class."""
        return cls(masks[0].shape, [Part(whole(mask.shape), mask) for mask in masks])

    @classmethod
    def mean_of(
        cls, shape: tuple[int, ...], pieces: Iterable[list[Part]], count: int, smoothing: float = 0, map_: Map = map
    ) -> Self:
        """For each class, the sum of its pieces divided by `count`. It empties their lists, to spare memory."""
        return cls(shape, list(map_(lambda each: _smoothed(_mean(each, count), smoothing) if each else None, pieces)))

    def dense(self, *channels: int) -> np.ndarray:
        """The whole map of a class, or the sum of several, given their output channels, which count from 1."""
        values = np.zeros(self.shape, np.float32)
        for part in filter(None, (self.parts[channel - 1] for channel in channels)):
            values[part.box] += part.values
        return values

    def at(self, voxels: np.ndarray) -> np.ndarray:
        """The probabilities (1 + class, n), the background first, at indices (3, n)."""
        sample = np.zeros((1 + len(self.parts), voxels.shape[1]), np.float32)
        for row, part in zip(sample[1:], self.parts, strict=True):
            if part:
                places = voxels - [[side.start] for side in part.box]
                inside = ((places >= 0) & (places < sides(part.box)[:, None])).all(0)
                row[inside] = part.values[tuple(places[:, inside])]
        sample[0] = 1 - sample.sum(0)
        return sample

    def most_likely(self, shape: tuple[int, ...], map_: Map = map) -> np.ndarray:
        """The output channel with the highest probability at each voxel, after resampling to `shape`."""
        reaches = [part and reach_of(part.box, self.shape, shape) for part in self.parts]
        winner = np.zeros(shape, np.uint8)

        def decide(start: int) -> None:
            won = winner[start : start + ROWS]
            best, background = np.zeros(won.shape, np.float32), np.ones(won.shape, np.float32)
            for channel, (part, reach) in enumerate(zip(self.parts, reaches, strict=True), 1):
                if not (part and reach) or reach[0].stop <= start or reach[0].start >= start + ROWS:
                    continue
                rows = slice(max(reach[0].start, start), min(reach[0].stop, start + ROWS))
                values = resample_box(part.values, part.box, self.shape, (rows, *reach[1:]), shape)
                place = (slice(rows.start - start, rows.stop - start), *reach[1:])
                # Channels come in rising order, so the maximum is a fast way to assign the new winners.
                np.maximum(won[place], (values > best[place]) * np.uint8(channel), out=won[place])
                np.maximum(best[place], values, out=best[place])
                background[place] -= values
            won *= best > background

        list(map_(decide, range(0, shape[0], ROWS)))
        return winner


def _smoothed(part: Part, share: float) -> Part:
    """Neighbours along each axis exchange this `share` of their difference, in place. The class keeps its volume."""
    for axis in range(3) if share else ():
        # A plane at a time stays in the processor's cache.
        for plane in np.moveaxis(part.values, 1, 0) if axis == 0 else part.values:
            rows = plane.T if axis == 2 else plane
            flow = rows[1:] - rows[:-1]
            flow *= share
            rows[:-1] += flow
            rows[1:] -= flow
    return part


def _mean(pieces: list[Part], count: int) -> Part:
    along_axes = zip(*(piece.box for piece in pieces), strict=True)
    box = tuple(slice(min(side.start for side in axis), max(side.stop for side in axis)) for axis in along_axes)
    total = np.zeros(sides(box), np.float32)
    while pieces:
        piece = pieces.pop()
        total[within(piece.box, box)] += piece.values
    if count > 1:
        total /= count
    return Part(box, total)
