"""Reading a label in any of its forms, and what its values mean."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.io.annotations import named_values, tag_of
from fedpipeline.io.label_grids import on_either_grid
from fedpipeline.io.label_tables import LabelTable
from fedpipeline.io.segmentations import Layer, read_segmentation
from fedpipeline.io.tissue_labels import in_structures, marks_all_csf, usual_values
from fedpipeline.io.volume import Source, Volume, read_volume
from fedpipeline.tasks import TASKS, Task, task_named
from fedpipeline.tasks.classes import class_meant
from fedpipeline.tasks.labellings import BACKGROUND, OTHER, Labelling, Values, channel_of, groups_of, members_of

LabelFiles = Source | Mapping[str, Source]  # one map of all classes, or a mask for each
# How far a stored value may be from a whole number. Scaling to eight bits moves it by up to the second.
ROUNDING, QUANTISATION = 0.05, 0.25


@dataclass(frozen=True)
class Label:
    """A case's `maps` of output channels, one for each file or layer, and its `groups`, as `groups_of` gives them.

    Where classes overlap, the smaller one wins, or else the later one. `all_csf` says whether the tissue `csf` is more
    than the ventricles.
    """

    maps: Sequence[Volume]
    groups: tuple[int, ...]
    all_csf: bool | None = None
    smaller_wins: bool = True

    @classmethod
    def read(cls, files: LabelFiles, task: Task, labelling: Labelling | None) -> Label:
        """Read the files as the site's `labelling` says, or else by the task's usual values.

        Where a label or its table names the values, the names count instead.
        """
        stated = {key: each for key, each in (labelling or {}).items() if not isinstance(each, str)}
        ignore_others = bool(labelling and labelling.get(BACKGROUND) == OTHER)
        values: Values
        if isinstance(files, Mapping):
            values = {name: [number] for number, name in enumerate(files, 1)}
            layers = [_class_mask(path, values[name][0], stated.get(name, ())) for name, path in files.items()]
        else:
            layers = read_layers(files)
            values = _values_of(layers, task, stated, ignore_others=ignore_others)
        all_csf = marks_all_csf(layers, values) if task.checks.whole_brain else None
        values = {in_structures(key, task, all_csf=all_csf): each for key, each in values.items()}
        sources: dict[int, list[int]] = {}
        for key, each in values.items():
            sources.setdefault(channel_of(key, task.classes), []).extend(each)
        maps = [renumbered(layer, sources, ignore_others=ignore_others) for layer in layers]
        return cls(maps, groups_of(list(values), task.classes), all_csf, task.smaller_mask_wins)

    def laid_on(self, reference: Volume) -> np.ndarray:
        """One map on the grid of `reference`."""
        return _merged([on_either_grid(each, reference) for each in self.maps], smaller_wins=self.smaller_wins)


def read_label(source: Source) -> Volume:
    """Read a label as one map of whole numbers. Where segments overlap, the smaller one wins."""
    layers = read_layers(source)
    return replace(layers[0], voxels=_merged([each.voxels for each in layers], smaller_wins=True))


def read_layers(source: Source) -> list[Volume]:
    """Read maps of whole numbers from 0 to 65,535: one for an image, and one for each layer of a segmentation."""
    layers: Sequence[Volume] | None = read_segmentation(source) if isinstance(source, Path) else None
    return [_in_whole_numbers(each) for each in layers or [read_volume(source)]]


def _in_whole_numbers(volume: Volume) -> Volume:
    voxels, path = volume.voxels, volume.path
    if voxels.dtype.kind == "f":
        stored = np.nan_to_num(voxels, posinf=-1, neginf=-1)
        voxels = stored.round()
        error = np.abs(stored - voxels).max()
        # Quantisation moves all voxels of a value alike, while interpolation spreads them.
        if error > QUANTISATION or (error > ROUNDING and len(np.unique(stored)) > len(np.unique(voxels))):
            raise InputError(f"{path} holds fractions, so it is not a label map. Resample labels by nearest neighbour.")
    if voxels.min() < 0 or voxels.max() > np.iinfo(np.uint16).max:
        raise InputError(f"{path} holds values from {voxels.min()} to {voxels.max()}, so it is not a label map.")
    return replace(volume, voxels=voxels.astype(np.uint16))


def _values_of(layers: Sequence[Volume], task: Task, stated: Values, *, ignore_others: bool) -> Values:
    """The values of each class, or group of classes, that a label has drawn."""
    label, table = layers[0], _table_of(layers[0])
    present = {value for layer in layers for value in _values_in(layer)}
    if table and (tabled := table.values(task, stated, present, ignore_others=ignore_others)) is not None:
        return tabled
    values = stated or usual_values(label.path, present, task)
    known = [*task.classes, *(each.name for each in task.tissue_classes), *values]
    if isinstance(label, Layer) and label.other_names:
        fitting = {value: (t for t in texts if class_meant(t, known)) for value, texts in label.other_names.items()}
        label = replace(label, segments={value: next(fitting[value], name) for value, name in label.segments.items()})
    if (named := named_values(label, present, known, stated, ignore_others=ignore_others)) is None:
        return values
    # A class that the site draws, but that has no voxel here, is absent and not unknown.
    marked = {name for key in named for name in members_of(key)}
    values = stated if task.tissues else values  # which structures are drawn is not known beforehand
    return {key: [] for key in values if marked.isdisjoint(members_of(key))} | named


def _table_of(label: Volume) -> LabelTable | None:
    """A label that names its own values has no use for a table, which may be there for others in its folder."""
    return None if label.segments or classes_of(label) or tag_of(label.path) else LabelTable.of(label.path)


def names_in(label: Volume) -> dict[int, str]:
    """What a label's segments or its table call each value, in the order of the values."""
    table = _table_of(label)
    names = {value: texts[0] for value, texts in table.names.items()} if table else label.segments
    return dict(sorted(names.items()))


def _values_in(label: Volume) -> list[int]:
    """All but 0."""
    flat = label.voxels.ravel("K")
    return list(np.flatnonzero(np.bincount(flat[flat > 0])).tolist())


def _class_mask(source: Source, number: int, stated: Sequence[int]) -> Volume:
    """One class's file, with `number` where it is marked. It may use any one value, or those that its site states."""
    present = _values_in(mask := read_label(source))
    return renumbered(mask, {number: present if len(present) == 1 else (1, 255, *stated)})


def _merged(maps: Sequence[np.ndarray], *, smaller_wins: bool) -> np.ndarray:
    """One map of several. Where they overlap, the value with fewer voxels wins, or else the higher one."""
    if len(maps) == 1:
        return maps[0]
    rank = np.arange(max(int(each.max()) for each in maps) + 1, dtype=np.uint16)
    if smaller_wins:
        sizes = np.sum([np.bincount(each[each > 0], minlength=len(rank)) for each in maps], axis=0)
        rank[1 + np.argsort(-sizes[1:], kind="stable")] = np.arange(1, len(rank))
    return reduce(lambda first, second: np.where(rank[second] > rank[first], second, first), maps)


def note_of(task: Task) -> str:
    """What a mask's header says of its classes."""
    return f"{task.name} classes: {','.join(task.classes)}"


def classes_of(mask: Volume) -> Task | None:
    """The task that made a mask, as far as its header says."""
    if match := re.fullmatch(r"(\w+) classes: ([\w,]+)", mask.note):
        return task_named(match[1], classes=match[2].split(",")) if match[1] in TASKS else None
    # A DICOM SEG names its task in its description, and its classes by their titles.
    if (match := re.match(r"(\w+) segmentation", mask.note)) and mask.segments and (task := TASKS.get(match[1])):
        known = [*task.classes, *(each.name for each in task.tissue_classes)]
        names = [class_meant(title, known) or title.replace(" ", "_") for title in mask.segments.values()]
        return task_named(task.name, classes=names)
    return None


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
