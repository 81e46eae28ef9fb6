"""The brain extractor: a small 3-D U-Net that finds the space inside the skull, trained on synthetic heads alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from monai.losses import DiceCELoss
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from fedpipeline.preprocessing.brain_extraction import VOXEL_MM, normalised
from fedpipeline.preprocessing.resampling import bounding_box, resample
from recipes.fitting import export, fitted
from recipes.synthesis.anatomy import Patient, View, patient_from, random_turn, softened
from recipes.synthesis.chance import Chance
from recipes.synthesis.contrast import Sequence as Contrast
from recipes.synthesis.contrast import painted
from recipes.synthesis.scanner import acquired, with_noisy_air
from recipes.synthesis.sources import BONE, FLESH, OUTER_CSF, Source

HEAD = (80, 96, 104)  # voxels: a head and its neck
CROP = (80, 80, 80)
FINER = 1.5  # a head is drawn on a grid that is this much finer, and then averaged
CONTRASTS: dict[Contrast, float] = {"t1": 0.36, "t1c": 0.1, "t2": 0.2, "flair": 0.22, "other": 0.12}
WIDTHS = [16, 32, 48, 64]


class Level(nn.Module):
    """A 3-D U-Net, one level at a time. It halves the grid first, which makes it quick, and has no normalisation."""

    def __init__(self, inputs: int, widths: list[int], outputs: int) -> None:
        super().__init__()
        width, *deeper = widths
        self.down = nn.Sequential(nn.Conv3d(inputs, width, 2, 2), nn.ReLU())
        self.before, self.after = (nn.Sequential(nn.Conv3d(width, width, 3, padding=1), nn.ReLU()) for _ in range(2))
        self.deeper = Level(width, deeper, width) if deeper else None
        self.up = nn.ConvTranspose3d(width, outputs, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        x = x + self.before(x)
        if self.deeper:
            x = x + self.deeper(x)
        up: Tensor = self.up(x + self.after(x))
        return up


def synthetic_head(source: Source, chance: Chance) -> np.ndarray:
    """A scan on the extractor's grid, and the share of each voxel that lies inside the skull."""
    turn = Rotation.random(rng=chance.random) if chance.of(0.06) else random_turn(chance, degrees=19)
    size = chance.between(0.66, 0.9) if chance.of(0.12) else chance.between(0.9, 1.1)  # a newborn's, or an adult's
    shift = tuple(chance.random.normal([0, 0, -30], [4, 9, 8]))
    view = View(tuple(int(FINER * n) for n in HEAD), np.full(3, VOXEL_MM / FINER), turn, size, shift)
    patient = patient_from(source, view, chance, illness=0.8)
    if chance.of(0.5):  # most of the maps are of old people; in the young, the brain fills the skull
        rim = (patient.materials == OUTER_CSF) & (patient.depth > chance.between(1, 3)) & (patient.from_white < 7)
        patient.materials[rim & (patient.field(chance, 5) > chance.between(-1.5, 0))] = 3
    sequence = chance.pick(CONTRASTS)
    image, inside = painted(patient, sequence, chance), patient.depth > 0
    if chance.of(0.3):
        image = _with_shoulders(image, chance)
    if chance.of(0.35):
        image = _with_decoy(image, patient, chance)
    if stripped := chance.of(0.12):
        inside &= (kept := patient.depth > chance.between(-3, 4))
        image *= kept
    scan = resample(acquired(image, view.spacing, chance, thick=chance.of(0.5), roughness=0.7), HEAD)
    if not stripped and sequence in ("t1", "other") and chance.of(0.22):
        tissue = (patient.materials > 0) & (patient.materials != BONE) & (image > 0.15)
        scan = with_noisy_air(scan, resample(tissue | inside, HEAD), chance)
    elif stripped or chance.of(0.3):  # some scanners blank the air
        scan *= resample(image > 0, HEAD) > 0.3
    return np.stack([scan, resample(inside, HEAD)]).astype(np.float16)


def synthetic_heads(sources: Sequence[Source], count: int) -> np.ndarray:
    """They share one array: an array for each would pin the freed memory between them, six times their own size."""
    heads = np.empty((count, 2, *HEAD), np.float16)
    for number in range(count):
        heads[number] = synthetic_head(sources[number % len(sources)], Chance(1, number))
    return heads


def _with_decoy(image: np.ndarray, patient: Patient, chance: Chance) -> np.ndarray:
    """Parts of the neck look like brain, so that the network has to go by the skull and by the shape."""
    shift = chance.random.integers([-8, -35, -65], [9, 15, -35])
    moved, is_brain = (np.roll(each, shift, (0, 1, 2)) for each in (image, patient.depth > 4))
    neck = (patient.materials == FLESH) & (patient.depth < -chance.between(4, 9))
    return np.where(neck & is_brain, moved * chance.between(0.5, 1), image)


def _with_shoulders(image: np.ndarray, chance: Chance) -> np.ndarray:
    """Copies of the neck on both sides of it."""
    low = image[:, :, : chance.random.integers(12, 36)]
    for shift in (-chance.random.integers(25, 45), chance.random.integers(25, 45)):
        low[:] = np.where(low > 0, low, np.roll(low, shift, 0))
    return image


def example(head: np.ndarray, chance: Chance) -> tuple[np.ndarray, np.ndarray]:
    """A head as one more scanner and field of view would show it."""
    image, inside = (head[:, ::-1] if chance.of(0.5) else head).astype(np.float32)
    image *= np.exp(chance.between(0, 0.2) * chance.field(HEAD, np.full(3, VOXEL_MM), 70))
    image = softened(image, chance.between(0.6, 1.15)).clip(0) if chance.of(0.3) else image
    seen = np.zeros(HEAD, bool)
    box = list(bounding_box(inside > 0.5, int(chance.random.integers(6)) if chance.of(0.15) else 40))
    if chance.of(0.35):  # a stack of axial slices, which may end inside the brain
        bottom, top = (brain := bounding_box(inside > 0.5)[2]).start, brain.stop
        short = chance.pick({3: 0.8, 16: 0.2})
        box[2] = slice(max(bottom + chance.random.integers(-6, short + 3), 0), top - chance.random.integers(-6, short))
    seen[tuple(box)] = True
    if chance.of(0.25):  # defaced
        _, front, up = np.ogrid[: HEAD[0], : HEAD[1], : HEAD[2]]
        seen &= (front - chance.between(0.3, 1.5) * (up - 50) < chance.between(62, 85)) | (softened(inside, 0.3) > 0)
    seen_image = np.zeros(HEAD, np.float32)
    seen_image[tuple(box)] = normalised((image * seen)[tuple(box)] ** np.float32(np.exp(chance.between(-0.3, 0.3))))
    starts = [chance.random.integers(size - side + 1) for size, side in zip(HEAD, CROP, strict=True)]
    starts[2] = starts[2] if chance.of(0.5) else HEAD[2] - CROP[2] - chance.random.integers(8)
    crop = tuple(slice(start, start + side) for start, side in zip(starts, CROP, strict=True))
    return (seen_image[crop] * chance.between(0.85, 1.15))[None], (inside * seen)[crop][None]


def train_extractor(heads: np.ndarray, steps: int, out: Path) -> None:
    torch.manual_seed(0)
    chance, network = Chance(0), Level(1, WIDTHS, 1)

    def batch() -> list[tuple[np.ndarray, np.ndarray]]:
        return [example(heads[int(chance.random.integers(len(heads)))], chance)]

    export(fitted(network, batch, DiceCELoss(sigmoid=True, lambda_ce=3), steps), "logits", out)
