"""Finding scans and their labels in a folder, by their names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.volume import image_suffix


def _ending(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:(?:^|[-_. ])(?:{words}))+$", re.IGNORECASE)


LABEL_ENDING = _ending("d?seg|segmentation|labels?|mask|truth|gt")
SCAN_ENDING = _ending("t1w?|image|img|scan|mri|mprage|brain|stripped")
OTHER_ENDING = _ending("t2w?|flair|pd|dwi|adc|bold|ct|brain_?mask")
LABEL_FOLDERS = {"labels", "labelstr", "labelsts", "masks"}
SORTING_FOLDERS = LABEL_FOLDERS | {"images", "imagestr", "imagests", "scans", "anat"}


@dataclass(frozen=True)
class Case:
    """A subject's scan and the files that are named as its label."""

    name: str
    scan: Path | None
    labels: tuple[Path, ...] = ()

    @property
    def label(self) -> Path | None:
        if len(self.labels) > 1:
            raise InputError(f"{self.name} has several labels: {', '.join(map(str, self.labels))}. Keep one.")
        return self.labels[0] if self.labels else None


def find_cases(folder: Path) -> list[Case]:
    """The cases under `folder`, by name. They may have a folder each or lie side by side."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder. Check the path.")
    groups: dict[tuple[str, ...], dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    labels = set()
    for path in _images(folder):
        parents = path.relative_to(folder).parts[:-1]
        if OTHER_ENDING.search(_stem(path)):
            continue
        if LABEL_ENDING.search(_stem(path)) or LABEL_FOLDERS & {parent.lower() for parent in parents}:
            labels.add(path)
        place = tuple(parent for parent in parents if parent.lower() not in SORTING_FOLDERS)
        groups[place][_subject(path)].append(path)

    cases = []
    for place, subjects in groups.items():
        files = [path for paths in subjects.values() for path in paths]
        if len(files) == 2 and len(labels.intersection(files)) == 1 and "" in subjects:
            subjects = {"": files}  # such as study7.nii.gz beside label.nii.gz
        for subject, paths in subjects.items():
            name = subject or (place[-1] if place else folder.resolve().name)
            scans = [path for path in paths if path not in labels]
            if len(scans) > 1:  # nothing says which of them a label belongs to
                cases += [Case(_stem(scan), scan) for scan in scans]
            else:
                cases.append(Case(name, scans[0] if scans else None, tuple(p for p in paths if p in labels)))
    return sorted(named_apart(cases), key=lambda case: case.name)


def find_scans(inputs: Sequence[Path]) -> list[Case]:
    """The cases that files, case folders and folders of cases stand for, each once and named apart."""
    cases: dict[Path, Case] = {}
    for path in inputs:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder. Check the path.")
        found = find_cases(path) if path.is_dir() else [Case(case_name(path), path)]
        scans = {Path(os.path.abspath(case.scan)): case for case in found if case.scan}
        if not scans:
            raise UsageError(f"{path} holds no T1 scan. Give image files, such as .nii.gz, or folders of them.")
        cases |= scans
    return named_apart(list(cases.values()))


def case_name(path: Path) -> str:
    """The subject in a file's name or, for a name like `t1.nii.gz`, that of its folder."""
    return _subject(path) or Path(os.path.abspath(path)).parent.name


def named_apart(cases: Sequence[Case]) -> list[Case]:
    """Name cases that share a name after the part of their paths that differs."""
    alike = defaultdict(list)
    for case in cases:
        alike[case.name.casefold()].append(Path(os.path.abspath(case.scan or case.labels[0])))
    renamed, seen = [], Counter[str]()
    for case in cases:
        name, paths = case.name, alike[case.name.casefold()]
        if len(paths) > 1:
            path = Path(os.path.abspath(case.scan or case.labels[0]))
            folders = path.parent.relative_to(os.path.commonpath([other.parent for other in paths])).parts
            name = "_".join(dict.fromkeys([*folders, name]))
        while seen[name.casefold()]:
            seen[name.casefold()] += 1
            name = f"{name}_{seen[name.casefold()]}"
        seen[name.casefold()] += 1
        renamed.append(replace(case, name=name))
    return renamed


def _images(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and os.path.realpath(Path(parent, name)) not in visited
        )
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            if image_suffix(path) not in ("", ".img"):  # an .img is reached through its .hdr
                yield path


def _stem(path: Path) -> str:
    return path.name[: len(path.name) - len(image_suffix(path))]


def _subject(path: Path) -> str:
    return SCAN_ENDING.sub("", LABEL_ENDING.sub("", _stem(path)))
