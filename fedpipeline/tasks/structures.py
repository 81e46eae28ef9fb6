"""The 32 structures of the shipped model, with FreeSurfer's values, and the tissue that each counts towards."""

from dataclasses import replace

from fedpipeline.tasks.classes import LabelClass

OUTER_CSF = "outer_csf"  # all CSF inside the skull that is not in a ventricle
# The values on the left and on the right, and the tissue.
PAIRS = {
    "cerebral_white_matter": (2, 41, "wm"),
    "cerebral_cortex": (3, 42, "gm"),
    "lateral_ventricle": (4, 43, "csf"),
    "inferior_lateral_ventricle": (5, 44, "csf"),
    "cerebellar_white_matter": (7, 46, "wm"),
    "cerebellar_cortex": (8, 47, "gm"),
    "thalamus": (10, 49, "gm"),
    "caudate": (11, 50, "gm"),
    "putamen": (12, 51, "gm"),
    "pallidum": (13, 52, "gm"),
    "hippocampus": (17, 53, "gm"),
    "amygdala": (18, 54, "gm"),
    "accumbens": (26, 58, "gm"),
    "ventral_dc": (28, 60, "gm"),
}
UNPAIRED = {
    "third_ventricle": (14, "csf"),
    "fourth_ventricle": (15, "csf"),
    "brainstem": (16, "wm"),
    OUTER_CSF: (24, "csf"),
}


_ALL = UNPAIRED | {
    f"{side}_{name}": (value, tissue)
    for name, (*values, tissue) in PAIRS.items()
    for side, value in zip(("left", "right"), values, strict=True)
}
STRUCTURE_CLASSES = tuple(
    replace(LabelClass.named(name, value), tissue=tissue)
    for name, (value, tissue) in sorted(_ALL.items(), key=lambda item: item[1])
)
VENTRICLES = tuple(each.name for each in STRUCTURE_CLASSES if each.tissue == "csf" and each.name != OUTER_CSF)


def structures_of(*tissues: str) -> tuple[str, ...]:
    """The names of the structures that count towards these tissues."""
    return tuple(each.name for each in STRUCTURE_CLASSES if each.tissue in tissues)
