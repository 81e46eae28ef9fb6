"""Reading a label map, and laying it on the grid of the image that it belongs to."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np
from nibabel import Nifti1Header, affines, orientations

from fedpipeline.errors import InputError
from fedpipeline.io.annotations import named_values
from fedpipeline.io.tissue_labels import in_structures, marks_all_csf, usual_values
from fedpipeline.io.volume import Source, Volume, read_volume
from fedpipeline.tasks import TASKS, Task, task_named
from fedpipeline.tasks.labellings import BACKGROUND, OTHER, Labelling, channel_of, groups_of, members_of

LabelFiles = Source | Mapping[str, Source]  # one map of all classes, or a mask for each
GRID_TOLERANCE = 0.1  # voxels; headers of one case differ by rounding


@dataclass(frozen=True)
class Label:
    """A case's `maps` of output channels, one for each file, and its `groups`, as `groups_of` gives them.

    Where maps overlap, the later one wins. `all_csf` says whether the tissue `csf` is more than the ventricles.
    """

    maps: Sequence[Volume]
    groups: tuple[int, ...]
    all_csf: bool | None = None

    @classmethod
    def read(cls, files: LabelFiles, task: Task, labelling: Labelling | None) -> "Label":
        """Read the files as the site's `labelling` says, or else by the task's usual values.

        Where a label names its segments, the names count instead.
        """
        classes, given = (
            task.classes,
            {key: each for key, each in (labelling or {}).items() if not isinstance(each, str)},
        )
        if isinstance(files, Mapping):
            maps = [
                renumbered(read_label(path), {channel_of(name, classes): (1, 255, *given.get(name, ()))})
                for name, path in files.items()
            ]
            if task.smaller_mask_wins:
                maps.sort(key=lambda each: -np.count_nonzero(each.voxels))
            return cls(maps, groups_of(list(files), classes))
        label = read_label(files)
        values, tissues = given or usual_values(label, task), [each.name for each in task.tissue_classes]
        ignore_others = bool(labelling and labelling.get(BACKGROUND) == OTHER)
        stated = {value: key for key, each in given.items() for value in each}
        if (
            named := named_values(label, [*classes, *tissues, *values], stated, ignore_others=ignore_others)
        ) is not None:
            # A class that the site draws, but that has no voxel here, is absent and not unknown.
            present = {name for key in named for name in members_of(key)}
            values = given if task.tissues else values  # which structures are drawn is not known beforehand
            values = {key: [] for key in values if present.isdisjoint(members_of(key))} | dict(named)
        all_csf = marks_all_csf(label, values) if task.checks.whole_brain else None
        values = {in_structures(key, task, all_csf=all_csf): each for key, each in values.items()}
        sources: dict[int, list[int]] = {}
        for key, each in values.items():
            sources.setdefault(channel_of(key, classes), []).extend(each)
        maps = [renumbered(label, sources, ignore_others=ignore_others)]
        return cls(maps, groups_of(list(values), classes), all_csf)

    def laid_on(self, reference: Volume) -> np.ndarray:
        """One map on the grid of `reference`."""
        on_grid = (_on_either_grid(each, reference) for each in self.maps)
        return reduce(lambda earlier, later: np.where(later > 0, later, earlier), on_grid)


def _on_either_grid(label: Volume, reference: Volume) -> np.ndarray:
    """A tool that follows a scan's qform draws its label there, whatever the sform says. ITK also drops any shear."""
    (header := Nifti1Header()).set_qform(reference.affine, strip_shears=True)
    for affine in (reference.qform, header.get_qform()):
        if affine is not None:
            with suppress(InputError):
                return on_grid_of(label, replace(reference, affine=affine))
    return on_grid_of(label, reference)


def read_label(source: Source) -> Volume:
    """Read a map of whole numbers from 0 to 65,535. Floats within 0.01 of one count as it."""
    volume = read_volume(source)
    voxels, path = volume.voxels, volume.path
    if voxels.dtype.kind == "f":
        voxels = np.nan_to_num(voxels, posinf=-1, neginf=-1)
        if np.abs(voxels - voxels.round()).max() > 0.01:
            raise InputError(f"{path} holds fractions, so it is not a label map. Resample labels by nearest neighbour.")
        voxels = voxels.round()
    if voxels.min() < 0 or voxels.max() > np.iinfo(np.uint16).max:
        raise InputError(f"{path} holds values from {voxels.min()} to {voxels.max()}, so it is not a label map.")
    return replace(volume, voxels=voxels.astype(np.uint16))


def on_grid_of(label: Volume, reference: Volume) -> np.ndarray:
    """The label's voxels in the axis order of `reference`, if the two are the same grid."""
    turn = orientations.io_orientation(np.linalg.inv(reference.affine_mm) @ label.affine_mm)
    voxels = orientations.apply_orientation(label.voxels, turn)
    affine = label.affine_mm @ orientations.inv_ornt_aff(turn, label.voxels.shape)
    corners = np.array(list(product(*[(0, size - 1) for size in voxels.shape])))
    gap = np.linalg.norm(affines.apply_affine(affine - reference.affine_mm, corners), axis=1).max()
    if voxels.shape != reference.voxels.shape:
        cause = f"its shape is {label.voxels.shape}, not {reference.voxels.shape}"
    elif gap > GRID_TOLERANCE * reference.spacing.min():
        cause = f"its voxels lie up to {gap:.1f} mm away"
    else:
        return voxels
    raise InputError(f"{label.path} is on another grid than {reference}: {cause}. Export both on one grid.")


def note_of(task: Task) -> str:
    """What a mask's header says of its classes."""
    return f"{task.name} classes: {','.join(task.classes)}"


def classes_of(mask: Volume) -> Task | None:
    """The task that made a mask, as far as its header says."""
    match = re.fullmatch(r"(\w+) classes: ([\w,]+)", mask.note)
    return task_named(match[1], classes=match[2].split(",")) if match and match[1] in TASKS else None


def renumbered(label: Volume, sources: Mapping[int, Sequence[int]], *, ignore_others: bool = False) -> Volume:
    """Give each voxel the key of `sources` that lists its value. Any other but 0 is an error, unless it is ignored."""
    unknown = np.iinfo(np.uint16).max
    table = np.full(unknown + 1, 0 if ignore_others else unknown, np.uint16)
    table[0] = 0
    for target, values in sources.items():
        table[list(values)] = target
    voxels = table[label.voxels]
    if voxels.max() == unknown:
        strange = np.unique(label.voxels[voxels == unknown]).tolist()
        known = sorted({0, *(value for values in sources.values() for value in values)})
        raise InputError(
            f"{label.path} holds the unknown label values {_some(strange)}; expected {_some(known)}. Correct the file, "
            "or in a federation file say what they mean under the site's `labels`, where `background: other` covers "
            "all that are not listed."
        )
    return replace(label, voxels=voxels.astype(np.uint8))


def _some(values: Sequence[int]) -> str:
    return str(list(values)) if len(values) <= 12 else f"{list(values[:12])} and {len(values) - 12} more"
