"""What a mask's header records of its origin, so that a rerun skips it and nothing else replaces it.

A stamp holds digests alone, and so no name or path.
"""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from nibabel.filebasedimages import FileBasedImage

from fedpipeline import __version__
from fedpipeline.errors import InputError
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.diffusion import bval_of
from fedpipeline.io.mgh_comments import add_comment, read_comment
from fedpipeline.io.volume import (
    ITK_SUFFIXES,
    STAMP_KEY,
    Source,
    Volume,
    digest_of_voxels,
    files_of,
    image_suffix,
    read_volume,
    write_volume,
)
from fedpipeline.preprocessing.intensities import sidecar
from fedpipeline.storage import digest_of_bytes, digest_of_parts, require_room_in, sha256_of

MASK_ENDING = "_dseg.nii.gz"


@dataclass(frozen=True)
class Stamp:
    """Digests of the scans' `place` and `content`, of the `model`, and of the mask's `voxels` as written.

    It also says whether the scan had a `skull` and, in a case's main mask, whether that `passed` its check.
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
            content = digest_of_parts(
                np.ascontiguousarray(part).data for each in images for part in (each.voxels, each.affine)
            )
            return cls(content, content, model)
        files = [path for scan in scans for path in files_of(scan)]
        units = [sidecar(scan) for scan in scans if isinstance(scan, Path) and sidecar(scan).is_file()]
        units += [bval for scan in scans if isinstance(scan, Path) and (bval := bval_of(scan))]
        # One enhanced file holds all echoes of a series, so its digest does not tell which was taken.
        parts = [scan.handle for scan in scans if isinstance(scan, Series) and scan.part]
        try:
            content = digest_of_files([*files, *units]) + "".join(parts)
            return cls(digest_of_bytes(os.fsencode(_place_of(scans[0]))), content, model)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read ({error.strerror}). Check the file.") from error

    @property
    def origin(self) -> str:
        """One digest of the scans' content and of the model, which all files of one prediction share."""
        return digest_of_text(self.content + self.model)

    def __str__(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Earlier:
    """The image that is already where a mask is to go."""

    mask: Volume
    stamp: Stamp | None

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """None if the place is vacant. A file that cannot be read may be all that is left of someone's work."""
        if is_vacant(path):
            return None
        try:
            mask = read_volume(path)
            text = read_comment(path, STAMP_KEY) if image_suffix(path) == ".mgz" else mask.stamp
        except Exception as error:  # the readers raise errors of every kind on a broken header
            raise InputError(
                f"{path} cannot be read as an earlier mask, and would be lost. Move it, or write to another place."
            ) from error
        try:
            return cls(mask, Stamp(**json.loads(text)))
        except ValueError, TypeError:
            return cls(mask, None)

    @cached_property
    def edited(self) -> bool:
        return self.stamp is not None and self.stamp.voxels != digest_of_voxels(self.mask.voxels)

    def is_of_other_scans(self, ours: Stamp, *, just_written: bool = False) -> bool:
        """Other content at our scans' place is an earlier state of them, unless its mask was `just_written`."""
        if self.stamp is None or self.stamp.content == ours.content:
            return False
        return just_written or self.stamp.place != ours.place

    def is_done(self, ours: Stamp) -> bool:
        """A mask that failed its check is made again, to say why."""
        same = self.stamp and (self.stamp.content, self.stamp.model) == (ours.content, ours.model)
        return bool(ours.model and same and self.stamp and (self.stamp.passed or self.edited))

    def require_replaceable(self) -> None:
        """Editors that are built on ITK drop the stamp, so a mask without one may have been corrected."""
        if self.edited or self.stamp is None:
            cause = "was edited since it was written" if self.edited else "is not as this release wrote it"
            raise InputError(f"{self.mask.path} {cause}, and would be lost. Move it, or write to another place.")


def _place_of(scan: Source) -> str | Path:
    """A disc's folder holds another patient tomorrow, and an anonymiser may give all patients the same identifiers."""
    if isinstance(scan, Series):
        return repr((scan.study[:2], scan.uid, os.fsencode(scan.folder.resolve())))
    return files_of(scan)[0].resolve()


def is_vacant(path: Path) -> bool:
    """Whether nothing is there, or only an empty file, such as `mktemp` makes."""
    return not path.exists(follow_symlinks=False) or (path.is_file() and not path.stat().st_size)


def write_stamped(mask: Volume) -> None:
    """Write the draft of a mask with its stamp, in any format."""
    write_volume(mask)
    if (suffix := image_suffix(mask.path)) == ".mgz":
        add_comment(mask.path, STAMP_KEY, mask.stamp)
    elif suffix in ITK_SUFFIXES and not _reads_back(mask):  # ITK overlooks a disk that fills during its last block
        require_room_in(mask.path)
        raise InputError(f"{mask.path} was not written whole. Check its disk, and repeat the command.")


def _reads_back(mask: Volume) -> bool:
    try:
        return np.array_equal(read_volume(mask.path).voxels, mask.voxels)
    except InputError:
        return False


def digest_of_files(paths: Iterable[Path]) -> str:
    return digest_of_parts(map(sha256_of, paths))


def digest_of_text(text: str) -> str:
    return digest_of_bytes(text.encode())


def digest_of_model(paths: Iterable[Path]) -> str:
    return digest_of_parts([__version__.encode(), digest_of_files(paths).encode()])
