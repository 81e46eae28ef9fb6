"""What a mask's header records of its origin, so that a rerun skips it and nothing else replaces it.

A stamp holds digests alone, and so no name or path.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np
from nibabel.filebasedimages import FileBasedImage

from fedpipeline import __version__
from fedpipeline.errors import InputError
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.volume import Source, Volume, files_of, read_volume
from fedpipeline.preprocessing.intensities import sidecar
from fedpipeline.storage import sha256_of

MASK_ENDING = "_dseg.nii.gz"


@dataclass(frozen=True)
class Stamp:
    """Digests of the scans' `place` and `content`, of the `model`, and of the mask's `voxels` as written.

    It also says whether the mask `passed` its check, and whether the scan had a `skull`.
    """

    place: str
    content: str
    model: str = ""
    voxels: str = ""
    passed: bool = False
    skull: bool = False

    @classmethod
    def of(cls, scans: Sequence[Source], model: str = "") -> Self:
        if any(isinstance(scan, FileBasedImage) for scan in scans):
            images = map(read_volume, scans)
            content = _digest(np.ascontiguousarray(part).data for each in images for part in (each.voxels, each.affine))
            return cls(content, content, model)
        files = [path for scan in scans for path in files_of(scan)]
        units = [sidecar(scan) for scan in scans if isinstance(scan, Path) and sidecar(scan).is_file()]
        # One enhanced file holds all echoes of a series, so its digest does not tell which was taken.
        parts = [scan.handle for scan in scans if isinstance(scan, Series) and scan.part]
        try:
            first = scans[0]  # a disc's folder holds another patient tomorrow
            place = repr((first.study[:2], first.uid)) if isinstance(first, Series) else files[0].resolve()
            return cls(_digest([os.fsencode(place)]), digest_of_files([*files, *units]) + "".join(parts), model)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read ({error.strerror}). Check the file.") from error

    def __str__(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Earlier:
    """The image that is already where a mask is to go."""

    mask: Volume
    stamp: Stamp | None

    @classmethod
    def at(cls, path: Path) -> Self | None:
        try:
            mask = read_volume(path)
        except InputError as error:
            broken = error.__cause__ and not isinstance(error.__cause__, PermissionError | MemoryError)
            if broken or not path.exists() or not path.stat().st_size:
                return None
            raise InputError(f"{path} is not an earlier mask, and would be lost. Write to another place.") from error
        try:
            return cls(mask, Stamp(**json.loads(mask.stamp)))
        except (ValueError, TypeError):
            return cls(mask, None)

    @cached_property
    def edited(self) -> bool:
        return self.stamp is not None and self.stamp.voxels != digest_of_voxels(self.mask.voxels)

    def is_of_other_scans(self, ours: Stamp) -> bool:
        return self.stamp is not None and self.stamp.place != ours.place and self.stamp.content != ours.content

    def is_done(self, ours: Stamp) -> bool:
        """A mask that failed its check is made again, to say why."""
        same = self.stamp and (self.stamp.content, self.stamp.model) == (ours.content, ours.model)
        return bool(ours.model and same and self.stamp and (self.stamp.passed or self.edited))

    def require_replaceable(self) -> None:
        """Editors that are built on ITK drop the stamp, so a mask without one may have been corrected."""
        if self.edited or self.stamp is None:
            cause = "was edited since it was written" if self.edited else "is not as this release wrote it"
            raise InputError(f"{self.mask.path} {cause}, and would be lost. Move it, or write to another place.")


def free_name(folder: Path, case: str, ours: Stamp, taken: Iterable[str] = ()) -> tuple[str, Earlier | None]:
    """`case`, or `case-2` and so on where the folder holds another scan's mask of that name."""
    for name in (f"{case}-{number}" if number > 1 else case for number in count(1)):
        if name == case or name not in taken:
            earlier = Earlier.at(folder / f"{name}{MASK_ENDING}")
            if not (earlier and earlier.is_of_other_scans(ours)):
                break
    return name, earlier


def digest_of_files(paths: Iterable[Path]) -> str:
    return _digest(map(sha256_of, paths))


def digest_of_text(text: str) -> str:
    return _digest([text.encode()])


def digest_of_model(paths: Iterable[Path]) -> str:
    return _digest([__version__.encode(), digest_of_files(paths).encode()])


def digest_of_voxels(voxels: np.ndarray) -> str:
    return _digest([np.ascontiguousarray(voxels.T, np.uint8).data])


def _digest(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
