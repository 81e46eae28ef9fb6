"""A case: one subject's files, and its name."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedpipeline.datasets.file_names import (
    LABEL,
    SORTING_FOLDERS,
    masked_classes,
    names_another_sequence,
    stand_in_named,
    subject_in,
)
from fedpipeline.datasets.series_choice import UNFIT, stand_in_described
from fedpipeline.errors import InputError, each_of
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.diffusion import bval_of
from fedpipeline.io.volume import Source, path_of
from fedpipeline.tasks import Task
from fedpipeline.tasks.labellings import Labelling
from fedpipeline.tasks.sequences import T1


@dataclass(frozen=True)
class Case:
    """A subject's files by role: a channel's name, or a label's. `values` are its data set's for each class.

    `sequence` is that of an image that has no name to say so. `problem` says why none of the files can be used.
    """

    name: str
    files: Mapping[str, Sequence[Source]]
    values: Labelling | None = None
    sequence: str | None = None
    problem: str | None = None

    @property
    def labelled(self) -> bool:
        return any(role.startswith(LABEL) for role in self.files)

    def scanned(self, task: Task) -> bool:
        return any(channel in self.files for channel in (*task.channels, UNFIT))

    def scans(self, task: Task) -> list[Source]:
        """One file or DICOM series for each channel, in the task's order."""
        if self.problem:
            raise InputError(self.problem)

        def scan(name: str) -> Source:
            return self._one(name, task.channels[name] or f"*_{name}.nii.gz", among_several=len(task.channels) > 1)

        return each_of(scan, task.channels)

    def scans_to_segment(self, task: Task) -> list[Source]:
        """As `scans`, but a lone file whose name says that it is another sequence is refused."""
        scans, (channel, pattern) = self.scans(task), next(iter(task.channels.items()))
        lone = scans[0] if len(scans) == 1 and not pattern and not self.sequence else None
        if isinstance(lone, Path) and names_another_sequence(lone, channel) and not stand_in_named(lone, task):
            read = ", ".join([channel, *task.stand_ins])
            raise InputError(f"{lone} is named as another sequence, but this model reads {read}. {task.hint}")
        if isinstance(lone, Path) and task.checks.whole_brain and bval_of(lone):
            raise InputError(f"{lone} has b-values beside it, so it is a DWI. {task.hint}")
        return scans

    def label(self, task: Task, labelling: Labelling | None = None) -> Source | dict[str, Source]:
        """A mask for each class that its site's `labelling` draws, if the case has such, or else its one label map."""
        if any(role.startswith(f"{LABEL}:") for role in self.files):
            drawn = masked_classes(self.files, task, labelling)
            return {name: self._one(f"{LABEL}:{name}", f"*_{name}.nii.gz") for name in drawn}
        return self._one(LABEL, "*_seg.nii.gz")

    def _one(self, role: str, pattern: str, *, among_several: bool = False) -> Source:
        sources, what = self.files.get(role, ()), role.replace(":", " of ")
        listed = "; ".join(map(str, sources or self.files.get(UNFIT, ())))
        if len(sources) == 1:
            return sources[0]
        if series := [each for each in sources or self.files.get(UNFIT, ()) if isinstance(each, Series)]:
            cause = "several series that fit" if sources else "no MR series that fits"
            advice = _advice(series, role, fitting=bool(sources), among_several=among_several)
            raise InputError(f"{self.name} has {cause} as its {what}: {listed}. {advice}")
        if not sources:
            raise InputError(f"{self.name} has no {what}: nothing like {pattern} goes with {any_file(self)}. Add it.")
        raise InputError(f"{self.name} has several files as its {what}: {listed}. Keep one.")


def _advice(series: Sequence[Series], channel: str, *, fitting: bool, among_several: bool) -> str:
    """How to choose one of a case's `series` for a channel, in words that work as they stand."""
    if not (scans := [each for each in series if each.modality == "MR" and each.slices > 1]):
        return f"Export this patient's {channel} as an MR volume, with its slices' positions."
    option = f"--series {channel}=" if among_several else "--series "
    if fitting:
        return (
            f"Segment this case alone and choose one, as with {option}{scans[0].handle}. "
            "For training, keep only one in its folder, or give a pattern under `channels` that only its name fits."
        )
    return (
        f"Add its {channel}, from the same visit. If one of these is that, segment this case alone with {option}NUMBER "
        "or, for training, give its name as the pattern under `channels`."
    )


def sequence_of(source: Source, task: Task) -> str:
    """The stand-in that a file's name or a series' description speaks of, or else the sequence of the first channel."""
    if isinstance(source, Series):
        named = stand_in_described(source, task)
    else:
        named = (stand_in_named(path_of(source), task) or (None,))[0]
    return named or (T1.name if task.checks.whole_brain else next(iter(task.channels)))


def case_name(source: Source) -> str:
    """The subject in a file's name or, for a name like `t1.nii.gz`, that of its folder."""
    path = path_of(source)
    return subject_in(path) or (folder_name(path.parent) if path.suffix else path.name)


def with_distinct_names(cases: Sequence[Case]) -> list[Case]:
    """Name cases that share a name after the part of their paths that differs."""
    alike = defaultdict(list)
    for case in cases:
        alike[case.name.casefold()].append(any_file(case).parent)
    shared = {name: os.path.commonpath(folders) for name, folders in alike.items() if len(folders) > 1}
    renamed, seen = [], Counter[str]()
    for case in cases:
        name = case.name
        if name.casefold() in shared:
            differing = naming_parts(any_file(case).parent.relative_to(shared[name.casefold()]))
            name = "_".join(dict.fromkeys([*differing, name]))
        while seen[name.casefold()]:
            seen[name.casefold()] += 1
            name = f"{name}_{seen[name.casefold()]}"
        seen[name.casefold()] += 1
        renamed.append(replace(case, name=name))
    return renamed


def naming_parts(folder: Path) -> tuple[str, ...]:
    """A path without the folders, such as `images`, that only sort files by kind."""
    return tuple(part for part in folder.parts if part.lower() not in SORTING_FOLDERS)


def folder_name(folder: Path) -> str:
    """The nearest folder that names a case. A session's goes with its subject's."""
    *_, outer, name = "", "", *naming_parts(Path(os.path.abspath(folder)))[1:]
    return f"{outer}_{name}" if name.startswith("ses-") else name or "scan"


def any_file(case: Case) -> Path:
    _, sources = min(case.files.items(), key=lambda item: (item[0].startswith(LABEL), item[0]))
    return Path(os.path.abspath(path_of(sources[0])))
