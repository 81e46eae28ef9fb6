"""How bright each part of a patient is in a sequence. White matter is 1."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from recipes.synthesis import sources as made_of
from recipes.synthesis.anatomy import DEEP_NUCLEI, Patient, softened
from recipes.synthesis.chance import Chance
from recipes.synthesis.sources import is_any

# "other" stands for diffusion, perfusion and proton density, from which only the brain is extracted.
Sequence = Literal["t1", "t1c", "t2", "flair", "other"]
Level = Callable[[str], float]
ORDER: tuple[Sequence, ...] = ("t1", "t1c", "t2", "flair", "other")
RANGES = {
    "fluid": ((0.03, 0.5), (0.08, 0.55), (1.8, 4.5), (0.02, 0.55), (0.05, 4.0)),
    "grey": ((0.48, 0.88), (0.6, 0.94), (1.1, 1.65), (1.06, 1.5), (0.9, 1.5)),
    "lesion": ((0.45, 0.88), (0.5, 0.9), (1.3, 2.5), (1.3, 2.3), (0.4, 2.5)),
    "choroid": ((0.3, 0.7), (0.8, 1.8), (1.3, 2.8), (0.6, 1.7), (0.8, 2.5)),
    "vein": ((0.2, 0.85), (0.9, 2.6), (0.05, 1.8), (0.05, 1.0), (0.05, 1.0)),
    "artery": ((0.1, 1.5), (0.3, 2.6), (0.05, 0.5), (0.05, 0.5), (0.05, 0.5)),
    "dura": ((0.15, 0.7), (0.4, 1.6), (0.1, 0.8), (0.1, 1.0), (0.05, 0.5)),
    "bone": ((0.02, 0.22), (0.02, 0.22), (0.02, 0.3), (0.02, 0.2), (0.02, 0.1)),
    "marrow": ((0.15, 1.9), (0.15, 1.9), (0.2, 2.2), (0.05, 1.3), (0.02, 0.4)),
    "muscle": ((0.35, 0.9), (0.45, 1.0), (0.25, 0.9), (0.15, 0.9), (0.02, 0.7)),
    "fat": ((0.7, 3.6), (0.3, 3.2), (0.5, 4.5), (0.1, 2.2), (0.02, 0.8)),
    "mucosa": ((0.35, 0.9), (0.9, 2.0), (0.8, 3.0), (0.4, 1.6), (0.05, 1.2)),
}
USUAL_T1 = {"fluid": (0.15, 0.35), "grey": (0.57, 0.72)}
# The range of each structure's tone: CSF is at 0, cortex at 1 and white matter at 2.
TONES = {
    (2, 41): (2, 2),
    (3, 42): (1, 1),
    (7, 46): (1.75, 2.05),
    (8, 47): (0.95, 1.25),
    (10, 49): (1.3, 1.7),
    (11, 50): (1.0, 1.35),
    (12, 51): (1.2, 1.6),
    (13, 52): (1.65, 2.0),
    (16, made_of.CORD): (1.6, 2.0),
    (17, 53): (0.9, 1.15),
    (18, 54): (0.9, 1.15),
    (26, 58): (0.95, 1.25),
    (28, 60): (1.6, 1.95),
}
CEREBELLAR_CORTEX = (8, 47)
FLOWING = (made_of.OUTER_CSF, *made_of.VENTRICLES)
IRON = {(13, 52): 1.0, (12, 51): 0.45, (28, 60): 0.25}  # how much each darkens on T2 and FLAIR


def painted(patient: Patient, sequence: Sequence, chance: Chance, *, usual: bool = False) -> np.ndarray:
    """The patient as a perfect scanner would show them. With `usual`, a T1 has the contrast of a research scan."""

    def level(name: str) -> float:
        return chance.between(*(usual and USUAL_T1.get(name)) or RANGES[name][ORDER.index(sequence)])

    grey = level("grey")
    fluid = min(level("fluid"), 0.65 * grey) if sequence in ("t1", "t1c") else level("fluid")
    fluid = max(fluid, 1.4 * grey) if sequence == "t2" else fluid
    fine = patient.field(chance, chance.between(2, 4))
    tone = _tone(patient, fine, chance, usual)
    image = fluid + (grey - fluid) * tone.clip(-0.3, 1) + (1 - grey) * (tone - 1).clip(0, 1.5)
    if not usual:
        # Myelin and iron vary over the cortex. On a T2 or a FLAIR, some of it is as dark as white matter.
        spread = chance.between(0, 0.75 if sequence in ("t2", "flair") else 0.25)
        regions = (spread * patient.field(chance, chance.between(25, 60))).clip(-1.4, 1)
        image += (grey - 1) * regions * (1 - np.abs(tone - 1)).clip(0)
    image = image.clip(0.01).astype(np.float32)
    if sequence in ("t2", "flair"):
        image *= _iron(patient, chance)
        _add_flow(image, patient, sequence, chance)
    if sequence == "flair":  # the lining of the ventricles is bright
        lining = (patient.from_ventricle > 0) & (patient.from_ventricle < chance.between(1, 2.5))
        image *= 1 + lining * (chance.between(0, 0.35) + 0.1 * patient.field(chance, 20))
    if patient.lesions is not None:
        lesion = max(level("lesion"), (fluid + grey) / 2) if sequence in ("t1", "t1c") else level("lesion")
        lesion = min(lesion, (fluid + grey) / 2 + 0.3) if sequence == "t2" else lesion
        mottled = chance.between(0, 0.15) * fine + chance.between(0, 0.3) * patient.field(chance, 8)
        image *= 1 + patient.lesions * (lesion - 1) * (1 + mottled.clip(-0.8, 0.5))
    _add_vessels(image, patient, level, fine, chance)
    return _with_head(image, patient, fluid, level, fine, chance)


def _tone(patient: Patient, fine: np.ndarray, chance: Chance, usual: bool) -> np.ndarray:
    """Each voxel's place on the scale of `TONES`."""
    tone = patient.tone
    if tone is None:
        table = np.zeros(256, np.float32)
        for values, limits in TONES.items():
            table[list(values)] = chance.between(*limits)
        tone = table.take(patient.materials)
        tissue = tone > 0
        # Grey and white matter shade into each other, and their contrast varies from place to place.
        blend = softened(tone, 0.4) / softened(tissue, 0.4).clip(0.01)
        tone += tissue * (chance.between(0, 1) * (blend - tone) + chance.between(0, 0.09) * fine)
        tone += is_any(patient.materials, CEREBELLAR_CORTEX) * chance.between(0, 0.3) * fine  # its leaves
    if not usual:
        tone = tone + tone.clip(0, 1) * chance.between(0.02, 0.16) * patient.field(chance, chance.between(8, 25))
    return np.asarray(tone)


def _add_flow(image: np.ndarray, patient: Patient, sequence: Sequence, chance: Chance) -> None:
    """Deep CSF that pulses is bright on a FLAIR and dark on a T2, and its ghosts mottle the tissue beside it."""
    if chance.of(0.5):
        where = (patient.field(chance, 25) - chance.between(0.3, 1.2)).clip(0, 1) * (patient.depth / 12).clip(0, 1)
        mottled = patient.field(chance, chance.between(2, 5))
        share = (where * (0.5 + 0.5 * mottled)).clip(0, 1) * is_any(patient.materials, FLOWING)
        image += share * (chance.between(0.6, 1.3 if sequence == "flair" else 1.0) - image)
        image *= 1 + where * chance.between(0, 0.15) * mottled.clip(-3, 3)


def _iron(patient: Patient, chance: Chance) -> np.ndarray:
    table, most = np.ones(256, np.float32), chance.between(0, 0.5)
    for values, share in IRON.items():
        table[list(values)] = 1 - most * share
    return softened(table.take(patient.materials), 0.5)


def _add_vessels(image: np.ndarray, patient: Patient, level: Level, fine: np.ndarray, chance: Chance) -> None:
    """The choroid plexus, and vessels and membranes in the CSF. Two fields are both near 0 along thin lines."""
    fluid = patient.materials == made_of.OUTER_CSF
    lines = patient.field(chance, 11) ** 2 + patient.field(chance, 9) ** 2 < chance.between(0, 0.16)
    image[lines & fluid] = level("vein")
    if chance.of(0.3):  # the spaces around vessels in the white matter hold CSF
        spaces = patient.field(chance, 7) ** 2 + patient.field(chance, 6) ** 2 < chance.between(0, 0.03)
        spaces &= is_any(patient.materials, (*made_of.WHITE, *DEEP_NUCLEI))
        image[spaces] += chance.between(0.2, 0.7) * (level("fluid") - image[spaces])
    image += fluid * chance.between(0, 0.12) * fine * image
    choroid = is_any(patient.materials, tuple(made_of.CHOROID))
    image[choroid] = level("choroid") * (1 + 0.2 * fine[choroid])


def _with_head(
    brain: np.ndarray, patient: Patient, fluid: float, level: Level, fine: np.ndarray, chance: Chance
) -> np.ndarray:
    """The maps give most of the face and neck one value, so fat, muscle and bone are strewn over it."""
    materials, muscle, fat, bone, marrow = (
        patient.materials,
        level("muscle"),
        level("fat"),
        level("bone"),
        level("marrow"),
    )
    levels = {
        made_of.ARTERY: level("artery"),
        made_of.VEIN: level("vein"),
        made_of.EYE: fluid * chance.between(0.8, 1.3),
        made_of.MUCOSA: level("mucosa"),
        made_of.SKIN: muscle + (fat - muscle) * chance.between(0, 1),
        made_of.BONE: bone,
        made_of.MARROW: marrow,
        made_of.FLESH: muscle,
        made_of.EYE_MUSCLE: muscle,
    }
    table = np.zeros(256, np.float32)
    table[list(levels)] = list(levels.values())
    head, patches = table.take(materials), patient.field(chance, chance.between(7, 20))
    streaks = patches + chance.between(0.2, 0.8) * fine
    flesh, outside = materials == made_of.FLESH, -patient.depth
    head[flesh & (streaks > chance.between(-0.3, 3))] = fat
    head[flesh & (streaks < chance.between(-3.5, -1))] = bone
    if chance.of(0.6):  # sheets of fat between muscles, which are easily taken for a cerebellum
        sheets = np.abs(patient.field(chance, chance.between(12, 35))) / chance.between(0.1, 0.5)
        head += flesh * (1 - sheets).clip(0) * (fat - head) * chance.between(0.3, 1)
    head[flesh & (outside < chance.between(0, 5) + patches)] = bone
    if chance.of(0.6):  # marrow in the vault, between two tables of bone
        layer = (outside > chance.between(1.2, 3)) & (outside < chance.between(4, 8))
        head[layer & (materials == made_of.BONE) & (patches > chance.between(-2, 0.5))] = marrow
    if chance.of(0.7):
        dura = (outside > 0) & (outside < chance.between(0.9, 1.8))
        head[dura & (patient.field(chance, 30) > chance.between(-2, 0.5))] = level("dura")
    head *= 1 + chance.between(0.03, 0.2) * fine
    is_head = ((materials > 200) & (materials != made_of.CORD)) | (materials == 0)
    return np.asarray(np.where(is_head, head, brain).clip(0))
