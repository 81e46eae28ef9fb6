"""Real scans, altered in ways whose effect on the volumes is known. None of this is used in training."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import nibabel as nib
import numpy as np
from scipy import ndimage


@dataclass(frozen=True)
class Scan:
    """A scan along R, A and S. `tissues` holds 1 for the ventricles, 2 for grey and 3 for white matter."""

    voxels: np.ndarray
    affine: np.ndarray
    tissues: np.ndarray | None = None
    sequence: str = "t1"

    @classmethod
    def read(cls, path: Path, sequence: str = "t1") -> Self:
        image = nib.as_closest_canonical(nib.squeeze_image(nib.load(path)))
        return cls(image.get_fdata(dtype=np.float32), image.affine, None, sequence)

    @property
    def spacing(self) -> np.ndarray:
        return np.asarray(nib.affines.voxel_sizes(self.affine))

    @property
    def voxel_ml(self) -> float:
        return float(self.spacing.prod() / 1000)

    @property
    def image(self) -> nib.Nifti1Image:
        return nib.Nifti1Image(self.voxels.astype(np.float32), self.affine)

    def having(self, voxels: np.ndarray) -> Self:
        return replace(self, voxels=voxels)

    def mm_from(self, mask: np.ndarray) -> np.ndarray:
        return np.asarray(ndimage.distance_transform_edt(~mask, self.spacing))

    def where(self, tissue: int) -> np.ndarray:
        return np.asarray(self.tissues == tissue)

    def level(self, tissue: int, percentile: float = 50) -> float:
        return float(np.percentile(self.voxels[self.where(tissue)], percentile))


def with_atrophy(scan: Scan, cortex: np.ndarray, ml: float) -> Scan:
    """The `ml` of cortex that lie furthest from the white matter become CSF. Sulci in the label do not count."""
    fluid = scan.level(1, 30)
    candidates = cortex & (scan.voxels > (fluid + scan.level(2)) / 2)
    distance = (
        ndimage.gaussian_filter(scan.mm_from(scan.where(3)), 0.5) + np.random.default_rng(0).random(cortex.shape) / 100
    )
    lost = candidates & (distance >= np.sort(distance[candidates])[-round(ml / scan.voxel_ml)])
    return scan.having(np.where(lost, fluid, scan.voxels))


def with_ventricles(scan: Scan, ml: float) -> Scan:
    """The lateral ventricles take the place of the tissue around them, until all ventricles hold `ml`."""
    assert scan.tissues is not None
    brain, ventricles = ndimage.binary_fill_holes(scan.voxels > 0), scan.tissues == 1
    lateral = ventricles & (np.arange(brain.shape[2]) > ndimage.center_of_mass(brain)[2] - 5 / scan.spacing[2])
    distance = ndimage.gaussian_filter(scan.mm_from(lateral), 0.7)
    distance[ventricles | (scan.mm_from(~brain) < 11)] = np.inf
    added = max(round(ml / scan.voxel_ml) - int(ventricles.sum()), 0)
    grown = ventricles | (distance < np.sort(distance, axis=None)[added])
    share = ndimage.gaussian_filter(grown.astype(np.float32), 0.5) if added else 0
    voxels = scan.voxels + share * (scan.level(1, 35) - scan.voxels)
    return replace(scan, voxels=voxels, tissues=np.where(grown, 1, scan.tissues))


def with_lesions(scan: Scan, mm: float) -> Scan:
    """The white matter within `mm` of the ventricles gets as dark as grey matter."""
    band = scan.where(3) & (scan.mm_from(scan.where(1)) <= mm)
    return scan.having(scan.voxels * np.where(band, scan.level(2) / scan.level(3), 1))


def turned(scan: Scan, axis: int, degrees: float) -> Scan:
    """The head, turned inside its grid about R, A or S."""
    plane = tuple({0, 1, 2} - {axis})
    return scan.having(ndimage.rotate(scan.voxels, degrees, plane, order=1))


def shaded(scan: Scan, factor: float) -> Scan:
    """A coil that makes the head `factor` times as bright at 80 mm from its centre."""
    centre = ndimage.center_of_mass(scan.voxels)
    axes = np.ogrid[tuple(map(slice, scan.voxels.shape))]
    radius = np.sqrt(sum(((each - at) * mm) ** 2 for each, at, mm in zip(axes, centre, scan.spacing, strict=True)))
    return scan.having(scan.voxels * factor ** (radius / 80).clip(max=1.25) ** 2)


def in_thick_slices(scan: Scan, count: int) -> Scan:
    """Each `count` axial slices become one."""
    kept = scan.voxels[:, :, : scan.voxels.shape[2] // count * count]
    grid = nib.affines.from_matvec(np.diag([1, 1, count]), [0, 0, (count - 1) / 2])
    return Scan(kept.reshape(*kept.shape[:2], -1, count).mean(3), scan.affine @ grid, None, scan.sequence)
