"""Reading all of some sites' cases, and listing all that is wrong with them. Training starts with this."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from nibabel import orientations

from fedpipeline.datasets.cohort import Cohort, Record, load_record, scans_of
from fedpipeline.datasets.subjects import Subject
from fedpipeline.datasets.summaries import SiteSummary, class_notes, class_problems, csf_problems, summarise
from fedpipeline.errors import InputError
from fedpipeline.io.labels import read_label
from fedpipeline.io.volume import read_volume
from fedpipeline.machine import usable_threads
from fedpipeline.parallel import side_by_side
from fedpipeline.preprocessing.conform import Geometry, conform
from fedpipeline.preprocessing.scan_checks import brain_ml, brain_problem, size_problem
from fedpipeline.tasks import Task


@dataclass
class CheckedCase:
    """`use` is "train", "validate" or "skipped". What could not be read is left empty.

    `all_csf` says whether the CSF of a label of tissues is more than the ventricles.
    """

    site: str
    name: str
    use: str
    shape: tuple[int, ...] = ()
    spacing_mm: tuple[float, ...] = ()
    axes: str = ""
    skull: bool = False
    brain_ml: float | None = None
    label_values: list[int] = field(default_factory=list)
    volumes_ml: dict[str, float] = field(default_factory=dict)
    all_csf: bool | None = None
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Check:
    """Each of the `problems` names a file, the cause and the fix. `notes` do not stop training."""

    task: str
    channels: list[str]
    classes: list[str]
    cases: list[CheckedCase]
    problems: list[str]
    notes: list[str]


@dataclass(frozen=True)
class Inspection:
    """A `check`, and a summary of each site that passed it. The `subjects` are not read again while it is held."""

    check: Check
    summaries: dict[str, SiteSummary]
    subjects: list[Subject]

    def require_sound(self) -> Self:
        """Raise one error that lists every problem, if there is any."""
        if self.check.problems:
            raise InputError("\n".join(self.check.problems))
        return self


def inspect(
    cohorts: Mapping[str, Cohort],
    task: Task,
    *,
    everything: bool = False,
    all_classes: bool = True,
    threads: int | None = None,
) -> Inspection:
    """Check the labelled cases or, with `everything`, also list label values and read the scans that have no label.

    `all_classes` requires that each class is trained on, which one site of several need not do.
    """
    listed = [
        (CheckedCase(site, record["name"], use), record)
        for site, cohort in cohorts.items()
        for use, records in (("train", cohort.train), ("validate", cohort.validate), ("skipped", cohort.unlabelled))
        for record in records
        if everything or use != "skipped"
    ]

    def read(entry: tuple[CheckedCase, Record]) -> Subject | None:
        try:
            return _read(*entry, task, list_values=everything)
        except InputError as error:
            entry[0].problems += str(error).splitlines()
            return None

    cases, notes = [case for case, _ in listed], []
    with side_by_side(read, listed, usable_threads(threads)) as subjects:
        loaded = [(case, subject) for case, subject in zip(cases, subjects, strict=True) if subject]
    for site, cohort in cohorts.items():
        if cohort.skipped:
            notes.append(f"{site}: skipping the cases that lack a scan or a label: {', '.join(cohort.skipped)}.")
        # Training names only what may be a patient's. The sequences that a case does not need are for `check` to list.
        notes += [f"{site}: {each}" for each in cohort.unused if everything or each.patient]
        if cohort.train and not cohort.validate:
            notes.append(f"{site} trains, but has no subject for validation.")
    if task.checks.whole_brain:
        notes += [*_check_sizes(loaded), *_csf_notes(loaded)]
    notes += _check_copies(loaded)
    # Training passes over a scan without a label, so what is wrong with one stops nothing.
    notes += [problem for case in cases if case.use == "skipped" for problem in case.problems]
    problems = [problem for case in cases if case.use != "skipped" for problem in case.problems]
    problems += [cohort.problem for cohort in cohorts.values() if cohort.problem]
    summaries = {}
    if not problems:
        for site in cohorts:
            summaries[site] = summarise(
                [each for case, each in loaded if (case.site, case.use) == (site, "train")], task
            )
        problems = [*(class_problems(summaries, task) if all_classes else ()), *csf_problems(summaries, task)]
        notes += [] if problems else class_notes(summaries, task)
    check = Check(task.name, list(task.channels), list(task.classes), cases, problems, notes)
    return Inspection(check, summaries, [subject for _, subject in loaded])


def _read(case: CheckedCase, record: Record, task: Task, *, list_values: bool) -> Subject | None:
    if "label" not in record and "problem" not in record:
        image, geometry = conform(scans := [read_volume(source) for source in scans_of(record, task)], task)
        _describe(case, image, geometry)
        if task.checks.whole_brain and (problem := brain_problem(image, geometry, task)):
            raise InputError(f"{scans[0]}: {problem}")
        return None
    if list_values and (label := record.get("label")):
        with suppress(InputError):  # loading the subject names it
            maps = [read_label(path).voxels for path in (label.values() if isinstance(label, Mapping) else [label])]
            case.label_values = sorted({value for each in maps for value in np.unique(each[each > 0]).tolist()})
    subject = load_record(record, task)
    _describe(case, subject.image, subject.geometry)
    case.volumes_ml, case.all_csf = subject.volumes_ml, subject.all_csf
    return subject


def _describe(case: CheckedCase, image: np.ndarray, geometry: Geometry) -> None:
    order = geometry.orientation[:, 0].astype(int)
    case.shape, case.spacing_mm = (tuple(np.take(v, order).tolist()) for v in (geometry.ras_shape, geometry.spacing))
    case.axes = "".join(orientations.ornt2axcodes(geometry.orientation))
    case.skull, case.brain_ml = geometry.extracted, brain_ml(image, geometry)


def _check_sizes(loaded: Sequence[tuple[CheckedCase, Subject]]) -> Iterator[str]:
    """An odd size among usual ones is a wrong header. Where all are odd, they may be infants' or parts of brains."""
    odd = [(case, subject, problem) for case, subject in loaded if (problem := size_problem(case.brain_ml or 0))]
    if odd and len(odd) == len(loaded):
        yield "No brain here has a child's or an adult's size. If it should, check the voxel size in the headers."
        return
    for case, subject, problem in odd:
        case.problems.append(f"{subject.files.scans[0]}: {problem}")


def _csf_notes(loaded: Sequence[tuple[CheckedCase, Subject]]) -> Iterator[str]:
    """Which CSF each site's labels mark. Cases are named only where a site has both kinds."""
    sites: dict[str, dict[bool, list[str]]] = defaultdict(lambda: defaultdict(list))
    for case, _ in loaded:
        if case.all_csf is not None:
            sites[case.site][case.all_csf].append(case.name)
    for site, kinds in sites.items():
        for all_csf, names in kinds.items():
            labels = f"the labels of {', '.join(names)}" if len(kinds) > 1 else "the labels"
            marked = "all CSF, around the brain too" if all_csf else "ventricular CSF alone"
            yield f"{site}: {labels} mark {marked}."


def _check_copies(loaded: Sequence[tuple[CheckedCase, Subject]]) -> Iterator[str]:
    """Conformed copies are equal, whatever their format, axis order and scale."""
    seen: dict[tuple[int, ...], list[tuple[str, object, np.ndarray]]] = defaultdict(list)
    for case, subject in sorted(loaded, key=lambda pair: pair[0].use):
        sample = subject.image.ravel()[np.random.default_rng(0).integers(np.prod(subject.shape), size=512)]
        ours = subject.files.scans[0]
        for use, theirs, other in seen[subject.shape]:
            if np.allclose(sample, other, atol=2e-3):
                if use == case.use:
                    yield f"{ours} is the same scan as {theirs}."
                else:
                    case.problems.append(f"{ours} is for validation, but is the same scan as {theirs}. Remove one.")
                break
        else:
            seen[subject.shape].append((case.use, ours, sample))
