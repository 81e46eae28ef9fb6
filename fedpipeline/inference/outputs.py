"""All that is written for one case. `segment` and the bundles both come here."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from nibabel import Nifti1Image

from fedpipeline.datasets.file_names import STRUCTURES_MARK, structures_beside
from fedpipeline.errors import InputError
from fedpipeline.inference.marks import SideFile, map_note, mark_of_map, mark_of_overlay, mark_of_seg, mark_seg
from fedpipeline.inference.measurements import measure
from fedpipeline.inference.quality import quality_problem
from fedpipeline.inference.stamps import Earlier, Stamp, write_stamped
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.labels import note_of, read_label
from fedpipeline.io.volume import Source, Volume, as_nifti, digest_of_voxels, without_suffix, write_volume
from fedpipeline.preprocessing.class_maps import ClassMaps
from fedpipeline.preprocessing.conform import Geometry, restore_map
from fedpipeline.storage import shortened
from fedpipeline.tasks import Task

NAME_LENGTH = 100  # of a class in a file's name


@dataclass(frozen=True)
class Segmentation:
    """One case's outcome. `problem` says why there is no mask, or why it should not be believed.

    `others` are the files beside the mask, and `skipped` says that an earlier call had made them all.
    Where nothing is written, the mask is given as an `image` instead, and the mask of its `structures`, if the model
    labels such, beside it.
    `table` is the file that holds the case's row, and `notes` say what was done to spare a file of the user's.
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
    corrected: bool = False  # whether the `volumes` are those of a mask that was edited since it was written
    table: Path | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def failed(cls, case: str, error: InputError | MemoryError) -> Segmentation:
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

    def as_volume(self, *, main: bool) -> Volume:
        voxels, task = (self.main_mask, self.task.tissues or self.task) if main else (self.mask, self.task)
        return replace(self.scan, voxels=voxels, note=note_of(task), stamp="")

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
    def beside(cls, mask: Path, scan: Source, task: Task, *, overlay: bool = False, maps: bool = False) -> Outputs:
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

    @property
    def files(self) -> tuple[Path, ...]:
        """The mask comes last. Files are put in place in this order, so that a case that has a mask is whole."""
        return (*self.others, self.mask)

    def within(self, folder: Path) -> Self:
        """The same names in another folder."""
        structures, seg, overlay = (path and folder / path.name for path in (self.structures, self.seg, self.overlay))
        return type(self)(folder / self.mask.name, structures, seg, overlay, [folder / path.name for path in self.maps])

    def require_replaceable(self, earlier: Earlier | None) -> None:
        """Refuse if the `earlier` mask, or any file that is in the place of another, is not as we wrote it."""
        for each in (earlier, self.structures and Earlier.at(self.structures), *self._side_files):
            if each:
                each.require_replaceable()

    def done_before(self, case: str, earlier: Earlier, stamp: Stamp, task: Task) -> Segmentation | None:
        """The outcome of an earlier call that made all these files from the same scans and model, or None."""
        if not earlier.is_done(stamp) or any(each.is_due(stamp.origin) for each in self._side_files):
            return None
        structures = Earlier.at(self.structures) if self.structures else None
        if self.structures and not (structures and (structures.stamp or stamp).origin == stamp.origin):
            return None
        corrected = earlier.edited or bool(structures and (structures.edited or not structures.stamp))
        volumes = _measured_again(earlier, structures, task)
        return Segmentation(case, self.mask, volumes, None, self.others, skipped=True, task=task, corrected=corrected)

    def write(self, prediction: Prediction, stamp: Stamp, *, spare_core: bool) -> tuple[dict[str, float], str | None]:
        """Write every file, and return the volumes and the problem.

        A `spare_core` does the quality check meanwhile. Only the main mask waits for it, to record its result.
        """
        stamp = replace(stamp, skull=prediction.geometry.extracted)
        with ThreadPoolExecutor(1) as pool:
            check = pool.submit(lambda: prediction.problem)
            if not spare_core:
                check.result()
            seg_problem, volumes = self._write_others(prediction, stamp), prediction.volumes
            mask = prediction.as_volume(main=True)
            stamp = replace(stamp, voxels=digest_of_voxels(mask.voxels))
            problem = check.result() or seg_problem
        write_stamped(replace(mask, path=self.mask, stamp=str(replace(stamp, passed=not problem))))
        return volumes, problem

    def _write_others(self, prediction: Prediction, stamp: Stamp) -> str | None:
        """Write the files beside the mask. Returns why there is no DICOM SEG, if one is due and cannot be made."""
        task, scan, problem = prediction.task, prediction.scan, None
        if self.seg:
            from fedpipeline.io.dicom_seg import SourceError, write_seg

            try:
                write_seg(scan, prediction.main_mask, task.tissues or task, self.seg)
                mark_seg(self.seg, stamp.origin)
            except SourceError as error:
                problem = str(error)
        if self.overlay:
            from fedpipeline.inference.overlay import write_overlay

            write_overlay(scan, prediction.mask, task, self.overlay, stamp.origin)
        for channel, path in enumerate(self.maps, 1):
            voxels = restore_map(prediction.main_map(channel), prediction.geometry).clip(0, 1)
            write_volume(replace(scan, voxels=voxels, path=path, note=map_note(stamp.origin, voxels), stamp=""))
        if self.structures:
            stamp = replace(stamp, voxels=digest_of_voxels(prediction.mask))
            write_stamped(replace(prediction.as_volume(main=False), path=self.structures, stamp=str(stamp)))
        return problem

    @property
    def _side_files(self) -> list[SideFile]:
        kinds = [(self.seg, "segmentation", mark_of_seg), (self.overlay, "overlay", mark_of_overlay)]
        kinds += [(path, "probability map", mark_of_map) for path in self.maps]
        return [SideFile(path, kind, read_mark) for path, kind, read_mark in kinds if path]


def _measured_again(earlier: Earlier, structures: Earlier | None, task: Task) -> dict[str, float]:
    """The volumes of masks that an earlier call wrote, and that may have been corrected since.

    A corrected mask of tissues gives their volumes, and the mask of structures all others.
    """
    main, skull = earlier.mask, bool(earlier.stamp and earlier.stamp.skull)
    if not (structures and task.tissues):
        return measure(main.voxels, task, main.voxel_ml, skull=skull)
    # An editor may have saved the values as floats.
    label = structures.mask if structures.mask.voxels.dtype == np.uint8 else read_label(structures.mask.path)
    volumes = measure(label.voxels, task, main.voxel_ml, skull=skull)
    if earlier.edited:
        tissues = measure(main.voxels, task.tissues, main.voxel_ml, skull=True)
        whole_brain = volumes["ventricular_csf"] + tissues["gm"] + tissues["wm"]
        corrected = tissues | {"whole_brain": whole_brain, "intracranial": sum(tissues.values())}
        volumes = {name: corrected.get(name, ml) for name, ml in volumes.items()}
    return volumes
