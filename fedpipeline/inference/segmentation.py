"""`segment`: label scans with a trained model."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from nibabel.filebasedimages import FileBasedImage

from fedpipeline.datasets.cases import Case, case_name, sequence_of
from fedpipeline.datasets.diffusion_files import with_diffusion_maps
from fedpipeline.datasets.file_names import LABEL, structures_beside
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.datasets.unused import Unused
from fedpipeline.errors import InputError, UsageError
from fedpipeline.inference.model import Model
from fedpipeline.inference.outputs import Destination, Prediction, Segmentation
from fedpipeline.inference.stamps import MASK_ENDING
from fedpipeline.inference.tables import VolumeTable
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.volume import files_of, image_suffix, read_volume
from fedpipeline.machine import cores, usable_threads
from fedpipeline.parallel import abandoning, lanes, side_by_side
from fedpipeline.storage import AnyPath, numbered
from fedpipeline.tasks import TISSUE, Task
from fedpipeline.tasks.builtin import NO_WEIGHTS_HINT

Input = AnyPath | FileBasedImage | Mapping[str, AnyPath | FileBasedImage]


def segment(
    inputs: Input | Sequence[Input],
    out: AnyPath | None = None,
    *,
    model: AnyPath | None = None,
    task: str | None = None,
    series: str | int | None = None,
    overlay: bool = False,
    probabilities: bool = False,
    threads: int | None = None,
    on_case: Callable[[Segmentation], None] | None = None,
    on_unused: Callable[[Unused], None] | None = None,
) -> list[Segmentation]:
    """Segment scans, with or without skull. A failed case does not stop the others, and a done one is skipped.

    Args:
        inputs: files, DICOM folders or zips, case folders, folders of cases or nibabel images. A case of several
            sequences may also be a mapping from each channel's name to its file or image. So may a T2 or a FLAIR
            that has no name to say so, as in `{"flair": image}`.
        out: for one case, the mask's file. Otherwise a folder, which gets `<case>_dseg.nii.gz` and `volumes.csv`.
            The shipped model also writes `<case>_desc-structures_dseg.nii.gz`, and a DICOM series gets a DICOM SEG,
            named as its mask. With None nothing is written, and each result holds its mask as an `image`.
        model: a run folder or a bundle's folder. The default is the shipped model.
        task: the task that the model must be for, if it is to be checked.
        series: the DICOM series to take, by number or a part of the description; for several, a list between commas,
            in which each may name its channel, as in `dwi=3,adc=7`.
        overlay: also write a PNG of each mask on its scan.
        probabilities: also write each class's probability map.
        threads: CPU cores to use. The default is all.
        on_case: called with each outcome as it is ready.
        on_unused: called with each file, folder or series that is not used. A patient of whom nothing can be used is
            a failed case instead.
    """
    threads = usable_threads(threads)
    network = Model(None if model is None else Path(model))
    if task not in (None, network.task.name, network.task.tissues and TISSUE.name):
        hint = "" if model else f" {NO_WEIGHTS_HINT}"
        raise UsageError(f"The task is given as '{task}', but the model is for {network.task.name}.{hint}")
    given = [inputs] if isinstance(inputs, str) or not isinstance(inputs, Sequence) else inputs
    cases = _cases(given, network.task, None if series is None else str(series), on_unused)
    place = None if out is None else _place(Path(out), cases, network.task)
    if place is None and (overlay or probabilities):
        raise UsageError("Overlays and probability maps are files. Give `out`.")
    table = VolumeTable(place, network.task, network.name) if place and not image_suffix(place) else None
    # Where cores were asked to stay free, the other cases' reading and writing count against the limit.
    pool = ThreadPoolExecutor(threads if threads == cores() else threads + 1 - lanes(len(cases), threads))
    names = frozenset(case.name for case in cases)
    destination = Destination(place, network.task, network.digest, names, overlay, probabilities) if place else None
    results = []
    with side_by_side(partial(_outcome, network, pool, destination), cases, threads) as outcomes, abandoning(pool):
        for result in outcomes:
            # A failed case keeps its earlier row if the mask that the row describes is still there.
            if table and (result.mask or not table.path.with_name(result.case + MASK_ENDING).exists()):
                quality = f"failed: {result.problem}" if result.problem else "ok"
                if earlier_table := table.put(result.case, result.volumes, quality, result.sequence):
                    result = replace(result, others=(*result.others, earlier_table))
            results.append(result)
            if on_case:
                on_case(result)
    return results


def _cases(
    inputs: Sequence[Input], task: Task, series: str | None, on_unused: Callable[[Unused], None] | None
) -> list[Case]:
    """Those of paths first, then the others in their order."""
    paths = [Path(each) for each in inputs if not isinstance(each, FileBasedImage | Mapping)]
    cases = find_scans(paths, task, series=series, on_unused=on_unused)
    for each in (each for each in inputs if isinstance(each, FileBasedImage | Mapping)):
        named = each if isinstance(each, Mapping) else {next(iter(task.channels)): each}
        sequence = None
        if task.stand_ins and (known := [name for name in (*task.channels, *task.stand_ins) if name in named]):
            sequence = known[0] if isinstance(each, Mapping) else None
            named = {next(iter(task.channels)): named[known[0]]}
        given = {name: [image if isinstance(image, FileBasedImage) else Path(image)] for name, image in named.items()}
        if set(files := with_diffusion_maps(given, task)) != set(task.channels):
            raise UsageError(f"The model reads {list(task.channels)}. Give a mapping with an image for each.")
        name, taken = case_name(files[next(iter(task.channels))][0]), {case.name for case in cases}
        free = next(path.name for path in numbered(Path(name)) if path.name not in taken)
        cases.append(Case(free, files, sequence=sequence))
    return cases


def _place(out: Path, cases: Sequence[Case], task: Task) -> Path:
    """The mask's file or the masks' folder, if nothing is lost by writing there."""
    if out.suffix == ".dcm":
        if not all(isinstance(each, Series) for role in task.channels for each in cases[0].files.get(role, ())):
            raise UsageError(f"{out} would be a DICOM SEG, which needs a DICOM series as its source. Use .nii.gz.")
        out = out.with_suffix(".nii.gz")
    if image_suffix(out) and len(cases) > 1:
        raise UsageError(f"{out} is one file, but there are {len(cases)} cases. Give a folder.")
    if not image_suffix(out) and out.is_file():
        raise UsageError(f"{out} is a file. Give a folder, or a name that ends in .nii.gz.")
    sources = [each for case in cases for role in case.files if not role.startswith(LABEL) for each in case.files[role]]
    scans = {path.resolve() for source in sources for path in files_of(source)}
    for mask in [out] if image_suffix(out) else [out / f"{case.name}{MASK_ENDING}" for case in cases]:
        if mask.resolve() in scans or structures_beside(mask).resolve() in scans:
            raise UsageError(f"{mask} is one of the scans, and would be lost. Give the mask another name.")
    return out


def _outcome(model: Model, pool: Executor, destination: Destination | None, case: Case) -> Segmentation:
    def predict() -> Prediction:
        return model.predict([read_volume(source) for source in sources], sequence, pool)

    try:
        sources = case.scans_to_segment(model.task)
        sequence = case.sequence or sequence_of(sources[0], model.task)
        if destination:
            return destination.store(case.name, sources, sequence, predict)
        return predict().in_memory(case.name)
    except (InputError, MemoryError) as error:
        return Segmentation.failed(case.name, error)
