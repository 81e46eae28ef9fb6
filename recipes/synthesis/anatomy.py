"""A source as another patient: posed, reshaped, and with the marks of age and illness."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fedpipeline.preprocessing.resampling import resample
from recipes.synthesis.chance import Chance
from recipes.synthesis.sources import (
    CHOROID,
    CORTEX,
    LATERAL,
    OUTER_CSF,
    STEPS_PER_MM,
    VENTRICLES,
    WHITE,
    Source,
    is_any,
)

KNOT_MM = 4  # the warp is computed on a grid this coarse
DEEP_NUCLEI = (10, 11, 12, 13, 26, 28, 49, 50, 51, 52, 58, 60)


@dataclass(frozen=True)
class View:
    """A grid of `shape` and `spacing`, whose middle lies `shift` mm from that of the brain.

    The head in it is turned by `turn` and has `size` times its own.
    """

    shape: tuple[int, ...]
    spacing: np.ndarray
    turn: Rotation
    size: float = 1.0
    shift: tuple[float, float, float] = (0, 0, 0)


@dataclass
class Patient:
    """Maps on a view's grid, with the meanings that they have in `Source`. Distances are in mm.

    `lesions` gives the share of each voxel that is a white-matter lesion.
    """

    spacing: np.ndarray
    materials: np.ndarray
    depth: np.ndarray
    from_ventricle: np.ndarray
    from_white: np.ndarray
    tone: np.ndarray | None
    lesions: np.ndarray | None = None

    def field(self, chance: Chance, grain_mm: float) -> np.ndarray:
        return chance.field(self.materials.shape, self.spacing, grain_mm)


def random_turn(chance: Chance, *, degrees: float) -> Rotation:
    """Heads nod by about twice as much as they lean or turn."""
    return Rotation.from_euler("xyz", chance.random.normal(0, [degrees, degrees / 2, degrees / 2]), degrees=True)


def patient_from(source: Source, view: View, chance: Chance, *, illness: float) -> Patient:
    """`illness` scales the chance of each kind: large ventricles, atrophy, white-matter lesions and an old infarct."""
    places = _warp(view, chance) + source.centre
    if chance.of(0.35 * illness):
        places = _with_ventricles_pushed_out(places, source, chance.between(2, 13))
    patient = _sampled(source, places, view)
    if chance.of(0.27 * illness):
        _widen_ventricles(patient, chance)
    if chance.of((0.3 if source.tone is None else 0.6) * illness):  # the real brains are all young
        _thin_cortex(patient, chance)
    if chance.of(0.65 * illness):
        _add_lesions(patient, chance)
    if chance.of(0.08 * illness):
        _add_cavity(patient, chance)
    return patient


def _warp(view: View, chance: Chance) -> np.ndarray:
    """For knots that span the view, their places (X, Y, Z, 3) in mm from the source's centre."""
    half = (np.array(view.shape) - 1) * view.spacing / 2
    knots = np.stack(np.meshgrid(*(np.linspace(-mm, mm, int(2 * mm / KNOT_MM)) for mm in half), indexing="ij"), -1)
    sizes = view.size * np.exp(chance.random.normal(0, 0.04, 3))
    places = (knots + view.shift) @ view.turn.as_matrix() / sizes
    for grain_mm, mm in ((45, chance.between(0.5, 2.2)), (16, chance.between(0, 0.8))):
        places += mm * np.stack([chance.field(knots.shape[:3], np.full(3, KNOT_MM), grain_mm) for _ in range(3)], -1)
    return np.asarray(places)


def _with_ventricles_pushed_out(places: np.ndarray, source: Source, mm: float) -> np.ndarray:
    """Let each place flow towards the ventricles, which so grow and push the tissue against the skull."""
    distance, depth = (each[::2, ::2, ::2] / np.float32(STEPS_PER_MM) for each in (source.from_ventricle, source.depth))
    slope = np.stack(np.gradient(ndimage.gaussian_filter(distance, 1.2), 2))
    flow = slope * np.exp(-distance / 30) * (depth / 28).clip(0, 1)
    for _ in range(8):
        places = places - mm / 8 * np.moveaxis(_interpolated(flow, places / 2), 0, -1)
    return places


def _interpolated(volumes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Volumes (n, X, Y, Z) at places (..., 3), in voxels. SciPy's `map_coordinates` takes five times as long."""
    grid = torch.from_numpy(places).flip(-1).float() * (2 / (torch.tensor(volumes.shape[:0:-1]) - 1)) - 1
    return F.grid_sample(torch.from_numpy(volumes).float()[None], grid[None], align_corners=True)[0].numpy()


def _sampled(source: Source, knots: np.ndarray, view: View) -> Patient:
    coarse = torch.from_numpy(knots).float().movedim(-1, 0)[None]
    places = F.interpolate(coarse, view.shape, mode="trilinear", align_corners=True)[0].numpy()
    nearest = np.zeros(view.shape, np.int32)
    for along, size in zip(places, source.materials.shape, strict=True):  # past its end, a neck goes on
        nearest *= size
        nearest += (along + 0.5).clip(0, size - 1).astype(np.int32)
    depth, from_ventricle, from_white = (
        each.take(nearest) * np.float32(1 / STEPS_PER_MM)
        for each in (source.depth, source.from_ventricle, source.from_white)
    )
    tone = None if source.tone is None else _interpolated(source.tone[None], np.moveaxis(places, 0, -1))[0]
    return Patient(view.spacing, source.materials.take(nearest), depth, from_ventricle, from_white, tone)


def softened(mask: np.ndarray, centre: float = 0.7) -> np.ndarray:
    """The partial volume at a mask's edge. Each voxel keeps the share `centre` of itself along each axis."""
    volume = torch.from_numpy(mask).float()
    for axis, size in enumerate(mask.shape):
        blurred = volume * centre
        blurred.narrow(axis, 1, size - 1).add_(volume.narrow(axis, 0, size - 1), alpha=(1 - centre) / 2)
        blurred.narrow(axis, 0, size - 1).add_(volume.narrow(axis, 1, size - 1), alpha=(1 - centre) / 2)
        volume = blurred
    return volume.numpy()


def _turn_to_fluid(patient: Patient, where: np.ndarray, values: np.ndarray | int, chance: Chance) -> None:
    patient.materials = np.where(where, values, patient.materials).astype(np.uint8)
    if patient.tone is not None:
        patient.tone += softened(where, chance.between(0.6, 1)) * (chance.between(-0.1, 0.25) - patient.tone)


def _widen_ventricles(patient: Patient, chance: Chance) -> None:
    """The ventricles take the place of the tissue around them."""
    mm = chance.between(0.5, 14)
    reach = mm * (1 + chance.between(0, 0.25) * patient.field(chance, 30))
    grown = (patient.from_ventricle <= reach) & (patient.depth > chance.between(9, 18))
    spared = VENTRICLES + tuple(CHOROID) if chance.of(0.5) else VENTRICLES[2:]
    if chance.of(0.4):
        grown &= is_any(patient.materials, (*WHITE, *LATERAL, *CHOROID, *DEEP_NUCLEI))
    coarse = patient.materials[::3, ::3, ::3]
    left, right = (ndimage.distance_transform_edt(~is_any(coarse, side)) for side in ((2, 4), (41, 43)))
    sides = np.where(resample(left - right, grown.shape) < 0, np.uint8(LATERAL[0]), np.uint8(LATERAL[1]))
    _turn_to_fluid(patient, grown & ~is_any(patient.materials, spared), sides, chance)
    patient.from_ventricle = np.where(grown, 0, (patient.from_ventricle - mm).clip(0.5))


def _thin_cortex(patient: Patient, chance: Chance) -> None:
    """Cortex beyond some thickness becomes CSF, which opens the sulci."""
    thickness = chance.between(1.8, 3.6 if patient.tone is None else 4.6) + 0.4 * patient.field(chance, 35)
    _turn_to_fluid(patient, is_any(patient.materials, CORTEX) & (patient.from_white > thickness), OUTER_CSF, chance)


def _add_lesions(patient: Patient, chance: Chance) -> None:
    """A band around the ventricles, as in small-vessel disease, and spots."""
    mm = chance.between(0, 3.6) ** 2
    band = mm * (1 + chance.between(0, 0.6) * patient.field(chance, 22)) - patient.from_ventricle
    spots = 3 * (patient.field(chance, chance.between(5, 12)) - chance.between(1.1, 3.3)) - patient.from_ventricle / 20
    share = (0.5 + np.maximum(band, spots) / chance.between(0.5, 4)).clip(0, 1)
    patient.lesions = share * is_any(patient.materials, WHITE)


def _add_cavity(patient: Patient, chance: Chance) -> None:
    cortex = np.argwhere(is_any(patient.materials[::4, ::4, ::4], CORTEX)) * 4
    axes = np.ogrid[tuple(slice(size) for size in patient.materials.shape)]
    offsets = zip(axes, chance.random.choice(cortex), patient.spacing, strict=True)
    distance = np.sqrt(sum(((along - at) * mm).astype(np.float32) ** 2 for along, at, mm in offsets))
    lost = distance < chance.between(8, 28) + 4 * patient.field(chance, 14)
    _turn_to_fluid(patient, lost & is_any(patient.materials, (*CORTEX, *WHITE)), OUTER_CSF, chance)
