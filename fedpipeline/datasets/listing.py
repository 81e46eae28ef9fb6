"""The images in a folder: files, and series of DICOM files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedpipeline.errors import UsageError
from fedpipeline.io.dicom_series import Series, find_series, is_dicom
from fedpipeline.io.volume import files_of, image_suffix


@dataclass(frozen=True)
class Listing:
    images: Sequence[Path]
    series: Sequence[Series]

    @classmethod
    def of(cls, folder: Path, *, series: bool = True) -> Self:
        """All under `folder`, but for hidden files and the `sourcedata` of a BIDS data set."""
        if not folder.is_dir():
            raise UsageError(f"{folder}: no such folder. Check the path.")
        files = list(_walk(folder))
        # An .img is reached through its .hdr. Alone, it is what some scanners call a DICOM file.
        images = [path for path in files if image_suffix(path) not in ("", ".img")]
        return cls(images, find_series(path for path in files if series and _is_slice(path)))

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> Self:
        """Files that were asked for. A DICOM file brings the rest of its series from its folder."""
        slices = {path for path in files if _is_slice(path)}
        near = (path for folder in sorted({path.parent for path in slices}) for path in _walk(folder, deep=False))
        series = [each for each in find_series(filter(_is_slice, near)) if not slices.isdisjoint(each.paths)]
        read = {path for each in series for path in each.paths}
        homes = {path.parent for path in read}
        others = [path for path in files if path not in read and not (path in slices and path.parent in homes)]
        return cls(list({frozenset(files_of(path)): path for path in others}.values()), series)


def _is_slice(path: Path) -> bool:
    return image_suffix(path) in ("", ".img") and path.is_file() and is_dicom(path)


def _walk(folder: Path, *, deep: bool = True) -> Iterator[Path]:
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        skipped = ("__MACOSX", "sourcedata") if "dataset_description.json" in files else ("__MACOSX",)
        folders[:] = sorted(
            name
            for name in folders
            if deep and not name.startswith((".", *skipped)) and os.path.realpath(Path(parent, name)) not in visited
        )
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))
