"""`segment`: label scans with a trained model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.cases import STROKE_HINT, Case, find_scans
from fedpipeline.imaging.conform import conform, restore
from fedpipeline.imaging.labels import write_mask
from fedpipeline.imaging.naming import LABEL, names_another_sequence
from fedpipeline.imaging.volume import image_suffix, read_volume
from fedpipeline.inference.model import Model
from fedpipeline.inference.quality import doubt
from fedpipeline.inference.volumes import VolumeTable, measure
from fedpipeline.machine import usable_threads

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Segmentation:
    """One case's outcome. `problem` says why there is no `mask`, or why it should not be believed."""

    case: str
    mask: Path | None = None
    volumes: dict[str, float] = field(default_factory=dict)
    problem: str | None = None


def segment(
    inputs: AnyPath | Sequence[AnyPath],
    out: AnyPath,
    *,
    model: AnyPath | None = None,
    task: str | None = None,
    threads: int | None = None,
    on_case: Callable[[Segmentation], None] | None = None,
) -> list[Segmentation]:
    """Segment skull-stripped scans. A case that fails does not stop the others.

    Args:
        inputs: files, case folders or folders of cases.
        out: for one case, the mask's file. Otherwise a folder, which gets `<case>_dseg.nii.gz` and `volumes.csv`.
        model: a run folder or a bundle's folder. The default is the shipped tissue model.
        task: the task that the model must be for, if it is to be checked.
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
    cases = find_scans(paths, network.task)
    masks = _destinations(cases, out)
    table = None if image_suffix(out) else VolumeTable(out / "volumes.csv", network.task)
    results = []
    for case, mask in zip(cases, masks, strict=True):
        results.append(result := _segment_case(case, network, mask))
        if table:
            table.put(case.name, result.volumes, f"failed: {result.problem}" if result.problem else "ok")
        if on_case:
            on_case(result)
    return results


def _destinations(cases: Sequence[Case], out: Path) -> list[Path]:
    if image_suffix(out) and len(cases) > 1:
        raise UsageError(f"{out} is one file, but there are {len(cases)} cases. Give a folder.")
    if not image_suffix(out) and out.is_file():
        raise UsageError(f"{out} is a file. Give a folder, or a name that ends in .nii.gz.")
    masks = [out] if image_suffix(out) else [out / f"{case.name}_dseg.nii.gz" for case in cases]
    scans = {
        p.resolve() for case in cases for role, files in case.files.items() if not role.startswith(LABEL) for p in files
    }
    for mask in masks:
        if mask.resolve() in scans:
            raise UsageError(f"{mask} is one of the scans, and would be lost. Give the mask another name.")
    return masks


def _segment_case(case: Case, model: Model, destination: Path) -> Segmentation:
    task = model.task
    try:
        paths = case.scans(task)
        channel, pattern = next(iter(task.channels.items()))
        if len(paths) == 1 and not pattern and names_another_sequence(paths[0], channel):
            hint = STROKE_HINT if task.name == "tissue" else "Give that sequence."
            raise InputError(f"{paths[0]} is named as another sequence, but this model reads {channel}. {hint}")
        scans = [read_volume(path) for path in paths]
        image, geometry = conform(scans, task)
        mask = restore(model.predict(image), geometry, task.mask_values)
        write_mask(scans[0], mask, destination, task)
    except InputError as error:
        return Segmentation(case.name, problem=str(error))
    volumes = measure(mask, task, scans[0].voxel_ml)
    problem = doubt(volumes, image, geometry, scans[0].voxel_ml) if task.name == "tissue" else None
    return Segmentation(case.name, destination, volumes, problem)
