"""Whether a label lies where its scan's edges are, or is flipped, shifted or random.

A label is compared with moved copies of itself on the same scan, so no contrast or quality of scan is presumed. Only a
sample of its boundary is looked at.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from fedpipeline.preprocessing.conform import Geometry
from fedpipeline.preprocessing.resampling import bounding_box, sides

SAMPLE = 2000  # voxels, or faces between voxels along each axis
ROUGH_SAMPLE, NEARLY = 500, 0.95  # faces in all; and the share of a label's edges that a copy needs on those
SHIFTS_MM, DIAGONAL_SHIFTS_MM, LEAST_SHIFT_MM = (2, 3, 4, 5, 7), (2, 3), 1.9
DIRECTIONS = np.array(list(product((-1, 0, 1), repeat=3)))
FLIPS = {(0,): "from left to right", (1,): "from front to back", (2,): "upside down", (0, 1): "in both axial axes"}
AXES = (("left", "right"), ("back", "front"), ("bottom", "top"))

# A smaller boundary can fit somewhere else by chance. Even contrast proves more than strong edges do, so it needs less.
FEWEST_FACES, FEWEST_FACES_FOR_EDGES = 200, 1000
# A moved copy must beat the label by these factors. On public manual labels, the gain in edges reaches 1.2.
CONTRAST_GAIN, EDGE_GAIN = 1.25, 1.5
OVER_SLIGHT_SHIFTS = 1.1  # and by this one, any copy that is shifted by less than `LEAST_SHIFT_MM`
# Of a moved copy. Any shape can be laid with one side along an edge of the anatomy, so a structure needs more.
LEAST_EVENNESS_OF_LESION, LEAST_EVENNESS_OF_STRUCTURE = 0.3, 0.5
# Of the boundaries between tissues. Another person's label reaches 0.07, and an honest one on a poor scan 0.11.
NO_EVENNESS, CHANCE_EVENNESS = 0.005, 0.08
OVER_BEST_SHIFT, OVER_MEDIAN_SHIFT = 1.15, 1.8  # an honest label's contrast, as a multiple of its shifted copies'
FEWEST_VOXELS = 1000  # in which noise can be told from a speckled lesion
TINY = 1e-6


class Move(NamedTuple):
    """Takes a voxel's index to `signs` × index + `offsets`. `fault` is what is wrong with a label that it improves."""

    signs: tuple[int, ...] = (1, 1, 1)
    offsets: tuple[int, ...] = (0, 0, 0)
    fault: str = ""

    def values(self, image: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """What each channel of an image holds where these indices (3, n) are moved to."""
        moved = indices * np.array(self.signs)[:, None] + np.array(self.offsets)[:, None]
        return np.asarray(image.reshape(len(image), -1)[:, np.ravel_multi_index(moved, image.shape[1:], "clip")])


class Fit(NamedTuple):
    """How a label fits each channel of a scan.

    Args:
        contrast: the step in intensity that the boundary between two classes has on average, as a root mean square.
        evenness: the share, from 0 to 1, of all squared steps across the boundaries that those averages explain.
        edges: the mean step, of either sign. It suits a structure that has both darker and brighter neighbours.
        spread: the standard deviation of the intensities within each class.
    """

    contrast: np.ndarray
    evenness: np.ndarray
    edges: np.ndarray
    spread: np.ndarray


@dataclass(frozen=True)
class Sample:
    """Indices (3, n) of the voxels on the `lower` and the `higher` class's side of a boundary, and `inside` a label.

    `boundaries` numbers the pair of classes that meet at each face, and `classes` that of each voxel inside.
    """

    lower: np.ndarray
    higher: np.ndarray
    boundaries: np.ndarray
    inside: np.ndarray
    classes: np.ndarray

    @classmethod
    def of(cls, label: np.ndarray, *, with_outline: bool = True) -> Sample:
        """Without the outline, only boundaries between two classes count."""
        stride = _stride(label)
        befores, afters = [], []
        for axis, step in enumerate(np.eye(3, dtype=int)):
            strides = np.where(step, 1, stride)
            before, after = _neighbours(label[:: strides[0], :: strides[1], :: strides[2]], axis)
            faces = before != after
            faces = faces if with_outline else faces & (before > 0) & (after > 0)
            befores.append(_some_of(faces) * strides[:, None])
            afters.append(befores[-1] + step[:, None])
        before, after = np.hstack(befores), np.hstack(afters)
        inside = _some_of(label[::stride, ::stride, ::stride] > 0) * stride
        values = np.array([label[tuple(before)], label[tuple(after)]], int)
        rising = values[0] < values[1]
        boundaries = np.unique(values.min(0) * 256 + values.max(0), return_inverse=True)[1]
        classes = np.unique(label[tuple(inside)], return_inverse=True)[1]
        return cls(np.where(rising, before, after), np.where(rising, after, before), boundaries, inside, classes)

    def rough_edges(self, image: np.ndarray, move: Move) -> np.ndarray:
        """A quick estimate of the `edges` of `fit`."""
        step = len(self.boundaries) // ROUGH_SAMPLE or 1
        lower, higher = (move.values(image, each[:, ::step]) for each in (self.lower, self.higher))
        return np.asarray(np.abs(higher - lower).mean(1))

    def fit(self, image: np.ndarray, move: Move) -> Fit:
        """How the label would fit an image (channel, X, Y, Z) after this move."""
        lower, higher, inside = (move.values(image, each) for each in (self.lower, self.higher, self.inside))
        faces, voxels, measures = np.bincount(self.boundaries), np.bincount(self.classes), []
        for steps, values in zip((higher - lower).astype(float), inside, strict=True):
            sums, squares = np.bincount(self.boundaries, steps), np.bincount(self.boundaries, steps**2)
            # Leaving out each step's product with itself keeps noise from counting as contrast.
            explained = max(np.sum((sums**2 - squares) / faces), 0)
            spread = np.std(values - (np.bincount(self.classes, values) / voxels)[self.classes])
            contrast, evenness = np.sqrt(explained / len(steps)), explained / (squares.sum() or 1)
            measures.append((contrast, evenness, np.abs(steps).mean(), spread))
        return Fit(*np.transpose(measures))


def is_noise(label: np.ndarray) -> bool:
    """Whether neighbouring voxels agree no better than they would by chance, along any axis."""
    stride = _stride(label)
    voxels = _some_of(label[:-1:stride, :-1:stride, :-1:stride] > 0) * stride
    if voxels.shape[1] < FEWEST_VOXELS:
        return False
    own, shares = label[tuple(voxels)], []
    others = np.array([label[tuple(voxels + step[:, None])] for step in np.eye(3, dtype=int)])
    for other in others:
        both = other > 0
        chance = 1 - np.sum((np.bincount(own[both]) / max(both.sum(), 1)) ** 2)
        shares.append(np.mean(own[both] != other[both]) / chance if chance > 0.1 else 0)
    is_shuffled, is_scattered = min(shares) > 0.8, np.mean(others > 0, axis=1).max() < 0.3
    return bool(is_shuffled or is_scattered)


def displacement(image: np.ndarray, label: np.ndarray, geometry: Geometry, *, anatomical: bool) -> str | None:
    """How a conformed label is flipped or shifted, if a moved copy fits the image clearly better.

    An `anatomical` label has no lesion, which may be mottled and fade into its surroundings.
    """
    sample = Sample.of(label)
    if len(sample.boundaries) < FEWEST_FACES:
        return None
    spacing = geometry.conformed_spacing
    slight = [Move(offsets=tuple(each)) for each in DIRECTIONS if np.linalg.norm(each * spacing) < LEAST_SHIFT_MM]
    # A copy can fit better only where the edges are stronger, and for most honest labels there is no such place.
    least = NEARLY * sample.rough_edges(image, Move())
    moves = [
        each for each in (*_shifts(spacing), *_flips(label, geometry)) if any(sample.rough_edges(image, each) > least)
    ]
    if not moves:
        return None
    own, moves = sample.fit(image, Move()), [*slight, *moves]
    moved = Fit(*np.transpose([sample.fit(image, move) for move in moves], (1, 0, 2)))  # each (move, channel)

    def fault_by(gains: np.ndarray, least: float) -> str | None:
        # A round label that is only slightly off gains as much from a flip as from the slight shift.
        is_clear = gains.max() > max(least, OVER_SLIGHT_SHIFTS * gains[: len(slight)].max())
        return moves[gains.argmax()].fault if is_clear else None

    sharper, purer = moved.edges / np.maximum(own.edges, TINY), own.spread / np.maximum(moved.spread, TINY)
    # A label that fits one sequence is sound, even if another sequence lies slightly off.
    least_evenness = LEAST_EVENNESS_OF_STRUCTURE if anatomical else LEAST_EVENNESS_OF_LESION
    is_even = moved.evenness > max(least_evenness, CONTRAST_GAIN * own.evenness.max())
    # A caudate nucleus has more even edges if it is moved onto the wall of its ventricle, but then holds two tissues.
    is_plausible = is_even & ((sharper > CONTRAST_GAIN) & (purer > 1) if anatomical else sharper > 1)
    if fault := fault_by(np.max(moved.contrast / np.maximum(own.contrast, TINY) * is_plausible, axis=1), CONTRAST_GAIN):
        return fault
    if not anatomical or len(sample.boundaries) < FEWEST_FACES_FOR_EDGES:
        return None
    return fault_by(np.min(sharper * purer * (np.minimum(sharper, purer) > 1.05), axis=1), EDGE_GAIN)


def follows_no_edges(image: np.ndarray, label: np.ndarray, geometry: Geometry) -> bool:
    """Whether the boundaries between a whole brain's classes fit the image no better in place than shifted."""
    sample = Sample.of(label, with_outline=False)
    if len(sample.boundaries) < FEWEST_FACES_FOR_EDGES:
        return False
    own = sample.fit(image, Move())
    if not NO_EVENNESS < own.evenness.max() < CHANCE_EVENNESS:
        return bool(own.evenness.max() <= NO_EVENNESS)
    # On a poor scan an honest label fits little better than another person's, but it fits clearly best where it is.
    shifted = [sample.fit(image, move).contrast for move in _shifts(geometry.conformed_spacing)]
    limit = np.minimum(OVER_BEST_SHIFT * np.max(shifted, axis=0), OVER_MEDIAN_SHIFT * np.median(shifted, axis=0))
    return bool((own.contrast < limit).all())


def _shifts(spacing: np.ndarray) -> Iterator[Move]:
    lengths = {True: SHIFTS_MM, False: DIAGONAL_SHIFTS_MM}
    steps = [(mm * each / spacing).round() for each in DIRECTIONS for mm in lengths[np.count_nonzero(each) == 1]]
    for offsets in np.unique(steps, axis=0).astype(int):
        if (mm := np.linalg.norm(offsets * spacing)) >= LEAST_SHIFT_MM:
            towards = " and ".join(ends[int(n < 0)] for ends, n in zip(AXES, offsets, strict=True) if n)
            yield Move(offsets=tuple(offsets), fault=f"shifted by about {mm:.0f} mm to the {towards}")


def _flips(label: np.ndarray, geometry: Geometry) -> Iterator[Move]:
    """Mirror images about the middle of the label, of the brain, and of the scan's whole grid."""
    shape, starts = np.array(label.shape), np.array([side.start for side in geometry.box])
    of_label = [side.start + side.stop - 1 for side in bounding_box(label > 0, 0)]
    of_grid = np.round((geometry.ras_shape - 2 * starts) * shape / sides(geometry.box)).astype(int) - 1
    for (axes, how), sums in product(FLIPS.items(), (of_label, shape - 1, of_grid)):
        flipped = np.isin(range(3), axes)
        yield Move(tuple(np.where(flipped, -1, 1)), tuple(np.where(flipped, sums, 0)), f"flipped {how}")


def _neighbours(label: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Views of each voxel, and of the next along an axis."""
    leading = (slice(None),) * axis
    return label[(*leading, slice(-1))], label[(*leading, slice(1, None))]


def _stride(label: np.ndarray) -> int:
    """A whole brain gives a full sample from every third voxel along each axis."""
    return 3 if np.count_nonzero(label[::3, ::3, ::3]) > 5 * SAMPLE else 1


def _some_of(mask: np.ndarray) -> np.ndarray:
    """Indices (3, n) of at most `SAMPLE` of a mask's voxels, the same every time."""
    flat = np.flatnonzero(mask)
    if len(flat) > SAMPLE:
        flat = flat[np.sort(np.random.default_rng(0).integers(len(flat), size=SAMPLE))]
    return np.array(np.unravel_index(flat, mask.shape))
