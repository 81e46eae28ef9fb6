"""Giving each DICOM SEG in a folder to the case whose label it is."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedpipeline.datasets.cases import Case, any_file, case_name
from fedpipeline.datasets.file_names import LABEL, subject_in
from fedpipeline.errors import InputError
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.segmentations import SegHeader, seg_header
from fedpipeline.io.tissue_labels import drawable_classes
from fedpipeline.io.volume import Source, digest_of_voxels, read_volume
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import class_meant


def with_segmentations(cases: Sequence[Case], files: Sequence[Path], folder: Path, task: Task) -> list[Case]:
    """The cases, labelled by the DICOM SEG `files`. One that has no scan is a case of its own.

    A label in an image file comes first, and another tool's SEG comes before one that `segment` wrote.
    """
    by_name = {case.name: case for case in cases}
    found: dict[str, dict[Path, SegHeader]] = defaultdict(dict)
    for path in files:
        # Reading it as a label will name a file whose header is broken.
        header = seg_header(path) or SegHeader(frozenset(), {}, is_ours=False)
        found[_owner(path, header, cases, folder)][path] = header
    for name, segs in found.items():
        case = by_name.get(name, Case(name, {}))
        others = {path: header for path, header in segs.items() if not header.is_ours}
        if others and LABEL in case.files and all(map(_is_our_unedited_mask, case.files[LABEL])):
            case = replace(case, files={role: each for role, each in case.files.items() if role != LABEL})
        if not case.labelled:
            by_name[name] = replace(case, files={**case.files, **_by_role(others or segs, task)})
    return list(by_name.values())


def _is_our_unedited_mask(label: Source) -> bool:
    try:
        mask = read_volume(label)
    except InputError:  # reading it as a label will name it
        return False
    return bool(mask.stamp) and digest_of_voxels(mask.voxels) in mask.stamp


def _by_role(segs: Mapping[Path, SegHeader], task: Task) -> dict[str, list[Path]]:
    """Several files that hold one class each are its masks. Any other file is a label of all classes."""
    masks = defaultdict(list)
    for path, header in segs.items():
        [texts, *others] = list(header.names.values()) or [[]]
        name = next(filter(None, (class_meant(text, drawable_classes(task)) for text in texts)), None)
        if others or not name or len(segs) == 1:
            return {LABEL: list(segs)}
        masks[f"{LABEL}:{name}"].append(path)
    return masks


def _owner(path: Path, header: SegHeader, cases: Sequence[Case], folder: Path) -> str:
    """The case whose series the SEG refers to, or else the one of its name, or else the only one in its folder."""

    def series_of(case: Case) -> set[str]:
        return {each.uid for sources in case.files.values() for each in sources if isinstance(each, Series)}

    name, referred = case_name(path), [case for case in cases if series_of(case) & header.series]
    candidates = referred or cases
    if len(referred) == 1 or any(case.name == name for case in candidates):
        return referred[0].name if len(referred) == 1 else name
    # It may lie in a subfolder of its case's. In the site's own folder, a name such as `02_seg.dcm` is someone else's.
    homes = [each for each in path.parents if folder in each.parents]
    if path.parent == folder and not subject_in(path):
        homes = [folder]
    for home in homes[:2]:
        if near := [case for case in candidates if Path(os.path.abspath(home)) in any_file(case).parents]:
            return near[0].name if len(near) == 1 else name
    return name
