"""All that is written for one case. `segment` and the bundles both come here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image

from fedpipeline.errors import InputError
from fedpipeline.inference.measurements import measure
from fedpipeline.inference.quality import doubt
from fedpipeline.inference.stamps import Earlier, Stamp, digest_of_voxels
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.labels import note_of
from fedpipeline.io.volume import Source, Volume, as_nifti, without_suffix, write_volume
from fedpipeline.preprocessing.conform import Geometry, restore_map
from fedpipeline.tasks import Task

MAP_NOTE = "probability of one class"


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


@dataclass(frozen=True, eq=False)
class Prediction:
    """A conformed `image` with its `probabilities`, and the `mask` on the grid of its first `scan`."""

    task: Task
    scan: Volume
    image: np.ndarray
    geometry: Geometry
    probabilities: np.ndarray
    mask: np.ndarray

    @property
    def doubt(self) -> str | None:
        return doubt(self.image, self.geometry, self.probabilities, self.task)

    def in_memory(self, case: str) -> Segmentation:
        image = as_nifti(replace(self.scan, voxels=self.mask, note=note_of(self.task), stamp=""))
        return Segmentation(case, None, measure(self.mask, self.task, self.scan.voxel_ml), self.doubt, image=image)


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
            [mask.with_name(f"{base}_label-{name}_probseg.nii.gz") for name in task.classes if maps],
        )

    @property
    def others(self) -> tuple[Path, ...]:
        return tuple(path for path in (self.seg, self.overlay, *self.maps) if path)

    def write(self, case: str, prediction: Prediction, stamp: Stamp) -> Segmentation:
        """The mask comes last, so that a case that has one is whole."""
        task, scan, problem = prediction.task, prediction.scan, prediction.doubt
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
        for path, probability in zip(self.maps, prediction.probabilities[1:], strict=False):
            voxels = restore_map(probability, prediction.geometry).clip(0, 1)
            write_volume(replace(scan, voxels=voxels, path=path, note=MAP_NOTE, stamp=""))
        stamp = replace(stamp, voxels=digest_of_voxels(prediction.mask), passed=not problem)
        write_volume(replace(scan, voxels=prediction.mask, path=self.mask, note=note_of(task), stamp=str(stamp)))
        volumes, others = measure(prediction.mask, task, scan.voxel_ml), tuple(filter(Path.exists, self.others))
        return Segmentation(case, self.mask, volumes, problem, others, series=str(scan.series) if scan.series else None)
