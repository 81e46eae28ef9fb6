"""The sites that the shipped model is trained on: each has some of the sources, and scans synthesised from them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import yaml

from fedpipeline.datasets.cohort import SIMULATED_MARK
from fedpipeline.preprocessing.resampling import bounding_box, resample
from fedpipeline.tasks import SHIPPED_TASK
from recipes.synthesis.anatomy import Patient, View, patient_from, random_turn, softened
from recipes.synthesis.chance import Chance
from recipes.synthesis.contrast import Sequence as Contrast
from recipes.synthesis.contrast import painted
from recipes.synthesis.scanner import acquired, with_partial_volume
from recipes.synthesis.sources import CHOROID, OUTER_CSF, VALUES, VENTRICLES, Source, is_any, miccai_brain

SITES = ("east", "west")
FIELD_MM = np.array([172, 208, 184])
ENDINGS: dict[Contrast, str] = {"t1": "T1w", "t1c": "T1c", "t2": "T2w", "flair": "FLAIR"}
COUNTED_AS_FLUID_MM = 1.5  # outside the skull's inner surface: the extractor, and not the model, finds that surface


@dataclass(frozen=True)
class Mix:
    """How many scans of each kind a source gives. A "mild" one is a good T1 of a fairly healthy person.

    Each real scan is also there as it is, in `copies` that have it drawn more often.
    """

    of_real_brain: Mapping[str, int]
    of_label_map: Mapping[str, int]
    copies: int


def synthetic_scan(source: Source, kind: str, chance: Chance) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A stripped scan, its 32 structures, and their voxel size."""
    mild = kind == "mild"
    spacing = chance.random.uniform(0.9, 1.12, 3) if chance.of(0.5) else np.ones(3)
    spacing[1] = chance.between(1.2, 1.6) if chance.of(0.15) else spacing[1]  # coronal slices this thick are kept
    turn = random_turn(chance, degrees=5 if mild else 15)
    view = View(tuple((FIELD_MM / spacing).astype(int).tolist()), spacing, turn, chance.between(0.93, 1.06))
    patient = patient_from(source, view, chance, illness=0.45 if mild else 1)
    image = painted(patient, _sequence(kind), chance, usual=mild)
    if not mild:  # a real brain has most of its partial volume already
        image = with_partial_volume(image, _sequence(kind), chance, drawn=source.tone is None)
    thick = not mild and chance.of(0.45 if kind == "t1" else 0.7)
    scan = acquired(image, spacing, chance, thick=thick, roughness=0.4 if mild else 1)
    kept = resample(_strip(patient, chance), scan.shape) > 0.5
    label = _structures(patient) * (resample(kept, view.shape) > 0.25)
    if kind != "t2" and chance.of(0.06):  # some strips and scanners set what is dark to 0
        kept &= scan > chance.between(0.05, 0.25) * resample(softened(scan[::4, ::4, ::4], 0.34), scan.shape)
    scan = resample(scan * kept, view.shape)
    label *= (scan > 0) | is_any(label, VENTRICLES)
    box = bounding_box(scan > 0, 3)
    return scan[box], label[box], spacing


def _sequence(kind: str) -> Contrast:
    return next((each for each in ENDINGS if each == kind), "t1")


def _strip(patient: Patient, chance: Chance) -> np.ndarray:
    """What some tool leaves of the head: the space inside the skull, or the brain alone, give or take."""
    wobble = patient.field(chance, 25)
    if chance.of(0.6 if patient.tone is None else 0.4):
        kept = patient.depth > chance.between(-2, 1.5) + chance.between(0.3, 1.3) * wobble
        leaks = (patient.field(chance, 30) > 1.8) & (patient.depth > -chance.between(0, 12))
        kept = kept | leaks if patient.tone is None and chance.of(0.3) else kept
    else:
        tissue = (patient.materials > 0) & (patient.materials < 200) & (patient.materials != OUTER_CSF)
        coarse = tuple(size // 3 for size in tissue.shape)
        near = resample(softened(resample(tissue, coarse), 0.5), tissue.shape) + 0.05 * wobble
        kept = ((near > chance.between(0.15, 0.5)) & (patient.depth > -3)) | (patient.depth > chance.between(10, 20))
        kept = kept | tissue if chance.of(0.75) else kept
    if chance.of(0.15):  # the slices end inside the brain
        heights = bounding_box(kept)[2]
        kept[:, :, : heights.start + chance.random.integers(30)] = False
        kept[:, :, heights.stop - chance.random.integers(10) :] = False
    return np.asarray(kept)


def _structures(patient: Patient) -> np.ndarray:
    table = np.zeros(256, np.uint8)
    table[list(VALUES.values())], table[list(CHOROID)] = list(VALUES.values()), list(CHOROID.values())
    label = table.take(patient.materials)
    label[label == OUTER_CSF] = 0
    label[(label == 0) & (patient.depth > -COUNTED_AS_FLUID_MM)] = OUTER_CSF
    return np.asarray(label)


def write_subject(folder: Path, name: str, kind: str, scan: np.ndarray, label: np.ndarray, spacing: np.ndarray) -> None:
    """The label comes last, so that a subject that has one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    affine = np.diag([*spacing, 1])
    voxels = np.ceil(scan * (30_000 / scan.max())).astype(np.int16)
    nib.Nifti1Image(voxels, affine).to_filename(folder / f"{name}_{ENDINGS[_sequence(kind)]}.nii")
    nib.Nifti1Image(label.astype(np.uint8), affine).to_filename(folder / f"{name}_seg.nii")


def write_synthetic(source: Source, number: int, mix: Mix, out: Path, share: float = 1.0) -> None:
    """A `share` of the scans of the source with this number, at its site."""
    kinds = list(Counter(mix.of_label_map if source.tone is None else mix.of_real_brain).elements())
    for index, kind in enumerate(kinds[: math.ceil(share * len(kinds))]):
        scan = synthetic_scan(source, kind, Chance(2, number, index))
        write_subject(site_of(number, out), f"{source.name}-{index:02}", kind, *scan)


def write_real(folder: Path, number: int, mix: Mix, out: Path) -> None:
    """One of MICCAI's scans as it is, at its site."""
    brain = miccai_brain(folder)
    for copy in range(mix.copies):
        write_subject(site_of(number, out), f"{folder.name}-real{copy}", "t1", *brain, np.ones(3))


def site_of(number: int, out: Path) -> Path:
    return out / SITES[number % len(SITES)]


def scans_in(sites: Path) -> list[Path]:
    return sorted(path for path in sites.glob("*/*.nii") if not path.stem.endswith("_seg"))


def write_federation(out: Path, rounds: int, **settings: object) -> Path:
    for site in SITES:
        (out / site / SIMULATED_MARK).write_text("Most scans here are synthetic.\n", encoding="utf-8")
    content = {
        "task": SHIPPED_TASK.name,
        "rounds": rounds,
        "adapt_rounds": 0,
        "validate_every": 0,
        **settings,
        "sites": {site: {"path": site, "validate": []} for site in SITES},
    }
    (file := out / "federation.yaml").write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
    return file
