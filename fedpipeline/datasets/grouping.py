"""Grouping the files in a folder into cases."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedpipeline.datasets.bids import with_bids_entities
from fedpipeline.datasets.cases import Case, folder_name, naming_parts, with_distinct_names
from fedpipeline.datasets.dicom_labels import with_segmentations
from fedpipeline.datasets.diffusion_files import with_diffusion_maps
from fedpipeline.datasets.file_names import LABEL, SORTING_FOLDERS, Named, Naming
from fedpipeline.datasets.layouts import Description, with_numbered_channels
from fedpipeline.datasets.listing import Listing
from fedpipeline.datasets.scan_index import ScanIndex
from fedpipeline.datasets.stand_ins import is_stand_in, needed, with_best_sequence, without_sequence
from fedpipeline.datasets.studies import Study, studies_in
from fedpipeline.errors import InputError
from fedpipeline.io.annotations import FINAL, identifier, tag_of
from fedpipeline.io.volume import Source, image_suffix, path_of
from fedpipeline.tasks import Task
from fedpipeline.tasks.sequences import SEPARATORS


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
    stand_ins = {path: reading for path, reading in named.items() if is_stand_in(reading[0])}
    named = with_bids_entities({path: reading for path, reading in named.items() if path not in stand_ins})
    chosen: dict[Path, list[Source]] = {}
    names = {}
    scans = {path: subject for path, (role, subject) in named.items() if role in task.channels and image_suffix(path)}
    for study in studies_in(folder, listing.series, {subject for _, subject in named.values()}, task, series):
        if files := _conversions(study, folder, scans):
            if series is None:
                continue
            named = {path: reading for path, reading in named.items() if path not in files}
        for role, fitting in study.roles.items():
            # A role's series stand in the folder of their study as if they were one file, named after it.
            named[study.home / role] = role, "" if study.home.name.lower() in SORTING_FOLDERS else study.home.name
            chosen[study.home / role], names[study.home / role] = list(fitting), study.name
    groups, cases = _grouped(named, loosely=bool(naming.patterns)), []
    if stand_ins := needed(stand_ins, {path: each for path, each in named.items() if each[0] in task.channels}):
        # They come second, so that they never part a scan from its label.
        lone = [group for group in groups if all(named[path][0].startswith(LABEL) for path in group)]
        rest = with_bids_entities(
            stand_ins | without_sequence({path: named[path] for each in lone for path in each}, task)
        )
        groups = [group for group in groups if group not in lone] + _grouped(rest, loosely=bool(naming.patterns))
        named |= rest
    for group in groups:
        roles: dict[str, list[Source]] = defaultdict(list)
        for path in group:
            roles[named[path][0]] += chosen.get(path) or [sources[path]]
        subjects = {named[path][1] for path in group}
        place = naming_parts(Path(os.path.commonpath([path.parent for path in group])))
        # Files that only their folder holds together are named after it.
        subject = min(subjects - {""}, key=len, default="") if "" not in subjects or not place else ""
        name = next(filter(None, map(names.get, group)), None) or subject or folder_name(folder.joinpath(*place))
        cases.append(Case(name, with_diffusion_maps(with_best_sequence(roles, task), task), description.values(task)))
    cases = with_segmentations(with_distinct_names(cases), listing.segmentations, folder, task)
    return sorted(_with_submitted(cases, submitted, task), key=lambda case: case.name)


def _conversions(study: Study, folder: Path, scans: Mapping[Path, str]) -> list[Path]:
    """Of the image files in `scans`, each with its subject, those of this study's case. They are read instead."""
    name, home = folder_name(folder / study.home), study.home
    return [path for path, subject in scans.items() if subject == name or (not subject and home in path.parents)]


def served_cases(site: Path, cases: Sequence[Case], task: Task) -> dict[str, str]:
    """The case for each name under which MONAI Label serves a site's scans, or their copies."""
    scans = [(case.name, each) for case in cases for each in case.files.get(next(iter(task.channels), ""), ())]
    scans = [(name, each) for name, each in scans if site in path_of(each).parents]
    index, beside = (
        ScanIndex(site),
        {identifier(path_of(each)): n for n, each in scans if path_of(each).parent == site},
    )
    named = {name: name for name, _ in scans} | beside
    return {key: name for key, name in named.items() if key not in index.entries} | index.owners(scans)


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


def _grouped(named: Named, *, loosely: bool) -> list[list[Path]]:
    return _by_folder(_by_subject(named, loosely=loosely), named)


def _by_subject(named: Named, *, loosely: bool) -> list[list[Path]]:
    """Join the files that name one subject: from any folders if that is unambiguous, or else within each.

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
            groups[subject, () if unique else naming_parts(path.parent)].append(path)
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
