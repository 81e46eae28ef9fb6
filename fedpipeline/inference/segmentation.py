"""`segment`: label scans with a trained model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.cases import STROKE_HINT, Case, find_scans
from fedpipeline.imaging.naming import LABEL
from fedpipeline.imaging.volume import files_of, image_suffix, read_volume
from fedpipeline.inference.model import Model
from fedpipeline.inference.outputs import Outputs, Segmentation
from fedpipeline.inference.stamps import MASK_ENDING, Earlier, Stamp, free_name
from fedpipeline.inference.volumes import VolumeTable, measure
from fedpipeline.machine import usable_threads
from fedpipeline.storage import AnyPath


def segment(
    inputs: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    *,
    model: AnyPath | None = None,
    task: str | None = None,
    series: str | int | None = None,
    overlay: bool = False,
    probabilities: bool = False,
    threads: int | None = None,
    on_case: Callable[[Segmentation], None] | None = None,
) -> list[Segmentation]:
    """Segment scans, with or without skull. A failed case does not stop the others, and a done one is skipped.

    Args:
        inputs: files, DICOM folders, case folders or folders of cases.
        out: for one case, the mask's file. Otherwise a folder, which gets `<case>_dseg.nii.gz` and `volumes.csv`.
            A DICOM series also gets a DICOM SEG, named as its mask.
        model: a run folder or a bundle's folder. The default is the shipped tissue model.
        task: the task that the model must be for, if it is to be checked.
        series: the DICOM series to take, by its number or a part of its description.
        overlay: also write a PNG of each mask on its scan.
        probabilities: also write each class's probability map.
        threads: CPU cores to use. The default is all.
        on_case: called with each outcome as it is ready.
    """
    out = Path(out)
    if task == "stroke" and model is None:
        raise UsageError(STROKE_HINT)
    network = Model(None if model is None else Path(model), threads=usable_threads(threads))
    if task not in (None, network.task.name):
        raise UsageError(f"The task is given as '{task}', but the model is for {network.task.name}.")
    paths = [Path(path) for path in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    cases = find_scans(paths, network.task, series=None if series is None else str(series))
    if out.suffix == ".dcm":
        if any(isinstance(source, Path) for role in network.task.channels for source in cases[0].files.get(role, ())):
            raise UsageError(f"{out} would be a DICOM SEG, which needs a DICOM series as its source. Use .nii.gz.")
        out = out.with_suffix(".nii.gz")
    _require_room(cases, out)
    table = None if image_suffix(out) else VolumeTable(out / "volumes.csv", network.task)
    batch, results = _Batch(network, out, {case.name for case in cases}, overlay, probabilities), []
    for case in cases:
        results.append(result := batch.outcome(case))
        if table:
            table.put(result.case, result.volumes, f"failed: {result.problem}" if result.problem else "ok")
        if on_case:
            on_case(result)
    return results


def _require_room(cases: Sequence[Case], out: Path) -> None:
    if image_suffix(out) and len(cases) > 1:
        raise UsageError(f"{out} is one file, but there are {len(cases)} cases. Give a folder.")
    if not image_suffix(out) and out.is_file():
        raise UsageError(f"{out} is a file. Give a folder, or a name that ends in .nii.gz.")
    sources = [each for case in cases for role in case.files if not role.startswith(LABEL) for each in case.files[role]]
    scans = {path.resolve() for source in sources for path in files_of(source)}
    for mask in [out] if image_suffix(out) else [out / f"{case.name}{MASK_ENDING}" for case in cases]:
        if mask.resolve() in scans:
            raise UsageError(f"{mask} is one of the scans, and would be lost. Give the mask another name.")


@dataclass(frozen=True)
class _Batch:
    model: Model
    out: Path
    names: set[str]
    overlay: bool
    maps: bool

    def outcome(self, case: Case) -> Segmentation:
        name, task = case.name, self.model.task
        try:
            sources = case.scans_to_segment(task)
            stamp = Stamp.of(sources, self.model.digest)
            if image_suffix(self.out):
                path, earlier = self.out, Earlier.at(self.out)
            else:
                name, earlier = free_name(self.out, name, stamp, self.names)
                path = self.out / f"{name}{MASK_ENDING}"
            outputs = Outputs.beside(path, sources[0], task, overlay=self.overlay, maps=self.maps)
            if earlier and earlier.is_done(stamp) and all(other.exists() for other in outputs.others):
                volumes = measure(earlier.mask.voxels, task, earlier.mask.voxel_ml)
                return Segmentation(name, path, volumes, others=outputs.others, skipped=True)
            if earlier:
                earlier.require_replaceable()
            return outputs.write(name, self.model.predict([read_volume(source) for source in sources]), stamp)
        except InputError as error:
            return Segmentation(name, problem=" ".join(str(error).splitlines()))
        except MemoryError:
            return Segmentation(name, problem="it does not fit in this computer's memory. Crop or resample it.")
