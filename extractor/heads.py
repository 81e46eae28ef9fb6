"""Random heads around real brains, in any contrast, with the mask that a brain extractor should give."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from nibabel import Nifti1Image, affines, processing
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from fedpipeline.io.volume import read_volume
from fedpipeline.preprocessing.brain_extraction import VOXEL_MM, normalised
from fedpipeline.preprocessing.resampling import bounding_box

CANVAS = (80, 96, 104)  # voxels: a brain, with room for a neck under it
CENTRE = np.array([40, 46, 64])  # of the brain on the canvas
CROP = (80, 96, 80)
PLACES = (torch.from_numpy(np.indices(CANVAS) - CENTRE[:, None, None, None]) * VOXEL_MM).float()  # mm, RAS


@dataclass(frozen=True)
class Source:
    """On the canvas: a T1 with white matter near 1, and the signed mm from the edge of the wanted mask.

    `seen` is where the T1 is real: in the brain, or in all of a whole head's field of view.
    """

    t1: Tensor
    distance: Tensor
    seen: Tensor
    whole_head: bool


def load_source(scan: Path, mask: Path, *, whole_head: bool) -> Source:
    """A head with its brain mask, or a stripped brain with its tissue labels, which are given a rim of CSF."""
    image, label = read_volume(scan), read_volume(mask)
    middle = affines.apply_affine(label.affine, ndimage.center_of_mass(label.voxels > 0))
    grid = CANVAS, affines.from_matvec(np.eye(3) * VOXEL_MM, middle - CENTRE * VOXEL_MM)

    def on_canvas(voxels: np.ndarray) -> np.ndarray:
        smooth = ndimage.gaussian_filter(voxels.astype(np.float32), 0.3 * VOXEL_MM / image.spacing)
        return np.asarray(processing.resample_from_to(Nifti1Image(smooth, image.affine), grid, order=1).dataobj)

    brain, t1 = on_canvas(label.voxels > 0) > 0.5, on_canvas(image.voxels)
    if not whole_head:
        brain = ndimage.distance_transform_edt(ndimage.distance_transform_edt(~brain) <= 7) > 7  # closes the bays
    distance = (ndimage.distance_transform_edt(~brain) - ndimage.distance_transform_edt(brain)) * VOXEL_MM
    distance = ndimage.gaussian_filter(distance, 0.8) - (0 if whole_head else 2.5)
    seen = on_canvas(np.ones_like(image.voxels) if whole_head else image.voxels > 0)
    parts = t1 / np.percentile(t1[brain], 90) / seen.clip(0.2), distance, seen
    t1_, distance_, seen_ = (torch.from_numpy(part).float() for part in parts)
    return Source(t1_, distance_, seen_, whole_head)


class Heads:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def draw(self, source: Source) -> tuple[Tensor, Tensor]:
        """An image as the network sees it, and the share of each voxel that is brain."""
        t1_like = self.chance(0.6)
        head = self._head(source, t1_like)
        if stripped := self.chance(0.2):
            head = head * (source.distance < self.between(-3, 3))
        channels = torch.stack([head, source.distance - 50, torch.ones_like(head)])  # off the canvas, each is 0
        image, distance, inside = self._posed(channels, 0.92 if source.whole_head else 1)  # templates are large
        image = self._scanned(image, quiet=stripped and self.chance(0.7))
        brain = (0.5 - (distance + 50) / VOXEL_MM).clamp(0, 1)
        if self.chance(0.3):  # some scanners blank the air
            image = image * (inside > 0.5) * (image > self.between(0, 0.1))
        if self.chance(0.25):  # a slab, or a field of view that ends at the brain
            for cut in (slice(self.random.integers(1, 30)), slice(-self.random.integers(1, 20), None)):
                image[:, :, cut] = brain[:, :, cut] = 0
        if self.chance(0.2) and (brain > 0.5).any():  # cropped to the brain
            box, whole = bounding_box((brain > 0.5).numpy(), int(self.random.integers(5))), image
            image = torch.zeros_like(whole)
            image[box] = whole[box]
        return (torch.from_numpy(normalised(image.numpy())) * self.between(0.8, 1.25)).clamp(max=1.5), brain

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def between(self, low: float, high: float) -> float:
        return float(self.random.uniform(low, high))

    def field(self, knots: int, shape: tuple[int, ...] = CANVAS) -> Tensor:
        """Smooth noise with a spread of about a half."""
        noise = torch.from_numpy(self.random.standard_normal((1, 1, knots, knots, knots), np.float32))
        return F.interpolate(noise, shape, mode="trilinear")[0, 0]

    def _head(self, source: Source, t1_like: bool) -> Tensor:
        t1 = source.t1
        if t1_like:
            brain = (t1 + 1e-4) ** float(np.exp(self.between(-0.5, 1)))
            fluid = self.between(0.03, 0.35)
        else:
            fluid, grey, white = (self.between(*each) for each in ((0.05, 1.6), (0.4, 1), (0.4, 1)))
            curve = np.interp(np.arange(64) / 40, [0, 0.25, 0.65, 1, 1.6], [fluid, fluid, grey, white, white])
            brain = torch.from_numpy(curve).float()[(t1 * 40).long().clamp(0, 63)]
        if t1_like and self.chance(0.4):  # the wide, dark sulci of atrophy
            brain = brain * torch.sigmoid((t1 - self.between(0.35, 0.6)) * 12).clamp(min=0.25)
        if self.chance(0.4):  # a lesion, or large ventricles
            lesion = (self.field(7) > self.between(0.6, 1.2)) & (source.distance < -4)
            brain = torch.where(lesion, self.between(0.05, 0.6 if t1_like else 2), brain)
        around = self._around(source.distance, fluid, t1_like)
        if not source.whole_head:
            return torch.lerp(around, brain, source.seen)
        # The templates are averages of many heads, and lack one head's detail.
        detail = torch.exp(self.between(0.1, 0.6) * self.field(40) + 0.3 * self.field(12))
        outside = (t1 + 1e-4) ** self.between(0.8, 2) * self.between(0.5 if t1_like else 0.05, 1.4)
        real = torch.where(source.distance < 0, brain * detail**0.4, outside * detail)
        return torch.lerp(around, real, source.seen)

    def _around(self, distance: Tensor, fluid: float, t1_like: bool) -> Tensor:
        """CSF, skull and scalp in layers, and under them a face and a neck of random tissues."""
        x, y, z = PLACES
        wobble, patches, fine = self.field(8), self.field(int(self.random.integers(10, 22))), self.field(36)
        muscle, fat = self.between(0.2, 0.8), self.between(0.5, 1.8)
        levels = torch.tensor([0.03, muscle * 0.6, muscle, muscle, muscle * 1.2, fat])
        tissue = levels[((patches + 0.6 * fine) * 2.6 + self.between(2.4, 3.6)).long().clamp(0, 5)]
        skull = self.between(2.5, 9) * (1 + 0.6 * wobble) * (1 - 0.5 * (z < -20))
        scalp = skull + self.between(3, 10) * (1 + 0.5 * self.field(6))
        neck = (x / self.between(50, 75)) ** 2 + ((y + 15) / self.between(50, 75)) ** 2 + 0.3 * wobble < 1
        face = (x / self.between(50, 75)) ** 2 + ((y - 40) / 55) ** 2 + ((z + 70) / 75) ** 2 + 0.4 * wobble < 1
        face &= (y < self.between(40, 160)) | (z > -20)  # defaced
        head = torch.where((neck & (z < -25)) | face, tissue, 0)
        skin = torch.where(distance - skull > self.between(0, 6) * (1 + wobble), fat, muscle) * (1 + 0.3 * fine)
        head = torch.where((distance < scalp) & (z > -35 + 25 * wobble), skin, head)
        marrow = (distance - skull / 2).abs() < skull / 4
        bone = self.between(0.02, 0.15) + marrow * (self.between(-0.3, 0.9) + 0.5 * patches).clamp(min=0)
        head = torch.where(distance < skull, bone, head)
        eye = torch.sqrt((x.abs() - 32) ** 2 + (y - self.between(60, 75)) ** 2 + (z + self.between(25, 40)) ** 2)
        head = torch.where((eye < 20) & (distance > 2), torch.where(eye < 12, fluid, fat), head)
        canal = torch.sqrt(x**2 + (y + self.between(12, 25) - self.between(0, 0.3) * (z + 70)) ** 2)
        head = torch.where((canal < 11) & (z < -55), torch.where(canal < 6, 0.8, fluid), head)
        if not t1_like:
            head = head * self.between(0.02, 1) ** 1.5
            if self.chance(0.2):  # a computed map is wild wherever there was no signal
                head = head + self.between(0.3, 1.5) * self.field(80).abs()
        sinuses = (fine + patches > self.between(0.3, 1.5)) & (distance > -2)
        return torch.where(distance < 0, torch.where(sinuses, self.between(0.2, 0.9), fluid), head)

    def _posed(self, channels: Tensor, scale: float) -> Tensor:
        """Turn, scale, mirror and bend the canvas, and crop it."""
        turn = Rotation.from_euler("xyz", self.random.normal(0, [14, 6, 6]), degrees=True).as_matrix()
        size = self.between(0.68, 0.9) if self.chance(0.2) else self.between(0.88, 1.15)
        sizes = scale * size * self.random.uniform(0.93, 1.07, 3) * [self.random.choice([-1, 1]), 1, 1]
        centre = CENTRE + self.random.normal([0, 0, -6], [3, 3, 6])
        knots = np.stack(np.meshgrid(*(np.linspace(-n / 2, n / 2, 6) for n in CROP), indexing="ij"), -1)
        places = (knots / sizes) @ turn + centre + self.random.normal(0, 1.2, knots.shape)
        coarse = torch.from_numpy(2 * places / CANVAS - 1).float().flip(-1).movedim(-1, 0)[None]
        grid = F.interpolate(coarse, CROP, mode="trilinear", align_corners=True).movedim(1, -1)
        return F.grid_sample(channels[None], grid, align_corners=False)[0]

    def _scanned(self, image: Tensor, *, quiet: bool) -> Tensor:
        image = image * torch.exp(self.between(0, 0.6) * self.field(4, CROP))
        if self.chance(0.3):  # thick slices
            thinned = list(CROP)
            thinned[self.random.integers(3)] //= 2
            image = F.interpolate(F.interpolate(image[None, None], thinned, mode="area"), CROP, mode="trilinear")[0, 0]
        noise = torch.from_numpy(self.random.standard_normal(CROP, np.float32)) * self.between(0, 0.25) ** 2
        return image if quiet else (image + noise).abs() + self.between(0, 0.3) ** 2
