"""A site's labelled subjects, split into training and validation."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fedpipeline.errors import InputError, UsageError
from fedpipeline.imaging.cases import find_cases
from fedpipeline.imaging.naming import person_in
from fedpipeline.imaging.subjects import Subject, SubjectFiles, load_subject
from fedpipeline.tasks import Task, title

VALIDATION_SHARE = 0.2
SIMULATED_MARK = "SIMULATED.txt"  # a site folder that holds this file has its scores marked
Record = dict[str, Any]


@dataclass(frozen=True)
class Cohort:
    """MONAI data lists: each record has a `name`, the files `image` and `label`, and the label's `values`.

    `skipped` names the cases that have a scan or a label, but not both.
    """

    train: list[Record]
    validate: list[Record]
    skipped: tuple[str, ...] = ()
    simulated: bool = False


def find_cohort(
    folder: Path,
    task: Task,
    *,
    train: Sequence[str] | None = None,
    validate: Sequence[str] | None = None,
    values: Mapping[str, Sequence[int]] | None = None,
) -> Cohort:
    """Split the labelled cases in `folder` by subject.

    A list that is not given takes the other subjects. With neither, a fifth of them, chosen by name
    alone so that every seed validates on the same, is kept for validation.
    A subject's sessions stay together.
    """
    found = find_cases(folder, task, strict=True)
    scanned = [case for case in found if case.scanned(task)]
    cases = {case.name: case for case in scanned if case.labelled}
    if not cases:
        files = ", ".join(pattern or f"01_{name}.nii.gz" for name, pattern in task.channels.items())
        raise InputError(
            f"{folder} holds {len(scanned)} scans, none with a label. "
            f"A subject needs files like {files} and {task.label or '01_seg.nii.gz'}."
        )
    for name in [*(train or ()), *(validate or ())]:
        if name not in cases:
            near = get_close_matches(name, cases, cutoff=0)
            raise UsageError(f"{folder} has no labelled subject '{name}'. The nearest are {', '.join(near)}.")
    if validate is None and train is None:
        people = sorted(set(map(person_in, cases)), key=lambda p: hashlib.sha256(p.encode(errors="replace")).digest())
        kept = set(people[: max(round(VALIDATION_SHARE * len(people)), len(people) > 1)])
        validate = [name for name in cases if person_in(name) in kept]
    if validate is None:
        validate = [name for name in cases if person_in(name) not in set(map(person_in, train or ()))]
    if train is None:
        train = [name for name in cases if person_in(name) not in set(map(person_in, validate))]
    if both := sorted(set(map(person_in, train)) & set(map(person_in, validate))):
        raise UsageError(f"{folder}: {', '.join(both)} would be both trained and validated on. Keep each in one list.")
    if not train:
        raise UsageError(f"{folder}: no subject is left to train on. Validate on fewer.")

    records, problems = {}, []
    for name in dict.fromkeys([*train, *validate]):
        try:
            records[name] = {
                "name": name,
                "image": cases[name].scans(task),
                "label": cases[name].label(task),
                "values": values,
            }
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    split = ([records[name] for name in dict.fromkeys(names)] for names in (train, validate))
    skipped = tuple(case.name for case in found if case.name not in cases)
    return Cohort(next(split), next(split), skipped, (folder / SIMULATED_MARK).exists())


def scan_paths(record: Record) -> list[Path]:
    """A record's `image` is a file for each channel or, for one channel, that file."""
    return [Path(path) for path in (record["image"] if isinstance(record["image"], list) else [record["image"]])]


def load_record(record: Record, task: Task) -> Subject:
    label = record["label"] if isinstance(record["label"], Mapping) else Path(record["label"])
    return load_subject(SubjectFiles(task, scan_paths(record), label, record.get("values") or task.usual_labels))


def load_cohorts(cohorts: Iterable[Cohort], task: Task) -> list[Subject]:
    """Read every subject, and raise one error that lists all that is wrong with them."""
    problems: list[str] = []
    trained: list[Subject] = []
    validated: list[Subject] = []
    for cohort in cohorts:
        for records, subjects in ((cohort.train, trained), (cohort.validate, validated)):
            for record in records:
                try:
                    subjects.append(load_record(record, task))
                except InputError as error:
                    problems.append(str(error))
    seen = {subject.fingerprint: subject.files.scans[0] for subject in trained}
    problems += [
        f"{subject.files.scans[0]} is for validation, but is the same scan as {seen[subject.fingerprint]}. Remove one."
        for subject in validated
        if subject.fingerprint in seen
    ]
    problems = problems or [
        f"No training label marks any {title(name)}. Check the `classes`, and the sites' `labels`."
        for channel, name in enumerate(task.classes, 1)
        if not any((subject.label == channel).any() for subject in trained)
    ]
    if problems:
        raise InputError("\n".join(problems))
    return trained + validated
