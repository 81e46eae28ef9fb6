"""The built-in tasks. To add one, describe it here and list it in `TASKS`."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import Any

from fedpipeline.errors import UsageError
from fedpipeline.tasks.classes import LabelClass
from fedpipeline.tasks.structures import OUTER_CSF, STRUCTURE_CLASSES, VENTRICLES, structures_of
from fedpipeline.tasks.task import STORED_FIELDS, Checks, Task

NO_WEIGHTS_HINT = (
    "For stroke or any other task, no weights are shipped: train some with `run-federation --task stroke` or "
    "`--task custom`, and pass --model."
)

ALL_CSF = LabelClass(name="csf", title="CSF", value=1, category="Tissue", concept="CerebrospinalFluid")
GREY = LabelClass(name="gm", title="grey matter", value=2, category="Tissue", concept="GrayMatter", share=(0.25, 0.8))
WHITE = LabelClass(
    name="wm", title="white matter", value=3, category="Tissue", concept="WhiteMatter", share=(0.15, 0.6)
)
TRUE_TISSUES = (ALL_CSF, GREY, WHITE)  # darkest on T1 first

TISSUE = Task(
    name="tissue",
    channels={"t1": None},
    hint="Give a T1. The shipped model, which is used without --model, also reads a T2 or a FLAIR.",
    scale_to_white_matter=True,
    scale_floor=0.6,
    classes=("csf", "gm", "wm"),
    fixed_classes=(replace(ALL_CSF, title="ventricular CSF", region="BrainVentricle"), GREY, WHITE),
    sums={"whole_brain": ("csf", "gm", "wm")},
    voxel_size=(1.0, 1.0, 1.0),
    kept_voxel_sizes=((0.8, 1.2), (0.8, 1.6), (0.8, 1.2)),
    checks=Checks(least_head_mm=140, whole_brain=True, least_confidence=0.75),
    bundles=("threshnet", "refiner"),
    presets={
        "compact": {"strategy": "fedavg", "rounds": 60, "local_epochs": 1, "validate_every": 15},
        "paper": {"strategy": "fedavg", "rounds": 100, "local_epochs": 10, "validate_every": 1, "patience": 3},
    },
    adapting_presets=("compact",),
    planned=("all_csf",),
)

STRUCTURES = Task(
    name="structures",
    channels={"t1": None},
    stand_ins=("t1c", "t2", "flair"),
    hint="Give a T1, a T2 or a FLAIR, named as 01_T1w.nii.gz is. Other sequences need a --model of your own.",
    level_shading=True,
    classes=[each.name for each in STRUCTURE_CLASSES],
    fixed_classes=STRUCTURE_CLASSES,
    tissue_classes=TRUE_TISSUES,
    structure_classes=STRUCTURE_CLASSES,
    all_csf=True,
    sums={
        "csf": structures_of("csf"),
        "ventricular_csf": VENTRICLES,
        "gm": structures_of("gm"),
        "wm": structures_of("wm"),
        "whole_brain": (*VENTRICLES, *structures_of("gm", "wm")),
        "intracranial": structures_of("csf", "gm", "wm"),
    },
    shown="left_putamen",
    need_skull=("csf", "intracranial", OUTER_CSF),
    voxel_size=TISSUE.voxel_size,
    kept_voxel_sizes=TISSUE.kept_voxel_sizes,
    checks=Checks(least_head_mm=140, whole_brain=True, least_confidence=0.75),
    bundles=TISSUE.bundles,
    presets={"compact": TISSUE.presets["compact"]},
    adapting_presets=("compact",),
)

_FANTOM = {"strategy": "matched", "discriminators": "local", "batch_norm": False, "transposed": False}
STROKE = Task(
    name="stroke",
    channels=dict.fromkeys(["dwi", "tmax", "ttp"]),
    fallback=(("dwi", "adc"), ("lesion",)),
    unknown_scaling="quantitative",
    classes=("penumbra", "core"),
    smaller_mask_wins=False,  # a core is taken out of the penumbra, even where it has outgrown it
    usual_rule="tmax > 6",
    whole="whole lesion",
    ratios={"mismatch_ratio": (("penumbra", "core"), ("core",))},
    voxel_size=(1.5, 1.5, 1.5),
    kept_voxel_sizes=((0.9, 2.5), (0.9, 2.5), (0.9, inf)),
    checks=Checks(least_head_mm=80, most_labelled=0.95),  # a newborn's head is small, and its injury can be vast
    bundles=("sumnet_fantom",),
    presets={
        "compact": _FANTOM
        | {"rounds": 60, "local_epochs": 1, "first_epochs": 3, "validate_every": 15, "matching": "fixed"},
        "paper": _FANTOM
        | {"rounds": 20, "local_epochs": 200, "first_epochs": 230, "validate_every": 1, "matching": "growing"},
    },
    own_settings=("quantitative", "rule", "matching", "discriminators", "batch_norm", "transposed"),
    planned=("one_sided", "sided"),
)

CUSTOM = Task(
    name="custom",
    channels={"t1": None},
    classes=(),
    checks=Checks(extent_mm=(4, 512)),
    bundles=("unet",),
    presets={"compact": {"strategy": "fedavg", "local_epochs": 1, "validate_every": 0}},
    fine_tuning_rounds=80,
    own_settings=("quantitative", "rule"),
    planned=(
        *("voxel_size", "remove_skull", "planes", "patch", "batch_size", "rounds"),
        *("one_sided", "field_of_view", "least_ml"),
    ),
)

TASKS = {task.name: task for task in (TISSUE, STRUCTURES, STROKE, CUSTOM)}
DEFAULT_TASK = TISSUE  # for training from random weights
SHIPPED_TASK = STRUCTURES


def task_named(name: str, **stored: Any) -> Task:
    """A built-in task, with a model's own `stored` fields. None leaves a field as the task has it."""
    if name not in TASKS:
        raise UsageError(f"The task is '{name}', but must be {task_names()}.")
    task = replace(TASKS[name], **{key: value for key, value in stored.items() if value is not None})
    if task.all_csf and set(task.classes) <= {each.name for each in TRUE_TISSUES}:
        # The whole brain takes in the ventricles, which these classes do not part from the other CSF.
        return replace(task, fixed_classes=TRUE_TISSUES, sums=task.sums if task.structure_classes else {})
    return task


def task_names() -> str:
    """The tasks' names as a phrase, such as "tissue, stroke or custom"."""
    *others, last = TASKS
    return f"{', '.join(others)} or {last}"


def stored_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The top-level keys of a bundle's config that are fields of its task."""
    return {key: config[key] for key in STORED_FIELDS if key in config}
