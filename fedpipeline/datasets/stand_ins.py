"""The scans that stand in for a sequence that a case lacks, as a FLAIR does for a T1."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedpipeline.datasets.bids import visit_of
from fedpipeline.datasets.cases import naming_parts
from fedpipeline.datasets.file_names import LABEL, Named, before, channel_words
from fedpipeline.io.volume import Source
from fedpipeline.tasks import Task


def is_stand_in(role: str) -> bool:
    return ":" in role and not role.startswith(LABEL)


def needed(stand_ins: Named, scans: Named) -> Named:
    """The `stand_ins` that do not belong with any of the `scans`, which are the sequence itself."""
    visits, folders = {visit_of(subject) for _, subject in scans.values() if subject}, defaultdict(list)
    for path, (_, subject) in scans.items():
        folders[naming_parts(path.parent)].append(subject)

    def has_scan(path: Path, subject: str) -> bool:
        beside = folders.get(folder := naming_parts(path.parent), [])
        # In a case's own folder, a name without a number describes the scan, as `ax_t2` does.
        described = bool(folder) and len(beside) == 1 and not re.search(r"\d", subject)
        return visit_of(subject) in visits or (bool(beside) and not subject) or described

    return {path: reading for path, reading in stand_ins.items() if not has_scan(path, reading[1])}


def without_sequence(labels: Named, task: Task) -> Named:
    """Labels by their subjects alone, so that `01_flair_seg` goes with `01_flair`."""
    words = "|".join(map(channel_words, task.stand_ins))
    return {
        path: (role, name if (rest := before(words, name)) is None else rest) for path, (role, name) in labels.items()
    }


def with_best_sequence(files: Mapping[str, Sequence[Source]], task: Task) -> dict[str, Sequence[Source]]:
    """A case's files by role, with its best stand-in for a channel that it lacks, and without the others."""
    kept = {role: sources for role, sources in files.items() if not is_stand_in(role)}
    for channel in task.channels.keys() - kept.keys():
        roles = (role for name in (channel, *task.stand_ins) if (role := f"{channel}:{name}") in files)
        if best := next(roles, None):
            kept[channel] = files[best]
    return kept
