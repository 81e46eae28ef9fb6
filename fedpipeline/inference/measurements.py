"""The volumes of a mask's classes, and what follows from them."""

from collections.abc import Mapping

import numpy as np

from fedpipeline.tasks import Task

FEW_CLASSES = 8  # with more, one histogram is faster than counting each
PIECE = 2**20  # voxels that are counted at a time; NumPy makes eight bytes of each


def measure(mask: np.ndarray, task: Task, voxel_ml: float, *, skull: bool = False) -> dict[str, float]:
    """The mL of each class and sum, in the order of `volume_names`, then the ratios that the classes allow.

    Without a `skull` in the scan, what reaches to it is left out.
    """
    flat = mask.ravel("K")
    if len(task.classes) > FEW_CLASSES:
        pieces = np.array_split(flat, 1 + flat.size // PIECE)
        histogram = np.sum(
            [np.bincount(each[each > 0].astype(np.uint16), minlength=256)[:256] for each in pieces], axis=0
        )
        counts = histogram[task.mask_values[1:]].tolist()
    else:
        counts = [int(np.count_nonzero(flat == value)) for value in task.mask_values[1:]]
    found = {name: count * voxel_ml for name, count in zip(task.classes, counts, strict=True)}
    found |= {name: sum(map(found.__getitem__, parts)) for name, parts in task.sums.items() if set(parts) <= set(found)}
    volumes = {
        name: found[name] for name in volume_names(task) if name in found and (skull or name not in task.need_skull)
    }
    for name in ratio_names(task):
        above, below = (sum(volumes[part] for part in parts) for parts in task.ratios[name])
        if below:
            volumes[name] = above / below
    return volumes


def volume_names(task: Task) -> list[str]:
    """The volumes that a model of this task can give. Many structures come after their sums."""
    classes = [each.name for each in task.fixed_classes] or list(task.classes)
    sums = [name for name, parts in task.sums.items() if set(parts) <= set(classes)]
    return [*sums, *classes] if task.tissues else [*classes, *sums]


def ratio_names(task: Task) -> list[str]:
    return [name for name, (above, below) in task.ratios.items() if {*above, *below} <= set(task.classes)]


def in_words(volumes: Mapping[str, float], task: Task) -> str:
    """The measurements in one line, without the structures of tissues. Small volumes get a second decimal."""
    return ", ".join(
        f"{task.title(key)} {value:.1f}"
        if key in ratio_names(task)
        else f"{task.title(key)} {value:.{2 if 0 < value < 1 else 1}f} mL"
        for key, value in volumes.items()
        if not (task.tissues and key in task.classes)
    )
