"""A DICOM series: its frames, and where they lie."""

import pickle
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import dist
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.io.dicom_acquisition import Acquisition

SLICE_TOLERANCE = 0.2  # of the distance between slices; positions are stored rounded
SAME_PLACE_MM = 0.02


class Frame(NamedTuple):
    """A slice: the `number`-th of its file, with its first pixel at `position` (LPS, mm)."""

    path: Path
    number: int
    uid: str
    series_uid: str
    position: tuple[float, ...]
    axes: tuple[float, ...]  # the step to the next column, then to the next row
    rescale: tuple[float, float] = (1, 0)  # the slope and the intercept of its stored values
    b_value: float = 0


def pack(frames: Iterable[Frame]) -> bytes:
    """Frames in a twentieth of the memory, so that a batch of many studies needs little more than one."""
    return zlib.compress(pickle.dumps(tuple(frames)), 1)


def unpack(packed: bytes) -> tuple[Frame, ...]:
    """The frames that `pack` was given. Such bytes are never stored or sent."""
    return tuple(pickle.loads(zlib.decompress(packed)))


@dataclass(frozen=True, kw_only=True)
class Series:
    """The frames of one series that share a plane, a size, an echo, an inversion time and a b-value.

    Args:
        study: the patient's ID, the study's UID, and the number of the copy where several folders hold one.
        when: the study's date and time.
        part: counts from 1 where several of a study share a `number`.
        kinds: the values of Image Type, and the complex component.
        size: columns and rows of a slice.
        tiles: the slices along each side of a Siemens mosaic, or 0 where a frame is one slice.
        b_value: rounded to its shell.
        in_dwi: whether another part of its series has another b-value.
        is_trace: whether the scanner has combined the directions of diffusion.
        unit: that of the values, where a header states one.
        slices: the number of places that have a frame.
        path: the file of the first frame.
        folder: the deepest that holds all files.
        baseline: where this stands for an ADC map that is yet to be computed, the frames of a low b-value.
    """

    study: tuple[str, ...]
    when: tuple[str, str] = ("", "")
    uid: str = ""
    number: str
    part: int = 0
    description: str
    modality: str
    kinds: tuple[str, ...] = ()
    size: tuple[int, int]
    tiles: int = 0
    acquisition: Acquisition = field(default_factory=Acquisition)
    b_value: float = 0
    in_dwi: bool = False
    is_trace: bool = False
    unit: str = ""
    slices: int = 0
    path: Path = Path()
    folder: Path = Path()
    packed: bytes = field(default=b"", repr=False)
    baseline: Series | None = None

    @property
    def frames(self) -> tuple[Frame, ...]:
        """In their order along the normal."""
        return unpack(self.packed)

    @property
    def paths(self) -> list[Path]:
        frames = self.frames + (self.baseline.frames if self.baseline else ())
        return list(dict.fromkeys(frame.path for frame in frames))

    @property
    def handle(self) -> str:
        """What `--series` takes to choose this one alone, such as 7 or 7.2."""
        return f"{self.number}.{self.part}" if self.part else self.number

    def __str__(self) -> str:
        facts = [self.modality, f"{self.slices} slices"]
        if self.acquisition.echo and self.part:
            facts.append(f"TE {self.acquisition.echo:g} ms")
        if self.b_value:
            facts.append(f"b={self.b_value:g}")
        if self.acquisition.contrast_agent:
            facts.append("with contrast agent")
        source = "the ADC computed from " if self.baseline else ""
        return f"{source}series {self.handle} {self.description!r} ({', '.join(facts)}, {self.path})"

    def places(self) -> list[list[Frame]]:
        """The frames at each place along the normal."""
        return by_place(self.frames)

    def lps_affine(self) -> np.ndarray:
        """From (column, row, slice) to mm. The slices must be parallel and evenly spaced."""
        places = self.places()
        axes = np.array([frame.axes for place in places for frame in place])
        if np.abs(axes - axes[0]).max() > 1e-2:
            raise InputError(f"{self} has slices that are not parallel or differ in size. Export one 3-D volume.")
        positions = np.array([place[0].position for place in places])
        if not is_even(positions):
            steps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
            worst = int(np.abs(steps - np.median(steps)).argmax())
            raise InputError(
                f"{self} has a gap: {steps[worst]:.2f} mm after {places[worst][0].path.name}, but "
                f"{np.median(steps):.2f} mm between the other slices. A slice is missing or damaged: export the whole "
                "series again."
            )
        if self.b_value and len(counts := Counter(map(len, places))) > 1:
            raise InputError(
                f"{self} has {max(counts)} directions of diffusion at some places, but {min(counts)} at others. "
                "Images are missing or damaged: export the whole series again."
            )
        step = (positions[-1] - positions[0]) / (len(positions) - 1)
        return np.vstack([np.column_stack([axes[0, :3], axes[0, 3:], step, positions[0]]), [0, 0, 0, 1]])


def in_order(frames: Sequence[Frame]) -> list[Frame]:
    """Along the normal, and each once, since a file may be there twice."""
    x, y, z = np.cross(frames[0].axes[:3], frames[0].axes[3:]).tolist()
    once = {(frame.uid or frame.path, frame.number, frame.position, frame.b_value): frame for frame in frames}
    return sorted(once.values(), key=lambda each: x * each.position[0] + y * each.position[1] + z * each.position[2])


def by_place(ordered: Iterable[Frame]) -> list[list[Frame]]:
    places: list[list[Frame]] = []
    for frame in ordered:
        if places and dist(frame.position, places[-1][0].position) < SAME_PLACE_MM:
            places[-1].append(frame)
        else:
            places.append([frame])
    return places


def is_even(positions: np.ndarray) -> bool:
    """Whether two or more positions lie on a line, equally far apart."""
    usual = np.median(np.linalg.norm(np.diff(positions, axis=0), axis=1))
    even = np.linspace(positions[0], positions[-1], len(positions))
    return bool(np.linalg.norm(positions - even, axis=1).max() <= SLICE_TOLERANCE * usual)
