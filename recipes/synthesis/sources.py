"""The heads that scans are made from: SynthSeg's label maps, and MICCAI 2012's labelled T1s."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from data_prep.structures import MIDLINE, PAIRS
from fedpipeline.preprocessing.resampling import bounding_box
from fedpipeline.tasks.structures import STRUCTURE_CLASSES

VALUES = {each.name: each.value for each in STRUCTURE_CLASSES}
# A map of materials holds FreeSurfer's values inside the skull. SynthSeg's for the rest of the head are 300 lower.
OUTER_CSF, WHITE, CORTEX, LATERAL = 24, (2, 41), (3, 42), (4, 43)
VENTRICLES = (*LATERAL, 5, 44, 14, 15)
CHOROID = {136: 4, 137: 5, 163: 43, 164: 44}  # and the ventricle that each lies in
ARTERY, EYE, FLESH, EYE_MUSCLE, MUCOSA, SKIN, CORD, VEIN, BONE, MARROW = (
    202,
    206,
    207,
    208,
    209,
    211,
    212,
    214,
    215,
    216,
)
# Lesions and vessels take the value of what they lie in, and the chiasm and the optic nerve that of the cord.
SYNTHSEG_MERGED = {25: 2, 57: 41, 30: 12, 62: 51, 72: 24, 85: CORD, 230: CORD}
# Neuromorphometrics' values on the left and on the right. What it does not part is parted at the midline.
MICCAI_PAIRS = PAIRS | {
    "inferior_lateral_ventricle": ([50], [49]),
    "accumbens": ([30], [23]),
    "putamen": ([58, 64], [57, 63]),
    "cerebral_cortex": tuple([*each, more] for each, more in zip(PAIRS["cerebral_cortex"], (75, 76), strict=True)),
}
MICCAI_VERMIS = (71, 72, 73)
STEPS_PER_MM = 4  # distances are stored in bytes


@dataclass(frozen=True)
class Source:
    """A head in voxels of 1 mm, along R, A and S.

    Args:
        materials: what each voxel is made of.
        centre: that of the space inside the skull, in voxels.
        depth: the distance from that space's surface, which is positive inside.
        from_ventricle: the distance from the lateral ventricles.
        from_white: the distance from the cerebral white matter.
        tone: for a real T1, its brightness on a scale with CSF at 0, grey matter at 1 and white matter at 2.
    """

    name: str
    materials: np.ndarray
    centre: np.ndarray
    depth: np.ndarray
    from_ventricle: np.ndarray
    from_white: np.ndarray
    tone: np.ndarray | None = None


def is_any(materials: np.ndarray, values: tuple[int, ...]) -> np.ndarray:
    table = np.zeros(256, bool)
    table[list(values)] = True
    return np.asarray(table.take(materials))


def synthseg_source(path: Path) -> Source:
    """A whole head. The space inside its skull takes in the falx and the venous sinuses."""
    label = read_ras(path).astype(np.int16)
    table = np.arange(256, dtype=np.uint8)
    table[list(SYNTHSEG_MERGED)] = list(SYNTHSEG_MERGED.values())
    materials = table[np.where(label > 500, label - 300, label)]
    pieces = ndimage.label((materials > 0) & (materials < 200))[0]
    inside = pieces == 1 + np.bincount(pieces.ravel())[1:].argmax()
    materials[(pieces > 0) & ~inside] = 0
    box = bounding_box(inside, 14)
    brain, cord = (ndimage.distance_transform_edt(~each[box]) for each in (inside & (label != OUTER_CSF), label == 512))
    inside[box] &= brain <= np.clip(cord - 2, 2, 25)  # the spinal canal is no part of it
    near = ndimage.distance_transform_edt(~inside[box]) <= 5
    inside[box] = _closed(inside[box] | ((materials[box] == VEIN) & near), 4)
    materials[inside & is_any(materials, (0, FLESH, BONE, MARROW))] = OUTER_CSF
    return _measured(path.name.partition(".")[0], materials, inside)


def miccai_source(folder: Path) -> Source:
    """A real brain in a made-up rim of CSF and bone."""
    t1, materials = (np.pad(each, 12) for each in miccai_brain(folder))
    levels = [0, *_levels(t1, materials), 1e6]
    tone = np.interp(t1, levels, [-0.6, 0, 1, 2, 1e6 / (levels[3] - levels[2])]).astype(np.float32)
    tone[t1 == 0] = 0
    inside = ndimage.distance_transform_edt(~_closed(materials > 0, 8)) <= 1.5
    materials = np.where(materials > 0, materials, np.where(inside, OUTER_CSF, BONE)).astype(np.uint8)
    return _measured(folder.name, materials, inside, tone)


def miccai_brain(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """A T1 and its 32 structures. The labels have no sulcal CSF, so cortex that is nearer to CSF in tone becomes it."""
    t1, label = (read_ras(folder / f"{folder.name}_{ending}.nii.gz") for ending in ("T1w", "seg"))
    table = np.zeros(256, np.uint8)
    for name, sides in MICCAI_PAIRS.items():
        for side, values in zip(("left", "right"), sides, strict=True):
            table[values] = VALUES[f"{side}_{name}"]
    for name, values in MIDLINE.items():
        table[values] = VALUES[name]
    structures, vermis = table[label.astype(int)], np.isin(label, MICCAI_VERMIS)
    cerebellum = (VALUES["left_cerebellar_cortex"], VALUES["right_cerebellar_cortex"])
    box = bounding_box(vermis, 6)
    left, right = (ndimage.distance_transform_edt(structures[box] != value) for value in cerebellum)
    structures[box][vermis[box]] = np.where(left < right, *cerebellum)[vermis[box]]
    fluid, grey, _ = _levels(t1, structures)
    dark = is_any(structures, (*CORTEX, *cerebellum)) & (t1 < (fluid + grey) / 2)
    structures[dark | ((structures == 0) & (t1 > 0))] = OUTER_CSF
    return t1, structures * (t1 > 0)


def read_ras(path: Path) -> np.ndarray:
    return np.ascontiguousarray(nib.as_closest_canonical(nib.load(path)).get_fdata(dtype=np.float32))


def _levels(t1: np.ndarray, structures: np.ndarray) -> list[float]:
    """The brightness of pure CSF, cortex and white matter."""
    kinds = ((VENTRICLES, 20), (CORTEX, 60), (WHITE, 55))
    return [float(np.percentile(t1[is_any(structures, values) & (t1 > 0)], rank)) for values, rank in kinds]


def _closed(mask: np.ndarray, mm: float) -> np.ndarray:
    grown = ndimage.binary_fill_holes(ndimage.distance_transform_edt(~mask) <= mm)
    return np.asarray((ndimage.distance_transform_edt(grown) > mm) | mask)


def _measured(name: str, materials: np.ndarray, inside: np.ndarray, tone: np.ndarray | None = None) -> Source:
    box = bounding_box(inside, 16)

    def distance(mask: np.ndarray) -> np.ndarray:
        steps = np.full(mask.shape, 255, np.uint8)
        steps[box] = (ndimage.distance_transform_edt(~mask[box]) * STEPS_PER_MM).round().clip(0, 255)
        return steps

    depth = (distance(~inside).astype(np.int16) * inside - distance(inside)).clip(-127, 127).astype(np.int8)
    ventricles, white = is_any(materials, (*LATERAL, 136, 163)), is_any(materials, WHITE)
    centre = np.array(ndimage.center_of_mass(inside))
    return Source(name, materials, centre, depth, distance(ventricles), distance(white), tone)
