"""Choosing, in each DICOM study, the series that a task reads, and the folder that names the case."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fedpipeline.imaging.naming import SORTING_FOLDERS
from fedpipeline.imaging.series import Series
from fedpipeline.tasks import Task

UNFIT = "unfit"  # the role of all series of a study that lacks one for a channel
FEWEST_SLICES = 6
SURVEY = r"locali[sz]er|scout|survey|\bloc\b|3 ?plane|calib"
# What a description says, the first that fits. A derived map comes before the scan that it is named after.
SEQUENCES = {
    "tmax": r"t ?max",
    "ttp": r"\bttp\b|time to peak",
    "other": r"cbf|cbv|\bmtt\b|\bfa\b|\beadc\b|\bexp\b|\bswi\b|\btof\b|angio|bold|fmri|perf|\basl\b|field ?map|phase",
    "adc": r"adc|apparent",
    "dwi": r"dwi|diff|trace|dti|b ?1000",
    "t1": r"t1|mp2? ?rage|spgr|bravo|\btf[el]",
    "flair": r"flair|dark fluid",
    "t2": r"t2|\bpd\b|stir",
}


def series_by_role(study: Sequence[Series], task: Task, wanted: str | None = None) -> dict[str, list[Series]]:
    """The series that fit each channel best. `wanted` picks by number, or by a part of the description."""
    usable = [each for each in study if each.modality == "MR"]
    if wanted is not None:
        usable = [each for each in usable if each.number == wanted] or [
            each for each in usable if not wanted.isdigit() and wanted.lower() in each.description.lower()
        ]
    else:
        usable = [each for each in usable if len(each.frames) >= FEWEST_SLICES and not re.search(SURVEY, _text(each))]
    roles = {}
    for channel, pattern in task.channels.items():
        fitting = [each for each in usable if pattern and fnmatchcase(each.description.lower(), pattern.lower())]
        fitting = fitting or [each for each in usable if _sequence(each, task) == channel.lower()]
        if len(task.channels) == 1:  # anonymising often blanks the description
            fitting = fitting or [each for each in usable if wanted or _sequence(each, task) is None]
        if best := max(map(_rank, fitting), default=None):
            roles[channel] = [each for each in fitting if _rank(each) == best]
    return roles if len(roles) == len(task.channels) else roles | {UNFIT: list(study)}


def studies_in(root: Path, series: Sequence[Series], subjects: Collection[str]) -> Iterator[tuple[Path, list[Series]]]:
    """Each study with its folder, relative to `root`.

    That is one that a label names among `subjects`, or else the highest that holds no other study.
    Headers never name a case, so that no patient's name reaches a file's name.
    """
    studies = defaultdict(list)
    for each in series:
        studies[each.study].append(each)
    chains = {}
    for key, study in studies.items():
        common = Path(os.path.commonpath({path.parent for each in study for path in each.paths})).relative_to(root)
        chains[key] = [folder for folder in (*common.parents[::-1], common) if folder.name]
    held = Counter(folder for chain in chains.values() for folder in chain)
    for key, chain in chains.items():
        own = [folder for folder in chain if held[folder] == 1 and folder.name.lower() not in SORTING_FOLDERS]
        yield next(iter([folder for folder in own if folder.name in subjects] + own + chain[-1:]), Path()), studies[key]


def _text(series: Series) -> str:
    kinds = [kind for kind in series.kinds if kind in ("ADC", "LOCALIZER", "DIFFUSION", "PHASE")]
    return re.sub(r"[\W_]+", " ", " ".join([series.description, *kinds, *["phase"] * ("P" in series.kinds)]).lower())


def _sequence(series: Series, task: Task) -> str | None:
    own = {name.lower(): rf"\b{name.lower().replace('_', ' ?')}\b" for name in task.channels}
    words = {name: word for name, word in own.items() if name not in SEQUENCES} | SEQUENCES
    return next((name for name, word in words.items() if re.search(word, _text(series))), None)


def _rank(series: Series) -> tuple[float, bool]:
    """The strongest diffusion weighting wins, and an acquired series over its reformats."""
    return series.b_value, "ORIGINAL" in series.kinds
