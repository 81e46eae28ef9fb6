"""DICOM series: which files form one, and where their slices lie. Only headers are read here."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedpipeline.errors import InputError

SUFFIXES = (".dcm", ".ima")  # old files have no preamble, and are known by these alone
SLICE_TOLERANCE = 0.2  # of the distance between slices; positions are stored rounded
TAGS = (
    "PatientID StudyInstanceUID SeriesInstanceUID SOPInstanceUID SeriesNumber SeriesDescription ProtocolName Modality "
    "ImageType Rows Columns SamplesPerPixel EchoTime SequenceName DiffusionBValue ImagePositionPatient PixelSpacing "
    "ImageOrientationPatient SpacingBetweenSlices SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence"
)


class Frame(NamedTuple):
    """A slice: the `number`-th of its file, with its first pixel at `position` (LPS, mm)."""

    path: Path
    number: int
    uid: str
    position: tuple[float, ...]
    axes: tuple[float, ...]  # the step to the next column, then to the next row
    rescale: tuple[float, float] | None  # an enhanced frame's own slope and intercept
    first_rescale: tuple[float, float] | None  # those of its file's first frame, which ITK applies to all
    unspaced: bool = False  # whether its Spacing Between Slices is 0, for which ITK refuses the file


@dataclass(frozen=True, kw_only=True)
class Series:
    """The slices of one series that share a plane, a size, an echo and a b-value."""

    study: tuple[str, ...]
    uid: str
    number: str
    description: str
    modality: str
    kinds: tuple[str, ...] = ()  # the values of Image Type, and an enhanced frame's Complex Image Component
    size: tuple[int, int]  # columns, rows
    plane: int = 0
    echo: float = 0
    b_value: float = 0
    frames: tuple[Frame, ...] = ()

    @property
    def path(self) -> Path:
        return self.frames[0].path

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(frame.path for frame in self.frames))

    def __str__(self) -> str:
        return f"series {self.number} {self.description!r} ({self.modality}, {len(self.frames)} slices, {self.path})"

    def lps_affine(self) -> np.ndarray:
        """From (column, row, slice) to mm. The slices must be parallel and evenly spaced."""
        positions, axes = (np.array([getattr(frame, key) for frame in self.frames]) for key in ("position", "axes"))
        steps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        usual = np.median(steps)
        if steps.min() < 1e-3:
            raise InputError(f"{self} has several images at one place, as a time series has. Export one 3-D volume.")
        if np.abs(axes - axes[0]).max() > 1e-2:
            raise InputError(f"{self} has slices that are not parallel or differ in size. Export one 3-D volume.")
        even = np.linspace(positions[0], positions[-1], len(positions))
        if np.linalg.norm(positions - even, axis=1).max() > SLICE_TOLERANCE * usual:
            worst = int(np.abs(steps - usual).argmax())
            raise InputError(
                f"{self} has a gap: {steps[worst]:.2f} mm after {self.frames[worst].path.name}, but {usual:.2f} mm "
                "between the other slices. A slice is missing or damaged: export the whole series again."
            )
        return np.vstack([np.column_stack([axes[0, :3], axes[0, 3:], even[1] - even[0], even[0]]), [0, 0, 0, 1]])


def is_dicom(path: Path) -> bool:
    """By the preamble. It spares folders of NIfTI files the import of pydicom."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def find_series(files: Iterable[Path]) -> list[Series]:
    """The series of grey-scale slices among DICOM files, each sorted along its normal."""
    frames = defaultdict(list)
    for path in files:
        for series, frame in _frames_in(path):
            frames[series].append(frame)
    return [
        replace(series, study=(*series.study, str(number)), frames=_in_order(copy))
        for series, each in frames.items()
        for number, copy in enumerate(_copies(each))
    ]


def _copies(frames: list[Frame]) -> list[list[Frame]]:
    """A series may be spread over folders, but folders that hold the same slices are separate copies."""
    folders = defaultdict(list)
    for frame in frames:
        folders[frame.path.parent].append(frame)
    places = [{frame.position for frame in each} for each in folders.values()]
    return list(folders.values()) if sum(map(len, places)) >= 1.5 * len(set().union(*places)) else [frames]


def _in_order(frames: list[Frame]) -> tuple[Frame, ...]:
    normal = np.cross(frames[0].axes[:3], frames[0].axes[3:])
    once = {(frame.uid, frame.number, frame.position): frame for frame in frames}  # a file may be there twice
    return tuple(sorted(once.values(), key=lambda frame: float(normal @ frame.position)))


def _frames_in(path: Path) -> list[tuple[Series, Frame]]:
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):  # scanners bend the standard in fields that are not used here
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=TAGS.split())
            try:
                return list(_frames_of(header, path))
            except (TypeError, ValueError):
                return [_unplaced(header, path)]
    except Exception:  # no image slice, such as a report, or a damaged one, which leaves a gap
        return []


def _unplaced(header: Any, path: Path) -> tuple[Series, Frame]:
    """An image that does not say where it lies fits nothing, but its study is still a case, and is told why."""
    series = Series(
        study=(str(header.get("PatientID", "")), str(header.StudyInstanceUID)),
        uid=str(header.SeriesInstanceUID),
        number=str(header.get("SeriesNumber") or "?"),
        description=str(header.get("SeriesDescription") or ""),
        modality="without the slices' positions",
        size=(int(header.Columns), int(header.Rows)),
    )
    return series, Frame(path, 0, str(path), (0, 0, 0), (0,) * 6, None, None)


def _frames_of(header: Any, path: Path) -> Iterator[tuple[Series, Frame]]:
    if header.get("SamplesPerPixel", 1) != 1 or header.get("Modality") in ("SEG", "RTDOSE"):
        return
    rescales = []
    for number, own in enumerate(header.get("PerFrameFunctionalGroupsSequence") or [None]):
        groups = [own, *header.get("SharedFunctionalGroupsSequence", [])] if own else []

        def value(sequence: str, name: str, groups: list[Any] = groups) -> Any:
            """From the frame's own functional groups, the shared ones, or the top level."""
            items = [item for group in groups for item in group.get(f"{sequence}Sequence", [])]
            return next((item.get(name) for item in [*items, header] if name in item), None)

        cosines = np.array(value("PlaneOrientation", "ImageOrientationPatient"), float).reshape(2, 3)
        between_rows, between_columns = map(float, value("PixelMeasures", "PixelSpacing"))
        named_b = re.search(r"_b(\d+)", header.get("SequenceName") or "")  # as Siemens gives it
        slope, intercept = (value("PixelValueTransformation", f"Rescale{key}") for key in ("Slope", "Intercept"))
        kinds = np.ravel(value("MRImageFrameType", "FrameType") or header.get("ImageType") or ()).tolist()
        series = Series(
            study=(str(header.get("PatientID", "")), str(header.get("StudyInstanceUID", ""))),
            uid=str(header.get("SeriesInstanceUID", "")),
            number=str(header.get("SeriesNumber") or "?"),
            description=str(header.get("SeriesDescription") or header.get("ProtocolName") or ""),
            modality=str(header.get("Modality") or "MR"),
            kinds=(*kinds, value("MRImageFrameType", "ComplexImageComponent") or ""),
            size=(int(header.Columns), int(header.Rows)),
            plane=int(np.abs(np.cross(*cosines)).argmax()),
            echo=float(value("MREcho", "EffectiveEchoTime") or header.get("EchoTime") or 0),
            b_value=float(value("MRDiffusion", "DiffusionBValue") or (named_b[1] if named_b else 0)),
        )
        x, y, z = map(float, value("PlanePosition", "ImagePositionPatient"))
        axes = tuple((cosines * [[between_columns], [between_rows]]).ravel().tolist())
        rescales.append((float(slope), float(intercept or 0)) if slope else None)
        uid, unspaced = str(header.get("SOPInstanceUID", "")), value("PixelMeasures", "SpacingBetweenSlices") == 0
        yield series, Frame(path, number, uid, (x, y, z), axes, rescales[-1], rescales[0], unspaced)
