"""A labelled case, read, checked and conformed for training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from fedpipeline.datasets.disk_arrays import Spilled, spill
from fedpipeline.datasets.label_checks import DrawnClass, drawn_classes, label_problem, noise_problem
from fedpipeline.datasets.served_scans import served_sequence
from fedpipeline.errors import InputError, each_of
from fedpipeline.io.labels import Label, LabelFiles
from fedpipeline.io.volume import Source, Volume, files_of, read_volume
from fedpipeline.preprocessing.brain_extraction import find_brain
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.common_grid import on_first_grid
from fedpipeline.preprocessing.conform import Geometry, conform, conform_label, conformed_shape
from fedpipeline.tasks import Task
from fedpipeline.tasks.labellings import Labelling, merged_groups

MOST_FOCUS_VOXELS = 2**16  # that are kept of a class, to centre patches on


@dataclass(frozen=True)
class SubjectFiles:
    """Where a subject is stored, and what its label's values mean."""

    task: Task
    scans: Sequence[Source]
    label: LabelFiles
    values: Labelling | None

    def read(self) -> tuple[list[Volume], np.ndarray, Label]:
        """The scans, and the label on their grid and as read. It tries every file, so one error names all faults."""
        *scans, label = each_of(
            lambda part: Label.read(self.label, self.task, self.values) if part is None else read_volume(part),
            [*self.scans, None],
        )
        assert isinstance(label, Label)
        return scans, label.laid_on(scans[0]), label  # type: ignore[arg-type, return-value]


class Subject:
    """`image` (channel, X, Y, Z) and `label` are conformed. The label holds a model's output channels.

    `groups` gives, for each output channel, the one that stands for it in the label, and `drawn` describes each class
    or group of classes that the label shows. The arrays wait on disk, and are mapped when they are asked for.
    """

    def __init__(self, files: SubjectFiles) -> None:
        scans, truth, read = files.read()
        self.groups, self.all_csf = read.groups, read.all_csf
        image, geometry = conform(scans, files.task)
        label = conform_label(truth, geometry)
        self.files, self.shape = files, label.shape
        self.geometry: Geometry = geometry
        self.drawn: dict[str, DrawnClass] = drawn_classes(truth, image[0], label, geometry, self.groups, files.task)
        sequence = served_sequence(files.scans[0], files.task)
        problem = noise_problem(truth, geometry)
        if problem := problem or label_problem(self.drawn, image, label, geometry, sequence, files.task):
            named = ", ".join(map(str, files.label.values())) if isinstance(files.label, Mapping) else files.label
            raise InputError(f"{named} (the label of {files.scans[0]}) {problem}")
        if outer := files.task.outer_csf_as_grey(self.groups):  # the fluid around such a label is no background
            label[(label == 0) & (image[0] > 0)] = self.groups[outer]
        self._image, self._label = spill(image), spill(label)

    @property
    def image(self) -> np.ndarray:
        return self._image.view()

    @property
    def label(self) -> np.ndarray:
        return self._label.view()

    @property
    def volumes_ml(self) -> dict[str, float]:
        """The volume of each class, or group of classes, that is drawn."""
        return {key: each.ml for key, each in self.drawn.items()}

    @property
    def truth(self) -> np.ndarray:
        """The label on the scan's own grid. Only validation needs it."""
        return self._references[0].view()

    @property
    def by_rule(self) -> np.ndarray:
        """The lesion by the task's threshold rule, on the same grid."""
        return self._references[1].view()

    @cached_property
    def class_voxels(self) -> list[Spilled]:
        """Indices (n, 3) of the voxels of each class that is present, the smallest class first."""
        found = []
        for part in sorted(filter(None, ClassMaps.of_label(self.label).parts), key=lambda part: part.values.sum()):
            voxels = np.argwhere(part.values)
            kept = voxels[:: -(-len(voxels) // MOST_FOCUS_VOXELS)] + [side.start for side in part.box]
            found.append(spill(kept.astype(np.int16)))
        return found

    @cached_property
    def as_tissues(self) -> Subject:
        """A subject of structures, with their tissues as its classes."""
        return _Tissues(self)

    def is_conformed_for(self, task: Task) -> bool:
        """Whether a task that differs from its own only in geometry would give the same arrays."""
        geometry = self.geometry
        if task.remove_skull != self.files.task.remove_skull and (task.remove_skull or geometry.extracted):
            return False
        return conformed_shape(geometry.box, geometry.spacing, task) == self.shape

    @cached_property
    def _references(self) -> list[Spilled]:
        task, (scans, truth, _) = self.files.task, self.files.read()
        if not task.rule:
            return [spill(truth)]
        brain = find_brain(scans[0], task).mask
        return [spill(truth), spill(task.by_rule(on_first_grid(task, scans, brain)) & brain)]


class _Tissues(Subject):
    """It shares the image of a subject of structures. Tissues that the label does not part are one group."""

    def __init__(self, subject: Subject) -> None:
        task = subject.files.task
        assert task.tissues
        self.whole, self.files = subject, replace(subject.files, task=task.tissues)
        self.shape, self.geometry, self.all_csf = subject.shape, subject.geometry, subject.all_csf
        self.groups = merged_groups(subject.groups, task.tissue_channels)
        self.table = np.array(self.groups, np.uint8)[list(task.tissue_channels)]
        self._image, self._label = subject._image, spill(self.table[subject.label])
        self.drawn = {
            key: DrawnClass(first, sum(each.ml for each in subject.drawn.values() if self.table[each.channel] == first))
            for key, (first, *_) in task.tissues.drawn_in(self.groups).items()
        }

    @property
    def truth(self) -> np.ndarray:
        return np.asarray(self.table[self.whole.truth])


_in_use: WeakValueDictionary[tuple[object, ...], Subject] = WeakValueDictionary()


def load_subject(files: SubjectFiles) -> Subject:
    """Read and check a subject. While it is in use, every bundle that asks for it gets the same copy."""
    task = files.task
    if task.structures:
        return load_subject(replace(files, task=task.structures)).as_tissues
    labels = files.label.values() if isinstance(files.label, Mapping) else [files.label]
    paths = [path for source in (*files.scans, *labels) for path in files_of(source)]
    key = (
        (task.name, *task.classes, task.rule, task.scale_floor),
        tuple((name, task.scaling_of(name)) for name in task.channels),
        repr(files.values),
        *((path, path.is_file() and path.stat().st_mtime_ns) for path in paths),
    )
    if (subject := _in_use.get(key)) is None or not subject.is_conformed_for(task):
        subject = _in_use[key] = Subject(files)
    return subject
