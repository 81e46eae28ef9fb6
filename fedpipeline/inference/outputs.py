"""All that is written for one case. `segment` and the bundles both come here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image

from fedpipeline.datasets.file_names import STRUCTURES_MARK, structures_beside
from fedpipeline.errors import InputError
from fedpipeline.inference.measurements import measure
from fedpipeline.inference.quality import quality_problem
from fedpipeline.inference.stamps import MASK_ENDING, Earlier, Stamp, digest_of_voxels, free_name
from fedpipeline.inference.tables import write_label_table
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.labels import note_of, read_label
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
    Where nothing is written, the mask is given as an `image` instead, and the mask of its `structures`, if the model
    labels such, beside it.
    """

    case: str
    mask: Path | None = None
    volumes: dict[str, float] = field(default_factory=dict)
    problem: str | None = None
    others: tuple[Path, ...] = ()
    skipped: bool = False
    image: Nifti1Image | None = None
    structures: Nifti1Image | None = None
    sequence: str | None = None  # that the scan was taken for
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
    sequence: str
    image: np.ndarray
    geometry: Geometry
    probabilities: ClassMaps
    mask: np.ndarray

    @property
    def problem(self) -> str | None:
        """Why the mask fails its quality check, or None."""
        return quality_problem(self.image, self.geometry, self.probabilities, self.sequence, self.task)

    @property
    def volumes(self) -> dict[str, float]:
        return measure(self.mask, self.task, self.scan.voxel_ml, skull=self.geometry.extracted)

    @cached_property
    def main_mask(self) -> np.ndarray:
        """The mask itself or, if its classes are structures, their tissues."""
        return self.task.in_tissues(self.mask)

    def main_map(self, channel: int) -> np.ndarray:
        """The conformed probabilities of one class of the main mask."""
        return self.probabilities.dense(*(own for own, main in enumerate(self.task.tissue_channels) if main == channel))

    def as_volume(self, *, main: bool, stamp: Stamp | None = None) -> Volume:
        voxels, task = (self.main_mask, self.task.tissues or self.task) if main else (self.mask, self.task)
        text = str(replace(stamp, voxels=digest_of_voxels(voxels))) if stamp else ""
        return replace(self.scan, voxels=voxels, note=note_of(task), stamp=text)

    def in_memory(self, case: str) -> Segmentation:
        image = as_nifti(self.as_volume(main=True))
        if structures := as_nifti(self.as_volume(main=False)) if self.task.tissues else None:
            image.extra[STRUCTURES_MARK] = structures  # where `evaluate` looks for it
        described = {"image": image, "structures": structures, "sequence": self.sequence, "task": self.task}
        return Segmentation(case, None, self.volumes, self.problem, **described)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Outputs:
    """Where a case's files go: the mask and, named after it, whichever others are due."""

    mask: Path
    structures: Path | None = None
    seg: Path | None = None
    overlay: Path | None = None
    maps: Sequence[Path] = ()

    @classmethod
    def beside(cls, mask: Path, scan: Source, task: Task, *, overlay: bool = False, maps: bool = False) -> "Outputs":
        stem = without_suffix(mask.name)
        base = stem.removesuffix("_dseg")
        return cls(
            mask,
            structures_beside(mask) if task.tissues else None,
            mask.with_name(f"{stem}.dcm") if isinstance(scan, Series) else None,
            mask.with_name(f"{stem}.png") if overlay else None,
            [
                mask.with_name(f"{base}_label-{shortened(name, NAME_LENGTH)}_probseg.nii.gz")
                for name in (task.tissues or task).classes
                if maps
            ],
        )

    @property
    def others(self) -> tuple[Path, ...]:
        return tuple(path for path in (self.seg, self.overlay, *self.maps, self.structures) if path)

    def write(self, case: str, prediction: Prediction, stamp: Stamp) -> Segmentation:
        """The mask comes last, so that a case that has one is whole."""
        task, scan, problem = prediction.task, prediction.scan, prediction.problem
        if self.structures and (earlier := Earlier.at(self.structures)):
            earlier.require_replaceable()
        for path in self.maps:
            if (earlier := Earlier.at(path)) and earlier.mask.note != MAP_NOTE:
                raise InputError(f"{path} is not an earlier probability map, and would be lost. Move it.")
        if self.seg:
            from fedpipeline.io.dicom_seg import SourceError, write_seg

            try:
                write_seg(scan, prediction.main_mask, task.tissues or task, self.seg)
            except SourceError as error:
                problem = problem or str(error)
        if self.overlay:
            from fedpipeline.inference.overlay import write_overlay

            write_overlay(scan, prediction.mask, task, self.overlay)
        for channel, path in enumerate(self.maps, 1):
            voxels = restore_map(prediction.main_map(channel), prediction.geometry).clip(0, 1)
            write_volume(replace(scan, voxels=voxels, path=path, note=MAP_NOTE, stamp=""))
        stamp = replace(stamp, passed=not problem, skull=prediction.geometry.extracted)
        if self.structures:
            write_volume(replace(prediction.as_volume(main=False, stamp=stamp), path=self.structures))
        write_volume(replace(prediction.as_volume(main=True, stamp=stamp), path=self.mask))
        return Segmentation(
            case,
            self.mask,
            prediction.volumes,
            problem,
            tuple(filter(Path.exists, self.others)),
            sequence=prediction.sequence,
            series=str(scan.series) if scan.series else None,
            task=task,
        )

    def measured_again(self, earlier: Earlier, task: Task) -> dict[str, float]:
        """The volumes of masks that an earlier call wrote, and that may have been corrected since.

        A corrected mask of tissues gives their volumes, and the mask of structures all others.
        """
        main, skull = earlier.mask, bool(earlier.stamp and earlier.stamp.skull)
        if not (self.structures and task.tissues):
            return measure(main.voxels, task, main.voxel_ml, skull=skull)
        volumes = measure(read_label(self.structures).voxels, task, main.voxel_ml, skull=skull)
        if earlier.edited:
            tissues = measure(main.voxels, task.tissues, main.voxel_ml, skull=True)
            whole_brain = volumes["ventricular_csf"] + tissues["gm"] + tissues["wm"]
            corrected = tissues | {"whole_brain": whole_brain, "intracranial": sum(tissues.values())}
            volumes = {name: corrected.get(name, ml) for name, ml in volumes.items()}
        return volumes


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

    def store(
        self, case: str, sources: Sequence[Source], sequence: str, predict: Callable[[], Prediction]
    ) -> Segmentation:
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
                volumes, others = outputs.measured_again(earlier, self.task), outputs.others
                return Segmentation(name, path, volumes, None, others, True, sequence=sequence, task=self.task)
            if earlier:
                earlier.require_replaceable()
            outcome = outputs.write(name, predict(), stamp)
            if self.task.tissues and not image_suffix(self.out):
                write_label_table(self.out / "dseg.tsv", self.task.tissues)
                write_label_table(self.out / f"{STRUCTURES_MARK}_dseg.tsv", self.task)
            return outcome
        except (InputError, MemoryError) as error:
            return Segmentation.failed(name, error)  # under the name that its mask would have had
