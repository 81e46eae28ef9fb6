"""How an overlay, a DICOM SEG and a probability map show that they are ours, and unchanged.

Each holds a mark: the `origin` of its mask's stamp, and a digest of its own content. Those of earlier releases have
none, and count as ours if they name the product and are whole.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.inference.stamps import is_vacant
from fedpipeline.io.volume import read_volume
from fedpipeline.storage import digest_of_bytes

MAP_NOTE = "probability of one class"
OVERLAY_SOFTWARE = "fedpipeline overlay"
PREAMBLE_BYTES = 128  # that start a DICOM file, and are free for its writer's use


@dataclass(frozen=True)
class Mark:
    origin: str = ""
    intact: bool = True

    @classmethod
    def read(cls, text: str, content: bytes | memoryview) -> Self | None:
        """The mark in `text`, checked against the `content` that it came with."""
        found = re.search(r"fedpipeline ([0-9a-f]{16}) ([0-9a-f]{16})", text)
        return cls(found[1], found[2] == digest_of_bytes(content)) if found else None


@dataclass(frozen=True)
class SideFile:
    """A file that goes beside a mask. `kind` names it in messages."""

    path: Path
    kind: str
    read_mark: Callable[[Path], Mark | None]

    def mark(self) -> Mark | None:
        """None for a file that is not ours, or cannot be read."""
        try:
            return self.read_mark(self.path)
        except Exception:  # the readers raise errors of every kind on a broken file
            return None

    def is_due(self, origin: str) -> bool:
        """Whether the file is missing, or shows another prediction than that of `origin`."""
        return is_vacant(self.path) or ((mark := self.mark()) is not None and mark.origin != origin)

    def require_replaceable(self) -> None:
        if not is_vacant(self.path) and not ((mark := self.mark()) and mark.intact):
            cause = "was changed since it was written" if mark else f"is not an earlier {self.kind}"
            raise InputError(f"{self.path} {cause}, and would be lost. Move it, or write to another place.")


def mark_text(origin: str, content: bytes | memoryview) -> str:
    return f"fedpipeline {origin} {digest_of_bytes(content)}"


def map_note(origin: str, voxels: np.ndarray) -> str:
    """The mark is part of the description, which editors keep, so that an edited map never passes for an old one."""
    return f"{MAP_NOTE}; {mark_text(origin, _as_bytes(voxels))}"


def mark_of_map(path: Path) -> Mark | None:
    volume = read_volume(path)
    return Mark() if volume.note == MAP_NOTE else Mark.read(volume.note, _as_bytes(volume.voxels))


def mark_of_overlay(path: Path) -> Mark | None:
    from PIL import Image

    with Image.open(path, formats=["PNG"]) as picture:
        pixels, software = picture.tobytes(), picture.info.get("Software", "")
    return Mark() if software == OVERLAY_SOFTWARE else Mark.read(software, pixels)


def mark_seg(path: Path, origin: str) -> None:
    """Put a mark into the preamble, where no DICOM reader looks."""
    with path.open("rb+") as file:
        file.seek(PREAMBLE_BYTES)
        text = mark_text(origin, file.read())
        file.seek(0)
        file.write(text.encode())


def mark_of_seg(path: Path) -> Mark | None:
    with path.open("rb") as file:
        if mark := Mark.read(file.read(PREAMBLE_BYTES).decode("latin-1"), file.read()):
            return mark
    import pydicom

    from fedpipeline.io.segmentations import MAKER

    seg = pydicom.dcmread(path)
    ours = seg.Manufacturer == MAKER and str(seg.file_meta.ImplementationVersionName).startswith("highdicom")
    return Mark(intact=8 * len(seg.PixelData) >= seg.Rows * seg.Columns * seg.NumberOfFrames) if ours else None


def _as_bytes(voxels: np.ndarray) -> memoryview:
    return np.ascontiguousarray(voxels.T, np.float32).data
