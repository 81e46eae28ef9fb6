"""A site's labelled subjects, split into training and validation."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.cases import find_cases
from fedpipeline.imaging.subjects import USUAL_LABELS, LabelValues, Subject, load_subject

VALIDATION_SHARE = 0.2
SIMULATED_MARK = "SIMULATED.txt"  # a site folder that holds this file has its scores marked
Record = dict[str, Any]


@dataclass(frozen=True)
class Cohort:
    """MONAI data lists: each record has a `name`, the files `image` and `label`, and the label's `values`."""

    train: list[Record]
    validate: list[Record]
    unlabelled: tuple[str, ...] = ()
    simulated: bool = False


def find_cohort(
    folder: Path,
    *,
    train: Sequence[str] | None = None,
    validate: Sequence[str] | None = None,
    values: LabelValues = USUAL_LABELS,
) -> Cohort:
    """Split the labelled cases in `folder` by subject.

    A list that is not given takes the other subjects. With neither, a fifth of them, chosen by name
    alone so that every seed validates on the same, is kept for validation.
    """
    scans = [case for case in find_cases(folder) if case.scan]
    cases = {case.name: case for case in scans if case.labels}
    if not cases:
        raise InputError(
            f"{folder} holds {len(scans)} scans, none with a label. "
            "A subject needs two files, such as sub-01_T1w.nii.gz and sub-01_seg.nii.gz."
        )
    for name in [*(train or ()), *(validate or ())]:
        if name not in cases:
            near = get_close_matches(name, cases, cutoff=0)
            raise UsageError(f"{folder} has no labelled subject '{name}'. The nearest are {', '.join(near)}.")
    if validate is None and train is None:
        shuffled = sorted(cases, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())
        validate = sorted(shuffled[: max(round(VALIDATION_SHARE * len(cases)), len(cases) > 1)])
    if validate is None:
        validate = [name for name in cases if name not in (train or ())]
    if train is None:
        train = [name for name in cases if name not in validate]
    if both := sorted(set(train) & set(validate)):
        raise UsageError(f"{folder}: {', '.join(both)} would be both trained and validated on. Keep each in one list.")
    if not train:
        raise UsageError(f"{folder}: no subject is left to train on. Validate on fewer.")

    def records(names: Sequence[str]) -> list[Record]:
        return [
            {"name": n, "image": cases[n].scan, "label": cases[n].label, "values": values} for n in dict.fromkeys(names)
        ]

    unlabelled = tuple(case.name for case in scans if not case.labels)
    return Cohort(records(train), records(validate), unlabelled, (folder / SIMULATED_MARK).exists())


def load_record(record: Record, classes: Sequence[str]) -> Subject:
    return load_subject(Path(record["image"]), Path(record["label"]), classes, record.get("values", USUAL_LABELS))


def load_cohorts(cohorts: Iterable[Cohort], classes: Sequence[str]) -> list[Subject]:
    """Read every subject, and raise one error that lists all that is wrong with them."""
    problems: list[str] = []
    trained: list[Subject] = []
    validated: list[Subject] = []
    for cohort in cohorts:
        for records, subjects in ((cohort.train, trained), (cohort.validate, validated)):
            for record in records:
                try:
                    subjects.append(load_record(record, classes))
                except InputError as error:
                    problems.append(str(error))
    seen = {subject.fingerprint: subject.files.scan for subject in trained}
    problems += [
        f"{subject.files.scan} is for validation, but is the same scan as {seen[subject.fingerprint]}. Remove one."
        for subject in validated
        if subject.fingerprint in seen
    ]
    if problems:
        raise InputError("\n".join(problems))
    return trained + validated
