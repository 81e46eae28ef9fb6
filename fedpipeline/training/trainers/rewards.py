"""ThreshNet's environment. Two cumulative histograms per slice and class give the Dice of any two levels."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Transform
from torch import Tensor

from fedpipeline.datasets.subjects import Subject
from fedpipeline.networks import ThreshNet
from fedpipeline.preprocessing.slices import Plane, stacked

STEEPNESS = 5.0  # the paper gives no k; this is SeedNet's
SUCCESS = 0.7


def reward(dice: Tensor) -> Tensor:
    """Equations 3 and 4."""
    return torch.expm1(STEEPNESS * dice) / math.expm1(STEEPNESS) - (dice <= SUCCESS).float()


def tally(threshnet: ThreshNet, scaled: Tensor, label: Tensor, *, dilation: int = 0) -> Tensor:
    """Count one slice's pixels under each level: (class, 2, level + 1), those of the class, then all."""
    truth = label == torch.arange(1, threshnet.classes + 1)[:, None, None]
    if dilation:
        truth = F.max_pool2d(truth.float(), 2 * dilation + 1, 1, dilation) > 0
    bins = (threshnet.level_of(scaled).long() + 1).numpy()
    everything = np.bincount(bins.ravel(), minlength=threshnet.levels + 1)
    counts = [(np.bincount(bins[inside], minlength=threshnet.levels + 1), everything) for inside in truth.numpy()]
    return torch.from_numpy(np.cumsum(counts, axis=2, dtype=np.float32))


def slice_tallies(threshnet: ThreshNet, subject: Subject, plane: Plane) -> tuple[Tensor, Tensor]:
    """A subject's slices (N, 1, H, W) as ThreshNet scales them, and the tally of each."""
    slices, labels = (torch.from_numpy(stacked(v, plane).copy()) for v in (subject.image[0], subject.label))
    scaled = slices[:, None] / threshnet.observe(slices[:, None])[1]
    return scaled, torch.stack([tally(threshnet, s[0], label) for s, label in zip(scaled, labels, strict=True)])


def overlap_and_sizes(tallies: Tensor, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Dice's numerator and denominator, for tallies (N, class, 2, level + 1) and levels (N, class, any)."""
    hits, pixels = (
        (counts.gather(2, upper + 1) - counts.gather(2, lower)).clamp(min=0) for counts in tallies.unbind(2)
    )
    return 2 * hits, pixels + tallies[:, :, 0, -1:]


def dice_between(tallies: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The Dice of the masks from `lower` to `upper`. Leaving out a class that is absent scores 1."""
    overlap, sizes = overlap_and_sizes(tallies, lower, upper)
    return torch.where(sizes > 0, overlap / sizes, 1.0)


def best_actions(tallies: Tensor) -> Tensor:
    """The levels (slice, class, 2) that give each class the highest Dice over all slices together."""
    levels = torch.arange(tallies.shape[3] - 1)
    pairs = torch.cartesian_prod(levels, levels)
    lower, upper = (side.expand(*tallies.shape[:2], -1) for side in pairs.T)
    overlap, sizes = overlap_and_sizes(tallies, lower, upper)
    dice = torch.zeros(1, tallies.shape[1], 1)
    while True:  # Dinkelbach's method for the largest ratio of two sums
        best = (overlap - dice * sizes).argmax(2, keepdim=True)
        reached = overlap.gather(2, best).sum(0, keepdim=True) / sizes.gather(2, best).sum(0, keepdim=True).clamp(min=1)
        if (reached <= dice).all():
            return pairs[best[:, :, 0]]
        dice = torch.maximum(dice, reached)


class Episoded(Transform):
    """Reduce a slice to what an episode needs: the agent's `view` and the `tallies` that reward it."""

    def __init__(self, threshnet: ThreshNet, *, dilation: int) -> None:
        self.threshnet, self.dilation = threshnet, dilation

    def __call__(self, data: dict[str, Any]) -> dict[str, Tensor]:
        image, label = torch.from_numpy(data["image"]), torch.from_numpy(data["label"].copy())
        view, maximum = self.threshnet.observe(image[None])
        tallies = tally(self.threshnet, (image / maximum)[0, 0], label, dilation=self.dilation)
        # A threshold cannot learn a class that is not drawn by itself. No pixels at all in a tally say so.
        groups = data["groups"]
        tallies[(groups[1:] == 0) | (np.bincount(groups)[groups[1:]] > 1)] = 0
        return {"view": view[0], "tallies": tallies}
