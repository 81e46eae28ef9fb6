"""A labelled scan, read, checked and conformed for training."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.imaging.conform import Geometry, conform, conform_label
from fedpipeline.imaging.labels import on_grid_of, read_label, renumber
from fedpipeline.imaging.volume import Volume, read_volume
from fedpipeline.tissues import NAMES, VALUES

LabelValues = Mapping[str, Sequence[int]]
USUAL_LABELS: LabelValues = {name: (value,) for name, value in VALUES.items()}


@dataclass(frozen=True, eq=False)
class Subject:
    """`image` and `label` are conformed. The label holds a model's channel numbers."""

    image: np.ndarray
    label: np.ndarray
    geometry: Geometry
    files: "SubjectFiles" = field(repr=False)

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
    def fingerprint(self) -> bytes:
        return hashlib.sha256(self.image.data).digest()


@dataclass(frozen=True)
class SubjectFiles:
    """Where a subject is stored, what its label values mean, and the classes to learn from them."""

    scan: Path
    label: Path
    values: tuple[tuple[str, tuple[int, ...]], ...]
    classes: tuple[str, ...]

    def read(self) -> tuple[Volume, np.ndarray]:
        scan = read_volume(self.scan)
        channels: dict[int, list[int]] = {}
        for name, values in self.values:
            channels.setdefault(self.classes.index(name) + 1 if name in self.classes else 0, []).extend(values)
        return scan, renumber(on_grid_of(read_label(self.label), scan), channels, self.label)


_in_use: WeakValueDictionary[tuple[object, ...], Subject] = WeakValueDictionary()


def load_subject(scan: Path, label: Path, classes: Sequence[str], values: LabelValues = USUAL_LABELS) -> Subject:
    """Read and check a subject. While it is in use, every bundle that asks for it gets the same copy."""
    files = SubjectFiles(scan, label, tuple((name, tuple(v)) for name, v in values.items()), tuple(classes))
    key = (files, *(path.is_file() and path.stat().st_mtime_ns for path in (scan, label)))
    if (subject := _in_use.get(key)) is None:
        volume, truth = files.read()
        image, geometry = conform(volume)
        subject = Subject(image, conform_label(truth, geometry), geometry, files)
        _check_tissues(subject)
        _in_use[key] = subject
    return subject


def _check_tissues(subject: Subject) -> None:
    files, brightness = subject.files, {}
    for channel, name in enumerate(files.classes, 1):
        if (inside := subject.image[subject.label == channel]).size:
            brightness[name] = np.median(inside)
        elif name != "csf":
            raise InputError(f"{files.label} marks no {NAMES[name]}. Check the file and the site's `labels`.")
    found = sorted(brightness, key=lambda name: brightness[name])
    if found != sorted(brightness, key=lambda name: VALUES[name]):
        raise InputError(
            f"{files.label} does not fit a T1: from dark to bright it marks {', '.join(NAMES[n] for n in found)}. "
            f"Check that {files.scan.name} is a T1, and give swapped values under the site's `labels`."
        )
