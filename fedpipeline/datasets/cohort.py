"""A site's labelled subjects, split into training and validation."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unicodedata import normalize

from fedpipeline.datasets.bids import scan_entities, visit_of
from fedpipeline.datasets.cases import Case, any_file
from fedpipeline.datasets.file_names import person_in, stem
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.layouts import Description
from fedpipeline.datasets.listing import Listing
from fedpipeline.datasets.served_scans import sequences_of
from fedpipeline.datasets.subjects import Subject, SubjectFiles, load_subject
from fedpipeline.datasets.unused import Unused, unused_in
from fedpipeline.errors import InputError, UsageError
from fedpipeline.io.volume import Source
from fedpipeline.tasks import Task
from fedpipeline.tasks.labellings import BACKGROUND, Labelling

VALIDATION_SHARE = 0.2
SIMULATED_MARK = "SIMULATED.txt"  # a site folder that holds this file has its scores marked
Record = dict[str, Any]


@dataclass(frozen=True)
class Cohort:
    """MONAI data lists: each record has a `name`, the files `image` and `label`, and the label's `values`.

    A record whose files are ambiguous has a `problem` instead, and so has a site that cannot train at all.
    `skipped` names the cases that have a scan or a label, but not both. Those with a scan are `unlabelled`.
    """

    train: list[Record]
    validate: list[Record]
    skipped: tuple[str, ...] = ()
    simulated: bool = False
    unlabelled: list[Record] = field(default_factory=list)
    problem: str | None = None
    unused: Sequence[Unused] = ()


def find_cohort(
    folder: Path,
    task: Task,
    *,
    train: Sequence[str] | None = None,
    validate: Sequence[str] | None = None,
    values: Labelling | None = None,
    listing: Listing | None = None,
) -> Cohort:
    """Split the labelled cases in `folder` by subject.

    A list that is not given takes the other subjects. With neither, a fifth of them, chosen by name
    alone so that every seed validates on the same, is kept for validation.
    A subject's sessions stay together. `values` are the site's `labels`.
    """
    values = site_labelling(folder, task, values)
    listing = listing or Listing.of(folder)
    found = find_cases(folder, task, listing, strict=True)
    unused = unused_in(folder, task, listing, found)
    cases = {case.name: case for case in found if case.scanned(task) and case.labelled}
    unlabelled = [record_of(case, task) for case in found if case.scanned(task) and not case.labelled]
    if unpaired := list(_unpaired(found, task)):
        return Cohort([], [], unlabelled=unlabelled, problem="\n".join(unpaired), unused=unused)
    if not cases:
        files = ", ".join(pattern or f"01_{name}.nii.gz" for name, pattern in task.channels.items())
        problem = (
            f"{folder} holds {len(unlabelled)} scans, none with a label. "
            f"To train, a subject needs files like {files} and {task.label or '01_seg.nii.gz'}."
        )
        if lone := [any_file(case) for case in found if case.labelled]:
            problem += f" No scan has the name of a label, such as {lone[0]}."
        return Cohort([], [], unlabelled=unlabelled, problem=problem, unused=unused)
    train, validate = _split(folder, list(cases), train, validate)
    return Cohort(
        train=[record_of(cases[name], task, values) for name in train],
        validate=[record_of(cases[name], task, values) for name in validate],
        skipped=tuple(case.name for case in found if case.name not in cases),
        simulated=(folder / SIMULATED_MARK).exists(),
        unlabelled=unlabelled,
        unused=unused,
    )


def _unpaired(cases: Sequence[Case], task: Task) -> Iterator[str]:
    """A message for each BIDS visit whose labels and scans are there, but could be paired in several ways."""
    visits = defaultdict(list)
    for case in cases:
        if case.labelled != case.scanned(task) and scan_entities(name := stem(any_file(case))):
            visits[visit_of(name)].append(case)
    for lone in visits.values():
        labels, scans = ([any_file(case) for case in lone if case.labelled == wanted] for wanted in (True, False))
        fitting = [
            scan
            for scan in scans
            if any(scan_entities(stem(label)).items() <= scan_entities(stem(scan)).items() for label in labels)
        ]
        if fitting:
            yield (
                f"It is unclear which of the labels {', '.join(map(str, labels))} goes with which of the scans "
                f"{', '.join(map(str, fitting))}. Give a label its scan's entities, such as `run-1`. Of several labels "
                "of one scan, keep one, or choose in a federation file with `label: derivatives/NAME/**/*_dseg.nii.gz`."
            )


def site_labelling(folder: Path, task: Task, values: Labelling | None) -> Labelling | None:
    """What a site's `labels` say. Where they name the background alone, the classes have their usual values."""
    if values and values.keys() == {BACKGROUND}:
        return {**(Description.of(folder).values(task) or task.usual_labels), **values}
    return values


def record_of(case: Case, task: Task, values: Labelling | None = None) -> Record:
    try:
        label = {"label": case.label(task, values), "values": values or case.values} if case.labelled else {}
        return {"name": case.name, "image": case.scans(task), **label}
    except InputError as error:
        return {"name": case.name, "problem": str(error)}


def scans_of(record: Record, task: Task) -> list[Source]:
    """A record's `image` is a file or series for each channel, or just the first one's file."""
    if "problem" in record:
        raise InputError(record["problem"])
    sources = record["image"] if isinstance(record["image"], list) else [record["image"]]
    sources = [Path(source) if isinstance(source, str) else source for source in sources]
    return sequences_of(sources[0], task) if len(sources) < len(task.channels) else sources


def load_record(record: Record, task: Task) -> Subject:
    scans = scans_of(record, task)
    label = Path(record["label"]) if isinstance(record["label"], str) else record["label"]
    return load_subject(SubjectFiles(task, scans, label, record.get("values")))


def _split(
    folder: Path, names: Sequence[str], train: Sequence[str] | None, validate: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    # macOS may store an accent apart from its letter, and a keyboard types the two as one.
    stored = {normalize(form, name): name for form in ("NFC", "NFD") for name in names} | {name: name for name in names}
    train, validate = (each and [stored.get(name, name) for name in each] for each in (train, validate))
    for name in sorted({*(train or ()), *(validate or ())} - set(names)):
        near = get_close_matches(name, names, cutoff=0)
        raise UsageError(f"{folder} has no labelled subject '{name}'. The nearest are {', '.join(near)}.")

    def others(taken: Sequence[str]) -> list[str]:
        people = set(map(person_in, taken))
        return [name for name in names if person_in(name) not in people]

    if validate is None and train is None:
        people = sorted(set(map(person_in, names)), key=lambda p: hashlib.sha256(p.encode(errors="replace")).digest())
        train = others(people[: max(round(VALIDATION_SHARE * len(people)), len(people) > 1)])
    validate = others(train or ()) if validate is None else validate
    train = others(validate) if train is None else train
    if both := sorted(set(map(person_in, train)) & set(map(person_in, validate))):
        raise UsageError(f"{folder}: {', '.join(both)} would be both trained and validated on. Keep each in one list.")
    if not train:
        raise UsageError(f"{folder}: no subject is left to train on. Validate on fewer.")
    return list(dict.fromkeys(train)), list(dict.fromkeys(validate))
