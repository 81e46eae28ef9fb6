"""Labels of three tissues: which CSF they mark, and the structures that each tissue then stands for."""

from collections.abc import Sequence, Set
from pathlib import Path

import numpy as np

from fedpipeline.io.annotations import FINAL, tag_of
from fedpipeline.io.volume import Volume
from fedpipeline.tasks import Task
from fedpipeline.tasks.labellings import Values, members_of
from fedpipeline.tasks.structures import OUTER_CSF

# How far the CSF reaches from its centre, as a share of how far the brain does. Ventricles of 10 to 200 mL reach 0.5
# to 0.7 of the way, and all CSF about 1.
LEAST_REACH_OF_ALL_CSF = 0.85
BRAIN_REACH_MM = 70  # an adult's, for a label that marks nothing but CSF
SAMPLE = 2  # every second voxel along each axis


def marks_all_csf(layers: Sequence[Volume], values: Values) -> bool | None:
    """Whether the label's `csf` takes in the fluid around the brain, or only the ventricles. None if it marks none."""

    def places_in(layer: Volume, name: str) -> np.ndarray:
        marked = np.isin(layer.voxels[::SAMPLE, ::SAMPLE, ::SAMPLE], values.get(name, ()))
        return np.asarray(np.argwhere(marked) * SAMPLE * layer.spacing)

    def reach(name: str) -> float:
        places = np.vstack([places_in(layer, name) for layer in layers])
        return float(np.percentile(np.linalg.norm(places - places.mean(0), axis=1), 90)) if len(places) else 0

    if "csf" not in values or not (fluid := reach("csf")):
        return None
    return fluid > LEAST_REACH_OF_ALL_CSF * (reach("gm") or BRAIN_REACH_MM)


def drawable_classes(task: Task) -> list[str]:
    """The classes that a label may name: the task's own and, for a task of structures, the tissues."""
    return [*dict.fromkeys([*task.usual_labels, *(each.name for each in task.tissue_classes)])]


def usual_values(label: Path, present: Set[int], task: Task) -> dict[str, list[int]]:
    """What the values that are `present` in a label mean where its site does not say.

    For a task of structures, a label with no value over 3 has three tissues. Any other has drawn the structures whose
    values it holds. Those are FreeSurfer's or, since it has no 1, MONAI Label's, which count from 1.
    """
    if not task.tissues:
        return task.usual_labels
    if max(present, default=0) <= max(task.tissues.values.values()):
        return task.tissues.usual_labels
    counted = 1 in present and tag_of(label) == FINAL
    usual = {name: [number] for number, name in enumerate(task.classes, 1)} if counted else task.usual_labels
    return {name: values for name, values in usual.items() if not present.isdisjoint(values)}


def in_structures(key: str, task: Task, *, all_csf: bool | None) -> str:
    """A key of a labelling, with the structures of each tissue in its place.

    Labels whose CSF is the ventricles alone count the sulci as grey matter.
    """
    if not task.tissues:
        return key
    parts = {name: [each for each in task.sums[name] if each != OUTER_CSF] for name in task.tissues.classes}
    parts["csf" if all_csf else "gm"].append(OUTER_CSF)
    return "+".join(each for name in members_of(key) for each in parts.get(name, [name]))
