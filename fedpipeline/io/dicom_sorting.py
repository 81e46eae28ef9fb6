"""Sorting DICOM files into series. Only headers are read."""

import math
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedpipeline.io.archives import folder_of
from fedpipeline.io.dicom_acquisition import Acquisition, b_value_of, echo_of, inversion_of, is_trace, kinds_of
from fedpipeline.io.dicom_headers import Header, read_headers
from fedpipeline.io.dicom_series import Frame, Series, by_place, in_order, is_even, pack, unpack
from fedpipeline.io.diffusion import shell_of

MR_IMAGES = ("1.2.840.10008.5.1.4.1.1.4", "1.2.840.10008.5.1.4.1.1.4.1")  # the classic and the enhanced SOP class
PARAMETRIC_MAP = "1.2.840.10008.5.1.4.1.1.30"
UNPLACED = "without the slices' positions"  # in place of a modality, so that such a series fits nothing
MOST_UNPACKED = 2000  # frames
MOST_TILES = 32  # along the side of a mosaic
NO_UNITS = ("", "1", "us", "no units", "normalized")


@dataclass
class SortedFiles:
    """DICOM files as `series` of grey-scale slices, and those that are in none.

    `others` hold no such slices, as reports and screen shots do.
    """

    series: list[Series] = field(default_factory=list)
    segmentations: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    damaged: list[Path] = field(default_factory=list)


def sort_files(files: Iterable[Path]) -> SortedFiles:
    found, stacks = SortedFiles(), _Stacks()
    with warnings.catch_warnings(action="ignore"):  # scanners bend the standard in fields that are not used here
        for path in files:
            try:
                headers = read_headers(path)
                if headers[0].text("Modality") == "SEG":
                    found.segmentations.append(path)
                elif _holds_slices(headers[0]):
                    for number, header in enumerate(headers):
                        stacks.add(header, path, number)
                else:
                    (found.damaged if _is_cut_off(headers[0]) else found.others).append(path)
            except Exception:  # pydicom's errors share no narrower base
                found.damaged.append(path)
    found.series = _with_parts(list(stacks.series()))
    return found


def _holds_slices(header: Header) -> bool:
    is_grey = header.number("SamplesPerPixel") <= 1 and header.text("Modality") != "RTDOSE"
    return is_grey and bool(header.number("Rows") and header.number("Columns"))


def _is_cut_off(header: Header) -> bool:
    """Scanners also store raw data, spectra and tensors under the modality MR, and those never had rows."""
    return header.text("SOPClassUID") in ("", *MR_IMAGES) and "Rows" not in header


class _Stacks:
    """Frames that belong together, whatever their Series Instance UID. Some anonymisers give each slice its own."""

    def __init__(self) -> None:
        self.described: dict[Hashable, Series] = {}
        self.packed: dict[Hashable, list[bytes]] = defaultdict(list)
        self.recent: dict[Hashable, list[Frame]] = defaultdict(list)
        self.count = 0

    def add(self, header: Header, path: Path, number: int) -> None:
        b_value, (rescale, unit), tiles, plane = b_value_of(header), _scale_of(header), 0, None
        uids = header.text("SOPInstanceUID"), header.text("SeriesInstanceUID")
        try:
            axes, plane = _axes(header["ImageOrientationPatient"], header["PixelSpacing"])
            x, y, z = map(float, header["ImagePositionPatient"])
            frames = [Frame(path, number, *uids, (x, y, z), axes, rescale, b_value)]
            if "MOSAIC" in kinds_of(header):
                tiles, frames = _in_mosaic(header, frames[0])
        except KeyError, ValueError:  # its study is still a case, and is told why it fails
            plane, frames = None, [Frame(path, number, *uids, (0, 0, 0), (0,) * 6)]
        is_map = header.text("SOPClassUID") == PARAMETRIC_MAP
        modality = "MR" if is_map and header.text("Modality") == "OT" else header.text("Modality") or "MR"
        described = {
            "study": (header.text("PatientID"), header.text("StudyInstanceUID")),
            "when": (header.text("StudyDate"), header.text("StudyTime")),
            "number": f"{header.number('SeriesNumber'):.0f}",
            "description": header.text("SeriesDescription", "ProtocolName"),
            "modality": UNPLACED if plane is None else modality,
            "kinds": kinds_of(header),
            "size": tuple(int(header.number(side)) // (tiles or 1) for side in ("Columns", "Rows")),
            "tiles": tiles,
            "b_value": shell_of(b_value),
            "is_trace": bool(shell_of(b_value)) and is_trace(header),
            "unit": unit,
        }
        # Without a number and a description, the acquisition is all that tells one series from the next.
        acquisition = Acquisition.of(header)
        timing = echo_of(header), header.number("EchoNumbers"), inversion_of(header), round(acquisition.repetition, -2)
        key = (*described.values(), plane, *timing, acquisition.quantity, acquisition.contrast_agent)
        if key not in self.described:
            self.described[key] = Series(**described, acquisition=acquisition)  # type: ignore[arg-type]
        self.recent[key] += frames
        self.count += len(frames)
        if self.count > MOST_UNPACKED:
            for each, recent in self.recent.items():
                self.packed[each].append(pack(recent))
            self.recent.clear()
            self.count = 0

    def series(self) -> Iterator[Series]:
        for key, described in self.described.items():
            frames = [frame for packed in self.packed.pop(key, ()) for frame in unpack(packed)] + self.recent[key]
            for stack in _by_series_uid(frames):
                for number, copy in enumerate(map(in_order, _copies(stack, directions=bool(described.b_value)))):
                    yield replace(
                        described,
                        study=(*described.study, str(number)),
                        uid=copy[0].series_uid,
                        slices=len(by_place(copy)),
                        path=copy[0].path,
                        folder=Path(os.path.commonpath({folder_of(frame.path) for frame in copy})),
                        packed=pack(copy),
                    )


def _scale_of(header: Header) -> tuple[tuple[float, float], str]:
    """The slope and the intercept of the stored values, and the unit that they lead to, if it is stated."""
    unit = str((header.get("MeasurementUnitsCodeSequence") or [""])[0])
    is_map = unit.lower() not in NO_UNITS or header.text("SOPClassUID") == PARAMETRIC_MAP
    if is_map and (slope := header.number("RealWorldValueSlope")):
        return (slope, header.number("RealWorldValueIntercept")), unit
    return (header.number("RescaleSlope") or 1, header.number("RescaleIntercept")), header.text("RescaleType")


@lru_cache(maxsize=64)
def _axes(orientation: tuple[float, ...], spacing: tuple[float, ...]) -> tuple[tuple[float, ...], int]:
    """The steps to the next column and to the next row, and the axis that lies nearest to their normal."""
    cosines = np.array(orientation, float).reshape(2, 3)
    between_rows, between_columns = map(float, spacing)
    axes = cosines * [[between_columns], [between_rows]]
    return tuple(axes.ravel().tolist()), int(np.abs(np.cross(*cosines)).argmax())


def _in_mosaic(header: Header, whole: Frame) -> tuple[int, list[Frame]]:
    """The slices along each side of a Siemens mosaic, and a frame for each. The header places the mosaic's corner."""
    from nibabel.nicom import csareader

    stored = header.get("SiemensImageHeader")
    private = csareader.read(stored[0]) if stored else {"tags": {}}
    count = int(header.number("SlicesInMosaic") or csareader.get_n_mosaic(private) or 0)
    if not 0 < count <= MOST_TILES**2:
        raise ValueError("the number of slices in the mosaic is unknown")
    tiles, axes = math.ceil(math.sqrt(count)), np.reshape(whole.axes, (2, 3))
    if (normal := csareader.get_slice_normal(private)) is None:
        normal = np.cross(*axes)
        normal = normal * np.sign(normal[np.abs(normal).argmax()])  # slices count towards the left, the back or the top
    step = normal / np.linalg.norm(normal) * abs(header.number("SpacingBetweenSlices", "SliceThickness"))
    sides = np.array([header.number("Columns"), header.number("Rows")])
    first = whole.position + (sides - sides / tiles) / 2 @ axes
    return tiles, [whole._replace(number=k, position=tuple((first + k * step).tolist())) for k in range(count)]


def _grouped(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _by_series_uid(frames: list[Frame]) -> list[list[Frame]]:
    """Each UID is a series, unless each has one slice, or they are the pieces of one evenly spaced stack."""
    groups = _grouped(frames, lambda frame: frame.series_uid)
    if len(groups) == 1 or all(len({frame.position for frame in group}) == 1 for group in groups):
        return [frames]
    places = by_place(in_order(frames))
    is_one_stack = len(places) == len(frames) and is_even(np.array([place[0].position for place in places]))
    return [frames] if is_one_stack else groups


def _copies(frames: list[Frame], *, directions: bool) -> list[list[Frame]]:
    """A series may be spread over folders, but folders that hold the same slices are separate copies.

    Of a series that may have several `directions` at one place, only the same images are the same slices.
    """
    folders = _grouped(frames, lambda frame: os.path.dirname(frame.path))
    held = [{(frame.position, directions and frame.uid) for frame in each} for each in folders]
    return folders if sum(map(len, held)) >= 1.5 * len(set().union(*held)) else [frames]


def _with_parts(series: list[Series]) -> list[Series]:
    """Number those of a study that share a Series Number, the shortest echo and the lowest b-value first."""
    totals, seen, parts = Counter((each.study, each.number) for each in series), Counter[Hashable](), {}
    b_values = defaultdict(set)
    for index, each in sorted(enumerate(series), key=lambda pair: (pair[1].acquisition.echo, pair[1].b_value)):
        seen[key := (each.study, each.number)] += 1
        parts[index] = seen[key] if totals[key] > 1 else 0
        b_values[key, each.description].add(each.b_value)
    return [
        replace(each, part=parts[index], in_dwi=len(b_values[(each.study, each.number), each.description]) > 1)
        for index, each in enumerate(series)
    ]
