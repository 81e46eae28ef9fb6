"""Reading segmentations, whose segments have names and may overlap: 3D Slicer's `.seg.nrrd`, and DICOM SEG."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import affines

from fedpipeline.errors import InputError
from fedpipeline.io.dicom_headers import quietly, read_dataset
from fedpipeline.io.volume import (
    MAX_VOXELS,
    RAS_TO_LPS,
    READ_FAILURES,
    Volume,
    image_suffix,
    itk_affine,
    itk_header,
    unreadable,
)

MAKER = "fedpipeline"
PLACE_TOLERANCE = 0.2  # voxels; DICOM stores positions rounded
MOST_OMITTED = 200  # slices between the two nearest frames of a DICOM SEG


@dataclass(frozen=True, eq=False)
class Layer(Volume):
    """Segments that do not overlap. It may cover any part of its scan's grid.

    If it is `sparse`, the scan may have further slices between its own, on which nothing is marked.
    `other_names` are what else the file calls each value.
    """

    sparse: bool = False
    other_names: Mapping[int, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class SegHeader:
    """The UIDs of the series that a DICOM SEG was drawn on, its segments' names, and whether `segment` wrote it."""

    series: frozenset[str]
    names: dict[int, list[str]]
    is_ours: bool


def seg_header(path: Path) -> SegHeader | None:
    """None for any file that is no DICOM SEG."""
    from pydicom.tag import Tag

    keywords = ("Modality", "Manufacturer", "ReferencedSeriesSequence", "SegmentSequence")
    try:
        with quietly():
            header = read_dataset(path, list(map(Tag, keywords)))
            if header.get("Modality") != "SEG":
                return None
            series = (str(each.get("SeriesInstanceUID")) for each in header.get("ReferencedSeriesSequence", ()))
            return SegHeader(frozenset(series), _segment_names(header), header.get("Manufacturer") == MAKER)
    except Exception:  # pydicom raises many kinds of error on a file that is no DICOM
        return None


def read_segmentation(path: Path) -> list[Layer] | None:
    """The layers of a segmentation, or None if the file is another kind of image. No two segments share a value."""
    try:
        if image_suffix(path) == ".nrrd" and path.is_file():
            return _read_slicers(path)
        if not image_suffix(path) and seg_header(path):
            with quietly():
                return _read_dicom(path)
    except (*READ_FAILURES, AttributeError, LookupError, TypeError) as error:
        raise unreadable(path, error) from error
    return None


def _require_room(path: Path, *sizes: int) -> None:
    if math.prod(sizes) > MAX_VOXELS:
        size = " × ".join(map(str, sizes))
        raise InputError(f"{path} claims {size} voxels; the limit is {MAX_VOXELS:,}. Export it as one label map.")


def _read_slicers(path: Path) -> list[Layer] | None:
    import SimpleITK

    reader, tags = itk_header(path)
    numbers = sorted({int(match[1]) for key in tags if (match := re.match(r"Segment(\d+)_", key))})
    if not numbers or reader.GetDimension() != 3:
        return None
    count = reader.GetNumberOfComponents()
    _require_room(path, *reader.GetSize(), count)
    stack = SimpleITK.GetArrayFromImage(reader.Execute()).T.reshape(count, *reader.GetSize())
    # Before Slicer 4.11, each segment had a layer of its own, and the header gave neither that nor a value.
    places = [int(tags.get(f"Segment{n}_Layer", n if count > 1 else 0)) for n in numbers]
    stored = [
        int(tags.get(f"Segment{n}_LabelValue") or max(stack[place].max(), 1))
        for n, place in zip(numbers, places, strict=True)
    ]
    # Each layer counts from 1, so values may repeat. Segments then count in their order, as when Slicer exports them.
    values = stored if len(set(stored)) == len(stored) else list(range(1, len(stored) + 1))
    names = {value: tags.get(f"Segment{n}_Name", "") for value, n in zip(values, numbers, strict=True)}
    if values != stored:
        numbered = np.zeros(stack.shape, np.uint16)
        for place, old, new in zip(places, stored, values, strict=True):
            numbered[place][stack[place] == old] = new
        stack = numbered
    affine = itk_affine(reader)
    return [Layer(voxels, affine, path, segments=names) for voxels in stack]


def _read_dicom(path: Path) -> list[Layer]:
    seg = read_dataset(path, pixels=True)
    frames, size = seg.PerFrameFunctionalGroupsSequence, (int(seg.Columns), int(seg.Rows))

    def item(frame: Any, name: str) -> Any:
        """From the frame's own functional groups, or else from the shared ones."""
        return (frame.get(f"{name}Sequence") or seg.SharedFunctionalGroupsSequence[0][f"{name}Sequence"].value)[0]

    measures = item(frames[0], "PixelMeasures")
    cosines = np.array(item(frames[0], "PlaneOrientation").ImageOrientationPatient, float).reshape(2, 3)
    positions = np.array([item(frame, "PlanePosition").ImagePositionPatient for frame in frames], float)
    slices, origin, step = _slices_of(positions, np.cross(*cosines), measures, path)
    axes = cosines * np.array(measures.PixelSpacing, float)[::-1, None]
    affine = RAS_TO_LPS @ affines.from_matvec(np.column_stack([*axes, step]), origin)
    shape = (*size, int(slices.max()) + 1)
    _require_room(path, *size, max(len(frames), shape[2]))
    pixels = seg.pixel_array.reshape(len(frames), *size[::-1])
    layers = [np.zeros(shape, np.uint16, order="F")]
    if seg.SegmentationType == "LABELMAP":
        layers[0][:, :, slices] = pixels.T
    else:
        half = int(seg.get("MaximumFractionalValue") or 1) / 2
        for frame, index, plane in zip(frames, slices, pixels, strict=True):
            marked = half < plane.T
            free = next((each for each in layers if not each[:, :, index][marked].any()), None)
            if free is None:
                _require_room(path, *shape, len(layers) + 1)
                layers.append(free := np.zeros_like(layers[0]))
            free[:, :, index][marked] = int(item(frame, "SegmentIdentification").ReferencedSegmentNumber)
    names = _segment_names(seg)
    segments = {number: texts[0] for number, texts in names.items()}
    note = str(seg.get("SeriesDescription", "")) if seg.get("Manufacturer") == MAKER else ""
    return [Layer(each, affine, path, note=note, segments=segments, sparse=True, other_names=names) for each in layers]


def _segment_names(seg: Any) -> dict[int, list[str]]:
    """Each segment's label, description and coded type. Tools differ in which of them holds what the user chose."""
    names = {}
    for segment in (each for each in seg.get("SegmentSequence", ()) if each.get("SegmentNumber")):
        texts = [segment.get("SegmentLabel"), segment.get("SegmentDescription")]
        if seg.get("Manufacturer") == MAKER:  # a title that is too long for the label is whole in the description
            texts.reverse()
        for code in segment.get("SegmentedPropertyTypeCodeSequence", ()):
            sides = code.get("SegmentedPropertyTypeModifierCodeSequence", ())
            texts.append(" ".join(str(each.get("CodeMeaning", "")) for each in (*sides, code)))
        names[int(segment.SegmentNumber)] = [str(text) for text in texts if text] or [""]
    return names


def _slices_of(
    positions: np.ndarray, normal: np.ndarray, measures: Any, path: Path
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each frame's slice, the first slice's position, and the step to the next. Empty slices have no frame."""
    origin = positions[np.argmin(positions @ normal)]
    heights = (positions - origin) @ normal
    stated = abs(float(measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0))
    gaps = np.diff(np.sort(heights))
    if not (gaps := gaps[gaps > 0.01]).size:
        return np.zeros(len(positions), int), origin, normal * (stated or 1)
    # The stated spacing may be absent or wrong. The true one divides the smallest gap.
    for spacing in filter(None, [stated, *(gaps.min() / np.arange(1, MOST_OMITTED))]):
        slices = (heights / spacing).round().astype(int)
        step = (positions[heights.argmax()] - origin) / max(slices.max(), 1)
        is_close = np.allclose(positions, origin + np.outer(slices, step), 0, PLACE_TOLERANCE * spacing)
        if abs(step @ normal - spacing) <= 0.02 * spacing and is_close:
            return slices, origin, step
    raise InputError(f"{path} has frames that lie on no regular grid. Export it as a label map on its scan's grid.")
