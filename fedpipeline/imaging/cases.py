"""Grouping the files in a folder into cases."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.naming import LABEL, LABEL_FOLDERS, SEPARATORS, Naming, subject_in
from fedpipeline.imaging.volume import image_suffix
from fedpipeline.tasks import Task

SORTING_FOLDERS = LABEL_FOLDERS | {"images", "imagestr", "imagests", "scans", "anat", "dwi", "perf"}
STROKE_HINT = "For stroke, no weights are shipped: train some with `run-federation --task stroke`, and pass --model."


@dataclass(frozen=True)
class Case:
    """A subject's files by role: a channel's name, or a label's."""

    name: str
    files: Mapping[str, Sequence[Path]]

    @property
    def labelled(self) -> bool:
        return any(role.startswith(LABEL) for role in self.files)

    def scanned(self, task: Task) -> bool:
        return any(channel in self.files for channel in task.channels)

    def scans(self, task: Task) -> list[Path]:
        """One file for each channel, in the task's order."""
        return [self._one(channel, task.channels[channel] or f"*_{channel}.nii.gz") for channel in task.channels]

    def label(self, task: Task) -> Path | dict[str, Path]:
        """A mask for each class if the case has such, or else its one label map."""
        if any(role.startswith(f"{LABEL}:") for role in self.files):
            return {name: self._one(f"{LABEL}:{name}", f"*_{name}.nii.gz") for name in task.classes}
        return self._one(LABEL, "*_seg.nii.gz")

    def _one(self, role: str, pattern: str) -> Path:
        paths, what = self.files.get(role, ()), role.replace(":", " of ")
        if not paths:
            raise InputError(f"{self.name} has no {what}: nothing like {pattern} goes with {_any_file(self)}. Add it.")
        if len(paths) > 1:
            raise InputError(f"{self.name} has several files as its {what}: {', '.join(map(str, paths))}. Keep one.")
        return paths[0]


def find_cases(folder: Path, task: Task, files: Sequence[Path] | None = None, *, strict: bool = False) -> list[Case]:
    """The cases under `folder`, or among its `files`. They may have a folder each or lie side by side."""
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder. Check the path.")
    relative = [path.relative_to(folder) for path in (_images(folder) if files is None else files)]
    try:
        naming = Naming(task, relative, strict=strict)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
    named = {path: reading for path in relative if (reading := naming.read(path))}
    groups = _by_folder(_by_subject(named, loosely=bool(naming.patterns)), named)
    cases = []
    for group in groups:
        roles = defaultdict(list)
        for path in group:
            roles[named[path][0]].append(folder / path)
        subjects = {named[path][1] for path in group}
        place = _place(Path(os.path.commonpath([path.parent for path in group])))
        # Files that only their folder holds together are named after it.
        subject = min(subjects - {""}, key=len, default="") if "" not in subjects or not place else ""
        cases.append(Case(subject or _folder_name(folder.joinpath(*place)), dict(roles)))
    return sorted(named_apart(cases), key=lambda case: case.name)


def find_scans(inputs: Sequence[Path], task: Task) -> list[Case]:
    """The cases that files, case folders and folders of cases stand for, each once and named apart."""
    for path in inputs:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder. Check the path.")
    files = [Path(os.path.abspath(path)) for path in inputs if not path.is_dir()]
    sources = {path: find_cases(path, task) for path in inputs if path.is_dir()}
    if len(task.channels) == 1:
        sources |= _one_case_each(files, task)
    elif files:
        sources[files[0]] = find_cases(Path(os.path.commonpath([path.parent for path in files])), task, files)
    cases: dict[Path, Case] = {}
    for path, found in sources.items():
        if not (scanned := [case for case in found if case.scanned(task)]):
            wanted = ", ".join(pattern or f"*_{name}.nii.gz" for name, pattern in task.channels.items())
            raise UsageError(
                f"{path} holds no scan like {wanted}. {STROKE_HINT if task.name == 'tissue' else ''}".strip()
            )
        cases |= {_any_file(case): case for case in scanned}
    return named_apart(list(cases.values()))


def _one_case_each(files: Sequence[Path], task: Task) -> dict[Path, list[Case]]:
    """A file that is asked for is a scan whatever its name, unless it is the label of another, as a shell's * gives."""
    naming = Naming(task, files)
    readings = {path: naming.read(Path(path.name)) or ("", "") for path in files}
    names = {path: subject or case_name(path) for path, (_, subject) in readings.items()}
    scanned = {(path.parent, names[path]) for path in files if not readings[path][0].startswith(LABEL)}
    return {
        path: [Case(names[path], dict.fromkeys(task.channels, (path,)))]
        for path in files
        if not (readings[path][0].startswith(LABEL) and (path.parent, names[path]) in scanned)
    }


def case_name(path: Path) -> str:
    """The subject in a file's name or, for a name like `t1.nii.gz`, that of its folder."""
    return subject_in(path) or _folder_name(path.parent)


def named_apart(cases: Sequence[Case]) -> list[Case]:
    """Name cases that share a name after the part of their paths that differs."""
    alike = defaultdict(list)
    for case in cases:
        alike[case.name.casefold()].append(_any_file(case).parent)
    shared = {name: os.path.commonpath(folders) for name, folders in alike.items() if len(folders) > 1}
    renamed, seen = [], Counter[str]()
    for case in cases:
        name = case.name
        if name.casefold() in shared:
            name = "_".join(dict.fromkeys([*_place(_any_file(case).parent.relative_to(shared[name.casefold()])), name]))
        while seen[name.casefold()]:
            seen[name.casefold()] += 1
            name = f"{name}_{seen[name.casefold()]}"
        seen[name.casefold()] += 1
        renamed.append(replace(case, name=name))
    return renamed


Named = Mapping[Path, tuple[str, str]]  # role and subject


def _by_subject(named: Named, *, loosely: bool) -> list[list[Path]]:
    """Join the files that name one subject: from any folders if that leaves no doubt, or else within each.

    `loosely`, a name also joins the longest that starts it, since a pattern's `*` may take in more than the subject.
    """
    roles = defaultdict(set)
    for role, subject in named.values():
        roles[subject].add(role)
    subjects = defaultdict(list)
    for path, (_, subject) in named.items():
        starts = [subject[: cut.start()] for cut in re.finditer(f"[{SEPARATORS}]", subject)] if loosely else []
        subjects[next((s for s in starts[::-1] if s in roles and not roles[s] & roles[subject]), subject)].append(path)
    groups = defaultdict(list)
    for subject, paths in subjects.items():
        unique = subject and len({named[path][0] for path in paths}) == len(paths)
        for path in paths:
            groups[subject, () if unique else _place(path.parent)].append(path)
    return list(groups.values())


def _by_folder(groups: list[list[Path]], named: Named) -> list[list[Path]]:
    """Join all that a folder holds, if no role repeats and no two names disagree. The deepest folders go first."""
    inside = defaultdict(list)
    for group in groups:
        common = Path(os.path.commonpath([path.parent for path in group]))
        for folder in (common, *common.parents):
            inside[folder].append(group)
    for folder in sorted(inside, key=lambda folder: -len(folder.parts)):
        held = [group for group in inside[folder] if group]
        roles = [role for group in held for role in {named[path][0] for path in group}]
        if len(roles) == len(set(roles)) and sum(any(named[path][1] for path in group) for group in held) <= 1:
            for group in held[1:]:
                held[0].extend(group)
                group.clear()
    return [group for group in groups if group]


def _place(folder: Path) -> tuple[str, ...]:
    return tuple(part for part in folder.parts if part.lower() not in SORTING_FOLDERS)


def _folder_name(folder: Path) -> str:
    """The nearest folder that names a case. A session's goes with its subject's."""
    *_, outer, name = "", "", *_place(Path(os.path.abspath(folder)))[1:]
    return f"{outer}_{name}" if name.startswith("ses-") else name or "scan"


def _any_file(case: Case) -> Path:
    return Path(os.path.abspath(min(case.files.items(), key=lambda item: (item[0].startswith(LABEL), item[0]))[1][0]))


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
