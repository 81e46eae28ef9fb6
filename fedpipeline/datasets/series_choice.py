"""Choosing, in each DICOM study, the series that a task reads, and the folder that names the case."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from fedpipeline.datasets.file_names import SORTING_FOLDERS
from fedpipeline.io.dicom_series import Series
from fedpipeline.tasks import Task
from fedpipeline.tasks.sequences import CONTRAST_AGENT, T1, T1_WITH_CONTRAST, kind_described, kind_of

UNFIT = "unfit"  # the role of all series of a study that lacks one for a channel
FEWEST_SLICES = 6
SURVEY = r"locali[sz]er|scout|survey|\bloc\b|3 ?plane|calib"
NOT_MAGNITUDE = {"PHASE", "REAL", "IMAGINARY", "P", "R", "I"}  # enhanced DICOM's words, and older files' letters


@dataclass
class Study:
    """A visit's series. `home` is its folder, and `name` its case's name where the folder's would not do."""

    home: Path
    name: str | None = None
    series: list[Series] = field(default_factory=list)

    def by_role(self, task: Task, wanted: str | None = None) -> dict[str, list[Series]]:
        """The series that fit each channel best. `wanted` lists numbers or parts of descriptions, between commas."""
        scans = [each for each in self.series if each.modality == "MR"]
        chosen = (
            [each for each in scans if any(_is(each, word.strip()) for word in wanted.split(","))] if wanted else []
        )
        usable = [each for each in scans if len(each.frames) >= FEWEST_SLICES and not re.search(SURVEY, _text(each))]
        roles = {}
        for channel, pattern in task.channels.items():
            fitting = _fitting(usable, channel, pattern, task)
            if len(task.channels) > 1:
                fitting = _fitting(chosen, channel, pattern, task) or fitting
            elif wanted:
                fitting = chosen
            # Anonymising often blanks the description. Beside a scan with contrast, such a series needs a choice.
            elif unnamed := [each for each in usable if _sequence(each, task) is None]:
                if fitting and not pattern and all(map(_has_contrast, fitting)):
                    return {channel: fitting + unnamed}
                fitting = fitting or unnamed
            for stand_in in () if wanted or pattern else task.stand_ins:
                fitting = fitting or _fitting(usable, stand_in, None, task)
            if fitting:
                roles[channel] = _best(fitting)
        return roles if len(roles) == len(task.channels) else roles | {UNFIT: self.series}


def studies_in(root: Path, series: Sequence[Series], subjects: Collection[str]) -> list[Study]:
    """Each study with its folder, relative to `root`.

    That is one that a label names among `subjects`, or else the highest that holds no other study.
    Headers never name a case, so that no patient's name reaches a file's name.
    """
    grouped = defaultdict(list)
    for each in series:
        grouped[each.study].append(each)
    chains, patients = {}, defaultdict(set)
    for key, members in grouped.items():
        common = Path(os.path.commonpath({path.parent for each in members for path in each.paths})).relative_to(root)
        chains[key] = [folder for folder in (*common.parents[::-1], common) if folder.name]
        for folder in chains[key]:
            patients[folder].add(key[0])
    held, known = Counter(folder for chain in chains.values() for folder in chain), len({key[0] for key in chains}) > 1
    studies: dict[tuple[Path, str], Study] = {}
    for key, chain in sorted(chains.items()):
        named = [folder for folder in chain if folder.name.lower() not in SORTING_FOLDERS]
        own = [folder for folder in named if held[folder] == 1]
        labelled = [folder for folder in own if folder.name in subjects]
        home = next(iter(labelled + own + chain[-1:]), Path())
        # A patient's folder with a folder for each visit. The name keeps the visits on one side of a split.
        person = next((folder for folder in named if held[folder] > 1 and len(patients[folder]) == 1), None)
        name = (
            f"{person.name}_ses-{home.name.removeprefix('ses-')}" if known and person and own and not labelled else None
        )
        studies.setdefault((home, key[0]), Study(home, name)).series.extend(grouped[key])
    sharing, seen = Counter(home for home, _ in studies), Counter[Path]()
    for (home, _), study in studies.items():
        if sharing[home] > 1:  # patients in one folder are never one case
            seen[home] += 1
            study.name = f"{(root / home).resolve().name}-{seen[home]}"
            study.home = home / study.name
    return list(studies.values())


def stand_in_described(series: Series, task: Task) -> str | None:
    """The one of the task's `stand_ins` that a series is, if any."""
    name = _sequence(series, task)
    name = T1_WITH_CONTRAST.name if name == T1.name and _has_contrast(series) else name
    return name if name in task.stand_ins else None


def _is(series: Series, word: str) -> bool:
    return series.number == word if word.isdigit() else word.lower() in series.description.lower()


def _fitting(series: Sequence[Series], channel: str, pattern: str | None, task: Task) -> list[Series]:
    matching = [each for each in series if pattern and fnmatchcase(each.description.lower(), pattern.lower())]
    return matching or [each for each in series if _sequence(each, task) == _sequence_name(channel)]


def _best(fitting: Sequence[Series]) -> list[Series]:
    """A magnitude image wins, then the strongest diffusion weighting, no contrast agent, and last being acquired."""

    def rank(series: Series) -> tuple[bool, float, bool]:
        return NOT_MAGNITUDE.isdisjoint(series.kinds), series.b_value, not _has_contrast(series)

    highest = max(map(rank, fitting))
    best = [each for each in fitting if rank(each) == highest]
    acquired = [each for each in best if "ORIGINAL" in each.kinds]
    most = max(len(each.frames) for each in best)
    return acquired if any(len(each.frames) >= most / 2 for each in acquired) else best


def _has_contrast(series: Series) -> bool:
    return bool(re.search(CONTRAST_AGENT, _text(series)))


def _text(series: Series) -> str:
    kinds = [kind for kind in series.kinds if kind in ("ADC", "LOCALIZER", "DIFFUSION", "PHASE")]
    words = " ".join([series.description, *kinds, "phase" if "P" in series.kinds else ""])
    return re.sub(r"[^a-z0-9+]+", " ", words.lower()).strip()


def _sequence_name(channel: str) -> str:
    return kind.name if (kind := kind_of(channel)) else channel.lower()


def _sequence(series: Series, task: Task) -> str | None:
    """The name of the sequence that a series is, or None if its description does not say.

    A channel that descriptions have no words for is found by its own name.
    """
    text, kinds = _text(series), {name: kind_of(name) for name in task.channels}
    for name, kind in kinds.items():
        if not (kind and kind.description) and re.search(rf"\b{name.lower().replace('_', ' ?')}\b", text):
            return _sequence_name(name)
    described = kind_described(text)
    if described is T1 and _has_contrast(series) and T1_WITH_CONTRAST in kinds.values():
        return T1_WITH_CONTRAST.name
    return described.name if described else None
