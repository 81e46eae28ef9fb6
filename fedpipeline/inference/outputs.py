"""All that is written for one case. `segment` and the bundles both come here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image

from fedpipeline.errors import InputError
from fedpipeline.inference.measurements import measure
from fedpipeline.inference.quality import quality_problem
from fedpipeline.inference.stamps import MASK_ENDING, Earlier, Stamp, digest_of_voxels, free_name
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.labels import note_of
from fedpipeline.io.volume import Source, Volume, as_nifti, image_suffix, without_suffix, write_volume
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import Geometry, restore_map
from fedpipeline.storage import shortened
from fedpipeline.tasks import Task

MAP_NOTE = "probability of one class"
NAME_LENGTH = 100  # of a class in a file's name


@dataclass(frozen=True)
class Segmentation:
    """One case's outcome. `problem` says why there is no mask, or why it should not be believed.

    `others` are the files beside the mask, and `skipped` says that an earlier call had made them all.
    Where nothing is written, the mask is given as an `image` instead.
    """

    case: str
    mask: Path | None = None
    volumes: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    others: tuple[Path, ...] = ()
    skipped: bool = False
    image: Nifti1Image | None = None
    series: str | None = None  # the DICOM series that was taken
    task: Task | None = field(default=None, repr=False, compare=False)  # that of the `volumes`

    @classmethod
    def failed(cls, case: str, error: InputError | MemoryError) -> "Segmentation":
        if isinstance(error, MemoryError):
            return cls(case, problem="it does not fit in this computer's memory. Crop or resample it.")
        return cls(case, problem=" ".join(str(error).splitlines()))


@dataclass(frozen=True, eq=False)
class Prediction:
    """A conformed `image` with its `probabilities`, and the `mask` on the grid of its first `scan`."""

    task: Task
    scan: Volume
    image: np.ndarray
    geometry: Geometry
    probabilities: ClassMaps
    mask: np.ndarray

    @property
    def problem(self) -> str | None:
        """Why the mask fails its quality check, or None."""
        return quality_problem(self.image, self.geometry, self.probabilities, self.task)

    def in_memory(self, case: str) -> Segmentation:
        image = as_nifti(replace(self.scan, voxels=self.mask, note=note_of(self.task), stamp=""))
        return Segmentation(
            case, None, measure(self.mask, self.task, self.scan.voxel_ml), self.problem, image=image, task=self.task
        )


@dataclass(frozen=True)
class Outputs:
    """Where a case's files go: the mask and, named after it, whichever others are due."""

    mask: Path
    seg: Path | None = None
    overlay: Path | None = None
    maps: Sequence[Path] = ()

    @classmethod
    def beside(cls, mask: Path, scan: Source, task: Task, *, overlay: bool = False, maps: bool = False) -> "Outputs":
        stem = without_suffix(mask.name)
        base = stem.removesuffix("_dseg")
        return cls(
            mask,
            mask.with_name(f"{stem}.dcm") if isinstance(scan, Series) else None,
            mask.with_name(f"{stem}.png") if overlay else None,
            [
                mask.with_name(f"{base}_label-{shortened(name, NAME_LENGTH)}_probseg.nii.gz")
                for name in task.classes
                if maps
            ],
        )

    @property
    def others(self) -> tuple[Path, ...]:
        return tuple(path for path in (self.seg, self.overlay, *self.maps) if path)

    def write(self, case: str, prediction: Prediction, stamp: Stamp) -> Segmentation:
        """The mask comes last, so that a case that has one is whole."""
        task, scan, problem = prediction.task, prediction.scan, prediction.problem
        for path in self.maps:
            if (earlier := Earlier.at(path)) and earlier.mask.note != MAP_NOTE:
                raise InputError(f"{path} is not an earlier probability map, and would be lost. Move it.")
        if self.seg:
            from fedpipeline.io.dicom_seg import SourceError, write_seg

            try:
                write_seg(scan, prediction.mask, task, self.seg)
            except SourceError as error:
                problem = problem or str(error)
        if self.overlay:
            from fedpipeline.inference.overlay import write_overlay

            write_overlay(scan, prediction.mask, task, self.overlay)
        for channel, path in enumerate(self.maps, 1):
            voxels = restore_map(prediction.probabilities.dense(channel), prediction.geometry).clip(0, 1)
            write_volume(replace(scan, voxels=voxels, path=path, note=MAP_NOTE, stamp=""))
        stamp = replace(stamp, voxels=digest_of_voxels(prediction.mask), passed=not problem)
        write_volume(replace(scan, voxels=prediction.mask, path=self.mask, note=note_of(task), stamp=str(stamp)))
        volumes, others = measure(prediction.mask, task, scan.voxel_ml), tuple(filter(Path.exists, self.others))
        return Segmentation(
            case, self.mask, volumes, problem, others, series=str(scan.series) if scan.series else None, task=task
        )


@dataclass(frozen=True)
class Destination:
    """Where masks go, and how a case gets there without anything being lost.

    Args:
        out: a folder or, for one case, the mask's file.
        model: the digest of the model. Without one, no case counts as done.
        names: those of all cases of the call, which no other case may be renamed to.
    """

    out: Path
    task: Task
    model: str = ""
    names: frozenset[str] = frozenset()
    overlay: bool = False
    maps: bool = False

    def store(self, case: str, sources: Sequence[Source], predict: Callable[[], Prediction]) -> Segmentation:
        """Write all of a case's files, unless an earlier call has. `predict` is called only if they are due."""
        stamp, name = Stamp.of(sources, self.model), case
        if image_suffix(self.out):
            path, earlier = self.out, Earlier.at(self.out)
        else:
            name, earlier = free_name(self.out, case, stamp, self.names)
            path = self.out / f"{name}{MASK_ENDING}"
        outputs = Outputs.beside(path, sources[0], self.task, overlay=self.overlay, maps=self.maps)
        try:
            if earlier and earlier.is_done(stamp) and all(other.exists() for other in outputs.others):
                volumes = measure(earlier.mask.voxels, self.task, earlier.mask.voxel_ml)
                return Segmentation(name, path, volumes, others=outputs.others, skipped=True, task=self.task)
            if earlier:
                earlier.require_replaceable()
            return outputs.write(name, predict(), stamp)
        except (InputError, MemoryError) as error:
            return Segmentation.failed(name, error)  # under the name that its mask would have had
