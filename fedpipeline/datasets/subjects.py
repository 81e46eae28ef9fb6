"""A labelled case, read, checked and conformed for training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary

import numpy as np

from fedpipeline.datasets.disk_arrays import Spilled, spill
from fedpipeline.errors import InputError, each_of
from fedpipeline.io.labels import LabelFiles, laid_on, read_class_maps
from fedpipeline.io.volume import Source, Volume, files_of, read_volume
from fedpipeline.preprocessing.brain_extraction import find_brain
from fedpipeline.preprocessing.common_grid import on_first_grid
from fedpipeline.preprocessing.conform import Geometry, conform, conform_label
from fedpipeline.tasks import TISSUES, Task, title

MOST_OUTSIDE = 0.3  # the share of a tissue label that may lie outside the brain


@dataclass(frozen=True)
class SubjectFiles:
    """Where a subject is stored, and what its label's values mean."""

    task: Task
    scans: Sequence[Source]
    label: LabelFiles
    values: Mapping[str, Sequence[int]]

    def read(self) -> tuple[list[Volume], np.ndarray]:
        """It tries every file, so that one error names all that are wrong."""
        *scans, maps = each_of(
            lambda part: (
                read_class_maps(self.label, self.task.classes, self.values) if part is None else read_volume(part)
            ),
            [*self.scans, None],
        )
        return scans, laid_on(maps, scans[0])  # type: ignore[arg-type, return-value]


class Subject:
    """`image` (channel, X, Y, Z) and `label` are conformed. The label holds a model's output channels.

    Its arrays wait on disk, and are mapped when they are asked for.
    """

    def __init__(self, files: SubjectFiles) -> None:
        scans, truth = files.read()
        image, geometry = conform(scans, files.task)
        label = conform_label(truth, geometry)
        self.files, self.shape = files, label.shape
        self.geometry: Geometry = geometry
        counts = [np.count_nonzero(truth == channel) for channel in range(1, len(files.task.classes) + 1)]
        self.volumes_ml = dict(zip(files.task.classes, np.multiply(counts, scans[0].voxel_ml).tolist(), strict=True))
        if files.task.name == "tissue":
            self._check_tissues(image[0], label)
        self._image, self._label = spill(image), spill(label)

    @property
    def image(self) -> np.ndarray:
        return self._image.view()

    @property
    def label(self) -> np.ndarray:
        return self._label.view()

    @property
    def rarest_voxels(self) -> np.ndarray:
        """Indices (n, 3) of the smallest class that is present."""
        return self._rarest_voxels.view()

    @property
    def truth(self) -> np.ndarray:
        """The label on the scan's own grid. Only validation needs it."""
        return self._references[0].view()

    @property
    def by_rule(self) -> np.ndarray:
        """The lesion by the task's threshold rule, on the same grid."""
        return self._references[1].view()

    @cached_property
    def _rarest_voxels(self) -> Spilled:
        counts = np.bincount(self.label.ravel(), minlength=2)[1:]
        return spill(np.argwhere(self.label == 1 + np.where(counts, counts, np.inf).argmin()).astype(np.int16))

    @cached_property
    def _references(self) -> list[Spilled]:
        task, (scans, truth) = self.files.task, self.files.read()
        if not task.rule:
            return [spill(truth)]
        brain = find_brain(scans[0], task.name).mask
        return [spill(truth), spill(task.by_rule(on_first_grid(list(task.channels), scans, brain)) & brain)]

    def _check_tissues(self, image: np.ndarray, label: np.ndarray) -> None:
        files, brightness = self.files, {}
        for channel, name in enumerate(files.task.classes, 1):
            if (inside := image[label == channel]).size:
                brightness[name] = np.median(inside)
            elif name != "csf":
                raise InputError(f"{files.label} marks no {title(name)}. Check the file and the site's `labels`.")
        covered = np.count_nonzero(image[label > 0]) * self.geometry.voxel_ml
        if covered < (1 - MOST_OUTSIDE) * sum(self.volumes_ml.values()):
            raise InputError(
                f"{files.label} marks much outside the brain in {files.scans[0]}. Check that they belong together."
            )
        found = sorted(brightness, key=lambda name: brightness[name])
        if found != sorted(brightness, key=lambda name: TISSUES[name]):
            raise InputError(
                f"{files.label} does not fit a T1: from dark to bright it marks {', '.join(map(title, found))}. "
                f"Check that {files.scans[0]} is a T1, and give swapped values under the site's `labels`."
            )


_in_use: WeakValueDictionary[tuple[object, ...], Subject] = WeakValueDictionary()


def load_subject(files: SubjectFiles) -> Subject:
    """Read and check a subject. While it is in use, every bundle that asks for it gets the same copy."""
    labels = files.label.values() if isinstance(files.label, Mapping) else [files.label]
    paths = [path for source in (*files.scans, *labels) for path in files_of(source)]
    key = (
        repr(files.task),
        repr(files.values),
        *((path, path.is_file() and path.stat().st_mtime_ns) for path in paths),
    )
    if (subject := _in_use.get(key)) is None:
        subject = _in_use.setdefault(key, Subject(files))  # another thread may have read it meanwhile
    return subject
