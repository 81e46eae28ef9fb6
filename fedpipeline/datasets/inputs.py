"""The cases that the files and folders given to `segment` stand for."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedpipeline.datasets.cases import Case, any_file, case_name, with_distinct_names
from fedpipeline.datasets.file_names import LABEL, Naming, stand_in_named, stem
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.listing import Listing
from fedpipeline.errors import UsageError
from fedpipeline.tasks import Task


def find_scans(inputs: Sequence[Path], task: Task, *, series: str | None = None) -> list[Case]:
    """The cases that files, case folders and folders of cases stand for, each once and with a name of its own.

    A DICOM file stands for its series.
    """
    for path in inputs:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder. Check the path.")
    sources = {path: find_cases(path, task, series=series) for path in inputs if path.is_dir()}
    listing = Listing.of_files([Path(os.path.abspath(path)) for path in inputs if not path.is_dir()])
    if len(task.channels) == 1:
        sources |= _one_case_each(listing.images, task)
        listing = replace(listing, images=[])
    if files := [*listing.images, *(each.path for each in listing.series)]:
        common = Path(os.path.commonpath([path.parent for path in files]))
        only = listing.series[0].number if len(listing.series) == len(task.channels) == 1 else None
        sources[files[0]] = find_cases(common, task, listing, series=series or only)
    cases: dict[Path, Case] = {}
    for path, found in sources.items():
        if not (scanned := [case for case in found if case.scanned(task)]):
            wanted = ", ".join(pattern or f"*_{name}.nii.gz" for name, pattern in task.channels.items())
            raise UsageError(f"{path} holds no DICOM series, and no scan like {wanted}. {task.hint}")
        cases |= {any_file(case): case for case in scanned}
    return with_distinct_names(list(cases.values()))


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
