"""The cases that the files and folders given to `segment` stand for."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fedpipeline.datasets.cases import Case, any_file, case_name, folder_name, with_distinct_names
from fedpipeline.datasets.file_names import LABEL, Naming, stand_in_named, stem
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.listing import Listing
from fedpipeline.datasets.series_choice import UNFIT
from fedpipeline.datasets.unused import Unused, unused_in
from fedpipeline.errors import UsageError
from fedpipeline.io.archives import ZippedFile, is_zip
from fedpipeline.io.dicom_dir import is_dicomdir
from fedpipeline.io.dicom_series import Series
from fedpipeline.tasks import Task


def find_scans(
    inputs: Sequence[Path], task: Task, *, series: str | None = None, on_unused: Callable[[Unused], None] | None = None
) -> list[Case]:
    """The cases that files, case folders and folders of cases stand for, each once and with a name of its own.

    A DICOM file stands for its series, and a DICOMDIR for its folder. A patient of whom nothing can be used is a case
    with a `problem`. All else that is not used is passed to `on_unused`.
    """
    for path in inputs:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder. Check the path.")
    inputs = [path.parent if is_dicomdir(path) else path for path in inputs]
    found = {path: _in_folder(path, task, Listing.of(path), series) for path in inputs if path.is_dir()}
    files = [Path(os.path.abspath(path)) for path in inputs if not path.is_dir()]
    listing = Listing.of_files(files)
    if len(task.channels) == 1:
        found |= {path: (cases, []) for path, cases in _one_case_each(listing.images, task).items()}
        listing = replace(listing, images=[])
    if rest := [*listing.images, *(each.path for each in listing.series), *(each.path for each in listing.unread)]:
        rest = [path.archive if isinstance(path, ZippedFile) else path for path in rest]
        if len(files) == len(task.channels) == 1 and listing.series and not is_zip(files[0]):
            series = series or _choice_by(files[0], listing.series)
        found[rest[0]] = _in_folder(Path(os.path.commonpath([path.parent for path in rest])), task, listing, series)
    cases = {any_file(case): case for own, _ in found.values() for case in own}
    for path, (own, unused) in found.items():
        if not own:
            wanted = ", ".join(pattern or f"*_{name}.nii.gz" for name, pattern in task.channels.items())
            reasons = (str(each).removesuffix(task.hint).strip() for each in unused[:5])
            problem = " ".join([f"{path} holds no DICOM series, and no scan like {wanted}.", *reasons, task.hint])
            if not cases:
                raise UsageError(problem)
            name = folder_name(path) if path.is_dir() else path.stem
            cases[Path(os.path.abspath(path))] = Case(name, {UNFIT: [path]}, problem=problem)
            continue
        left_out = defaultdict(list)
        for each in unused:
            if each.patient:
                left_out[each.patient].append(each)
            elif on_unused:
                on_unused(each)
        for name, parts in left_out.items():
            case = Case(name, {UNFIT: [parts[0].path]}, problem=" ".join(map(str, parts)))
            cases.setdefault(any_file(case), case)
    return with_distinct_names(list(cases.values()))


def _in_folder(folder: Path, task: Task, listing: Listing, series: str | None) -> tuple[list[Case], list[Unused]]:
    cases = find_cases(folder, task, listing, series=series)
    return [case for case in cases if case.scanned(task)], unused_in(folder, task, listing, cases)


def _choice_by(file: Path, series: Sequence[Series]) -> str:
    """One DICOM file chooses its series or, if it is in one part of that alone, the part."""
    holding = [each for each in series if file in each.paths]
    return holding[0].handle if len(holding) == 1 else series[0].number


def _one_case_each(files: Sequence[Path], task: Task) -> dict[Path, list[Case]]:
    """A file that is asked for is a scan whatever its name, unless it is the label of another, as a shell's * gives."""
    naming = Naming(task, files)
    readings = {path: naming.read(Path(path.name)) or ("", "") for path in files}
    names = {path: subject or case_name(path) for path, (_, subject) in readings.items()}
    scanned = {(path.parent, names[path]) for path in files if not readings[path][0].startswith(LABEL)}
    # Each of a subject's sequences that is asked for gets a mask. The stand-ins keep their whole names.
    scans = Counter((path.parent, names[path]) for path in files if not readings[path][0].startswith(LABEL))
    for path in (path for path in files if stand_in_named(path, task) and scans[path.parent, names[path]] > 1):
        names[path] = stem(path)
    return {
        path: [Case(names[path], dict.fromkeys(task.channels, (path,)))]
        for path in files
        if not (readings[path][0].startswith(LABEL) and (path.parent, names[path]) in scanned)
    }
