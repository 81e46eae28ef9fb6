"""DICOM studies as cases: each visit is one, named after its folder."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import dist
from pathlib import Path

from fedpipeline.datasets.file_names import SORTING_FOLDERS
from fedpipeline.datasets.series_choice import UNFIT, by_role
from fedpipeline.datasets.series_kinds import is_survey
from fedpipeline.io.dicom_pixels import are_copies
from fedpipeline.io.dicom_series import Series
from fedpipeline.tasks import Task

Visit = tuple[str, ...]  # the patient's ID, the study's UID, the number of the copy, and the date if that must tell
# In the name of a folder that repeats another, or that holds a series and not a patient.
COPY_WORDS = (
    r"cop(y|ie|ia)|kopie|\(\d+\)|export|again|backup|dicom|^(se|ser|series?|sr)[-_ ]?\d|^(\d+[-_ ])?(t1|mprage)"
)


@dataclass(frozen=True)
class Study:
    """A visit's series by role. `home` is its folder, and `name` its case's name where the folder's would not do."""

    home: Path
    name: str | None
    roles: dict[str, list[Series]]


def studies_in(
    root: Path, series: Sequence[Series], subjects: Collection[str], task: Task, wanted: str | None = None
) -> list[Study]:
    """Each study with its folder, relative to `root`, and with the series that `by_role` chooses.

    The folder is one that a label names among `subjects`, or else the highest that holds no other study.
    Headers never name a case, so that no patient's name reaches a file's name.
    """
    visits, chains, patients = _visits(_without_second_exports(series)), {}, defaultdict(set)
    for key, members in visits.items():
        common = Path(os.path.commonpath({each.folder for each in members})).relative_to(root)
        chains[key] = [folder for folder in (*common.parents[::-1], common) if folder.name]
        for folder in chains[key]:
            patients[folder].add(key[0])
    held, known = Counter(folder for chain in chains.values() for folder in chain), len({key[0] for key in chains}) > 1
    homes: dict[Path, dict[str, list[Study]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(chains, key=lambda key: (key[0], max(each.when for each in visits[key]), key)):
        named = [folder for folder in chains[key] if folder.name.lower() not in SORTING_FOLDERS]
        own = [folder for folder in named if held[folder] == 1]
        labelled = [folder for folder in own if folder.name in subjects]
        home = next(iter(labelled + own + chains[key][-1:]), Path())
        # A patient's folder with a folder for each visit. The name keeps the visits on one side of a split.
        person = next((folder for folder in named if held[folder] > 1 and len(patients[folder]) == 1), None)
        name = (
            f"{person.name}_ses-{home.name.removeprefix('ses-')}" if known and person and own and not labelled else None
        )
        # Without an ID, two studies may be of two patients.
        homes[home][key[0] or key[1]].append(Study(home, name, by_role(visits[key], task, wanted)))
    return [study for home, people in homes.items() for study in _named_apart(root / home, list(people.values()))]


def _named_apart(folder: Path, people: Sequence[Sequence[Study]]) -> list[Study]:
    """The studies of each of the `people` in one folder. Patients are numbered, and so are visits, by their dates."""
    parts = Path(os.path.abspath(folder)).parts[1:]
    base = next((part for part in parts[::-1] if part.lower() not in SORTING_FOLDERS), "scan")
    named = []
    for number, studies in enumerate(people, 1):
        # Beside a visit that has all that is needed, one that lacks something is only listed as not used.
        studies = [study for study in studies if UNFIT not in study.roles] or studies
        for visit, study in enumerate(studies, 1):
            name = base + (f"-{number}" if len(people) > 1 else "") + (f"_ses-{visit}" if len(studies) > 1 else "")
            named.append(study if name == base else replace(study, home=study.home / name, name=name))
    return named


def _visits(series: Sequence[Series]) -> dict[Visit, list[Series]]:
    """Some anonymisers give every study the same UID, so studies of different dates are kept apart too."""
    dates = defaultdict(set)
    for each in series:
        dates[each.study].add(each.when[0])
    visits = defaultdict(list)
    for each in series:
        visits[*each.study, each.when[0] if len(dates[each.study] - {""}) > 1 else ""].append(each)
    return {(*key, place): each for key, visit in visits.items() for place, each in _by_patients_folder(visit).items()}


def _by_patients_folder(visit: list[Series]) -> dict[str, list[Series]]:
    """Folders that each hold another volume under one Series Number are two examinations, whatever the IDs say."""
    common = os.path.commonpath({each.folder for each in visit})
    folders, numbered = defaultdict(list), defaultdict(list)
    for each in visit:
        folders[folder := "".join(each.folder.relative_to(common).parts[:1])].append(each)
        if not is_survey(each):
            numbered[each.number, each.acquisition.echo, each.b_value].append((folder, each))
    rivals = (pair for alike in numbered.values() for pair in combinations(alike, 2))
    apart = "" not in folders and any(
        here != there and one.number != "0" and one.uid != other.uid and not _same_start(one, other)
        for (here, one), (there, other) in rivals
    )
    return folders if apart else {"": visit}


def _same_start(one: Series, other: Series) -> bool:
    return dist(one.frames[0].position, other.frames[0].position) < 0.1


def _without_second_exports(series: Sequence[Series]) -> list[Series]:
    """Leave out the copies of a series that lie among its study's other series, or in folders whose names say so.

    Any other folder may be meant as a case.
    """
    firsts = {(each.study[:2], each.uid, each.handle): each for each in series if each.study[2] == "0"}
    folders = defaultdict(set)
    for each in firsts.values():
        folders[each.study].add(each.folder)

    def is_second(copy: Series) -> bool:
        first = firsts.get((copy.study[:2], copy.uid, copy.handle))
        if first is None or first is copy:
            return False
        common = Path(os.path.commonpath([first.folder, copy.folder]))
        names = [(each.folder.relative_to(common).parts or ("export",))[0] for each in (first, copy)]
        is_named = any(re.search(COPY_WORDS, name, re.IGNORECASE) for name in names)
        is_among = copy.folder.is_relative_to(os.path.commonpath(folders[first.study]))
        return (is_named or is_among) and are_copies(first, copy)

    return [each for each in series if not is_second(each)]
