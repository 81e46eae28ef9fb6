"""A labelled case, read, checked and conformed for training."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.imaging.conform import Geometry, conform, conform_label
from fedpipeline.imaging.intensities import foreground
from fedpipeline.imaging.labels import LabelFiles, read_classes
from fedpipeline.imaging.sequences import on_first_grid
from fedpipeline.imaging.volume import Volume, read_volume
from fedpipeline.tasks import TISSUES, Task, title


@dataclass(frozen=True)
class SubjectFiles:
    """Where a subject is stored, and what its label's values mean."""

    task: Task
    scans: Sequence[Path]
    label: LabelFiles
    values: Mapping[str, Sequence[int]]

    def read(self) -> tuple[list[Volume], np.ndarray]:
        scans = [read_volume(path) for path in self.scans]
        return scans, read_classes(self.label, self.task.classes, self.values, scans[0])


@dataclass(frozen=True, eq=False)
class Subject:
    """`image` (channel, X, Y, Z) and `label` are conformed. The label holds a model's output channels."""

    image: np.ndarray
    label: np.ndarray
    geometry: Geometry
    files: SubjectFiles

    @cached_property
    def rarest_voxels(self) -> np.ndarray:
        """Indices (n, 3) of the smallest class that is present."""
        counts = np.bincount(self.label.ravel())[1:]
        if not counts.any():
            return np.empty((0, 3), np.int16)
        return np.argwhere(self.label == 1 + np.where(counts, counts, np.inf).argmin()).astype(np.int16)

    @cached_property
    def truth(self) -> np.ndarray:
        """The label on the scan's own grid. Only validation needs it."""
        return self.files.read()[1]

    @cached_property
    def by_rule(self) -> np.ndarray:
        """The lesion by the task's threshold rule, on the same grid."""
        task, scans = self.files.task, self.files.read()[0]
        brain = foreground(scans[0].voxels)[0]
        return np.logical_and(task.by_rule(on_first_grid(list(task.channels), scans, brain)), brain)

    @cached_property
    def fingerprint(self) -> bytes:
        return hashlib.sha256(self.image.data).digest()


_in_use: WeakValueDictionary[tuple[object, ...], Subject] = WeakValueDictionary()


def load_subject(files: SubjectFiles) -> Subject:
    """Read and check a subject. While it is in use, every bundle that asks for it gets the same copy."""
    labels = files.label.values() if isinstance(files.label, Mapping) else [files.label]
    key = (repr(files), *(path.is_file() and path.stat().st_mtime_ns for path in (*files.scans, *labels)))
    if (subject := _in_use.get(key)) is None:
        scans, truth = files.read()
        image, geometry = conform(scans, files.task)
        subject = Subject(image, conform_label(truth, geometry), geometry, files)
        if files.task.name == "tissue":
            _check_tissues(subject)
        _in_use[key] = subject
    return subject


def _check_tissues(subject: Subject) -> None:
    files, brightness = subject.files, {}
    for channel, name in enumerate(files.task.classes, 1):
        if (inside := subject.image[0][subject.label == channel]).size:
            brightness[name] = np.median(inside)
        elif name != "csf":
            raise InputError(f"{files.label} marks no {title(name)}. Check the file and the site's `labels`.")
    found = sorted(brightness, key=lambda name: brightness[name])
    if found != sorted(brightness, key=lambda name: TISSUES[name]):
        raise InputError(
            f"{files.label} does not fit a T1: from dark to bright it marks {', '.join(map(title, found))}. "
            f"Check that {files.scans[0].name} is a T1, and give swapped values under the site's `labels`."
        )
