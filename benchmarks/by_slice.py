"""The tissue paper's protocol: a fifth of each brain's slices is held out, and scores are means over slices."""

import zlib
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from nibabel.orientations import apply_orientation
from torch import nn

from fedpipeline.datasets.subjects import Subject
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import restore
from fedpipeline.preprocessing.slices import AXIS, Plane, Slicing, stacked
from fedpipeline.reporting.metrics import mean_scores, overlap_scores
from fedpipeline.training import PlaneInferer, RandSliced

TEST_SHARE = 0.2
Pair = tuple[np.ndarray, np.ndarray]  # a slice's predicted and true white matter


@cache
def held_out(subject: Subject, plane: Plane, seed: int) -> np.ndarray:
    """Whether each conformed slice is a test slice."""
    random = np.random.default_rng([seed, AXIS[plane], zlib.crc32(subject.label.tobytes())])
    return random.permutation(count := subject.shape[AXIS[plane]]) < round(TEST_SHARE * count)


class TrainingSlices(RandSliced):
    """Never draws a test slice of the split with this seed."""

    def __init__(self, *, split: int, **options: Any) -> None:
        super().__init__(**options)
        self.split = split

    def draw(self, subject: Subject, plane: Plane) -> tuple[int, list[int] | None]:
        while held_out(subject, plane, self.split)[(drawn := super().draw(subject, plane))[0]]:
            pass
        return drawn


def scored_slices(network: nn.Module, slicing: Slicing, subject: Subject, split: int | None) -> list[Pair]:
    """The test slices of a split, or all for None, on the scan's own grid. Planes are predicted apart, not fused."""
    geometry, white = subject.geometry, subject.files.task.classes.index("wm") + 1
    pairs: list[Pair] = []
    for plane in slicing.planes:
        [probabilities] = PlaneInferer(replace(slicing, planes=[plane]))(torch.from_numpy(subject.image)[None], network)
        masks = restore(probabilities, geometry) == white, subject.truth == white
        predicted, true = (stacked(apply_orientation(mask, geometry.orientation), plane) for mask in masks)
        chosen: Any = slice(None)
        if split is not None:
            marked = np.zeros(subject.shape, np.float32)
            stacked(marked, plane)[held_out(subject, plane, split)] = 1
            restored = apply_orientation(restore(ClassMaps.of_masks([marked]), geometry), geometry.orientation)
            chosen = stacked(restored, plane).any((1, 2))
        pairs += zip(predicted[chosen], true[chosen], strict=True)
    return pairs


def slice_scores(pairs: list[Pair]) -> dict[str, float]:
    """Means over the slices that hold white matter, and `voxel_dice` over the voxels of all slices."""
    everything = (np.concatenate([mask.ravel() for mask in masks]) for masks in zip(*pairs, strict=True))
    means = mean_scores([overlap_scores(predicted, true) for predicted, true in pairs if true.any()])
    return means | {"voxel_dice": overlap_scores(*everything)["dice"]}
