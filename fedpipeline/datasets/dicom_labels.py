"""Giving each DICOM SEG in a folder to the case whose label it is."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedpipeline.datasets.cases import Case, any_file, case_name
from fedpipeline.datasets.file_names import LABEL, subject_in
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.segmentations import SegHeader, seg_header


def with_segmentations(cases: Sequence[Case], files: Sequence[Path], folder: Path) -> list[Case]:
    """The cases, labelled by those of the `files` that are a DICOM SEG. One that has no scan is a case of its own.

    A label in an image file comes first, and another tool's SEG comes before one that `segment` wrote.
    """
    by_name, found = {case.name: case for case in cases}, defaultdict(list)
    for path in files:
        if header := seg_header(path):
            found[_owner(path, header, cases, folder)].append((header.is_ours, path))
    for name, segs in found.items():
        if not (case := by_name.get(name, Case(name, {}))).labelled:
            labels = [path for is_ours, path in segs if not is_ours] or [path for _, path in segs]
            by_name[name] = replace(case, files={**case.files, LABEL: labels})
    return list(by_name.values())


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
