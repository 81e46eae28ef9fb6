"""From the one file that MONAI Label knows of a case to all its sequences, and to its site's other cases."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fedpipeline.datasets.cases import sequence_of
from fedpipeline.datasets.grouping import find_cases, served_cases
from fedpipeline.datasets.listing import Listing
from fedpipeline.errors import InputError
from fedpipeline.io.annotations import WORKSPACE, identifier
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.volume import Source
from fedpipeline.tasks import Task


def site_of(served: Path) -> Path | None:
    """The site of a scan that `fedpipeline label` serves a copy of."""
    return served.parents[2] if served.parent.parent.name == WORKSPACE else None


def served_sequence(source: Source, task: Task) -> str:
    """As `sequence_of`, but a served copy is asked about at its original, which has the name or the description."""
    if task.stand_ins and isinstance(source, Path) and site_of(source.resolve()):
        with suppress(InputError):
            source = sequences_of(source, task)[0]
    return sequence_of(source, task)


def sequences_of(served: Path, task: Task) -> list[Source]:
    """The sequences of the case that has this file, or whose copy it is."""
    served = served.resolve()
    folder = site_of(served) or served.parent
    listing = Listing(Listing.of(folder, series=False).images, _series_in(folder))
    cases = find_cases(folder, task, listing)
    if owner := served_cases(folder, cases, task).get(identifier(served)):
        return next(case for case in cases if case.name == owner).scans(task)
    raise InputError(f"{served} is one image, but this model reads {', '.join(task.channels)}. Put them side by side.")


@lru_cache(maxsize=1)
def _series_in(folder: Path) -> list[Series]:
    """Reading every DICOM header again would slow each request."""
    return list(Listing.of(folder).series)
