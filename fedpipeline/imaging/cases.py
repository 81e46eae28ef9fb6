"""Grouping the files in a folder into cases."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedpipeline.errors import InputError, UsageError, each_of
from fedpipeline.imaging.annotations import FINAL, identifier, tag_of
from fedpipeline.imaging.layouts import Description, Named, with_bids_entities, with_numbered_channels
from fedpipeline.imaging.listing import Listing
from fedpipeline.imaging.naming import LABEL, SEPARATORS, SORTING_FOLDERS, Naming, names_another_sequence, subject_in
from fedpipeline.imaging.register import Register
from fedpipeline.imaging.studies import UNFIT, Study, studies_in
from fedpipeline.imaging.volume import Source, image_suffix, path_of
from fedpipeline.tasks import Task

STROKE_HINT = "For stroke, no weights are shipped: train some with `run-federation --task stroke`, and pass --model."


@dataclass(frozen=True)
class Case:
    """A subject's files by role: a channel's name, or a label's. `values` are its data set's for each class."""

    name: str
    files: Mapping[str, Sequence[Source]]
    values: Mapping[str, Sequence[int]] | None = None

    @property
    def labelled(self) -> bool:
        return any(role.startswith(LABEL) for role in self.files)

    def scanned(self, task: Task) -> bool:
        return any(channel in self.files for channel in (*task.channels, UNFIT))

    def scans(self, task: Task) -> list[Source]:
        """One file or DICOM series for each channel, in the task's order."""
        return each_of(lambda name: self._one(name, task.channels[name] or f"*_{name}.nii.gz"), task.channels)

    def scans_to_segment(self, task: Task) -> list[Source]:
        """As `scans`, but a lone file whose name says that it is another sequence is refused."""
        scans, (channel, pattern) = self.scans(task), next(iter(task.channels.items()))
        if len(scans) == 1 and not pattern and isinstance(scans[0], Path) and names_another_sequence(scans[0], channel):
            hint = STROKE_HINT if task.name == "tissue" else "Give that sequence."
            raise InputError(f"{scans[0]} is named as another sequence, but this model reads {channel}. {hint}")
        return scans

    def label(self, task: Task) -> Source | dict[str, Source]:
        """A mask for each class if the case has such, or else its one label map."""
        if any(role.startswith(f"{LABEL}:") for role in self.files):
            return {name: self._one(f"{LABEL}:{name}", f"*_{name}.nii.gz") for name in task.classes}
        return self._one(LABEL, "*_seg.nii.gz")

    def _one(self, role: str, pattern: str) -> Source:
        sources, what = self.files.get(role, ()), role.replace(":", " of ")
        listed = "; ".join(map(str, sources or self.files.get(UNFIT, ())))
        if len(sources) == 1:
            return sources[0]
        if any(not isinstance(each, Path) for each in sources) or (UNFIT in self.files and not sources):
            raise InputError(
                f"{self.name} has {'several series that fit' if sources else 'no MR series that fits'} as its {what}: "
                f"{listed}. Choose with --series NUMBER or, for training, with a pattern under `channels`."
            )
        if not sources:
            raise InputError(f"{self.name} has no {what}: nothing like {pattern} goes with {_any_file(self)}. Add it.")
        raise InputError(f"{self.name} has several files as its {what}: {listed}. Keep one.")


def find_cases(
    folder: Path, task: Task, listing: Listing | None = None, *, strict: bool = False, series: str | None = None
) -> list[Case]:
    """The cases under `folder`, or in a `listing` of some of it. They may have a folder each or lie side by side.

    `series` picks among DICOM series, by number or by a part of the description.
    """
    listing, description = listing or Listing.of(folder), Description.of(folder)
    sources: dict[Path, Source] = {path.relative_to(folder): path for path in listing.images}
    submitted = [folder / path for path in sources if tag_of(path) == FINAL]
    sources = {path: source for path, source in sources.items() if not tag_of(path)}
    try:
        naming = Naming(task, list(sources), strict=strict and not (listing.series or submitted))
    except InputError as error:
        raise InputError(f"{folder}: {error}") from error
    named = {path: reading for path in sources if (reading := naming.read(path))}
    if not naming.patterns.keys() & task.channels.keys():
        named = with_numbered_channels(sources, named, description, task)
    named = with_bids_entities(named)
    chosen: dict[Path, list[Source]] = {}
    names = {}
    scans = {path: subject for path, (role, subject) in named.items() if role in task.channels and image_suffix(path)}
    for study in studies_in(folder, listing.series, {subject for _, subject in named.values()}):
        if files := _conversions(study, folder, scans):
            if series is None:
                continue
            named = {path: reading for path, reading in named.items() if path not in files}
        for role, fitting in study.by_role(task, series).items():
            # A role's series stand in the folder of their study as if they were one file, named after it.
            named[study.home / role] = role, "" if study.home.name.lower() in SORTING_FOLDERS else study.home.name
            chosen[study.home / role], names[study.home / role] = list(fitting), study.name
    cases = []
    for group in _by_folder(_by_subject(named, loosely=bool(naming.patterns)), named):
        roles: dict[str, list[Source]] = defaultdict(list)
        for path in group:
            roles[named[path][0]] += chosen.get(path) or [sources[path]]
        subjects = {named[path][1] for path in group}
        place = _place(Path(os.path.commonpath([path.parent for path in group])))
        # Files that only their folder holds together are named after it.
        subject = min(subjects - {""}, key=len, default="") if "" not in subjects or not place else ""
        name = next(filter(None, map(names.get, group)), None) or subject or _folder_name(folder.joinpath(*place))
        cases.append(Case(name, dict(roles), description.values(task)))
    return sorted(_with_submitted(named_apart(cases), submitted, task), key=lambda case: case.name)


def _conversions(study: Study, folder: Path, scans: Mapping[Path, str]) -> list[Path]:
    """Of the image files in `scans`, each with its subject, those of this study's case. They are read instead."""
    name, home = _folder_name(folder / study.home), study.home
    return [path for path, subject in scans.items() if subject == name or (not subject and home in path.parents)]


def served_cases(site: Path, cases: Sequence[Case], task: Task) -> dict[str, str]:
    """The case for each name under which MONAI Label serves a site's scans, or their copies."""
    scans = [(case.name, each) for case in cases for each in case.files.get(next(iter(task.channels), ""), ())]
    scans = [(name, each) for name, each in scans if site in path_of(each).parents]
    register, beside = (
        Register(site),
        {identifier(path_of(each)): n for n, each in scans if path_of(each).parent == site},
    )
    named = {name: name for name, _ in scans} | beside
    return {key: name for key, name in named.items() if key not in register.entries} | register.owners(scans)


def _with_submitted(cases: Sequence[Case], labels: Sequence[Path], task: Task) -> list[Case]:
    """A label that was submitted in MONAI Label replaces its case's others. Of several, the newest counts."""
    by_name = {case.name: case for case in cases}
    owners = {site: served_cases(site, cases, task) for site in {label.parents[2] for label in labels}}
    for label in sorted(labels, key=lambda path: path.stat().st_mtime):
        name = owners[label.parents[2]].get(identifier(label))
        if name is None:  # its scan is gone or, as in `evaluate`, is not asked for
            stray = identifier(label) in by_name and by_name[identifier(label)].scanned(task)
            name = f"labels/final/{label.name}" if stray else identifier(label)
        files = by_name[name].files if name in by_name else {}
        kept = {role: sources for role, sources in files.items() if not role.startswith(LABEL)}
        by_name[name] = Case(name, kept | {LABEL: [label]})
    return list(by_name.values())


def find_scans(inputs: Sequence[Path], task: Task, *, series: str | None = None) -> list[Case]:
    """The cases that files, case folders and folders of cases stand for, each once and named apart.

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
            hint = STROKE_HINT if task.name == "tissue" else ""
            raise UsageError(f"{path} holds no DICOM series, and no scan like {wanted}. {hint}".strip())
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


def case_name(source: Source) -> str:
    """The subject in a file's name or, for a name like `t1.nii.gz`, that of its folder."""
    path = path_of(source)
    return subject_in(path) or (_folder_name(path.parent) if path.suffix else path.name)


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
    _, sources = min(case.files.items(), key=lambda item: (item[0].startswith(LABEL), item[0]))
    return Path(os.path.abspath(path_of(sources[0])))
