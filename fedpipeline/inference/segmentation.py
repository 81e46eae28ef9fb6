"""`segment`: label scans with a trained model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.cases import Case, find_scans
from fedpipeline.imaging.volume import image_suffix, read_volume, write_volume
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
    threads: int | None = None,
    on_case: Callable[[Segmentation], None] | None = None,
) -> list[Segmentation]:
    """Segment skull-stripped T1 scans. A case that fails does not stop the others.

    Args:
        inputs: files, case folders or folders of cases.
        out: for one case, the mask's file. Otherwise a folder, which gets `<case>_dseg.nii.gz` and `volumes.csv`.
        model: a run folder or a bundle's folder. The default is the shipped tissue model.
        threads: CPU cores to use. The default is all.
        on_case: called with each outcome as it is ready.
    """
    out = Path(out)
    cases = find_scans([Path(path) for path in ([inputs] if isinstance(inputs, str | PathLike) else inputs)])
    masks = _destinations(cases, out)
    table = None if image_suffix(out) else VolumeTable(out / "volumes.csv")
    network = Model(None if model is None else Path(model), threads=usable_threads(threads))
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
    scans = {case.scan.resolve() for case in cases if case.scan}
    for mask in masks:
        if mask.resolve() in scans:
            raise UsageError(f"{mask} is one of the scans, and would be lost. Give the mask another name.")
    return masks


def _segment_case(case: Case, model: Model, destination: Path) -> Segmentation:
    assert case.scan
    try:
        scan = read_volume(case.scan)
        mask, foreground_ml = model.predict(scan)
        write_volume(replace(scan, voxels=mask, path=destination))
    except InputError as error:
        return Segmentation(case.name, problem=str(error))
    volumes = measure(mask, model.classes, scan.voxel_ml)
    return Segmentation(case.name, destination, volumes, doubt(volumes, foreground_ml))
