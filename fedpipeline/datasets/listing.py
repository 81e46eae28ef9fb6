"""The images in a folder: files, and series of DICOM files, zipped or not."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from fedpipeline.errors import InputError, UsageError
from fedpipeline.io.archives import ZippedFile, is_unpacked, is_zip, members_of
from fedpipeline.io.dicom_dir import is_dicomdir, missing_files
from fedpipeline.io.dicom_headers import is_dicom
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.dicom_sorting import sort_files
from fedpipeline.io.volume import files_of, image_suffix

OTHER_ARCHIVES = (".tar", ".tgz", ".gz", ".xz", ".bz2", ".zst", ".7z", ".rar", ".iso", ".zip")
OTHER_IMAGES = (".mgh", ".mnc", ".par", ".mhd", ".nhdr", ".mif", ".head", ".img")
NO_IMAGE = "it is no image."
EMPTY = "it is empty."


class Unread(NamedTuple):
    """A file or a folder that gives no image. If it `may_be_scan`, a patient may be lost with it."""

    path: Path
    reason: str
    may_be_scan: bool = True


@dataclass(frozen=True)
class Listing:
    """`segmentations` are the files of DICOM SEG, and `unread` is all else that is not hidden."""

    images: Sequence[Path]
    series: Sequence[Series]
    segmentations: Sequence[Path] = ()
    unread: Sequence[Unread] = ()

    @classmethod
    def of(cls, folder: Path, *, series: bool = True) -> Self:
        """All under `folder`, but for hidden files and the `sourcedata` of a BIDS data set."""
        if not folder.is_dir():
            raise UsageError(f"{folder}: no such folder. Check the path.")
        if not series:
            return cls(list(filter(_is_image, _walk(folder))), [])
        unread: list[Unread] = []
        listing = cls._sorted(_walk(folder, unread.append))
        return replace(listing, unread=[*unread, *listing.unread])

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> Self:
        """Files that were asked for. A DICOM file brings the rest of its series from its folder."""
        zipped, slices = cls._sorted(filter(is_zip, files)), {path for path in files if _is_slice(path)}
        near = (path for folder in sorted({path.parent for path in slices}) for path in _walk(folder, deep=False))
        found = sort_files(filter(_is_slice, near)).series
        # A series has parts, such as its echoes or its b-values, and a file of one brings them all.
        asked = {(each.study, each.uid) for each in found if not slices.isdisjoint(each.paths)}
        series = [each for each in found if (each.study, each.uid) in asked]
        read = {path for each in series for path in each.paths}
        homes = {path.parent for path in read}
        others = [path for path in files if not is_zip(path) and not (path in slices and path.parent in homes)]
        images = list({frozenset(files_of(path)): path for path in others}.values())
        return replace(zipped, images=images, series=[*series, *zipped.series])

    @classmethod
    def _sorted(cls, files: Iterable[Path]) -> Self:
        """The files pass through one at a time, since a batch may have hundreds of thousands."""
        images: list[Path] = []
        unread: list[Unread] = []

        def slices(files: Iterable[Path]) -> Iterator[Path]:
            for path in files:
                try:
                    if _is_image(path) and not isinstance(path, ZippedFile):
                        images.append(path)
                    elif is_zip(path) and path.is_file():
                        yield from slices(_members(path, unread.append))
                    elif is_dicomdir(path):
                        unread.extend(_lacking(path))
                    elif not _is_image(path) and path.is_file() and is_dicom(path):
                        yield path
                    elif not (image_suffix(path) == ".img" and all(map(Path.is_file, files_of(path)))):
                        unread.append(_unknown(path))
                except OSError as error:
                    unread.append(Unread(path, f"it cannot be read ({error.strerror}). Copy it again."))

        dicom = sort_files(slices(files))
        unread += [Unread(path, "it is damaged DICOM. Export it again.") for path in dicom.damaged]
        reason = "it is DICOM without grey-scale slices, such as a report or a screen shot."
        return cls(images, dicom.series, dicom.segmentations, unread + [Unread(path, reason) for path in dicom.others])


def _is_image(path: Path) -> bool:
    """An .img is reached through its .hdr. Alone, it is what some scanners call a DICOM file."""
    return image_suffix(path) not in ("", ".img")


def _is_slice(path: Path) -> bool:
    try:
        return not _is_image(path) and path.is_file() and not is_dicomdir(path) and is_dicom(path)
    except OSError:  # reading it as an image will name it
        return False


def _members(archive: Path, note: Callable[[Unread], None]) -> Sequence[Path]:
    try:
        members = members_of(archive)
    except InputError as error:
        note(Unread(archive, str(error)))
        return []
    if not members:
        note(Unread(archive, EMPTY))
    elif is_unpacked(archive, members):
        note(Unread(archive, "its files are read where they were unpacked.", may_be_scan=False))
        return []
    return members


def _lacking(dicomdir: Path) -> Iterator[Unread]:
    """What a DICOMDIR lists in vain."""
    if isinstance(dicomdir, ZippedFile):
        present: Iterable[Path] = (each for each in members_of(dicomdir.archive) if dicomdir.parent in each.parents)
    else:
        present = _walk(dicomdir.parent)
    try:
        patients = missing_files(dicomdir, present)
    except InputError as error:
        yield Unread(dicomdir, str(error), may_be_scan=False)
        return
    if missing := sum(count for _, count in patients):
        absent = sum(listed == count for listed, count in patients)
        whole = f", among them all of {absent} of its {len(patients)} patients" if absent else ""
        reason = f"{missing} of the files that it lists are missing{whole}. Copy the whole disc again."
        yield Unread(dicomdir, reason, may_be_scan=bool(absent))


def _unknown(path: Path) -> Unread:
    if not path.exists() and not isinstance(path, ZippedFile):
        return Unread(path, "it is a link to something that is not there. Mend the link.")
    if isinstance(path, ZippedFile) and image_suffix(path):
        return Unread(path, "only DICOM is read inside a zip. Unpack it.")
    if path.suffix.lower() in OTHER_ARCHIVES and not path.name.lower().endswith((".tsv.gz", ".csv.gz")):
        return Unread(path, "it is an archive that is not read. Unpack it.")
    if path.suffix.lower() in OTHER_IMAGES:
        return Unread(path, "its format is not read, or its header is missing. Convert it to NIfTI.")
    return Unread(path, NO_IMAGE, may_be_scan=False)


def _walk(folder: Path, note: Callable[[Unread], None] = lambda _: None, *, deep: bool = True) -> Iterator[Path]:
    def note_error(error: OSError) -> None:
        note(Unread(Path(error.filename), f"it cannot be opened ({error.strerror}). Check its permissions."))

    visited = set()
    for parent, folders, files in os.walk(folder, onerror=note_error, followlinks=True):
        visited.add(os.path.realpath(parent))
        if not folders and not files:
            note(Unread(Path(parent), EMPTY, may_be_scan=False))
        skipped = ("__MACOSX", "sourcedata") if "dataset_description.json" in files else ("__MACOSX",)
        folders[:] = sorted(
            name
            for name in folders
            if deep and not name.startswith((".", *skipped)) and os.path.realpath(Path(parent, name)) not in visited
        )
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))
