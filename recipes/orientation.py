"""The network that tells a brain's front and top, trained on the sites' scans in all 48 axis orders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedpipeline.io.volume import read_volume
from fedpipeline.preprocessing.orientation import DIRECTIONS, SIDE, coarse_brain
from fedpipeline.preprocessing.resampling import bounding_box, resample, sides
from fedpipeline.preprocessing.shading import levelled
from recipes.fitting import export, fitted
from recipes.synthesis.chance import Chance

VOXEL_MM = 4  # of the copies that examples are cut from
BATCH = 16


def small_copy(path: Path) -> np.ndarray:
    scan = read_volume(path)
    small = resample(scan.voxels, tuple(np.round(scan.spacing / VOXEL_MM * scan.voxels.shape).astype(int)))
    return levelled(small, resample(scan.voxels > 0, small.shape) > 0.5, 0, np.full(3, VOXEL_MM))


def example(brain: np.ndarray, chance: Chance) -> tuple[np.ndarray, np.ndarray]:
    """A brain that may be cut off, in a random axis order, and the directions of its front and its top."""
    brain = brain ** np.float32(np.exp(chance.between(-0.7, 0.7)))
    brain *= np.exp(chance.between(0, 0.15) * chance.field(brain.shape, np.full(3, VOXEL_MM), 40))
    for _ in range(chance.pick({0: 0.55, 1: 0.35, 2: 0.1})):
        along, depth = np.moveaxis(brain, chance.pick({0: 0.2, 1: 0.2, 2: 0.6}), 0), chance.random.integers(1, 14)
        (along if chance.of(0.5) else along[::-1])[:depth] = 0
    order, flipped = chance.random.permutation(3), chance.random.random(3) < 0.5
    turned = np.flip(brain, tuple(np.flatnonzero(flipped).tolist())).transpose(order)
    box = bounding_box(turned > 0)
    directions = [order.tolist().index(axis) + 3 * flipped[axis] for axis in (1, 2)]
    extent = sides(box) * VOXEL_MM * chance.between(0.88, 1.1) * chance.random.uniform(0.94, 1.06, 3)
    return coarse_brain(turned[box], extent)[None], np.array(directions)


def train_orientation(scans: Sequence[Path], steps: int, out: Path) -> None:
    torch.manual_seed(0)
    chance, brains = Chance(3), [small_copy(path) for path in scans]
    layers = [part for pair in ((1, 16), (16, 32), (32, 48)) for part in (nn.Conv3d(*pair, 3, 2, 1), nn.ReLU())]
    network = nn.Sequential(*layers, nn.Conv3d(48, 48, SIDE // 8), nn.ReLU(), nn.Conv3d(48, 2 * len(DIRECTIONS), 1))

    def batch() -> list[tuple[np.ndarray, np.ndarray]]:
        return [example(brains[index], chance) for index in chance.random.integers(len(brains), size=BATCH)]

    def loss(logits: Tensor, directions: Tensor) -> Tensor:
        return F.cross_entropy(logits.reshape(-1, len(DIRECTIONS)), directions.flatten().long(), label_smoothing=0.02)

    export(fitted(network, batch, loss, steps), "logits", out)
