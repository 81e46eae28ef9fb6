"""A disc's DICOMDIR. The files are found without it, so it only tells which ones did not arrive."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from fedpipeline.errors import InputError
from fedpipeline.io.dicom_headers import read_dataset

MOST_BYTES = 64 * 2**20  # enough for about 200,000 files


def is_dicomdir(path: Path) -> bool:
    return _plain(path.name) == "dicomdir"


def missing_files(dicomdir: Path, present: Iterable[Path]) -> list[tuple[int, int]]:
    """For each patient, the number of files that it lists and the number of those that are not `present`.

    The paths in it are only compared, and never opened.
    """
    if dicomdir.stat().st_size > MOST_BYTES:
        raise InputError(f"it is larger than the limit of {MOST_BYTES // 2**20} MiB. The files beside it are read.")
    there = {"/".join(map(_plain, path.relative_to(dicomdir.parent).parts)) for path in present}
    patients: list[list[bool]] = [[]]
    try:
        with warnings.catch_warnings(action="ignore"):
            for record in read_dataset(dicomdir).DirectoryRecordSequence:
                if parts := record.get("ReferencedFileID"):
                    patients[-1].append("/".join(map(_plain, [parts] if isinstance(parts, str) else parts)) in there)
                elif record.get("DirectoryRecordType") == "PATIENT":
                    patients.append([])
    except Exception as error:  # pydicom's errors share no narrower base
        raise InputError("it is damaged. The files beside it are read.") from error
    return [(len(found), found.count(False)) for found in patients if found]


def _plain(name: str) -> str:
    """A disc's names may be shown in lower case, and with a version number."""
    return name.lower().removesuffix(";1").removesuffix(".")
